"""What happens between steps: logging, diagnostics, validation, checkpoints and stopping.

Every decision follows from values that all ranks share, so they always enter the same collective call.
"""

import logging
import math
import time
from contextlib import ExitStack
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from gcnn_lm.corpus.prepared import Split
from gcnn_lm.errors import Diverged, Stopped
from gcnn_lm.inference.diagnostics import diagnose, fixed_sample
from gcnn_lm.inference.perplexity import perplexity
from gcnn_lm.processes import on_stop_signal
from gcnn_lm.training.checkpoint import save_checkpoint
from gcnn_lm.training.loggers import Logger, Row, append_metrics
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.optimiser import rate_factor
from gcnn_lm.training.ranks import Ranks
from gcnn_lm.training.run_folder import RunFolder
from gcnn_lm.training.validation import Interrupted, Validator

log = logging.getLogger(__name__)

DIVERGED_LOSS = 5  # times the loss of guessing uniformly


class Supervisor(Callback):
    def __init__(
        self, module: LanguageModelModule, folder: RunFolder, valid: Split, ranks: Ranks, loggers: list[Logger]
    ) -> None:
        self.module, self.folder, self.ranks, self.loggers = module, folder, ranks, loggers
        self.config, self.progress = module.config, module.progress
        self.tokens_per_step = self.config.train.batch_size * self.config.train.window
        self.validator = Validator(valid, self.config.train.valid_tokens, folder.model, ranks, lambda: self.signal > 0)
        self.sample = fixed_sample(valid.stream, self.config.train.window)
        self.signal = 0
        self.signal_handlers = ExitStack()
        self.clock = self.checkpoint_time = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # These replace Lightning's handlers, which save nothing and can deadlock by communicating from the handler.
        self.signal_handlers.enter_context(on_stop_signal(lambda number, _: setattr(self, "signal", number)))
        self._between_steps(trainer)  # a stop may have cut the last step's validation short

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.module.device.type == "cuda" and any(self._duties()):
            torch.cuda.synchronize()  # the tally is about to be read; the queued work belongs to this interval
        self.progress.seconds += time.monotonic() - self.clock
        self._between_steps(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signal_handlers.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.signal_handlers.close()

    def _between_steps(self, trainer: Trainer) -> None:
        signal, checkpoint_is_due = self._agree()
        finished = self.module.budget_used >= 1
        try:
            if not signal:
                self._report()
                if finished:
                    self._finish()
        except Interrupted:
            signal, _ = self._agree()
        if signal:
            self._checkpoint("stopped")
            log.info(
                "saved step %s in %s; the same command continues from it",
                f"{self.progress.step:,}",
                self.folder.checkpoint,
            )
            raise Stopped(signal)
        if checkpoint_is_due and not finished:
            self._checkpoint("running")
        trainer.should_stop = finished
        self.clock = time.monotonic()

    def _agree(self) -> tuple[int, bool]:
        """Any rank's signal stops all of them; rank 0's clock decides."""
        is_due = time.monotonic() - self.checkpoint_time >= self.config.train.checkpoint_seconds
        table = self.ranks.gather([self.signal, is_due, self.progress.seconds]).tolist()
        _, is_due, self.progress.seconds = table[0]
        return int(max(row[0] for row in table)), is_due and self.progress.step > 0

    def _duties(self) -> tuple[bool, bool, bool]:
        """Whether this step is to be logged, validated and diagnosed."""
        step, config, is_last = self.progress.step, self.config, self.module.budget_used >= 1
        validates = is_last or step % config.train.valid_every == 0
        diagnoses = is_last or step % config.log.diagnostics_every == 0 or step == max(1, config.optim.warmup_steps)
        return validates or diagnoses or step % config.log.every == 0, validates, diagnoses

    def _report(self) -> None:
        progress, (logs, validates, diagnoses) = self.progress, self._duties()
        if logs and progress.logged_step < progress.step:
            loss, norm, clipped = self._healthy_tally()
            row = self._training_figures(loss, norm, clipped)
            if validates:
                valid_loss = self.validator.loss(self.module.model, self.validator.prefix)
                self._require_health(valid_loss, "validation loss")
                self.validator.keep_if_best(self.module.model, progress.step, valid_loss)
                row |= {"valid_loss": valid_loss, "valid_perplexity": perplexity(valid_loss)}
                row["valid_tokens"] = self.validator.prefix
            progress.metrics_bytes = self.ranks.from_leader(lambda: self._log(row, diagnoses))
            progress.clipped_steps += round(clipped)
            progress.logged_step, progress.logged_seconds = progress.step, progress.seconds
            self.module.tally.zero_()

    def _training_figures(self, loss: float, norm: float, clipped: float) -> Row:
        """Means over the steps since the last logged one."""
        progress, budget, used = self.progress, self.module.budget, self.module.budget_used
        steps, seconds = progress.step - progress.logged_step, progress.seconds - progress.logged_seconds
        left = [(budget.steps - progress.step) * seconds / steps] if budget.steps else []
        left += [budget.seconds - progress.seconds] if budget.seconds else []
        last_used = budget.used(progress.step - 1, progress.seconds - seconds / steps)
        return {
            "step": progress.step,
            "tokens": progress.step * self.tokens_per_step,
            "seconds": progress.seconds,
            "loss": loss / steps,
            "perplexity": perplexity(loss, steps),
            "lr": self.config.optim.lr * rate_factor(self.config.optim, progress.step - 1, last_used),
            "grad_norm": norm / steps,
            "clipped_share": clipped / steps,
            "tokens_per_second": steps * self.tokens_per_step / seconds,
            "budget_used": used,
            "seconds_left": max(0, min(left)),
        }

    def _log(self, row: Row, diagnoses: bool) -> int:
        if diagnoses:
            row |= diagnose(self.module.model, self.sample)
        size = append_metrics(self.folder.metrics, row)
        for logger in self.loggers:
            logger(row)
        return size

    def _healthy_tally(self) -> list[float]:
        tally = self.ranks.gather(self.module.tally.tolist()).mean(0).tolist()
        self._require_health(tally[0] / max(1, self.progress.step - self.progress.logged_step), "loss")
        self._require_health(tally[1], "gradient norm", limit=math.inf)
        return tally

    def _require_health(self, value: float, name: str, limit: float | None = None) -> None:
        if not value < (limit or DIVERGED_LOSS * math.log(self.module.model.vocab_size)):
            self.ranks.from_leader(lambda: self._summarise("diverged"))
            raise Diverged(
                f"the run diverged: by step {self.progress.step:,} its {name} was {value:.3g}. "
                f"{self.folder.model} holds the last good model. Lower --optim.lr, and choose another --out."
            )

    def _checkpoint(self, status: str) -> None:
        tally = self._healthy_tally()  # a diverged model must not replace a good checkpoint
        weights = torch.nn.utils.get_total_norm([weight.detach() for weight in self.module.parameters()])
        self._require_health(float(weights), "weight norm", limit=math.inf)

        def save() -> None:
            save_checkpoint(self.folder.checkpoint, self.module, tally)
            self._summarise(status)

        self.ranks.from_leader(save)
        self.checkpoint_time = time.monotonic()

    def _finish(self) -> None:
        self._checkpoint("running")  # the whole validation split may take long
        step, loss = self.validator.judge_best(self.module.model, self.progress.step)
        best = {"best_step": step, "valid_loss": loss, "valid_perplexity": perplexity(loss)}
        self.ranks.from_leader(lambda: self._summarise("finished", **best, valid_tokens=self.validator.split.tokens))

    def _summarise(self, status: str, **more: Any) -> None:
        progress, tokens = self.progress, self.progress.step * self.tokens_per_step
        self.folder.update_summary(
            status=status,
            steps=progress.step,
            tokens=tokens,
            train_seconds=progress.seconds,
            tokens_per_second=tokens / progress.seconds if progress.seconds else None,
            clipped_share=progress.clipped_steps / progress.logged_step if progress.logged_step else None,
            **more,
        )
