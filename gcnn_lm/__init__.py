"""Gated convolutional language models. Heavy libraries are imported only by the function that needs them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gcnn_lm.errors import Diverged, Stopped, UserError

if TYPE_CHECKING:
    from pathlib import Path

    from gcnn_lm.config import Config
    from gcnn_lm.config.layers import Layer
    from gcnn_lm.config.settings import Precision
    from gcnn_lm.inference.trained import TrainedModel

__all__ = ["Diverged", "Stopped", "UserError", "load", "train"]


def load(path: str | Path, *, device: str = "auto", precision: Precision = "fp32") -> TrainedModel:
    """Opens a run folder, or the model folder in it. `device` is auto, cpu or cuda."""
    from gcnn_lm.inference.trained import TrainedModel

    return TrainedModel(path, device, precision)


def train(config: Config | Layer, *overrides: Layer) -> dict[str, Any]:
    """Trains, or continues, a run. Returns its summary, with the run folder under `out`.

    Each argument is a preset's name, a YAML path or a mapping of settings; the first may also be a `Config`.
    """
    from gcnn_lm.config import Config
    from gcnn_lm.config.layers import load_config
    from gcnn_lm.training.launch import launch

    return launch(load_config(*overrides, base=config if isinstance(config, Config) else load_config(config)))
