"""The running mean c[t] = f[t] c[t − 1] + s[t] a[t], with no loop over time.

Within a chunk, c[t] = d[t] Σ s[i] a[i] / d[i], where d is the product of the forget gates so far. The sum is one small
matrix product for all heads. A second product carries each chunk's last value to the later chunks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gcnn_lm.model.hardware import without_autocast

CHUNK = 16
LOWEST_LOGIT = -4.0  # of a forget gate, so that 1 / d stays within the range of bf16 and fp32
SPAN = 128 * CHUNK  # positions at once; the carrying grows with the square of their number


def pool(values: Tensor, scale: Tensor, log_forget: Tensor, start: Tensor, resets: Tensor | None) -> Tensor:
    """`values` is (batch, time, heads, channels), and `start` is c[−1]. `scale` and `log_forget` are
    (batch, time, heads). Where `resets` (batch, time) is true, f is 0."""
    if values.shape[1] == 1:
        forget = _forget(log_forget, resets)
        return (forget[..., None] * start[:, None] + scale[..., None] * values).to(values.dtype)
    if values.dtype == torch.float16:  # it lacks the range
        return pool(values.float(), scale, log_forget, start, resets).half()
    spans = []
    for first in range(0, values.shape[1], SPAN):
        span = slice(first, first + SPAN)
        parts = (values, scale, log_forget, resets)
        spans.append(_Pool.apply(*(x if x is None or x.shape[1] <= SPAN else x[:, span] for x in parts), start))
        start = spans[-1][:, -1]
    return spans[0] if len(spans) == 1 else torch.cat(spans, dim=1)


def _forget(log_forget: Tensor, resets: Tensor | None) -> Tensor:
    return log_forget.exp() if resets is None else log_forget.exp() * ~resets[..., None]


def _in_chunks(x: Tensor) -> Tensor:
    """(batch, time, ...) to (batch, chunks, CHUNK, ...)."""
    if spare := -x.shape[1] % CHUNK:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare))
    return x.unflatten(1, (-1, CHUNK))


def _scan(values: Tensor, scale: Tensor, log_forget: Tensor, resets: Tensor | None, start: Tensor) -> Tensor:
    (batch, time, heads, _), dtype = values.shape, values.dtype
    decay = _in_chunks(log_forget).cumsum(2).exp()  # (batch, chunks, CHUNK, heads)
    terms = _in_chunks(values) * (_in_chunks(scale) / decay).to(dtype)[..., None]
    sums = values.new_ones(CHUNK, CHUNK).tril().expand(batch, terms.shape[1], -1, -1)  # which terms each c[t] takes
    through = decay[:, :, -1]  # how much of what enters a chunk leaves it
    lasting = terms  # those that reach their chunk's end
    if resets is not None:
        line = _in_chunks(resets).cumsum(2)
        sums, through = sums * (line[..., None] == line[..., None, :]), through * (line[:, :, -1:] == 0)
        lasting = terms * sums[:, :, -1, :, None, None]
    ends = lasting.sum(2) * decay[:, :, -1, :, None]
    entering = _carry(torch.cat([start[:, None].to(ends.dtype), ends[:, :-1]], dim=1), through)
    terms[:, :, 0] += entering if resets is None else entering * (line[:, :, :1, None] == 0)
    pooled = (sums @ terms.flatten(3)).unflatten(3, (heads, -1)).mul_(decay.to(dtype)[..., None])
    return pooled.flatten(1, 2)[:, :time]


def _carry(before: Tensor, through: Tensor) -> Tensor:
    """What enters each chunk (batch, chunks, heads, channels), from what each chunk before it adds."""
    is_later = torch.ones(2 * [through.shape[1]], dtype=torch.bool, device=through.device).tril(-1)
    factors = torch.where(is_later, through.roll(1, dims=1).mT[..., None], 1)  # (batch, heads, to, from)
    weights = factors.cumprod(2).tril()
    weights = weights * (weights > 1e-20)  # a CPU is slow with subnormal numbers
    return (weights @ before.transpose(1, 2)).transpose(1, 2)


class _Pool(torch.autograd.Function):
    """The gradient obeys the same recurrence, backwards in time."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, log_forget: Tensor, resets: Any, start: Tensor) -> Tensor:
        with without_autocast(values.device):
            pooled = _scan(values, scale, log_forget, resets, start)
        ctx.save_for_backward(values, scale, log_forget, resets, start, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, scale, log_forget, resets, start, pooled = ctx.saved_tensors
        next_forget = log_forget.flip(1).roll(1, dims=1)
        next_resets = None if resets is None else resets.flip(1).roll(1, dims=1)
        with without_autocast(grad.device):
            total = _scan(grad.flip(1), torch.ones_like(scale), next_forget, next_resets, torch.zeros_like(start)).flip(
                1
            )
        before, forget = torch.cat([start[:, None].to(pooled.dtype), pooled[:, :-1]], 1), _forget(log_forget, resets)
        return (
            total * scale.to(total.dtype)[..., None],
            (total * values).sum(-1).to(scale.dtype),
            before.mul_(total).sum(-1) * forget,
            None,
            (total[:, 0] * forget[:, 0, :, None]).to(start.dtype),
        )
