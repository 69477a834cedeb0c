"""What mixes the positions in a block. Built-in mixers and plug-ins meet one contract:

    Class(inputs, outputs[, settings])
    forward(x, past[, line_position]) -> (y, past)

`x` is (batch, time, inputs). `past` is None at the start, then a tuple of tensors with the batch first. A mixer may
also say how far back it sees (`reach`), which settings it heeds (`uses`), and that it `compiles` badly.
"""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from gcnn_lm.config.model import MixerSettings
from gcnn_lm.errors import UserError
from gcnn_lm.plugins import MIXERS, import_plugin

Past = tuple[Tensor, ...]

MIXER_SETTINGS = ("gate", "kernel", "dilations", "blocks", "weight_norm")  # that a mixer may have no use for


def find_mixer(kind: str) -> Any:
    mixer = import_plugin("model.kind", MIXERS.get(kind, kind))
    if not (inspect.isclass(mixer) and issubclass(mixer, nn.Module)):
        raise UserError(f"model.kind '{kind}' must be a subclass of torch.nn.Module.")
    return mixer


def takes(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def build_mixer(inputs: int, outputs: int, settings: MixerSettings) -> nn.Module:
    mixer = find_mixer(settings.kind)
    return mixer(inputs, outputs, settings=settings) if takes(mixer, "settings") else mixer(inputs, outputs)


def settings_used(kind: str) -> tuple[str, ...]:
    mixer = find_mixer(kind)
    return getattr(mixer, "uses", MIXER_SETTINGS if takes(mixer, "settings") else ("weight_norm",))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(..., channels) to (..., heads, each one's channels). Zeros fill the last head, so that any width works."""
    spare = -x.shape[-1] % heads
    return (F.pad(x, (0, spare)) if spare else x).unflatten(-1, (heads, -1))


def join_heads(x: Tensor, channels: int) -> Tensor:
    joined = x.flatten(-2)
    return joined if joined.shape[-1] == channels else joined[..., :channels]
