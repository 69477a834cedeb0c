"""One rank's whole run: claim the folder, and fit the module under a Trainer with our callbacks."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from gcnn_lm.config import Config
from gcnn_lm.config.budget import Budget
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.errors import Diverged, Stopped, out_of_memory
from gcnn_lm.inference.cache_tuning import tune_cache
from gcnn_lm.inference.perplexity import perplexity
from gcnn_lm.model.hardware import choose_device, choose_precision, describe_hardware, using_threads
from gcnn_lm.runs.checkpoint import read_checkpoint
from gcnn_lm.runs.metrics import MetricsFile
from gcnn_lm.runs.run_folder import RunFolder, locked
from gcnn_lm.runs.weights import load_model, load_weights, save_cache_numbers
from gcnn_lm.training import memory
from gcnn_lm.training.callbacks.best_model import KeepBestModel
from gcnn_lm.training.callbacks.clock import RestartClock, TrainingClock
from gcnn_lm.training.callbacks.diagnostics import GradientDiagnostics
from gcnn_lm.training.callbacks.divergence import StopOnDivergence
from gcnn_lm.training.callbacks.saving import SaveEvery, SaveOnSignal
from gcnn_lm.training.callbacks.training_log import TrainingLog
from gcnn_lm.training.checkpoint_io import RunCheckpointIO
from gcnn_lm.training.data_module import CorpusDataModule
from gcnn_lm.training.loggers import open_loggers
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.ranks import Ranks, from_leader
from gcnn_lm.training.trainer import trainer_for
from gcnn_lm.training.validation import HeldOutPieces, mean_loss

log = logging.getLogger(__name__)


def fit(config: Config, corpus: Corpus, ranks: Ranks) -> None:
    device = choose_device(config.train.devices, ranks.device_index, training=True)
    with using_threads(config.train.threads, ranks.on_this_node), ranks.connected(device), ExitStack() as resources:
        job = _Job(config, corpus, ranks, device, resources)
        from_leader(lambda: resources.enter_context(locked(job.run.path)))
        if not from_leader(lambda: job.run.has_work(config, corpus, job.budget)):
            from_leader(job.check_finished)
            return
        with out_of_memory(memory.MEND):
            job.train()


class _Job:
    def __init__(
        self, config: Config, corpus: Corpus, ranks: Ranks, device: torch.device, resources: ExitStack
    ) -> None:
        assert config.out is not None
        self.config, self.corpus, self.ranks, self.device, self.resources = config, corpus, ranks, device, resources
        self.run, self.budget = RunFolder(Path(config.out)), Budget.plan(config.train, corpus.split("train").tokens)
        self.precision = choose_precision(config.train.precision, device)
        self.best = KeepBestModel(self.run.model)
        self.loggers: list[Logger] = []

    def check_finished(self) -> None:
        load_model(self.run.model, trust_code=self.run.config().model == self.config.model)  # a damaged one is named
        MetricsFile(self.run.metrics, self.run.summary()["steps"])
        log.info("the run in %s is already finished; a larger budget would extend it", self.run.path)

    def train(self) -> None:
        run, train = self.run, self.config.train
        checkpoint = from_leader(lambda: run.checkpoint if run.checkpoint.exists() else None)
        step, seconds = from_leader(lambda: _position(checkpoint))
        is_spent = self.budget.used(step, seconds) >= 1
        # A checkpoint comes before its step's validation, which a stop may have cut short.
        was_cut = from_leader(lambda: bool(step) and run.summary()["status"] != "finished")
        revalidates = is_spent or (was_cut and step % train.valid_every == 0)
        module = self._build_module(resumes=checkpoint is not None)
        data = CorpusDataModule(self.config, corpus=self.corpus)
        from_leader(lambda: self._open_outputs(module, step))
        accumulation, place = train.micro_batches(self.ranks.total), (self.ranks.rank, self.ranks.total)
        options = {
            "callbacks": self._callbacks(),
            "logger": self.loggers or False,
            "plugins": [RunCheckpointIO(run, train.tokens_per_step, accumulation)],
            "max_steps": self.budget.steps or -1,
            "val_check_interval": train.valid_every * accumulation,
            "check_val_every_n_epoch": None,
        }
        try:
            with trainer_for(train, self.device, self.ranks, **options) as trainer:
                if revalidates:
                    sample = HeldOutPieces(self.corpus, "valid", train.valid_tokens, place)
                    trainer.validate(module, sample, ckpt_path=checkpoint, verbose=False)
                if not is_spent:
                    trainer.fit(module, data, ckpt_path=checkpoint)
            self._finish(module, HeldOutPieces(self.corpus, "valid", place=place))
        except Stopped:
            if self.ranks.rank == 0:  # only this rank may have been told
                run.update_summary(status="stopped")
            raise
        except Diverged as error:
            from_leader(lambda: run.update_summary(status="diverged", steps=module.steps_taken))
            kept = self.best.record().get("step")
            outcome = f"{run.model} holds the model of step {kept:,}." if kept else "It has left no trained model."
            raise Diverged(f"{error} {outcome} Lower --optim.lr, and choose another --out.") from error

    def _build_module(self, resumes: bool) -> LanguageModelModule:
        config, ranks = self.config, self.ranks
        taken = memory.require_room_for_weights(config, self.corpus.codec.size, self.device, ranks.on_this_node)
        module = LanguageModelModule(replace(config, init_from=None) if resumes else config, self.corpus.codec)
        if self.device.type == "cpu":
            tokens = config.train.tokens_per_step // ranks.total // config.train.micro_batches(ranks.total)
            memory.require_room_for_batch(module.model, tokens * ranks.on_this_node, self.precision, taken)
        return module

    def _callbacks(self) -> list[Callback]:
        """In the order of their work: nothing is logged or saved of a step that has diverged."""
        clock, checkpoint = TrainingClock(self.budget.seconds), self.run.checkpoint
        savers = [SaveOnSignal(checkpoint), SaveEvery(checkpoint, self.config.train.checkpoint_seconds)]
        reporters = [self.best, TrainingLog(clock), GradientDiagnostics()]
        return [clock, StopOnDivergence(), *reporters, *savers, RestartClock(clock)]

    def _open_outputs(self, module: LanguageModelModule, step: int) -> None:
        config, model = self.config, module.model
        hardware = describe_hardware(self.device) | {"ranks": self.ranks.total, "precision": self.precision}
        facts = model.sizes() | {"receptive_field": model.receptive_field, "hardware": hardware}
        self.run.claim(config, self.corpus, self.budget, facts)
        tokens, per_step = self.corpus.split("train").tokens, config.train.tokens_per_step
        epochs = f", {self.budget.steps * per_step / tokens:,.2f} epochs" if self.budget.steps else ""
        log.info("device      %s (%s) x %d, %s", self.device.type, hardware["name"], self.ranks.total, self.precision)
        log.info("corpus      %s training tokens, vocabulary %s", f"{tokens:,}", f"{model.vocab_size:,}")
        log.info("parameters  %s, %s", f"{model.sizes()['parameters']:,}", config.model.unit_name)
        log.info("plan        %s of %s tokens%s", self.budget, f"{per_step:,}", epochs)
        log.info("run folder  %s", self.run.path)
        log.info("cache       %s", self.corpus.folder)
        if step:
            log.info("resuming from step %s", f"{step:,}")
        if model.context_to_train > config.train.window / 2:
            log.warning(
                "the receptive field (%d) is over half of train.window (%d), so most tokens are trained with less "
                "context than they are evaluated with. Raise --train.window.",
                model.context_to_train,
                config.train.window,
            )
        self.loggers = open_loggers(config, self.run, step, self.corpus.split("valid").tokens, self.resources)

    def _finish(self, module: LanguageModelModule, whole: HeldOutPieces) -> None:
        """Scores the model that is kept on all of the validation split, and chooses the numbers of its cache."""
        record = self.best.record()
        load_weights(self.run.model, model := module.model.to(self.device))
        loss = record["valid_loss"] if record.get("valid_sample") == whole.name else mean_loss(model, whole)
        most_tokens = self.config.train.valid_tokens
        from_leader(lambda: save_cache_numbers(self.run.model, tune_cache(model, whole.split.stream, most_tokens)))
        best = {"best_step": record["step"], "valid_loss": loss, "valid_perplexity": perplexity(loss)}
        from_leader(lambda: self.run.update_summary(status="finished", **best, valid_tokens=whole.tokens))


def _position(checkpoint: Path | None) -> tuple[int, float]:
    """The step and the training seconds. A damaged checkpoint is refused here, before anything is written."""
    if checkpoint is None:
        return 0, 0.0
    content = read_checkpoint(checkpoint)
    return content["global_step"], content["callbacks"]["TrainingClock"]["seconds"]
