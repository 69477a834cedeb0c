"""Residual gating (Wang et al. 2020)."""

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
