"""A gate as a module, whether it is a row of the table or the user's own function."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gcnn_lm.errors import UserError
from gcnn_lm.gates import GATES, Activation, Gate
from gcnn_lm.plugins import import_plugin


class GatedUnit(nn.Module):
    """(..., halves × channels) to (..., channels). The diagnostics look inside any mixer that uses one."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.gate = name, find_gate(name)
        self.halves, self.gain = self.gate.halves, self.gate.gain

    def forward(self, *halves: Tensor) -> Tensor:
        """Takes the value and the gate apart, too."""
        return self.gate(*halves)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return GatedUnit, (self.name,)  # a lambda cannot be pickled


def find_gate(name: str) -> Gate:
    return GATES[name] if name in GATES else _measured(name, import_plugin("model.gate", name))


@functools.cache
def _measured(name: str, function: Callable[..., Tensor]) -> Gate:
    """A plug-in's activations are its function with the other argument held at 1, which is exact for a product."""
    halves = _count_arguments(name, function)
    with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
        x = torch.randn(halves, 4, 250, 100, generator=torch.Generator().manual_seed(0))
        try:
            shape = function(*x).shape
        except Exception as error:  # the user's function may raise anything
            raise UserError(f"model.gate '{name}' fails on tensors: {type(error).__name__}: {error}") from error
        if shape != x.shape[1:]:
            raise UserError(f"model.gate '{name}' must keep its input's shape, {[*x.shape[1:]]}, not give {[*shape]}.")
        gain = _unit_gain(function, x)
        if halves == 1:
            return Gate(_with_slope(name, function), None, gain)
        value = _with_slope(name, lambda a: function(a, torch.ones_like(a)))
        return Gate(value, _with_slope(name, lambda g: function(torch.ones_like(g), g)), gain, function)


def _count_arguments(name: str, function: Callable[..., Tensor]) -> int:
    wrong = f"model.gate '{name}' has the wrong signature: it must be a function f(a, g), or f(a) if it is ungated."
    if inspect.isclass(function) or not callable(function):
        raise UserError(wrong)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise UserError(f"{wrong} Wrap a built-in function in one of your own.") from None
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    if len(required) not in (1, 2) or any(parameter.kind > parameter.POSITIONAL_OR_KEYWORD for parameter in required):
        raise UserError(wrong)
    return len(required)


def _unit_gain(function: Callable[..., Tensor], x: Tensor) -> float:
    """The scale of normal inputs at which the output's RMS is 1. A bounded function takes tanh's."""
    gains = (hundredths / 100 for hundredths in range(25, 301))
    return next((gain for gain in gains if function(*(gain * x)).square().mean() >= 1), 5 / 3)


def _with_slope(name: str, apply: Callable[[Tensor], Tensor]) -> Activation:
    x = torch.linspace(-4, 4, 801).view(1, 1, -1).requires_grad_()
    if not (y := apply(x)).requires_grad:
        raise UserError(f"model.gate '{name}' passes no gradient to one of its arguments. Drop it if it is unused.")
    return Activation(apply, float(torch.autograd.grad(y.sum(), x)[0].abs().nan_to_num().max()))
