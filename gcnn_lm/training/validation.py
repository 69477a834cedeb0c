"""Held-out text in pieces, shared among the ranks so that any number of them gives the same figure."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.inference.perplexity import state_after, stream_log_probs, summed_nats
from gcnn_lm.model.hardware import evaluating_in
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.state import State
from gcnn_lm.training.ranks import gather

PLACES = 64  # of a sample
PIECE_TOKENS = 16_384


class Piece(NamedTuple):
    """The targets `stream[start + 1 : stop + 1]`."""

    stream: np.ndarray
    start: int
    stop: int
    continues: bool  # the piece before it
    is_sample: bool


class HeldOutPieces:
    """A whole split or, if it has more than `most_tokens`, a fixed sample from places spread over it."""

    def __init__(
        self, corpus: Corpus, name: str, most_tokens: int | None = None, place: tuple[int, int] = (0, 1)
    ) -> None:
        self.split, (rank, ranks) = corpus.split(name), place
        total = self.split.tokens
        self.tokens = min(most_tokens or total, total)
        self.is_sample = self.tokens < total
        self.name = f"{self.tokens} tokens from {PLACES} places in {corpus.hashes['corpus_hashes'][name][:16]}"
        places = PLACES if self.is_sample else ranks
        stretches = []
        for index in range(places):  # each lies in the middle of its share of the split
            (start, stop), (first, last) = (_share(size, index, places) for size in (total, self.tokens))
            start += max(0, (stop - start) - (last - first)) // 2
            stretches.append(range(start, start + last - first))
        shares = [[*itertools.chain.from_iterable(map(self._cut, stretches[r::ranks]))] for r in range(ranks)]
        nothing = Piece(self.split.stream, 0, 0, False, False)  # every rank must take as many steps
        self.pieces = shares[rank] + [nothing] * (max(map(len, shares)) - len(shares[rank]))

    def _cut(self, stretch: range) -> Iterator[Piece]:
        for start in stretch[::PIECE_TOKENS]:
            stop = min(start + PIECE_TOKENS, stretch.stop)
            yield Piece(self.split.stream, start, stop, start > stretch.start, self.is_sample)

    def __len__(self) -> int:
        return len(self.pieces)

    def __iter__(self) -> Iterator[Piece]:
        return iter(self.pieces)


def _share(total: int, index: int, parts: int) -> tuple[int, int]:
    return total * index // parts, total * (index + 1) // parts


class MeanLoss:
    """Of the pieces that are added, on all ranks together, in fp32."""

    def __init__(self) -> None:
        self.nats, self.tokens = 0.0, 0
        self.state: State | None = None

    def add(self, model: LanguageModel, piece: Piece) -> None:
        with evaluating_in("fp32", model.device):
            if not piece.continues:
                self.state = state_after(model, piece.stream[_context_start(model, piece) : piece.start])
            for scored in stream_log_probs(model, piece.stream[piece.start : piece.stop + 1], self.state):
                self.nats, self.tokens = self.nats + summed_nats(scored.own), self.tokens + len(scored.own)
                self.state = scored.state

    def result(self) -> tuple[float, int]:
        """The mean loss and the number of tokens. Every rank must ask."""
        nats, tokens = gather([self.nats, self.tokens]).sum(0).tolist()
        return nats / tokens, int(tokens)


def _context_start(model: LanguageModel, piece: Piece) -> int:
    if model.receptive_field:
        return max(0, piece.start - model.receptive_field + 1)
    # Without a limit, exactness takes all that came before. A sample settles for a training window or two.
    return max(0, piece.start // model.window - 1) * model.window if piece.is_sample else 0


def mean_loss(model: LanguageModel, pieces: HeldOutPieces) -> float:
    loss = MeanLoss()
    with model.without_dropout():
        for piece in pieces:
            loss.add(model, piece)
    return loss.result()[0]
