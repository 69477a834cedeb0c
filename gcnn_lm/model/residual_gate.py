"""Residual gating (Wang et al. 2020), and the token memory that it was made for."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class ResidualGate(nn.Module):
    """x = g h + (1 − g) e, where g = σ(s(h) − s(e)) and s(v) = zᵀ tanh(W v)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = max(1, width // 4)
        self.score = nn.Sequential(nn.Linear(width, inner, bias=False), nn.Tanh(), nn.Linear(inner, 1, bias=False))

    def share(self, h: Tensor, e: Tensor) -> Tensor:
        return (self.score(h) - self.score(e)).sigmoid()

    def forward(self, h: Tensor, e: Tensor) -> Tensor:
        return e + self.share(h, e) * (h - e)


class Memory(NamedTuple):
    """The positions since the memory was last cleared."""

    tokens: Tensor  # (batch, seen)
    outputs: Tensor  # (batch, seen, width)


class TokenMemory(nn.Module):
    """Blends a token's embedding with the stack's output at its latest occurrence in an earlier period."""

    def __init__(self, width: int, period: int, window: int) -> None:
        super().__init__()
        self.period, self.window = period, window
        self.gate = ResidualGate(width)

    def room(self, memory: Memory | None) -> int:
        """How many more tokens the current period takes."""
        seen = 0 if memory is None else memory.tokens.shape[1]
        return min(self.period - seen % self.period, self.window - seen)

    def forward(self, tokens: Tensor, embedded: Tensor, memory: Memory | None) -> tuple[Tensor, Tensor, Tensor]:
        """For tokens of one period: the inputs, what was recalled, and whether anything was (batch, time, 1)."""
        earlier = 0 if memory is None else memory.tokens.shape[1] // self.period * self.period
        if memory is None or earlier == 0:
            recalled, found = embedded, torch.zeros_like(tokens, dtype=torch.bool)[..., None]
        else:
            same = tokens[:, :, None] == memory.tokens[:, None, :earlier]  # (batch, time, earlier)
            latest = (same * torch.arange(earlier, device=tokens.device)).amax(-1, keepdim=True)
            recalled, found = memory.outputs.take_along_dim(latest, dim=1), same.any(-1, keepdim=True)
        # The gate runs even where nothing is found, since DDP expects a gradient for every weight.
        return torch.where(found, self.gate(recalled, embedded), embedded), recalled, found

    def remember(self, memory: Memory | None, tokens: Tensor, outputs: Tensor) -> Memory | None:
        if memory is not None:
            tokens, outputs = torch.cat([memory.tokens, tokens], dim=1), torch.cat([memory.outputs, outputs], dim=1)
        return None if tokens.shape[1] == self.window else Memory(tokens, outputs)
