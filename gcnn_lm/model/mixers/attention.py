"""A Transformer's attention, as a baseline: rotary positions, and a window that slides as far as training's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcnn_lm.config.model import MixerSettings
from gcnn_lm.model.dense import Dense
from gcnn_lm.model.hardware import without_autocast
from gcnn_lm.model.kernels.norm import EPSILON, RmsNorm
from gcnn_lm.model.lines import within_line
from gcnn_lm.model.mixers import Past, join_heads, split_heads

HEAD_CHANNELS = 64
LONGEST_WAVE = 10_000  # positions for each radian
FEWEST_QUERIES = 256  # in one product


class Attention(nn.Module):
    uses = ("weight_norm",)

    def __init__(self, inputs: int, outputs: int, settings: MixerSettings) -> None:
        super().__init__()
        self.outputs, self.heads, self.span = outputs, math.ceil(outputs / HEAD_CHANNELS), settings.window
        self.channels = 2 * math.ceil(outputs / self.heads / 2)  # of a query; they turn in pairs
        self.query_and_key = Dense(inputs, 2 * self.heads * self.channels, weight_norm=settings.weight_norm)
        self.value = Dense(inputs, outputs, weight_norm=settings.weight_norm)
        self.norm = RmsNorm(self.channels, EPSILON, elementwise_affine=False)

    def initial_state(self, batch: int) -> Past:
        """For span − 1 positions: the keys before they are turned, the values, and whether a token stood there."""
        zeros = self.value.bias.new_zeros(batch, self.span - 1, self.outputs)
        keys = zeros.new_zeros(batch, self.span - 1, self.heads, self.channels)
        return keys, split_heads(zeros, self.heads), zeros[..., 0]

    def forward(self, x: Tensor, past: Past | None, line_position: Tensor | None = None) -> tuple[Tensor, Past]:
        dtype = self.value.bias.dtype if x.is_cpu else None  # a CPU's backward pass is slow in bf16
        query_and_key = self.query_and_key(x).to(dtype).unflatten(-1, (-1, self.channels))
        queries, keys = self.norm(query_and_key).chunk(2, dim=2)  # (batch, time, heads, channels)
        memory: Past = keys, split_heads(self.value(x).to(dtype), self.heads), torch.ones_like(x[..., 0])
        if past:
            memory = tuple(torch.cat(parts, dim=1) for parts in zip(past, memory, strict=True))
        earlier, size, tiles = memory[0].shape[1] - x.shape[1], max(self.span, FEWEST_QUERIES), []
        for start in range(0, x.shape[1], size):
            asking, first = slice(start, start + size), max(0, earlier + start - self.span + 1)
            seen = tuple(part[:, first : earlier + asking.stop] for part in memory)
            tiles.append(
                self._attend(queries[:, asking], seen, None if line_position is None else line_position[:, asking])
            )
        kept = tuple(part[:, max(0, part.shape[1] - self.span + 1) :] for part in memory)
        return join_heads(torch.cat(tiles, dim=1), self.outputs), kept

    def _attend(self, queries: Tensor, seen: Past, line_position: Tensor | None) -> Tensor:
        """The queries belong to the last of the positions that are seen."""
        keys, values, is_token = seen
        positions = torch.arange(keys.shape[1], device=keys.device)
        asking, mask = positions[-queries.shape[1] :], None
        if line_position is not None or not len(asking) == len(positions) <= self.span:
            lags = asking[:, None] - positions
            mask = (lags >= 0) & (lags < self.span) & (is_token[:, None] > 0)
            mask = (mask if line_position is None else mask & within_line(lags, line_position))[:, None]
        parts = (_turned(queries, asking), _turned(keys, positions), values)
        with without_autocast(keys.device):
            q, k, v = (part.to(values.dtype).transpose(1, 2) for part in parts)
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)


def _turned(x: Tensor, positions: Tensor) -> Tensor:
    """Su et al. 2021: a query's product with a key then depends on their distance, not on where they are."""
    first, second = x.chunk(2, dim=-1)
    pairs, dtype = first.shape[-1], torch.promote_types(x.dtype, torch.float32)
    angles = positions[:, None, None] * LONGEST_WAVE ** -(torch.arange(pairs, device=x.device, dtype=dtype) / pairs)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
