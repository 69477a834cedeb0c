"""RMS normalisation."""

from typing import Any

import torch
from torch import Tensor, nn

EPSILON = 1e-6


class _UnitRms(torch.autograd.Function):
    """On a CPU torch differentiates each step of the norm apart, which takes three times as long as this."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + EPSILON).rsqrt()
        ctx.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors
        return torch.addcmul(grad, y, (grad * y).mean(-1, keepdim=True), value=-1).mul_(scale)


class RmsNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        return _UnitRms.apply(x) if self.weight is None else _UnitRms.apply(x) * self.weight
