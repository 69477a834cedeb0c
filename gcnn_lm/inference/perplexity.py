"""Exact perplexity: each token is scored once, with all of its context."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gcnn_lm.corpus.prepared import Split
from gcnn_lm.inference.cache import Cache
from gcnn_lm.model.hardware import upload
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.state import State


def chunk_tokens(model: LanguageModel) -> int:
    """How many tokens to run at once. It changes speed and memory, never the result."""
    return 2048 if model.device.type == "cpu" else 16_384


def advance(
    model: LanguageModel, ids: np.ndarray | Tensor, state: State | None, cache: Cache | None
) -> tuple[Tensor, State]:
    """The model's forward pass over (batch, time), which also fills the cache."""
    tokens = upload(ids, model.device) if isinstance(ids, np.ndarray) else ids
    hidden, after = model(tokens, state)
    return hidden, cache.remember(hidden, tokens, state, after) if cache else after


def read(
    model: LanguageModel, ids: np.ndarray, state: State | None, chunk: int | None, cache: Cache | None
) -> Iterator[tuple[Tensor, State]]:
    """Runs the stack over one stream, a chunk at a time, and gives each chunk's hidden vectors (time, width)."""
    chunk = chunk or chunk_tokens(model)
    for start in range(0, len(ids), chunk):
        hidden, state = advance(model, ids[None, start : start + chunk], state, cache)
        yield hidden[0], state


@torch.no_grad()
def state_after(model: LanguageModel, ids: np.ndarray, cache: Cache | None = None) -> State | None:
    return deque(read(model, ids, None, None, cache), maxlen=1)[0][1] if len(ids) else None


class Scored(NamedTuple):
    """A chunk of a stream."""

    own: Tensor  # the model's log-probabilities of its targets
    cached: Tensor  # those with the cache, if there is one
    state: State


@torch.no_grad()
def stream_log_probs(
    model: LanguageModel,
    stream: np.ndarray,
    state: State | None = None,
    chunk: int | None = None,
    cache: Cache | None = None,
) -> Iterator[Scored]:
    """Of `stream[1:]`."""
    position = 1
    for hidden, after in read(model, stream[:-1], state, chunk, cache):
        targets = stream[position : position + len(hidden)]
        own = model.head.target_log_probs(hidden, targets)
        cached = cache.mix_targets(own[None], after, upload(targets[None], own.device))[0] if cache else own
        yield Scored(own, cached, after)
        position += len(hidden)


def summed_nats(log_probs: Tensor) -> float:
    return -float(log_probs.cpu().double().sum())  # Apple's GPUs have no float64


def total_nats(model: LanguageModel, stream: np.ndarray, chunk: int | None = None, cache: Cache | None = None) -> float:
    return sum(summed_nats(part.cached) for part in stream_log_probs(model, stream, None, chunk, cache))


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
