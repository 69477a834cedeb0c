"""What a sweep will cost, from a few real steps of each arm."""

import time
from dataclasses import replace

from gcnn_lm.config import Config
from gcnn_lm.config.budget import Budget
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.model.hardware import choose_device, using_threads
from gcnn_lm.training.callbacks.clock import RestartClock, TrainingClock
from gcnn_lm.training.data_module import CorpusDataModule
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.ranks import Ranks
from gcnn_lm.training.trainer import trainer_for
from gcnn_lm.training.validation import HeldOutPieces, mean_loss

TIMED_TOKENS = 2048  # in a step on a CPU, and of validation
TIMED_STEPS = 3


def seconds_per_cell(config: Config, corpus: Corpus, threads: int) -> float:
    """Without compilation, so a GPU's figure errs on the long side."""
    train, device = config.train, choose_device(config.train.devices, training=True)
    windows = train.micro_batch_size or train.batch_size
    windows = min(windows, max(1, TIMED_TOKENS // train.window)) if device.type == "cpu" else windows
    trial = replace(config, train=replace(train, batch_size=windows, micro_batch_size=None, compile=False))
    module, data = LanguageModelModule(trial, corpus.codec), CorpusDataModule(trial, corpus=corpus)
    for steps in (1, TIMED_STEPS):  # the first round warms up
        options = {"callbacks": [clock := TrainingClock(), RestartClock(clock)], "logger": False, "max_steps": steps}
        with using_threads(threads), trainer_for(trial.train, device, Ranks(), **options) as trainer:
            trainer.fit(module, data.train_dataloader())
    with using_threads(threads):
        start, sample = time.perf_counter(), HeldOutPieces(corpus, "valid", 8 * TIMED_TOKENS)
        mean_loss(module.model.to(device), sample)
    per_token = (time.perf_counter() - start) / sample.tokens
    per_step = clock.seconds / TIMED_STEPS * train.batch_size / windows
    steps = Budget.plan(train, corpus.split("train").tokens).steps or 0
    valid, test = (corpus.split(name).tokens for name in ("valid", "test"))
    return steps * per_step + per_token * (valid + test + steps // train.valid_every * min(train.valid_tokens, valid))
