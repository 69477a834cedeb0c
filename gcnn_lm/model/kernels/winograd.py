"""A short convolution in fewer multiplications (Toom-Cook, as Lavin and Gray 2016 use it).

A tile of m outputs of a kernel of k takes m + k − 1 matrix products in place of m × k: 7 for 16 at kernel 4. The price
is rounding. It is too coarse for bf16, and it lets later inputs of a tile touch the last bits of earlier outputs, so
only training in full precision uses this.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5, -2.0)  # with infinity; more would cost too many digits
OUTPUTS_AT_ONCE = 512  # so that their transformed weights stay in the cache


def pays(x: Tensor, kernel: int, dilation: int) -> bool:
    """Whether the products that are saved outweigh the transforms and the padding."""
    batch, time, channels = x.shape
    suits = x.device.type == "cpu" and x.dtype != torch.bfloat16 and not torch.compiler.is_compiling()
    return suits and 3 <= kernel <= 6 and channels >= 64 and batch * time >= 512 and time >= 8 * dilation


@functools.cache
def _transforms(outputs: int, kernel: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For the inputs, the weights and the outputs: evaluate at the points, multiply, interpolate, all transposed."""
    size = outputs + kernel - 1
    points = torch.tensor(POINTS[: size - 1], dtype=torch.float64)

    def powers(count: int) -> Tensor:
        at_infinity = torch.eye(count, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(count), at_infinity])

    return powers(size).inverse().T.to(dtype), powers(kernel).to(dtype), powers(outputs).T.to(dtype)


def _transform(matrix: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Mixes the middle axis of (rows, places, channels). A batched product reads any such view without a copy."""
    return torch.bmm(matrix.expand(len(x), -1, -1), x, out=out)


class _Products(torch.autograd.Function):
    """(size, tiles, inputs) and (outputs, kernel × inputs) to (size, tiles, outputs).

    The backward pass asks for the weight and transforms it again: keeping either would take a second model's memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, get_weight: Callable[[], Tensor], to_weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, to_weights)
        ctx.get_weight, y = get_weight, x.new_empty(*x.shape[:2], len(weight))
        for taps, out in zip(_parts(weight, x), y.split(OUTPUTS_AT_ONCE, 2), strict=True):
            torch.bmm(x, _transform(to_weights, taps).permute(1, 2, 0), out=out)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, to_weights), weight = ctx.saved_tensors, ctx.get_weight()
        x_grad, weight_grad = x.new_zeros(x.shape), torch.empty_like(weight)
        parts = zip(grad.split(OUTPUTS_AT_ONCE, 2), _parts(weight, x), _parts(weight_grad, x), strict=True)
        for part, taps, taps_grad in parts:
            x_grad.baddbmm_(part, _transform(to_weights, taps).transpose(0, 1))
            _transform(to_weights.T, (part.mT @ x).transpose(0, 1), out=taps_grad)
        return x_grad, weight_grad, None, None


def _parts(weight: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return weight.view(len(weight), -1, x.shape[-1]).split(OUTPUTS_AT_ONCE)  # each (outputs, kernel, inputs)


def convolve(padded: Tensor, get_weight: Callable[[], Tensor], bias: Tensor, dilation: int) -> Tensor:
    """(batch, reach + time, inputs) and (outputs, kernel × inputs) to (batch, time, outputs)."""
    (batch, length, inputs), weight = padded.shape, get_weight()
    kernel = weight.shape[1] // inputs
    time, tile = length - (kernel - 1) * dilation, min(4, len(POINTS) + 2 - kernel)
    size, span = tile + kernel - 1, tile * dilation  # a span holds `dilation` interleaved tiles
    to_inputs, to_weights, to_outputs = _transforms(tile, kernel, padded.dtype)

    padded = F.pad(padded, (0, 0, 0, -time % span)) if time % span else padded
    starts = torch.arange(batch)[:, None] * padded.shape[1] + torch.arange(0, time, span)
    rows = (starts[..., None] + torch.arange(dilation))[..., None] + torch.arange(size) * dilation
    x = _transform(to_inputs, padded.flatten(0, 1).index_select(0, rows.flatten()).view(-1, size, inputs))
    products = _Products.apply(x.transpose(0, 1), weight, get_weight, to_weights).transpose(0, 1)
    y = torch.baddbmm(bias, to_outputs.expand(len(x), -1, -1), products)  # (tiles, tile, outputs)
    y = y.view(-1, dilation, tile, len(weight)).transpose(1, 2).reshape(batch, -1, len(weight))
    return y[:, :time] if time % span else y
