"""A batch is a pure function of the seed and the step, so there is no loader state to save and no worker to feed."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pytorch_lightning import LightningDataModule

from gcnn_lm.config import Config
from gcnn_lm.corpus.prepared import Corpus

ORDER, CANDIDATES, DROPOUT = range(3)  # independent random streams


class Batch(NamedTuple):
    """In numpy, which neither Lightning nor DDP moves to the device: the head wants its targets on the host."""

    windows: np.ndarray  # (windows, window + 1): the inputs, and one token more for the last target
    candidates: tuple[np.ndarray, np.ndarray] | None


class Windows:
    """Each epoch cuts the stream into windows from a new offset, and shuffles them. The stream wraps round."""

    def __init__(self, stream: np.ndarray, window: int, seed: int) -> None:
        self.stream, self.window, self.seed = stream, window, seed
        self.tokens = len(stream) - 1
        self.per_epoch = math.ceil(self.tokens / window)
        self._epoch, self._starts = -1, np.empty(0, dtype=np.int64)

    def batch(self, step: int, size: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), self.per_epoch)
        starts = np.concatenate([self._starts_in(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)])
        return np.asarray(self.stream[(starts[:, None] + np.arange(self.window + 1)) % self.tokens], dtype=np.int64)

    def _starts_in(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            random = np.random.default_rng([self.seed, ORDER, epoch])
            self._epoch = epoch
            self._starts = random.integers(self.window) + random.permutation(self.per_epoch) * self.window
        return self._starts


def sample_candidates(
    targets: np.ndarray, weights: np.ndarray, size: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Every target, and other tokens by priority sampling (Duffield et al. 2007), with each one's log-chance of being
    taken. None if the sample would be the whole vocabulary."""
    certain = np.zeros(len(weights), dtype=bool)
    certain[targets] = True
    size = max(size, int(certain.sum()) + (size + 1) // 2)
    if size >= len(weights):
        return None
    priority = np.where(certain, np.inf, weights / (1 - random.random(len(weights))))
    order = np.argpartition(-priority, size)
    tokens, threshold = np.sort(order[:size]), priority[order[size]]
    chance = np.where(certain[tokens], 1, np.minimum(1, weights[tokens] / threshold))
    return tokens, np.log(chance).astype(np.float32)


class WindowDataModule(LightningDataModule):
    """Gives a rank its slice of each global batch, from `first_step` on."""

    def __init__(self, corpus: Corpus, config: Config, first_step: int = 0, rank: int = 0, ranks: int = 1) -> None:
        super().__init__()
        self.config, self.first_step, self.rank, self.ranks = config, first_step, rank, ranks
        self.windows = Windows(corpus.split("train").stream, config.train.window, config.seed)
        self.candidate_weights = (corpus.counts + 1) ** 0.75

    def batch(self, step: int) -> Batch:
        windows, candidates = self.windows.batch(step, self.config.train.batch_size), None
        if size := self.config.train.softmax_samples:
            random = np.random.default_rng([self.config.seed, CANDIDATES, step])
            candidates = sample_candidates(windows[:, 1:], self.candidate_weights, size, random)
        return Batch(np.split(windows, self.ranks)[self.rank], candidates)

    def train_dataloader(self) -> Iterator[Batch]:
        return map(self.batch, itertools.count(self.first_step))
