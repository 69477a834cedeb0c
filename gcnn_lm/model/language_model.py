"""Embedding, a stack of blocks and a head, with one stateful forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcnn_lm.config import ModelConfig
from gcnn_lm.model.block import Block, Dropout
from gcnn_lm.model.heads import AdaptiveSoftmax, FullSoftmax, Head
from gcnn_lm.model.layers import Dense
from gcnn_lm.model.long_convolution import LongConvolution
from gcnn_lm.model.norm import make_norm
from gcnn_lm.model.residual_gate import Memory, TokenMemory

ADAPTIVE_ABOVE = 60_000  # tokens in the vocabulary
DEFAULT_CUTOFFS = [10_000, 40_000, 200_000]


class State(NamedTuple):
    """What the model keeps of the tokens so far. It is never changed in place, so it can be used more than once."""

    pasts: list[list[Tensor]] | None = None  # for each block, for each layer
    line_position: Tensor | None = None  # (batch, 1), of the last token
    memory: Memory | None = None
    long_past: Tensor | None = None

    def select(self, rows: Tensor | list[int]) -> "State":
        """The state of these rows of the batch, in this order. A row may be taken several times."""
        return State(
            self.pasts and [[past[rows] for past in block] for block in self.pasts],
            None if self.line_position is None else self.line_position[rows],
            self.memory and Memory(self.memory.tokens[rows], self.memory.outputs[rows]),
            None if self.long_past is None else self.long_past[rows],
        )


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
        self.input_dropout = Dropout(config.embedding_dropout)
        self.token_memory = TokenMemory(width, config.memory_period, window) if config.token_memory else None
        self.blocks = nn.ModuleList()
        for layers in config.stack:
            self.blocks.append(block := Block(width, layers, config))
            width = block.outputs
        self.to_head = nn.Identity() if width == head_width else Dense(width, head_width)
        self.output_norm = make_norm(config, head_width, gain=0.5)
        self.long = LongConvolution(config.input_width, head_width, config.long_kernel) if config.long_kernel else None

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Tokens (batch, time) to the vectors (batch, time, width) from which the head predicts each next one."""
        state = state or State()
        table = self.head.get_parameter("weight") if self.embedding is None else self.embedding
        embedded = self.input_dropout(self.input_norm(F.embedding(tokens, table)))
        if self.token_memory is None:
            return self._run_stack(tokens, embedded, state)
        outputs, start = [], 0
        while start < tokens.shape[1]:  # a period's inputs need the outputs of the periods before it
            period = slice(start, start := start + self.token_memory.room(state.memory))
            x, _, _ = self.token_memory(tokens[:, period], embedded[:, period], state.memory)
            hidden, state = self._run_stack(tokens[:, period], x, state)
            state = state._replace(memory=self.token_memory.remember(state.memory, tokens[:, period], hidden))
            outputs.append(hidden)
        return torch.cat(outputs, dim=1), state

    def _run_stack(self, tokens: Tensor, embedded: Tensor, state: State) -> tuple[Tensor, State]:
        line_position = self._line_position(tokens, state.line_position) if self.config.sentence_level else None
        x, pasts, long_past = embedded, [], None
        for index, block in enumerate(self.blocks):
            x, block_pasts = block(x, state.pasts[index] if state.pasts else None, line_position)
            pasts.append(block_pasts)
        hidden = self.output_norm(self.to_head(x).to(x.dtype))
        if self.long is not None:
            recent, long_past = self.long(embedded, hidden, state.long_past, line_position)
            hidden = hidden + recent
        return hidden, State(pasts, None if line_position is None else line_position[:, -1:], state.memory, long_past)

    def _line_position(self, tokens: Tensor, before: Tensor | None) -> Tensor:
        """A line's first input is the end token of the line before it."""
        time = torch.arange(tokens.shape[1], device=tokens.device)
        earlier_start = torch.zeros_like(tokens[:, :1]) if before is None else -1 - before
        return time - torch.where(tokens == self.end_id, time, earlier_start).cummax(dim=1).values

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def sizes(self) -> dict[str, int]:
        parts = [part for part in (self.blocks, self.token_memory, self.long) if part is not None]
        return {
            "parameters": sum(parameter.numel() for parameter in self.parameters()),
            "stack_parameters": sum(parameter.numel() for part in parts for parameter in part.parameters()),
        }

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)


def _cutoffs(config: ModelConfig, vocab_size: int) -> list[int]:
    """Of the adaptive softmax. None are left where it is not wanted, or where the vocabulary ends before the first."""
    large = vocab_size > ADAPTIVE_ABOVE and not config.tie_embeddings
    adaptive = config.head == "adaptive" or (config.head == "auto" and (large or config.cutoffs))
    return [cutoff for cutoff in config.cutoffs or DEFAULT_CUTOFFS if cutoff < vocab_size] if adaptive else []
