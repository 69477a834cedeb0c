"""One gated depthwise convolution that carries the recent embeddings past the stack, straight to the head.

If they are the head's own, it makes recent tokens and their like more probable, which short kernels do not reach.
"""

import torch
from torch import Tensor, nn

from gcnn_lm.model.dense import Dense
from gcnn_lm.model.lines import within_line

FADE = 4  # e-foldings of the taps over the kernel
TILE = 256  # outputs for each product; its cost for each token grows with this


class LongKernel(nn.Module):
    """y[t] = σ(u · h[t]) gain ⊗ Σ tap[lag] σ(v · e[t − lag]) e[t − lag], for embeddings e and the stack's output h."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.input_gate, self.output_gate = Dense(inputs, 1, gain=0.0), Dense(outputs, 1, gain=0.0)
        self.resize = nn.Identity() if inputs == outputs else Dense(inputs, outputs)
        self.gain = nn.Parameter(torch.ones(outputs))

    def initial_state(self, batch: int) -> Tensor:
        return self.gain.new_zeros(batch, self.kernel - 1, self.input_gate.weight.shape[1])

    def forward(
        self, embedded: Tensor, hidden: Tensor, past: Tensor | None, line_position: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`past` holds the gated embeddings so far, at most kernel − 1 of them."""
        x = embedded * self.input_gate(embedded).sigmoid()
        x = x if past is None else torch.cat([past, x], dim=1)
        earlier, tiles = x.shape[1] - embedded.shape[1], []
        for start in range(earlier, x.shape[1], TILE):
            first, stop = max(0, start - self.kernel + 1), min(start + TILE, x.shape[1])
            lags = torch.arange(start, stop, device=x.device)[:, None] - torch.arange(first, stop, device=x.device)
            band = self._taps(lags.to(x.dtype))  # (outputs, inputs) in time: one product does every channel
            if line_position is not None:
                band = band * within_line(lags, line_position[:, start - earlier : stop - earlier])
            tiles.append(torch.bmm(band.expand(x.shape[0], -1, -1), x[:, first:stop]))
        y = self.resize(torch.cat(tiles, dim=1)) * self.gain * self.output_gate(hidden).sigmoid()
        return y, x[:, max(0, x.shape[1] - self.kernel + 1) :]

    def _taps(self, lags: Tensor) -> Tensor:
        """Their squares sum to about a half, whatever the kernel."""
        rate = FADE / self.kernel
        return torch.where((lags >= 0) & (lags < self.kernel), rate**0.5 * (-rate * lags.abs()).exp(), 0)
