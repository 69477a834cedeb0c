"""The gates. A unit computes `value(a) * gate(g)` from the two halves of one convolution, or `value(a)` if ungated.

Reading this table does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    full_slope: float = 1.0  # the slope against which saturation is judged


def _functional() -> Any:
    from torch.nn import functional

    return functional


IDENTITY = Activation(lambda x: x)
SIGMOID = Activation(lambda x: x.sigmoid(), full_slope=0.25)
TANH = Activation(lambda x: x.tanh())
RELU = Activation(lambda x: x.relu())
# On a CPU, the gradient of these two is several times slower on half of a tensor than on a copy of that half.
GELU = Activation(lambda x: _functional().gelu(x.contiguous()))
SILU = Activation(lambda x: _functional().silu(x.contiguous()))


class Gate(NamedTuple):
    value: Activation
    gate: Activation | None
    gain: float  # of the initial weights: unit-variance input gives unit RMS output; tanh cannot, and takes 5/3
    function: Callable[..., Tensor] | None = None  # a plug-in's, which need not be a product

    @property
    def halves(self) -> int:
        """Convolution outputs for each output of the unit."""
        return 1 if self.gate is None else 2

    def __call__(self, *halves: Tensor) -> Tensor:
        """The value and the gate, apart or side by side in one tensor."""
        if self.gate is None:
            return self.value.apply(*halves)
        a, g = halves if len(halves) == 2 else halves[0].chunk(2, dim=-1)
        return self.function(a, g) if self.function else self.value.apply(a) * self.gate.apply(g)


GATES = {
    "glu": Gate(IDENTITY, SIGMOID, gain=1.73),
    "gtu": Gate(TANH, SIGMOID, gain=5 / 3),
    "tanh": Gate(TANH, None, gain=5 / 3),
    "relu": Gate(RELU, None, gain=2**0.5),
    "bilinear": Gate(IDENTITY, IDENTITY, gain=1.0),
    "linear": Gate(IDENTITY, None, gain=1.0),
    "reglu": Gate(IDENTITY, RELU, gain=2**0.25),
    "geglu": Gate(IDENTITY, GELU, gain=1.22),
    "swiglu": Gate(IDENTITY, SILU, gain=1.27),
}
