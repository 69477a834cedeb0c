"""What mixes positions: a gated causal convolution, or the LSTM that it replaces.

A layer maps `(x, past, line_position)` to `(y, past)`. `past` is all that it needs from earlier calls, with the batch
first. `line_position` (batch, time) counts the tokens since the line began; it is given where context ends with a line.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrizations, rnn

from gcnn_lm.config import LayerConfig
from gcnn_lm.gates import Gate
from gcnn_lm.model import winograd
from gcnn_lm.model.hardware import product_dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear. For a single row, as in generation, the CPU would use one thread; a batched product uses them all."""
    if torch.compiler.is_compiling() or x.numel() != x.shape[-1] or not x.is_cpu:
        return F.linear(x, weight, bias)
    parts = math.gcd(len(weight), torch.get_num_threads())
    row, weights = x.reshape(1, 1, -1).expand(parts, 1, -1), weight.view(parts, -1, weight.shape[1])
    return torch.baddbmm(bias.view(parts, 1, -1), row, weights.mT).view(*x.shape[:-1], -1)


class Dense(nn.Module):
    """A linear map whose output starts at `gain` times the scale of its input."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, weight_norm: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=gain / inputs**0.5))
        self.bias = nn.Parameter(torch.zeros(outputs))
        if weight_norm:  # last, because it would ignore a later initialisation
            parametrizations.weight_norm(self)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class CausalConvolution(Dense):
    """One matrix product over the kernel's taps, laid side by side. The weight is (outputs, kernel × inputs)."""

    def __init__(self, inputs: int, outputs: int, kernel: int, dilation: int, gain: float, weight_norm: bool) -> None:
        super().__init__(kernel * inputs, outputs, gain, weight_norm)
        self.dilation, self.reach = dilation, (kernel - 1) * dilation
        self.lags = range(self.reach, -1, -dilation)

    def forward(  # type: ignore[override]
        self, x: Tensor, past: Tensor | None = None, line_position: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        batch, time, channels = x.shape
        x = x.to(product_dtype(x))  # before it is copied for each tap
        if self.reach == 0:
            return super().forward(x), x[:, :0]
        padded = torch.cat([x.new_zeros(batch, self.reach, channels) if past is None else past, x], dim=1)
        if self.training and line_position is None and winograd.pays(x, len(self.lags), self.dilation):
            return winograd.convolve(padded, lambda: self.weight, self.bias, self.dilation), padded[:, time:]
        if time == 1 and line_position is None:  # the taps already lie in order
            return super().forward(padded[:, :: self.dilation].reshape(batch, 1, -1)), padded[:, 1:]
        taps = [padded[:, self.reach - lag :][:, :time] for lag in self.lags]
        if line_position is not None:
            taps = [tap * (line_position >= lag)[..., None] for tap, lag in zip(taps, self.lags, strict=True)]
        return super().forward(torch.cat(taps, dim=-1)), padded[:, time:]


class GatedConvolution(nn.Module):
    """Equation 1 of Dauphin et al., h(X) = (X * W + b) ⊗ σ(X * V + c), for any gate. One convolution holds W and V."""

    def __init__(self, inputs: int, layer: LayerConfig, gate: Gate, weight_norm: bool) -> None:
        super().__init__()
        self.gate = gate
        outputs = gate.halves * layer.channels
        self.convolution = CausalConvolution(inputs, outputs, layer.kernel, layer.dilation, gate.gain, weight_norm)

    def forward(self, x: Tensor, past: Tensor | None, line_position: Tensor | None) -> tuple[Tensor, Tensor]:
        value_and_gate, past = self.convolution(x, past, line_position)
        return self.gate(value_and_gate), past

    def matrices(self) -> list[Tensor]:
        return [self.convolution.weight]


class Recurrence(nn.Module):
    """One LSTM layer. Its past is (batch, 2, units): the output and the cell."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        with torch.no_grad():
            self.lstm.get_parameter("bias_ih_l0")[units : 2 * units] += 1  # the forget gate starts open

    def forward(self, x: Tensor, past: Tensor | None, line_position: Tensor | None) -> tuple[Tensor, Tensor]:
        past = x.new_zeros(len(x), 2, self.lstm.hidden_size) if past is None else past
        return self._run(x, past) if line_position is None else self._run_each_line(x, past, line_position == 0)

    def _run(self, x: Tensor | rnn.PackedSequence, past: Tensor) -> tuple[Tensor, Tensor]:
        # Under autocast the LSTM fails on many CPUs, and cuDNN's may take fp16, whose gradients underflow.
        with torch.autocast(past.device.type, enabled=False):
            y, (output, cell) = self.lstm(x, (past[None, :, 0].contiguous(), past[None, :, 1].contiguous()))
        return y, torch.stack([output[0], cell[0]], dim=1).to(past.dtype)

    def _run_each_line(self, x: Tensor, past: Tensor, starts_line: Tensor) -> tuple[Tensor, Tensor]:
        """nn.LSTM cannot forget in mid-sequence, so each line, or part of one, becomes a sequence of its own."""
        batch, time, _ = x.shape
        starts = starts_line.clone()
        starts[:, 0] = True
        piece = starts.flatten().cumsum(0).view(batch, time) - 1  # the sequence that each position belongs to
        lengths = piece.flatten().bincount()
        step = torch.arange(batch * time, device=x.device).view(batch, time) - (lengths.cumsum(0) - lengths)[piece]
        padded = x.new_zeros(len(lengths), int(lengths.max()), x.shape[-1]).index_put((piece, step), x)
        carried = past * ~starts_line[:, :1, None]
        pasts = past.new_zeros(len(lengths), *past.shape[1:]).index_put((piece[:, 0],), carried)
        y, pasts = self._run(rnn.pack_padded_sequence(padded, lengths.cpu(), True, enforce_sorted=False), pasts)
        assert isinstance(y, rnn.PackedSequence)
        return rnn.pad_packed_sequence(y, batch_first=True)[0][piece, step], pasts[piece[:, -1]]

    def matrices(self) -> list[Tensor]:
        return [parameter for parameter in self.lstm.parameters() if parameter.ndim == 2]
