"""The Lightning Trainer that the command builds."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from gcnn_lm.config import TrainConfig
from gcnn_lm.model.hardware import choose_precision, tf32
from gcnn_lm.training.ranks import Ranks, from_leader


class _Connected(LightningEnvironment):
    """The ranks exist already and each knows its device, so Lightning is told that each is a node of its own."""

    creates_processes_externally = True

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.ranks.rank

    def teardown(self) -> None:
        """The environment's variables are the launcher's."""


class _SharedDDP(DDPStrategy):
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """If rank 0 cannot write, every rank stops with its message."""
        from_leader(lambda: self.checkpoint_io.save_checkpoint(checkpoint, filepath))


@contextmanager
def trainer_for(config: TrainConfig, device: torch.device, ranks: Ranks, **options: Any) -> Iterator[Trainer]:
    plugins = [_Connected(ranks), *options.pop("plugins", [])]
    # The object, unlike the string "16-mixed", keeps to fp16 on a CPU.
    if (precision := choose_precision(config.precision, device)) == "fp16":
        plugins.append(MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type)))
    elif precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", device.type))
    several = _SharedDDP(parallel_devices=[device], gradient_as_bucket_view=True)
    with _without_lightnings_advice(), tf32(True, device):
        yield Trainer(
            accelerator=device.type,
            devices=1,
            num_nodes=ranks.total,
            strategy=several if ranks.total > 1 else SingleDeviceStrategy(device),
            plugins=plugins,
            accumulate_grad_batches=config.micro_batches(ranks.total),
            max_epochs=-1,
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            **options,
        )


@contextmanager
def _without_lightnings_advice() -> Iterator[None]:
    """It is about options of the Trainer, which the command's user cannot reach."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"pytorch_lightning|lightning_fabric")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
