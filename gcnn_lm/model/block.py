"""A residual block: norm, one or more layers, a projection, and the join with its input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcnn_lm.config import LayerConfig, ModelConfig
from gcnn_lm.gates import GATES
from gcnn_lm.model.layers import Dense, GatedConvolution, Recurrence
from gcnn_lm.model.norm import make_norm
from gcnn_lm.model.residual_gate import ResidualGate


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if x.device.type != "cpu" or torch.compiler.is_compiling():
            return F.dropout(x, self.p)
        # The CPU draws random numbers one at a time, so each 64-bit draw is made to decide four elements.
        draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        uniform = draws.view(torch.int16)[: x.numel()].view(x.shape)
        return (x * uniform.ge_(int(self.p * 2**16) - 2**15).to(x.dtype)).mul_(1 / (1 - self.p))


class Block(nn.Module):
    def __init__(self, inputs: int, layers: list[LayerConfig], config: ModelConfig) -> None:
        super().__init__()
        self.residual, self.residual_scale = config.residual, config.residual_scale
        self.norm = make_norm(config, inputs)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList()
        width = inputs
        for layer in layers:
            if config.kind == "lstm":
                self.layers.append(Recurrence(width, layer.channels))
            else:
                self.layers.append(GatedConvolution(width, layer, GATES[config.gate], config.weight_norm))
            width = layer.channels
        self.outputs = config.width if config.projection else width
        # A zero projection makes the block start as the identity. Any other join, or weight norm, needs a signal.
        gain = 0.0 if config.residual == "add" and not config.weight_norm else 1.0
        self.projection = Dense(width, self.outputs, gain, config.weight_norm) if config.projection else nn.Identity()
        resizes = inputs != self.outputs and config.residual != "none"
        self.skip = Dense(inputs, self.outputs, weight_norm=config.weight_norm) if resizes else nn.Identity()
        self.residual_gate = ResidualGate(self.outputs) if config.residual == "gated" else None

    def forward(
        self, x: Tensor, pasts: list[Tensor] | None, line_position: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        branch, new_pasts = self.norm(x), []
        for index, layer in enumerate(self.layers):
            branch, past = layer(branch, pasts[index] if pasts else None, line_position)
            branch = self.dropout(branch)
            new_pasts.append(past)
        branch = self.projection(branch).to(x.dtype)  # the residual stream keeps full precision
        if self.residual == "none":
            return branch, new_pasts
        if self.residual_gate is not None:
            return self.residual_gate(branch, self.skip(x)), new_pasts
        total = self.skip(x) + branch
        return total if self.residual_scale == 1 else total * self.residual_scale, new_pasts
