"""Scores lines, each one alone. Lines of like length share a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gcnn_lm.inference.cache import Cache
from gcnn_lm.inference.perplexity import advance, chunk_tokens, perplexity
from gcnn_lm.inference.words import Word
from gcnn_lm.model.hardware import upload
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.state import State

PROBABILITIES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Score:
    logprob: float  # natural log, with any penalty for unknown words
    unknown: int
    token_ids: list[int]
    token_logprobs: list[float]
    words: list[Word] | None = None

    @property
    def tokens(self) -> int:
        return len(self.token_ids)

    @property
    def perplexity(self) -> float | None:
        return perplexity(-self.logprob, self.tokens)


class Line(NamedTuple):
    ids: list[int]  # that follow an end token
    given: int = 0  # how many of the first are only read


def shared_length(first: list[int], second: list[int]) -> int:
    """Of the beginning that they have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class LineScorer(NamedTuple):
    model: LanguageModel
    context: State | None = None
    cache: Cache | None = None
    boundaries: Tensor | None = None  # (vocabulary,): the tokens whose joint probability is wanted as well
    finds_likeliest: bool = False  # or else the likeliest token's is

    @property
    def figures(self) -> int:
        """At each position."""
        return 2 if self.boundaries is not None or self.finds_likeliest else 1

    @property
    def row_cost(self) -> int:
        """In tokens. Each row gets a copy of the context's state, which can dwarf a short line."""
        return 0 if self.context is None else self.context.size() // (32 * self.model.config.input_width)

    @torch.no_grad()
    def log_probs(self, lines: list[Line]) -> list[np.ndarray]:
        """For each line (figures, its scored tokens)."""
        results = [np.zeros((self.figures, 0), dtype=np.float32)] * len(lines)
        for batch in self._batches(lines):
            lengths, given = np.array([(len(lines[index].ids), lines[index].given) for index in batch]).T
            tokens = np.full((len(batch), lengths.max() + 1), self.model.end_id, dtype=np.int64)
            for row, index in enumerate(batch):
                tokens[row, 1 : lengths[row] + 1] = lines[index].ids
            times = np.arange(lengths.max())
            found = self._batch_log_probs(tokens, (times >= given[:, None]) & (times < lengths[:, None]))
            for row, index in enumerate(batch):
                results[index] = found[:, row, given[row] : lengths[row]]
        return results

    def _batches(self, lines: list[Line]) -> Iterator[list[int]]:
        batch: list[int] = []
        most_tokens, row_cost = chunk_tokens(self.model), self.row_cost
        for length, index in sorted((len(ids), index) for index, (ids, given) in enumerate(lines) if len(ids) > given):
            if batch and (len(batch) + 1) * (length + row_cost) > most_tokens:
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _batch_log_probs(self, tokens: np.ndarray, is_scored: np.ndarray) -> np.ndarray:
        """(figures, batch, time). Only a batch of one line takes more than one chunk."""
        state, chunk, parts = self.context and self.context.select([0] * len(tokens)), chunk_tokens(self.model), []
        for start in range(0, is_scored.shape[1], chunk):
            part = tokens[:, start : start + chunk + 1]
            hidden, state = advance(self.model, part[:, :-1], state, self.cache)
            find = self._of_targets if self.figures == 1 else self._of_distributions
            parts.append(find(hidden, state, part[:, 1:], is_scored[:, start : start + chunk]))
        return torch.cat(parts, dim=2).cpu().numpy()

    def _of_targets(self, hidden: Tensor, state: State, targets: np.ndarray, is_scored: np.ndarray) -> Tensor:
        places, found = upload(np.flatnonzero(is_scored), hidden.device), hidden.new_zeros(targets.shape)
        found.view(-1)[places] = self.model.head.target_log_probs(hidden.flatten(0, 1)[places], targets[is_scored])
        return (self.cache.mix_targets(found, state, upload(targets, hidden.device)) if self.cache else found)[None]

    def _of_distributions(self, hidden: Tensor, state: State, targets: np.ndarray, is_scored: np.ndarray) -> Tensor:
        found, labels = hidden.new_zeros(2, *targets.shape), upload(targets, hidden.device)
        at_once = max(1, PROBABILITIES_AT_ONCE // (len(targets) * self.model.vocab_size))
        for times in (slice(start, start + at_once) for start in range(0, targets.shape[1], at_once)):
            if is_scored[:, times].any():
                vectors = hidden[:, times]
                log_probs = self.model.head.log_probs(vectors.flatten(0, 1)).unflatten(0, vectors.shape[:2])
                if self.cache:
                    log_probs = self.cache.mix(log_probs, state, back=targets.shape[1] - times.start)
                found[0, :, times] = log_probs.gather(2, labels[:, times, None])[..., 0]
                if self.boundaries is None:
                    found[1, :, times] = log_probs.amax(2)
                else:
                    found[1, :, times] = log_probs.exp_().mul_(self.boundaries).sum(2).clamp_min(1e-37).log()
        return found
