"""The linear map that the model is made of."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from gcnn_lm.model.kernels.products import linear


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
