"""Gives the loggers means over the steps since the last line, where `self.log` would give one step's figures."""

from typing import Any

import torch
from pytorch_lightning import Trainer

from gcnn_lm.inference.perplexity import perplexity
from gcnn_lm.training.callbacks import StepCallback, is_logged
from gcnn_lm.training.callbacks.clock import TrainingClock
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.ranks import from_leader, gather


class TrainingLog(StepCallback):
    def __init__(self, clock: TrainingClock) -> None:
        self.clock = clock
        self.sums = torch.zeros(4)  # of the module's step figures, on its device
        self.logged: list[Any] = [0, 0, 0.0]  # at the last line: the step, and the clock's speed counts
        self.clipped_steps = 0

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        pl_module.feeds_loggers = False

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        assert module.step_figures is not None
        self.sums = self.sums.to(module.device) + module.step_figures
        if is_logged(trainer, module):
            _log(trainer, module, self._figures(module))
            self.sums = torch.zeros_like(self.sums)

    def _figures(self, module: LanguageModelModule) -> dict[str, Any]:
        step, tokens_per_step = module.steps_taken, module.settings.train.tokens_per_step
        loss, norm, clipped, skipped = gather(self.sums.tolist()).mean(0).tolist()
        now = [step, *self.clock.speed_counts(step)]
        steps, timed_steps, seconds = (new - old for new, old in zip(now, self.logged, strict=True))
        self.logged, self.clipped_steps = now, self.clipped_steps + round(clipped)
        left = (
            min((module.budget_steps - step) * seconds / timed_steps, self.clock.time_remaining() or 1e9)
            if timed_steps
            else None
        )
        return {
            "tokens": step * tokens_per_step,
            "seconds": self.clock.seconds,
            "loss": loss / steps,
            "perplexity": perplexity(loss, steps),
            "lr": module.rate_used,
            "grad_norm": norm / (steps - skipped) if skipped < steps else None,
            "clipped_share": clipped / steps,
            **({"skipped_share": skipped / steps} if skipped else {}),
            "tokens_per_second": timed_steps * tokens_per_step / seconds if timed_steps else None,
            "budget_used": module.budget_used(),
            "seconds_left": left and max(0, left),
        }

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        loss, tokens = pl_module.valid_loss, pl_module.valid_tokens
        _log(trainer, pl_module, {"valid_loss": loss, "valid_perplexity": perplexity(loss), "valid_tokens": tokens})

    def state_dict(self) -> dict[str, Any]:
        """The sums are a mean over the ranks, so that any number of them can take it up."""
        sums = gather(self.sums.tolist()).mean(0).tolist()
        return {"sums": sums, "logged": self.logged, "clipped_steps": self.clipped_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sums = torch.tensor(state_dict["sums"])
        self.logged, self.clipped_steps = state_dict["logged"], state_dict["clipped_steps"]


def _log(trainer: Trainer, module: LanguageModelModule, figures: dict[str, Any]) -> None:
    from_leader(lambda: [logger.log_metrics(figures, module.steps_taken) for logger in trainer.loggers])
