"""Scores lines, each one alone. Lines of like length share a batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from gcnn_lm.inference.perplexity import chunk_tokens, perplexity, stream_log_probs
from gcnn_lm.model.hardware import upload
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.state import State


@dataclass(frozen=True)
class Score:
    logprob: float  # natural log, with any penalty for unknown words
    unknown: int
    token_ids: list[int]
    token_logprobs: list[float]

    @property
    def tokens(self) -> int:
        return len(self.token_ids)

    @property
    def perplexity(self) -> float | None:
        return perplexity(-self.logprob, self.tokens)


@torch.no_grad()
def line_log_probs(model: LanguageModel, lines: list[list[int]], context: State | None) -> list[list[float]]:
    """The log-probability of each token of each line, given an end token and, before that, the context."""
    results: list[list[float]] = [[] for _ in lines]
    # Each row gets a copy of the context's state, which can dwarf a short line. A copy costs far less than a token.
    carried = 0 if context is None else context.size() // (32 * model.config.input_width)
    for batch in _batches(lines, chunk_tokens(model), carried):
        lengths = np.array([len(lines[index]) for index in batch])
        tokens = np.full((len(batch), lengths.max() + 1), model.end_id, dtype=np.int64)
        for row, index in enumerate(batch):
            tokens[row, 1 : lengths[row] + 1] = lines[index]
        if len(batch) == 1:  # it may be of any length
            values = torch.cat([part for part, _ in stream_log_probs(model, tokens[0], context)])
        else:
            state = context and context.select([0] * len(batch))
            hidden, _ = model(upload(tokens[:, :-1], model.device), state)
            real = np.arange(lengths.max()) < lengths[:, None]  # the costly head skips the padding
            rows = upload(np.flatnonzero(real), model.device)
            values = model.head.target_log_probs(hidden.flatten(0, 1)[rows], tokens[:, 1:][real])
        for index, part in zip(batch, np.split(values.cpu().numpy(), lengths.cumsum()[:-1]), strict=True):
            results[index] = part.tolist()
    return results


def _batches(lines: list[list[int]], most_tokens: int, carried: int) -> Iterator[list[int]]:
    batch: list[int] = []
    for index in sorted((index for index, line in enumerate(lines) if line), key=lambda index: len(lines[index])):
        if batch and (len(batch) + 1) * (len(lines[index]) + carried) > most_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
