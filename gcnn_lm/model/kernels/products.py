"""F.linear and a causal F.conv1d, as the matrix products that run fastest."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gcnn_lm.model.kernels import winograd
from gcnn_lm.model.lines import within_line


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For a single row, as in generation, the CPU would use one thread; a batched product uses them all."""
    if torch.compiler.is_compiling() or x.numel() != x.shape[-1] or not x.is_cpu:
        return F.linear(x, weight, bias)
    parts = math.gcd(len(weight), torch.get_num_threads())
    row, weights = x.reshape(1, 1, -1).expand(parts, 1, -1), weight.view(parts, -1, weight.shape[1])
    return torch.baddbmm(bias.view(parts, 1, -1), row, weights.mT).view(*x.shape[:-1], -1)


def convolve(padded: Tensor, layer: Any, line_position: Tensor | None) -> Tensor:
    """(batch, reach + time, inputs) to (batch, time, outputs), with the weights and shape of a CausalConvolution."""
    reach, dilation = layer.reach, layer.dilation
    time, lags = padded.shape[1] - reach, range(reach, -1, -dilation)
    if line_position is None and layer.training and winograd.pays(padded[:, reach:], len(lags), dilation):
        return winograd.convolve(padded, lambda: layer.weight, layer.bias, dilation)
    if line_position is None and time == 1:  # the taps already lie in order
        return linear(padded[:, ::dilation].flatten(1)[:, None], layer.weight, layer.bias)
    taps = [padded[:, reach - lag :][:, :time] for lag in lags]
    if line_position is not None:
        taps = [tap * within_line(lag, line_position) for tap, lag in zip(taps, lags, strict=True)]
    return linear(torch.cat(taps, dim=-1) if reach else taps[0], layer.weight, layer.bias)
