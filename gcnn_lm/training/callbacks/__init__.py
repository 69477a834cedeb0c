"""What happens between steps, one duty to a file. Every rank must take the same decisions at the same steps."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from gcnn_lm.training.module import LanguageModelModule


class StepCallback(Callback):
    """Lightning's hook is for the end of each batch. Under accumulation, only some of those end a step."""

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if pl_module.step_figures is not None:
            self.on_step_end(trainer, pl_module)


def is_last_step(trainer: Trainer, module: LanguageModelModule) -> bool:
    return trainer.should_stop or module.steps_taken >= module.budget_steps


def is_diagnosed(trainer: Trainer, module: LanguageModelModule) -> bool:
    step, settings = module.steps_taken, module.settings
    ends_warm_up = step == max(1, settings.optim.warmup_steps)
    return ends_warm_up or step % settings.log.diagnostics_every == 0 or is_last_step(trainer, module)


def is_logged(trainer: Trainer, module: LanguageModelModule) -> bool:
    """At these steps figures are read from the device, and so it is waited for."""
    intervals = (module.settings.log.every, module.settings.train.valid_every)
    return any(module.steps_taken % interval == 0 for interval in intervals) or is_diagnosed(trainer, module)
