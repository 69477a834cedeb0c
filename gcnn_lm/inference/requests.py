"""From the text that is to be scored to token ids, and from their log-probabilities back to a Score."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tokenizers import models

from gcnn_lm.corpus.codec import Codec
from gcnn_lm.corpus.text import as_lines, without_sentence_markers
from gcnn_lm.errors import UserError
from gcnn_lm.inference.scoring import Line, Score, shared_length
from gcnn_lm.inference.words import word_surprisals


class Request(NamedTuple):
    line: str
    prefix: str  # on the same line
    earlier: str  # whole lines before that
    offset: int  # of `line` in what the user gave, which may have begun with <s>


def require_string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"{name} must be one string, not {type(value).__name__}. Join several lines with line breaks.")
    return value


def clean(name: str, value: Any) -> str:
    """As training would have read it."""
    return without_sentence_markers(as_lines(require_string(name, value)))[0]


def pair_up(
    lines: str | Iterable[str], prefixes: str | Iterable[str], contexts: str | Iterable[str]
) -> Iterator[Request]:
    texts = as_lines(lines).split("\n")[:-1] if isinstance(lines, str) else list(lines)
    columns = [[given] * len(texts) if isinstance(given, str) else list(given) for given in (prefixes, contexts)]
    for name, column in zip(("prefix", "context"), columns, strict=True):
        if len(column) != len(texts):
            raise UserError(
                f"{name} must be one string, or one for each line: there are {len(column)} for {len(texts)}."
            )
    for text, prefix, context in zip(texts, *columns, strict=True):
        if "\n" in (line := clean("each line", text)[:-1]):
            raise UserError("a line to score holds a line break. Split it, or use perplexity() for running text.")
        above, newline, prefix = require_string("each prefix", prefix).replace("\r\n", "\n").rpartition("\n")
        earlier = (clean("each context", context) if context != "" else "") + above + newline
        offset = 0 if text.startswith(line) else text.index(line, text.index(">"))
        yield Request(line, prefix, earlier, offset)


def _separator(codec: Codec, request: Request) -> str:
    """A word-level tokenizer cannot go on inside a word, so its line always starts a new one."""
    return " " if request.prefix and isinstance(codec.tokenizer.model, models.WordLevel) else ""


def joins_words(codec: Codec, request: Request) -> bool:
    meeting = request.prefix[-1:] + _separator(codec, request) + request.line[:1]
    return len(meeting) == 2 and meeting.isalnum() and " " in request.prefix + request.line


def encode_requests(codec: Codec, requests: list[Request], end_token: bool) -> list[Line]:
    """A line is tokenized with its prefix. Its tokens are those from the first that the prefix alone does not have."""
    wholes = codec.encode_lines([request.prefix + _separator(codec, request) + request.line for request in requests])
    prefixes = list({request.prefix for request in requests})
    prefix_ids = dict(zip(prefixes, codec.encode_lines(prefixes), strict=True))
    earlier_ids = {text: codec.encode(text).tolist() for text in {request.earlier for request in requests}}
    lines = []
    for request, whole in zip(requests, wholes, strict=True):
        earlier, own = earlier_ids[request.earlier], prefix_ids[request.prefix]
        lines.append(Line(earlier + whole + [codec.end_id] * end_token, len(earlier) + shared_length(own, whole)))
    return lines


def continuation_line(codec: Codec, before: str, after: str) -> Line:
    known, whole = (codec.encode(text.replace("\r\n", "\n")).tolist() for text in (before, before + after))
    return Line(whole, shared_length(known, whole))


def make_score(
    codec: Codec, request: Request, line: Line, found: np.ndarray, end_token: bool, unknown_penalty: float
) -> Score:
    """`found` is the scorer's. Where it has the boundaries for words, it also has the end token."""
    ids, (log_probs, *boundaries), unknown = line.ids[line.given :], found.tolist(), codec.unknown_id
    if unknown_penalty:
        log_probs = [value - unknown_penalty * (token == unknown) for token, value in zip(ids, log_probs, strict=True)]
    words = None
    if boundaries:
        before = request.prefix + _separator(codec, request)
        spans = codec.spans(before + request.line)
        spans = [(start - len(before), end - len(before)) for start, end in spans[len(spans) - len(ids) + 1 :]]
        follows_a_word = bool(before.strip()) and codec.boundaries[ids[0]]
        words = [
            word._replace(start=word.start + request.offset, end=word.end + request.offset)
            for word in word_surprisals(request.line, spans, log_probs, boundaries[0], follows_a_word)
        ]
        ids, log_probs = (ids, log_probs) if end_token else (ids[:-1], log_probs[:-1])
    return Score(math.fsum(log_probs), 0 if unknown is None else ids.count(unknown), ids, log_probs, words)
