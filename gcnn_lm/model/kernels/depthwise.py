"""A short causal convolution of each channel with itself, as a sum of shifted copies."""

from typing import Any

import torch
from torch import Tensor

from gcnn_lm.model.lines import within_line


def depthwise(padded: Tensor, taps: Tensor, line_position: Tensor | None) -> Tensor:
    """(batch, kernel − 1 + time, channels) and (kernel, channels) to (batch, time, channels)."""
    taps = taps.to(padded.dtype)
    if line_position is None and padded.requires_grad:
        return _Depthwise.apply(padded, taps)
    return _weighted_sum(_shifted(padded, len(taps), line_position), taps)


def _shifted(padded: Tensor, kernel: int, line_position: Tensor | None = None) -> list[Tensor]:
    time = padded.shape[1] - kernel + 1
    copies = [padded[:, start : start + time] for start in range(kernel)]
    if line_position is None:
        return copies
    return [copy * within_line(kernel - 1 - start, line_position) for start, copy in enumerate(copies)]


def _weighted_sum(copies: list[Tensor], taps: Tensor) -> Tensor:
    total = copies[0] * taps[0]
    for copy, tap in zip(copies[1:], taps[1:], strict=True):
        total.addcmul_(copy, tap)
    return total


class _Depthwise(torch.autograd.Function):
    """torch would give each copy a padded gradient of its own."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(padded, taps)
        return _weighted_sum(_shifted(padded, len(taps)), taps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        padded, taps = ctx.saved_tensors
        padded_grad = torch.zeros_like(padded)
        for copy, tap in zip(_shifted(padded_grad, len(taps)), taps, strict=True):
            copy.addcmul_(grad, tap)
        return padded_grad, torch.stack([(copy * grad).sum((0, 1)) for copy in _shifted(padded, len(taps))])
