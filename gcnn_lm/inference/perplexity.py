"""Exact perplexity: each token is scored once, with all of its context."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcnn_lm.corpus.prepared import Split
from gcnn_lm.model.hardware import upload
from gcnn_lm.model.language_model import LanguageModel, State


def chunk_tokens(model: LanguageModel) -> int:
    """How many tokens to run at once. It changes speed and memory, never the result."""
    return 2048 if model.device.type == "cpu" else 16_384


def as_tokens(ids: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(ids, dtype=np.int64))


def read(
    model: LanguageModel, ids: np.ndarray, state: State | None = None, chunk: int | None = None
) -> Iterator[tuple[Tensor, State]]:
    """Runs the stack over one stream, a chunk at a time, and gives each chunk's hidden vectors (time, width)."""
    chunk = chunk or chunk_tokens(model)
    for start in range(0, len(ids), chunk):
        hidden, state = model(upload(as_tokens(ids[None, start : start + chunk]), model.device), state)
        yield hidden[0], state


@torch.no_grad()
def stream_log_probs(
    model: LanguageModel, stream: np.ndarray, skip: int = 0, state: State | None = None, chunk: int | None = None
) -> Iterator[Tensor]:
    """The log-probabilities of `stream[skip + 1:]`, in chunks. What comes before is context only."""
    field = model.config.receptive_field
    position = 0 if field is None or state is not None else max(0, skip - field + 1)
    for hidden, _ in read(model, stream[position:-1], state, chunk):
        first, stop = max(position, skip), position + len(hidden)
        targets = as_tokens(stream[first + 1 : stop + 1])
        yield model.head.target_log_probs(hidden[first - position :], targets)
        position = stop


def total_nats(model: LanguageModel, stream: np.ndarray, chunk: int | None = None) -> float:
    return -float(sum(part.double().sum() for part in stream_log_probs(model, stream, chunk=chunk)))


def perplexity(nats: float, count: int = 1) -> float | None:
    """None for 0/0 or an overflow."""
    return math.exp(nats / count) if count and nats / count < 709 else None


def figures(nats: float, split: Split) -> dict[str, Any]:
    return {
        "tokens": split.tokens,
        "nll": nats / split.tokens,
        "perplexity": perplexity(nats, split.tokens),
        "word_perplexity": perplexity(nats, split.words),
        "bits_per_byte": nats / math.log(2) / split.bytes if split.bytes else None,
        "unknown_rate": split.unknown / split.tokens,
    }
