"""Typed settings, and the presets and flags that fill them in."""

from gcnn_lm.config.model import BlockConfig, LayerConfig, ModelConfig
from gcnn_lm.config.settings import Config, DataConfig, LogConfig, OptimConfig, TrainConfig

__all__ = [
    "BlockConfig",
    "Config",
    "DataConfig",
    "LayerConfig",
    "LogConfig",
    "ModelConfig",
    "OptimConfig",
    "TrainConfig",
]
