"""Scores lines, each one alone. Lines of like length share a batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from gcnn_lm.inference.perplexity import chunk_tokens, perplexity, stream_log_probs
from gcnn_lm.model.hardware import upload
from gcnn_lm.model.language_model import LanguageModel, State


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
    # Each row gets a copy of the long kernel's past, which can dwarf a short line. A copy costs far less than a token.
    carried = 0 if context is None or context.long_past is None else context.long_past.shape[1] // 32
    for batch in _batches(lines, chunk_tokens(model), carried):
        lengths = np.array([len(lines[index]) for index in batch])
        tokens = np.full((len(batch), lengths.max() + 1), model.end_id, dtype=np.int64)
        for row, index in enumerate(batch):
            tokens[row, 1 : lengths[row] + 1] = lines[index]
        if len(batch) == 1:  # it may be of any length
            values = torch.cat(list(stream_log_probs(model, tokens[0], state=context)))
        else:
            state = context and context.select([0] * len(batch))
            hidden, _ = model(upload(torch.from_numpy(tokens[:, :-1]), model.device), state)
            real = np.arange(lengths.max()) < lengths[:, None]  # the costly head skips the padding
            rows = upload(torch.from_numpy(np.flatnonzero(real)), model.device)
            values = model.head.target_log_probs(hidden.flatten(0, 1)[rows], torch.from_numpy(tokens[:, 1:][real]))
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
