"""Gated convolutional language models. Heavy libraries are imported only by the name that needs them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gcnn_lm.errors import Diverged, Stopped, TemporaryFailure, UserError

if TYPE_CHECKING:
    from pathlib import Path

    from gcnn_lm.config import Config
    from gcnn_lm.config.layers import Layer
    from gcnn_lm.config.settings import Precision
    from gcnn_lm.inference.trained import TrainedModel

_HEAVY = {
    "CorpusDataModule": "training.data_module",
    "LanguageModelModule": "training.module",
    "GatedUnit": "model.gated_unit",
    "GradientDiagnostics": "training.callbacks.diagnostics",
    "KeepBestModel": "training.callbacks.best_model",
    "SaveOnSignal": "training.callbacks.saving",
    "StopOnDivergence": "training.callbacks.divergence",
}
__all__ = ["Diverged", "Stopped", "TemporaryFailure", "UserError", "configure", "load", "train"]


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module 'gcnn_lm' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gcnn_lm.{_HEAVY[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_HEAVY]


def configure(*layers: Config | Layer, trust_code: bool = False) -> Config:
    """The settings of a run. Each argument is a preset's name, a YAML path, a mapping of settings or a `Config`."""
    from gcnn_lm.runs import settings

    return settings.configure(*layers, trust_code=trust_code)


def train(config: Config | Layer, *overrides: Layer, trust_code: bool = False) -> dict[str, Any]:
    """Trains, or continues, the run that `configure` describes. Returns its summary, with its folder under `out`."""
    from gcnn_lm.training.launch import launch

    return launch(configure(config, *overrides, trust_code=trust_code))


def load(
    path: str | Path,
    *,
    device: str = "auto",
    precision: Precision = "fp32",
    trust_code: bool = False,
    cache: int | None = None,
) -> TrainedModel:
    """Opens a run folder or a model folder. A model with a plug-in needs `trust_code`.

    `cache` is the size, in tokens, of a continuous cache that is blended into every prediction.
    """
    from gcnn_lm.inference.trained import TrainedModel

    return TrainedModel(path, device, precision, trust_code, cache)
