"""Sentence level: lines stay packed in a window, and each position knows how far back its line began."""

import torch
from torch import Tensor


def line_positions(tokens: Tensor, end_id: int, before: Tensor | None) -> Tensor:
    """(batch, time): the tokens since the line began. A line's first input is the end token of the line before it.

    `before` (batch, 1) is the position of the token before these.
    """
    time = torch.arange(tokens.shape[1], device=tokens.device)
    earlier_start = torch.zeros_like(tokens[:, :1]) if before is None else -1 - before
    starts = torch.where(tokens == end_id, time, earlier_start)
    return time - (starts if tokens.shape[1] == 1 else starts.cummax(dim=1).values)  # ONNX has no cummax


def within_line(lags: Tensor | int, line_position: Tensor) -> Tensor:
    """(batch, time, lags): whether the input so many tokens back belongs to the same line."""
    return line_position[..., None] >= lags
