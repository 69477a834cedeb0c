"""What a sweep will cost, from a few timed passes of each arm."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from gcnn_lm.ablation.sweep_file import Arm
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.inference.perplexity import total_nats
from gcnn_lm.model.hardware import choose_device, tune_process
from gcnn_lm.training.batches import WindowDataModule
from gcnn_lm.training.fit import build_model
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.optimiser import Budget

TIMED_TOKENS = 2048  # on a CPU


def seconds_per_cell(arm: Arm, corpus: Corpus, threads: int) -> float:
    """Without compilation, so a GPU's figure errs on the long side."""
    tune_process(threads)
    device, train = choose_device(arm.config.train.devices), arm.config.train
    config = replace(arm.config, train=replace(train, compile=False))
    budget = Budget.plan(train, corpus.split("train").tokens)
    module = LanguageModelModule(build_model(config, corpus).to(device), config, budget).to(device)
    batch, valid = WindowDataModule(corpus, config).batch(0), corpus.split("valid").stream[: TIMED_TOKENS + 1]
    most = train.micro_batch_size or (train.batch_size if device.type == "cuda" else TIMED_TOKENS // train.window)
    windows = torch.from_numpy(batch.windows[: max(1, most)])

    def timed(action: Callable[[], object]) -> float:
        for _ in range(2):  # the first pass warms up
            start = time.perf_counter()
            action()
            if device.type == "cuda":
                torch.cuda.synchronize()
        return time.perf_counter() - start

    step = timed(lambda: module.summed_loss(windows, batch.candidates).backward()) * train.batch_size / len(windows)
    step += timed(module.optimiser.step)
    token = timed(lambda: total_nats(module.model.eval(), valid)) / (len(valid) - 1)
    steps, held_out = budget.steps or 0, [corpus.split(name).tokens for name in ("valid", "test")]
    return steps * step + token * (sum(held_out) + steps // train.valid_every * min(train.valid_tokens, held_out[0]))
