"""Stops a run that has diverged, before it can replace a good model or checkpoint."""

import math
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from gcnn_lm.errors import Diverged
from gcnn_lm.training.callbacks import StepCallback, is_logged
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.ranks import gather

DIVERGED_LOSS = 5  # times the loss of guessing uniformly
SMALLEST_SCALE = 2.0**-10  # under fp16; the scaler halves it at each step that it skips


class StopOnDivergence(StepCallback):
    """Raises `Diverged`. It looks every `log.every` steps, after each validation and before each checkpoint."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None  # on the device, since the last look
        self._steps = 0

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        assert module.step_figures is not None
        self._sums = module.step_figures if self._sums is None else self._sums + module.step_figures
        self._steps += 1
        if is_logged(trainer, module):
            self._check_steps(trainer, module)
            self._sums, self._steps = None, 0

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            _require(pl_module, "validation loss", pl_module.valid_loss, _highest_loss(pl_module))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._check_steps(trainer, pl_module)
        weights = [weight.detach() for weight in pl_module.parameters()]
        _require(pl_module, "weight norm", float(torch.nn.utils.get_total_norm(weights)))

    def _check_steps(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._sums is not None:
            loss, norm, *_ = gather(self._sums.tolist()).mean(0)
            _require(module, "loss", loss / self._steps, _highest_loss(module))
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            _require(module, "gradient norm", math.inf if scaler and scaler.get_scale() < SMALLEST_SCALE else norm)


def _highest_loss(module: LanguageModelModule) -> float:
    return DIVERGED_LOSS * math.log(module.model.vocab_size)


def _require(module: LanguageModelModule, name: str, value: float, limit: float = math.inf) -> None:
    if not value < limit:
        raise Diverged(f"the run diverged: by step {module.steps_taken:,} its {name} was {value:.3g}.")
