"""Takes validation and test text out of a corpus that came without them."""

import itertools
import mmap
import re
from dataclasses import replace
from typing import Any

import numpy as np

from gcnn_lm.corpus.rules import Rules
from gcnn_lm.corpus.spool import Spool
from gcnn_lm.errors import UserError

GOLDEN_RATIO = (5**0.5 - 1) / 2

Span = tuple[int, int]
Choice = dict[str, set[Span]]


def hold_out(corpus: Spool, names: list[str], rules: Rules) -> tuple[dict[str, Spool], dict[str, Any]]:
    """The splits, and a record of how each of `names` was made. No seed is involved."""
    target = min(rules.most_bytes, int(corpus.size * rules.share))
    unit, chosen = "documents", _choose_documents(corpus, names, target, rules)
    if not chosen:
        blocks = _blocks(corpus, target // rules.blocks, rules)
        unit, chosen = "blocks", _choose(blocks, names, target, rules, largest=corpus.size // 3)
    if not chosen:
        raise UserError("the corpus is too short to split. Add text, or name a validation file with --data.valid.")
    spools = {name: replace(corpus, spans=_joined(spans)) for name, spans in chosen.items()}
    shares = {name: spools[name].size / corpus.size for name in names}
    return spools, {name: {"unit": unit, "places": len(chosen[name]), "share": shares[name]} for name in names}


def _choose_documents(corpus: Spool, names: list[str], target: int, rules: Rules) -> Choice | None:
    lengths = np.sort([stop - start for start, stop in corpus.spans])
    typical = lengths[lengths.cumsum().searchsorted(corpus.size / 2)]  # many notes do not outvote a few books
    if typical * rules.least_documents > target:
        return None
    chosen = _choose(corpus.spans, names, target, rules, min(rules.most_bytes, corpus.size // rules.document_divisor))
    return chosen if chosen and all(len(chosen[name]) >= rules.least_documents for name in names) else None


def _choose(spans: list[Span], names: list[str], target: int, rules: Rules, largest: int) -> Choice | None:
    """Each split takes spans up to its target. While it is too small, it may overshoot as far as `largest`."""
    # Multiples of the golden ratio spread evenly, however few of them are taken.
    order = [spans[index] for index in np.argsort(np.arange(1, len(spans) + 1) * GOLDEN_RATIO % 1)]
    chosen, enough = {"train": set(spans)}, max(1, rules.least_fill * target)
    for name in names:
        chosen[name], size = set(), 0
        for span in order:
            length = span[1] - span[0]
            if span in chosen["train"] and size + length <= (target if size >= enough else largest):
                chosen["train"].remove(span)
                chosen[name].add(span)
                size += length
            elif size >= enough:
                break
        if size < enough:
            return None
    return chosen


def _blocks(corpus: Spool, size: int, rules: Rules) -> list[Span]:
    """Blocks of `size` bytes or a little more, ended by a line, else by a space, else by any character."""
    reach = min(max(rules.line_bytes, size // 2), corpus.size // 8)
    boundaries = [rb"(?<=\n)", rb"(?= )", *([] if corpus.holds_ids else [rb"(?=[^\x80-\xbf\n])"])]
    patterns = [re.compile(boundary) for boundary in boundaries]
    cuts = [0]
    with corpus.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while cuts[-1] < corpus.size:
            start = min(cuts[-1] + max(size, 1), corpus.size)
            found = (pattern.search(text, start, start + reach) for pattern in patterns)
            cuts.append(next((match.start() for match in found if match), corpus.size))
    return list(itertools.pairwise(cuts))


def _joined(spans: set[Span]) -> list[Span]:
    """In order, with neighbours made one."""
    starts, stops = ({span[end] for span in spans} for end in (0, 1))
    return list(zip(sorted(starts - stops), sorted(stops - starts), strict=True))
