"""A residual block: norm, one or more mixers, a projection, and the join with its input."""

from torch import Tensor, nn

from gcnn_lm.config.model import LayerConfig, MixerSettings, ModelConfig
from gcnn_lm.model.dense import Dense
from gcnn_lm.model.kernels.dropout import Dropout
from gcnn_lm.model.kernels.norm import EPSILON, RmsNorm
from gcnn_lm.model.mixers import Past, build_mixer
from gcnn_lm.model.residual_gate import ResidualGate


def make_norm(config: ModelConfig, width: int, gain: float | None = None) -> nn.Module:
    """A norm learns a gain only if it is given one to start from: before a linear map a gain adds nothing."""
    if config.norm == "none":
        return nn.Identity()
    norm = RmsNorm(width, EPSILON, elementwise_affine=gain is not None)
    if gain is not None:
        nn.init.constant_(norm.weight, gain)
    return norm


class Block(nn.Module):
    def __init__(self, inputs: int, layers: list[LayerConfig], config: ModelConfig, window: int) -> None:
        super().__init__()
        self.residual, self.residual_scale = config.residual, config.residual_scale
        self.norm = make_norm(config, inputs)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList()
        width = inputs
        for layer in layers:
            self.layers.append(build_mixer(width, layer.channels, MixerSettings.of(config, layer, window)))
            width = layer.channels
        self.outputs = config.width if config.projection else width
        # A zero projection makes the block start as the identity. Any other join, or weight norm, needs a signal.
        gain = 0.0 if config.residual == "add" and not config.weight_norm else 1.0
        self.projection = Dense(width, self.outputs, gain, config.weight_norm) if config.projection else nn.Identity()
        resizes = inputs != self.outputs and config.residual != "none"
        self.skip = Dense(inputs, self.outputs, weight_norm=config.weight_norm) if resizes else nn.Identity()
        self.residual_gate = ResidualGate(self.outputs) if config.residual == "gated" else None

    def forward(self, x: Tensor, pasts: list[Past] | None, line_position: Tensor | None) -> tuple[Tensor, list[Past]]:
        lines = {} if line_position is None else {"line_position": line_position}
        branch, new_pasts = self.norm(x), []
        for index, mixer in enumerate(self.layers):
            branch, past = mixer(branch, pasts[index] if pasts else None, **lines)
            branch = self.dropout(branch)
            new_pasts.append(past)
        branch = self.projection(branch).to(x.dtype)  # the residual stream keeps full precision
        if self.residual == "none":
            return branch, new_pasts
        if self.residual_gate is not None:
            return self.residual_gate(branch, self.skip(x)), new_pasts
        total = self.skip(x) + branch
        return total if self.residual_scale == 1 else total * self.residual_scale, new_pasts
