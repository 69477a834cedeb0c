"""Checkpoints that Lightning lacks: on a signal, and by rank 0's clock without a wait for the device."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer

from gcnn_lm.errors import Stopped
from gcnn_lm.processes import on_stop_signal
from gcnn_lm.training.callbacks import StepCallback
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.ranks import gather

log = logging.getLogger(__name__)


class SaveOnSignal(StepCallback):
    """On SIGTERM, Ctrl-C or SIGUSR1 to any rank, saves a checkpoint after the step and raises `Stopped`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._signal = 0
        self._handlers = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # These replace Lightning's handlers, which save nothing and can deadlock by communicating from the handler.
        self._signal = 0
        self._handlers.enter_context(on_stop_signal(lambda number, _: setattr(self, "_signal", number)))

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if number := int(gather([self._signal]).max()):
            trainer.save_checkpoint(self.path, weights_only=False)
            log.info("saved step %s in %s, from which the run can go on", f"{module.steps_taken:,}", self.path)
            raise Stopped(number)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self.on_step_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._handlers.close()
        self.on_step_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._handlers.close()


class SaveEvery(StepCallback):
    """Every so many seconds, and at the end."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds, self._saved = path, seconds, time.monotonic()

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if gather([time.monotonic() - self._saved])[0, 0] >= self.seconds and not trainer.should_stop:
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self._saved = time.monotonic()
