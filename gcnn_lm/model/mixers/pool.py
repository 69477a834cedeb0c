"""The pooled convolution: a gated convolution whose value is averaged over time through a forget gate.

After Bradbury et al. 2016. No weight multiplies an earlier output, so all positions are found at once.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcnn_lm.config.model import MixerSettings
from gcnn_lm.model.dense import Dense
from gcnn_lm.model.gated_unit import GatedUnit
from gcnn_lm.model.hardware import product_dtype
from gcnn_lm.model.kernels.depthwise import depthwise
from gcnn_lm.model.kernels.pooling import LOWEST_LOGIT, pool
from gcnn_lm.model.mixers import Past, join_heads, split_heads

HEAD_CHANNELS = 32  # that share a forget gate


class PooledConvolution(nn.Module):
    """u = x * taps;  a, g = u W;  f = σ(u F + b);  c[t] = f c[t − 1] + √(1 − f²) a;  y = gate(c, g)."""

    uses = ("gate", "kernel", "weight_norm")

    def __init__(self, inputs: int, outputs: int, settings: MixerSettings) -> None:
        super().__init__()
        self.outputs, self.heads = outputs, math.ceil(outputs / HEAD_CHANNELS)
        self.taps = nn.Parameter(torch.empty(settings.kernel, inputs).normal_(std=0.1))
        self.unit = GatedUnit(settings.gate)
        self.value_and_gate = Dense(inputs, self.unit.halves * outputs, self.unit.gain, settings.weight_norm)
        self.forget = ForgetGate(inputs, self.heads)
        self.taps.data[-1] += 1  # near the identity

    def initial_state(self, batch: int) -> Past:
        """The inputs before the first, and c."""
        kernel, inputs = self.taps.shape
        return self.taps.new_zeros(batch, kernel - 1, inputs), self.taps.new_zeros(batch, self.outputs)

    def forward(self, x: Tensor, past: Past | None, line_position: Tensor | None = None) -> tuple[Tensor, Past]:
        (earlier, start), dtype = past or self.initial_state(x.shape[0]), product_dtype(x)
        padded = torch.cat([earlier.to(dtype), x.to(dtype)], dim=1)
        u = depthwise(padded, self.taps, line_position)
        value, *gate = self.value_and_gate(u).chunk(self.unit.halves, dim=-1)
        log_forget = self.forget(u)
        scale = (-(2 * log_forget).expm1()).clamp_min(1e-6).sqrt()  # the root's slope is infinite at 0
        resets = None if line_position is None else line_position == 0
        pooled = pool(split_heads(value, self.heads), scale, log_forget, split_heads(start, self.heads), resets)
        pooled = join_heads(pooled, self.outputs)
        return self.unit(pooled, *gate), (padded[:, x.shape[1] :], pooled[:, -1])


class ForgetGate(Dense):
    """log f (batch, time, heads), in full precision. At the start its heads remember for 1 to 55 tokens."""

    def __init__(self, inputs: int, heads: int) -> None:
        super().__init__(inputs, heads, gain=0.5)
        self.bias.data += torch.linspace(-2, 4, heads) if heads > 1 else 1

    def forward(self, x: Tensor) -> Tensor:
        return F.logsigmoid(super().forward(x).to(self.bias.dtype).clamp_min(LOWEST_LOGIT))
