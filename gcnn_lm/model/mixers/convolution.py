"""The gated causal convolution of Dauphin et al. 2017."""

import torch
from torch import Tensor, nn

from gcnn_lm.config.model import MixerSettings
from gcnn_lm.model.dense import Dense
from gcnn_lm.model.gated_unit import GatedUnit
from gcnn_lm.model.hardware import product_dtype
from gcnn_lm.model.kernels.products import convolve
from gcnn_lm.model.mixers import Past


class GatedConvolution(nn.Module):
    """Their equation 1, h(X) = (X * W + b) ⊗ σ(X * V + c), for any gate. One convolution holds W and V."""

    def __init__(self, inputs: int, outputs: int, settings: MixerSettings) -> None:
        super().__init__()
        self.unit = GatedUnit(settings.gate)
        self.convolution = CausalConvolution(
            inputs, self.unit.halves * outputs, settings.kernel, settings.dilation, self.unit.gain, settings.weight_norm
        )
        self.inputs, self.reach = inputs, self.convolution.reach

    def initial_state(self, batch: int) -> Past:
        """The inputs before the first are zeros."""
        return (self.convolution.bias.new_zeros(batch, self.reach, self.inputs),)

    def forward(self, x: Tensor, past: Past | None, line_position: Tensor | None = None) -> tuple[Tensor, Past]:
        (earlier,), dtype = past or self.initial_state(x.shape[0]), product_dtype(x)
        padded = torch.cat([earlier.to(dtype), x.to(dtype)], dim=1)  # cast before it is copied for each tap
        value_and_gate = self.convolution(padded, line_position)
        return self.unit(value_and_gate), (padded[:, x.shape[1] :],)


class CausalConvolution(Dense):
    """One linear map of the kernel's taps, laid side by side: the weight is (outputs, kernel × inputs)."""

    def __init__(self, inputs: int, outputs: int, kernel: int, dilation: int, gain: float, weight_norm: bool) -> None:
        super().__init__(kernel * inputs, outputs, gain, weight_norm)
        self.dilation, self.reach = dilation, (kernel - 1) * dilation

    def forward(self, padded: Tensor, line_position: Tensor | None = None) -> Tensor:
        """(batch, reach + time, inputs) to (batch, time, outputs)."""
        return convolve(padded, self, line_position)
