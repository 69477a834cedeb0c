"""The LSTM that the gated convolution was made to replace."""

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from gcnn_lm.model.hardware import without_autocast
from gcnn_lm.model.mixers import Past


class Lstm(nn.Module):
    uses = ()
    compiles = False  # torch.compile does not trace nn.LSTM

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, outputs, batch_first=True)
        with torch.no_grad():
            self.lstm.get_parameter("bias_ih_l0")[outputs : 2 * outputs] += 1  # the forget gate starts open

    def initial_state(self, batch: int) -> Past:
        """The output and the cell."""
        zeros = self.lstm.get_parameter("bias_ih_l0").new_zeros(batch, self.lstm.hidden_size)
        return zeros, zeros

    def forward(self, x: Tensor, past: Past | None, line_position: Tensor | None = None) -> tuple[Tensor, Past]:
        past = past or self.initial_state(len(x))
        if line_position is not None and x.shape[1] > 1:
            return self._run_each_line(x, past, line_position == 0)
        return self._run(x, past if line_position is None else tuple(part * (line_position > 0) for part in past))

    def _run(self, x: Tensor | rnn.PackedSequence, past: Past) -> tuple[Tensor, Past]:
        # Under autocast the LSTM fails on many CPUs, and cuDNN's may take fp16, whose gradients underflow.
        with without_autocast(past[0].device):
            y, state = self.lstm(x, tuple(part[None].contiguous() for part in past))
        return y, tuple(part[0] for part in state)

    def _run_each_line(self, x: Tensor, past: Past, starts_line: Tensor) -> tuple[Tensor, Past]:
        """nn.LSTM cannot forget in mid-sequence, so each line, or part of one, becomes a sequence of its own."""
        batch, time, _ = x.shape
        starts = starts_line.clone()
        starts[:, 0] = True
        piece = starts.flatten().cumsum(0).view(batch, time) - 1  # the sequence that each position belongs to
        lengths = piece.flatten().bincount()
        step = torch.arange(batch * time, device=x.device).view(batch, time) - (lengths.cumsum(0) - lengths)[piece]
        padded = x.new_zeros(len(lengths), int(lengths.max()), x.shape[-1]).index_put((piece, step), x)
        zeros = past[0].new_zeros(len(lengths), self.lstm.hidden_size)
        pasts = tuple(zeros.index_put((piece[:, 0],), part * ~starts_line[:, :1]) for part in past)
        y, pasts = self._run(rnn.pack_padded_sequence(padded, lengths.cpu(), True, enforce_sorted=False), pasts)
        assert isinstance(y, rnn.PackedSequence)
        return rnn.pad_packed_sequence(y, batch_first=True)[0][piece, step], tuple(p[piece[:, -1]] for p in pasts)
