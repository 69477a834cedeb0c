"""A short convolution in fewer multiplications (Toom-Cook, as Lavin and Gray 2016 use it).

A tile of m outputs of a kernel of k takes m + k − 1 matrix products in place of m × k: 7 for 16 at kernel 4. The price
is rounding. It is too coarse for bf16, and it lets later inputs of a tile touch the last bits of earlier outputs, so
only training in full precision uses this.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5, -2.0)  # with infinity; more would cost too many digits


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


def convolve(padded: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """(batch, time + kernel − 1, inputs) and (outputs, kernel × inputs) to (batch, time, outputs)."""
    batch, length, inputs = padded.shape
    kernel = weight.shape[1] // inputs
    time, tile = length - kernel + 1, min(4, len(POINTS) + 2 - kernel)
    size = tile + kernel - 1
    to_inputs, to_weights, to_outputs = _transforms(tile, kernel, padded.dtype)

    padded = F.pad(padded, (0, 0, 0, -time % tile)) if time % tile else padded
    starts = torch.arange(batch)[:, None] * padded.shape[1] + torch.arange(0, time, tile)
    rows = torch.arange(size)[:, None] + starts.flatten()
    tiles = padded.flatten(0, 1).index_select(0, rows.flatten()).view(size, -1)
    x = (to_inputs @ tiles).view(size, -1, inputs)  # (size, tiles, inputs)
    w = (to_weights @ weight.view(-1, kernel, inputs).transpose(0, 1).flatten(1)).view(size, -1, inputs)
    y = (to_outputs @ (x @ w.mT).flatten(1)).view(tile, -1, len(weight))  # (tile, tiles, outputs)
    return (y.transpose(0, 1).reshape(batch, -1, len(weight)) + bias)[:, :time]
