"""Scores documents, each with context across its lines, in memory that grows with neither their number nor length."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gcnn_lm.corpus.codec import PIECE_CHARACTERS, Codec
from gcnn_lm.corpus.documents import Document
from gcnn_lm.corpus.text import regroup
from gcnn_lm.corpus.token_file import checked_ids
from gcnn_lm.inference.perplexity import chunk_tokens, perplexity, stream_log_probs, summed_nats
from gcnn_lm.inference.scoring import Line, LineScorer
from gcnn_lm.model.hardware import evaluating_in

TOKENS_AT_ONCE, DOCUMENTS_AT_ONCE = 1 << 17, 4096  # short documents that are sorted by length together


@dataclass
class DocumentScore:
    logprob: float = 0.0
    tokens: int = 0
    unknown: int = 0
    bytes: int = 0  # in UTF-8, with one for each line's end

    @property
    def perplexity(self) -> float | None:
        return perplexity(-self.logprob, self.tokens)

    @property
    def bits_per_byte(self) -> float | None:
        return -self.logprob / math.log(2) / self.bytes if self.bytes else None


def score_documents(
    scorer: LineScorer, codec: Codec, documents: Iterable[Document], precision: str
) -> Iterator[DocumentScore]:
    """A long document is scored as it is read. Short ones wait for others, to share their batches."""
    waiting: list[tuple[DocumentScore, list[int]]] = []
    chunk, waiting_tokens = chunk_tokens(scorer.model), 0
    for document in documents:
        parts = _in_chunks(_encoded(document, codec, score := DocumentScore()), chunk)
        ids = next(parts, [])
        if len(ids) == chunk:
            with evaluating_in(precision, scorer.model.device):
                score.logprob, ids = _long_log_prob(scorer, itertools.chain([ids], parts)), []
        waiting.append((score, ids))
        waiting_tokens += score.tokens
        if waiting_tokens >= TOKENS_AT_ONCE or len(waiting) >= DOCUMENTS_AT_ONCE:
            yield from _finished(scorer, waiting, precision)
            waiting, waiting_tokens = [], 0
    yield from _finished(scorer, waiting, precision)


def _encoded(document: Document, codec: Codec, score: DocumentScore) -> Iterator[list[int]]:
    """Its ids in pieces, which are counted into the score."""
    for is_text, cells in itertools.groupby(document, key=lambda cell: isinstance(cell, str)):
        for piece in regroup(cells, PIECE_CHARACTERS) if is_text else cells:  # type: ignore[arg-type]
            ids = codec.encode(piece) if isinstance(piece, str) else checked_ids([piece, []], codec)
            score.bytes += len((piece if isinstance(piece, str) else codec.decode(ids)).encode())
            score.tokens, score.unknown = score.tokens + len(ids), score.unknown + int((ids == codec.unknown_id).sum())
            yield ids.tolist()


def _in_chunks(pieces: Iterable[list[int]], size: int) -> Iterator[list[int]]:
    ids = itertools.chain.from_iterable(pieces)
    while chunk := list(itertools.islice(ids, size)):
        yield chunk


def _long_log_prob(scorer: LineScorer, chunks: Iterable[list[int]]) -> float:
    total, state, last = 0.0, scorer.context, scorer.model.end_id
    for ids in chunks:
        (scored,) = stream_log_probs(scorer.model, np.array([last, *ids]), state, cache=scorer.cache)
        total, state, last = total - summed_nats(scored.cached), scored.state, ids[-1]
    return total


def _finished(
    scorer: LineScorer, waiting: list[tuple[DocumentScore, list[int]]], precision: str
) -> list[DocumentScore]:
    with evaluating_in(precision, scorer.model.device):
        found = scorer.log_probs([Line(ids) for _, ids in waiting])
    for (score, _), log_probs in zip(waiting, found, strict=True):
        score.logprob += float(log_probs.sum(dtype=np.float64))
    return [score for score, _ in waiting]
