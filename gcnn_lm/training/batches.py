"""A batch is a pure function of the seed and the step, so there is no loader state to save and no worker to feed."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gcnn_lm.config import TrainConfig
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.model.heads import Candidates

ORDER, CANDIDATES, DROPOUT = range(3)  # independent random streams


class Batch(NamedTuple):
    """In numpy, which neither Lightning nor DDP moves to the device: the head routes its targets on the host."""

    windows: np.ndarray  # (windows, window + 1): the inputs, and one token more for the last target
    candidates: Candidates | None = None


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
) -> Candidates | None:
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
    return Candidates(tokens, np.log(chance).astype(np.float32))


class TrainingBatches:
    """A rank's slices of each step's windows. Iterating gives an epoch, from whichever step comes next."""

    def __init__(
        self,
        corpus: Corpus,
        config: TrainConfig,
        seed: int,
        next_step: Callable[[], int] = lambda: 0,
        place: tuple[int, int] = (0, 1),
        accumulation: int = 1,
    ) -> None:
        """`place` is the rank and the number of ranks. Each takes `accumulation` batches in a step."""
        self.corpus, self.config, self.seed, self.next_step = corpus, config, seed, next_step
        (self.rank, self.ranks), self.accumulation = place, accumulation
        self.windows = Windows(corpus.split("train").stream, config.window, seed)
        self.step_size = config.batch_size * accumulation // config.micro_batches(self.ranks)
        self.steps_per_epoch = math.ceil(self.windows.per_epoch / self.step_size)
        self.candidate_weights = (corpus.counts + 1) ** 0.75

    def __len__(self) -> int:
        return self.steps_per_epoch * self.accumulation

    def __iter__(self) -> Iterator[Batch]:
        first = self.next_step()  # at the first batch, by when a checkpoint has been restored
        for step in range(first, first + self.steps_per_epoch):
            yield from self.of_step(step)

    def of_step(self, step: int) -> list[Batch]:
        windows, candidates = self.windows.batch(step, self.step_size), None
        if size := self.config.softmax_samples:
            random = np.random.default_rng([self.seed, CANDIDATES, step])
            candidates = sample_candidates(windows[:, 1:], self.candidate_weights, size, random)
        return [
            Batch(part, candidates) for part in np.split(np.split(windows, self.ranks)[self.rank], self.accumulation)
        ]

    def typical(self, steps: int = 50) -> Iterator[Batch]:
        """Batches like those to come, and the same for every seed."""
        like = TrainingBatches(self.corpus, self.config, 0, place=(0, self.ranks), accumulation=self.accumulation)
        return (batch for step in range(steps) for batch in like.of_step(step))

    def state_dict(self) -> dict[str, int]:
        """The step is all the state there is. These two methods tell Lightning that resuming is safe."""
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        pass
