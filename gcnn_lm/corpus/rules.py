"""The numbers that decide which text is held out. A run records its rules, so that its splits never change."""

from typing import NamedTuple


class Rules(NamedTuple):
    share: float  # of the corpus, for each held-out split
    most_bytes: int  # in each held-out split
    least_fill: float  # of that target; a split that stays smaller is given up
    least_documents: int  # with fewer, blocks are held out instead
    document_divisor: int  # no held-out document is larger than the corpus divided by this
    blocks: int  # the target divided by this is a block's least size
    line_bytes: int  # a block grows by at least this much, if need be, to end with a line
    uncapped_words: int | None  # data.max_tokens spares a validation or test split that is this short
    strict: bool  # refuses what is ambiguous; otherwise the run's hashes show whether the guess is the same


RULES = {
    1: Rules(0.05, 500_000, 0.5, 0, 5, 8, 62_500, uncapped_words=None, strict=False),
    2: Rules(0.05, 500_000, 0.8, 20, 20, 40, 256, uncapped_words=1_000_000, strict=True),
}
