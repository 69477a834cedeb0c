"""Typed settings, and the presets and flags that fill them in."""

from gcnn_lm.config.settings import (
    BlockConfig,
    Config,
    DataConfig,
    LayerConfig,
    LogConfig,
    ModelConfig,
    OptimConfig,
    TrainConfig,
)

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
