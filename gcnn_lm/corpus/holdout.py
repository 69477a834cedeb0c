"""Takes validation and test text out of a corpus that came without them."""

import itertools
import mmap
import re
from dataclasses import replace

import numpy as np

from gcnn_lm.corpus.spool import Spool
from gcnn_lm.errors import UserError

MOST_BYTES = 500_000  # in each held-out split
SHARE = 0.05
BLOCKS = 8  # in each split that is cut from running text
GOLDEN_RATIO = (5**0.5 - 1) / 2

Span = tuple[int, int]


def hold_out(corpus: Spool, names: list[str]) -> dict[str, Spool]:
    """Whole documents where they are small enough, or else long blocks. No seed is involved."""
    target = min(MOST_BYTES, int(corpus.size * SHARE))
    chosen = _choose(corpus.spans, names, target, largest=min(MOST_BYTES, corpus.size // 5))
    chosen = chosen or _choose(_blocks(corpus, target // BLOCKS), names, target, largest=corpus.size // 3)
    if not chosen:
        raise UserError("the corpus is too short to split. Add text, or name a validation file with --data.valid.")
    return {name: replace(corpus, spans=sorted(spans)) for name, spans in chosen.items()}


def _choose(spans: list[Span], names: list[str], target: int, largest: int) -> dict[str, set[Span]] | None:
    # Multiples of the golden ratio spread evenly, however few of them are taken.
    order = [spans[index] for index in np.argsort(np.arange(1, len(spans) + 1) * GOLDEN_RATIO % 1)]
    chosen = {"train": set(spans)}
    for name in names:
        chosen[name], size = set(), 0
        for span in order:
            length = span[1] - span[0]
            if span in chosen["train"] and size + length <= (target if size >= target / 2 else largest):
                chosen["train"].remove(span)
                chosen[name].add(span)
                size += length
            elif size >= target / 2:
                break
        if not size or size < target / 2:
            return None
    return chosen


def _blocks(corpus: Spool, size: int) -> list[Span]:
    """Blocks of `size` bytes or a little more, ended by a line, else by a space, else by any character."""
    reach = min(MOST_BYTES // BLOCKS, corpus.size // 8)
    boundaries = [rb"(?<=\n)", rb"(?= )", *([] if corpus.holds_ids else [rb"(?=[^\x80-\xbf\n])"])]
    patterns = [re.compile(boundary) for boundary in boundaries]
    cuts = [0]
    with corpus.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while cuts[-1] < corpus.size:
            start = min(cuts[-1] + max(size, 1), corpus.size)
            found = (pattern.search(text, start, start + reach) for pattern in patterns)
            cuts.append(next((match.start() for match in found if match), corpus.size))
    return list(itertools.pairwise(cuts))
