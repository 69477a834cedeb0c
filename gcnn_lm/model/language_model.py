"""Embedding, a stack of blocks and a head, with one stateful forward pass."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcnn_lm.config import LayerConfig, ModelConfig
from gcnn_lm.model.block import Block, make_norm
from gcnn_lm.model.dense import Dense
from gcnn_lm.model.heads import AdaptiveSoftmax, FullSoftmax, Head, Route
from gcnn_lm.model.kernels.dropout import Dropout
from gcnn_lm.model.lines import line_positions
from gcnn_lm.model.long_kernel import LongKernel
from gcnn_lm.model.ngrams import NgramEmbedding
from gcnn_lm.model.state import State
from gcnn_lm.model.token_memory import TokenMemory

ADAPTIVE_ABOVE = 60_000  # tokens in the vocabulary
DEFAULT_CUTOFFS = [10_000, 40_000, 200_000]


class LanguageModel(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, end_id: int, window: int) -> None:
        super().__init__()
        self.config, self.vocab_size, self.end_id, self.window = config, vocab_size, end_id, window
        cutoffs = _cutoffs(config, vocab_size)
        tied = not cutoffs and config.tie_embeddings is not False
        deviation = 0.03 if config.norm == "rms" else 0.1
        width = config.input_width

        # The head is made first, so that models which differ only in their blocks start from the same embedding.
        head_width = width if tied else config.output_width
        self.head: Head = (
            AdaptiveSoftmax(head_width, vocab_size, cutoffs)
            if cutoffs
            else FullSoftmax(head_width, vocab_size, deviation if tied else min(deviation, head_width**-0.5))
        )
        self.embedding = None if tied else nn.Parameter(torch.empty(vocab_size, width).normal_(std=deviation))
        self.input_norm = make_norm(config, width)
        self.ngrams = NgramEmbedding(config.ngrams, width, end_id) if config.ngrams else None
        self.input_dropout = Dropout(config.embedding_dropout)
        self.token_memory = TokenMemory(width, config.memory_period, window) if config.token_memory else None
        self.blocks = nn.ModuleList()
        for layers in config.stack:
            self.blocks.append(block := Block(width, layers, config, window))
            if config.feed_forward:  # which is a gated convolution with one tap
                layer = LayerConfig(kernel=1, channels=math.ceil(config.feed_forward * config.width))
                self.blocks.append(block := Block(block.outputs, [layer], replace(config, kind="conv"), window))
            width = block.outputs
        self.to_head = nn.Identity() if width == head_width else Dense(width, head_width)
        self.output_norm = make_norm(config, head_width, gain=0.5)
        self.long_reads_head = config.tie_long_kernel and not tied and not cutoffs
        long_width = head_width if self.long_reads_head else config.input_width
        self.long_norm = make_norm(config, long_width)
        self.long = LongKernel(long_width, head_width, config.long_kernel) if config.long_kernel else None

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Tokens (batch, time) to the vectors (batch, time, width) from which the head predicts each next one."""
        state = state or State()
        table = self.head.get_parameter("weight") if self.embedding is None else self.embedding
        embedded = self.input_dropout(self.input_norm(F.embedding(tokens, table)))
        if self.token_memory is None:
            return self._run_stack(tokens, embedded, state)
        return self.token_memory.run(self._run_stack, tokens, embedded, state)

    def initial_state(self, batch: int) -> State:
        """What `None` stands for, with every tensor at the size that it keeps. Each mixer must have one."""
        ids = torch.zeros(batch, 1, dtype=torch.int64, device=self.device)
        return State(
            pasts=[[mixer.initial_state(batch) for mixer in block.layers] for block in self.blocks],  # type: ignore[union-attr]
            line_position=ids - 1 if self.config.sentence_level else None,
            long_past=None if self.long is None else self.long.initial_state(batch),
            ngram_past=None if self.ngrams is None else ids.repeat(1, len(self.ngrams.rows)) + self.end_id,
        )

    def loss(self, tokens: Tensor, route: Route) -> Tensor:
        """The mean over windows that each start with no context. `route` is the head's, of their targets."""
        return self.head.loss(self(tokens)[0].flatten(0, 1), route) / tokens.numel()

    def _run_stack(self, tokens: Tensor, embedded: Tensor, state: State) -> tuple[Tensor, State]:
        line_position = line_positions(tokens, self.end_id, state.line_position) if self.config.sentence_level else None
        x, pasts, long_past, ngram_past = embedded, [], None, None
        if self.ngrams is not None:
            ngrams, ngram_past = self.ngrams(tokens, state.ngram_past, line_position)
            x = x + ngrams
        for index, block in enumerate(self.blocks):
            x, block_pasts = block(x, state.pasts[index] if state.pasts else None, line_position)
            pasts.append(block_pasts)
        hidden = self.output_norm(self.to_head(x).to(x.dtype))
        if self.long is not None:
            sources = self._head_embeddings(tokens) if self.long_reads_head else embedded
            recent, long_past = self.long(sources, hidden, state.long_past, line_position)
            hidden = hidden + recent
        last_position = None if line_position is None else line_position[:, -1:]
        return hidden, State(pasts, last_position, state.memory, long_past, ngram_past)

    def _head_embeddings(self, tokens: Tensor) -> Tensor:
        return self.input_dropout(self.long_norm(F.embedding(tokens, self.head.get_parameter("weight"))))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def stack(self) -> list[nn.Module]:
        """What lies between the embedding and the head, and is matched in size when models are compared."""
        return [part for part in (self.blocks, self.token_memory, self.long) if part is not None]

    @property
    def mixers(self) -> list[nn.Module]:
        return [mixer for block in self.blocks for mixer in block.get_submodule("layers").children()]

    @cached_property
    def receptive_field(self) -> int | None:
        """How many tokens one prediction can see; None where the stack sets no limit."""
        reaches: list[Any] = [getattr(mixer, "reach", None) for mixer in self.mixers]
        if self.token_memory or None in reaches:
            return None
        return max(1 + sum(reaches) + len(self.config.ngrams or []), self.config.long_kernel or 1)

    @property
    def context_to_train(self) -> int:
        """What a training window must leave room for. A model with no receptive field may still have a long kernel."""
        return self.receptive_field or self.config.long_kernel or 0

    def sizes(self) -> dict[str, int]:
        return {
            "parameters": sum(parameter.numel() for parameter in self.parameters()),
            "stack_parameters": sum(parameter.numel() for part in self.stack for parameter in part.parameters()),
        }

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)


def outline(config: ModelConfig, vocab_size: int = 2) -> LanguageModel:
    """The model without its weights, for its sizes and its reach."""
    with torch.device("meta"):
        return LanguageModel(config, vocab_size, end_id=0, window=1)


def _cutoffs(config: ModelConfig, vocab_size: int) -> list[int]:
    """Of the adaptive softmax. None are left where it is not wanted, or where the vocabulary ends before the first."""
    large = vocab_size > ADAPTIVE_ABOVE and not config.tie_embeddings
    adaptive = config.head == "adaptive" or (config.head == "auto" and (large or config.cutoffs))
    return [cutoff for cutoff in config.cutoffs or DEFAULT_CUTOFFS if cutoff < vocab_size] if adaptive else []
