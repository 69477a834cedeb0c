"""A short convolution in fewer multiplications (Toom-Cook, as Lavin and Gray 2016 use it).

A tile of m outputs of a kernel of k takes m + k − 1 matrix products in place of m × k: 7 for 16 at kernel 4. The price
is rounding. It is too coarse for bf16, and it lets later inputs of a tile touch the last bits of earlier outputs, so
only training in full precision uses this.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5, -2.0)  # with infinity; more would cost too many digits
OUTPUTS_AT_ONCE = 384  # so that their gradient stays in the cache until it is transformed


def pays(x: Tensor, kernel: int) -> bool:
    """Whether the products that are saved outweigh the transforms."""
    batch, time, channels = x.shape
    suits = x.device.type == "cpu" and x.dtype != torch.bfloat16 and not torch.compiler.is_compiling()
    return suits and 3 <= kernel <= 6 and channels >= 64 and batch * time >= 512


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
    """(size, tiles, inputs) and (outputs, kernel, inputs) to (size, tiles, outputs).

    The transformed weights are larger than the weights, so they are found again for the gradient instead of kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, to_weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, to_weights)
        return x @ _transform(to_weights, weight).permute(1, 2, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, to_weights = ctx.saved_tensors
        weight_grad = torch.empty_like(weight)
        for part, out in zip(grad.split(OUTPUTS_AT_ONCE, 2), weight_grad.split(OUTPUTS_AT_ONCE), strict=True):
            _transform(to_weights.T, (part.mT @ x).transpose(0, 1), out)
        return grad @ _transform(to_weights, weight).transpose(0, 1), weight_grad, None


def convolve(padded: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """(batch, reach + time, inputs) and (outputs, kernel × inputs) to (batch, time, outputs)."""
    batch, length, inputs = padded.shape
    kernel = weight.shape[1] // inputs
    time, tile = length - (kernel - 1) * dilation, min(4, len(POINTS) + 2 - kernel)
    size, span = tile + kernel - 1, tile * dilation  # a span holds `dilation` interleaved tiles
    to_inputs, to_weights, to_outputs = _transforms(tile, kernel, padded.dtype)

    padded = F.pad(padded, (0, 0, 0, -time % span)) if time % span else padded
    starts = torch.arange(batch)[:, None] * padded.shape[1] + torch.arange(0, time, span)
    rows = (starts[..., None] + torch.arange(dilation))[..., None] + torch.arange(size) * dilation
    x = _transform(to_inputs, padded.flatten(0, 1).index_select(0, rows.flatten()).view(-1, size, inputs))
    products = _Products.apply(x.transpose(0, 1), weight.view(-1, kernel, inputs), to_weights).transpose(0, 1)
    y = torch.baddbmm(bias, to_outputs.expand(len(x), -1, -1), products)  # (tiles, tile, outputs)
    y = y.view(-1, dilation, tile, len(weight)).transpose(1, 2).reshape(batch, -1, len(weight))
    return y[:, :time] if time % span else y
