"""The surprisal of words, from that of their tokens.

Where a token's space comes before it, a word's tokens do not say that the word is over. So with B as the probability
that the next token begins with white space or ends the line (Oh and Schuler 2024; Pimentel and Meister 2024):

    p(word | before) = p(its tokens | before) × B(before, word) / B(before)
"""

import bisect
import math
import re
from collections.abc import Sequence
from typing import NamedTuple


class Word(NamedTuple):
    word: str
    start: int  # in characters of the line
    end: int
    surprisal: float  # in bits


def word_surprisals(
    line: str,
    spans: Sequence[tuple[int, int]],
    log_probs: Sequence[float],
    log_boundaries: Sequence[float],
    follows_a_word: bool,
) -> list[Word]:
    """`spans` are the characters of each token. `log_boundaries` has log B before each token, and after the last."""
    places = [match.span() for match in re.finditer(r"\S+", line)]
    starts, ends = [start for start, _ in places], [end for _, end in places]
    groups: list[list[int]] = []  # the first and the last word, and the token after them
    for index, (start, end) in enumerate(spans):
        first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end) - 1
        if first > last:  # white space, which counts for the word after it
            continue
        if groups and first <= groups[-1][1]:
            first = groups.pop()[0]
        groups.append([first, last, index + 1])

    words, begin = [], 0
    for first, last, stop in groups:
        known = log_boundaries[begin] if begin or follows_a_word else 0.0
        nats = known - math.fsum(log_probs[begin:stop]) - log_boundaries[stop]
        words.append(Word(line[starts[first] : ends[last]], starts[first], ends[last], nats / math.log(2)))
        begin = stop
    return words
