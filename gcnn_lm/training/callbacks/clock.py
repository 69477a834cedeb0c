"""Counts the seconds of training, and ends the run with its budget."""

import time
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer

from gcnn_lm.training.callbacks import StepCallback, is_logged
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.ranks import gather


class TrainingClock(StepCallback, Timer):
    """A Timer that leaves out validation, diagnostics and saving, and goes on across restarts."""

    def __init__(self, most_seconds: float | None = None) -> None:
        Timer.__init__(self)
        self.most_seconds = most_seconds
        self.seconds = self.compile_seconds = 0.0
        self.compile_steps = 0  # the first after each start, if it is compiled
        self._is_first, self._since = True, 0.0

    def time_elapsed(self, stage: str = "train") -> float:
        return self.seconds

    def time_remaining(self, stage: str = "train") -> float | None:
        return None if self.most_seconds is None else self.most_seconds - self.seconds

    def speed_counts(self, steps: int) -> tuple[int, float]:
        """The steps and the seconds that say how fast training is."""
        return steps - self.compile_steps, self.seconds - self.compile_seconds

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._is_first = True
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        has_compiled = self._is_first and module.compiled is not None
        if module.device.type != "cpu" and (has_compiled or is_logged(trainer, module)):
            torch.accelerator.synchronize()  # the queued work belongs to this interval
        seconds = float(gather([time.perf_counter() - self._since])[0, 0])  # rank 0's clock decides
        self.seconds += seconds
        if has_compiled:
            self.compile_seconds, self.compile_steps = self.compile_seconds + seconds, self.compile_steps + 1
        self._is_first = False
        if module.budget_used() >= 1:
            trainer.should_stop = True  # which also has Lightning validate the last step

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("seconds", "compile_seconds", "compile_steps")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in self.state_dict()})


class RestartClock(StepCallback):
    """Comes after the other callbacks, so that their work is not counted."""

    def __init__(self, clock: TrainingClock) -> None:
        self.clock = clock

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self.clock.restart()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.clock.restart()
