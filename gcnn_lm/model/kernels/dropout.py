"""Dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if not x.is_cpu or torch.compiler.is_compiling():
            return F.dropout(x, self.p)
        # The CPU draws random numbers one at a time, so each 64-bit draw is made to decide four elements.
        draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        uniform = draws.view(torch.int16)[: x.numel()].view(x.shape)
        return (x * uniform.ge_(int(self.p * 2**16) - 2**15).to(x.dtype)).mul_(1 / (1 - self.p))
