"""The effects in a grid of two or more factors. Each level is compared with the baseline's level of its factor."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gcnn_lm.ablation.statistics import ONE_SEED, Comparison, Losses, contrast

Levels = dict[str, str]  # by factor


class Effect(NamedTuple):
    changed: Levels  # one level for a simple or a main effect, and two for an interaction
    within: Levels  # the levels that are held; it is a mean over the other factors
    comparison: Comparison | None
    left_out: int  # settings of those other factors, in which an arm has no losses

    @property
    def is_tested(self) -> bool:
        return self.comparison is not None and self.comparison.finding != ONE_SEED


class Design:
    def __init__(self, cells: Sequence[tuple[Levels, Losses]], reference: Levels, texts: Collection[str] = ()) -> None:
        """`texts` are the factors that change the scored text. Their own levels do not compare."""
        self.reference = reference
        self.compared = sorted((f for f in reference if f not in texts), key=lambda factor: factor != "model.gate")
        self.levels = {factor: list(dict.fromkeys(levels[factor] for levels, _ in cells)) for factor in reference}
        self._losses = {self._key(levels): losses for levels, losses in cells}

    def settings(self, *without: str) -> list[Levels]:
        """Every combination of the other factors' levels."""
        factors = [factor for factor in self.levels if factor not in without]
        return [
            dict(zip(factors, point, strict=True))
            for point in itertools.product(*map(self.levels.__getitem__, factors))
        ]

    def pairs(self) -> list[tuple[str, str]]:
        """The factors whose interactions are reported. The first of each pair has ratios."""
        factors = [*self.compared, *(factor for factor in self.levels if factor not in self.compared)]
        return [(first, second) for first, second in itertools.combinations(factors, 2) if first in self.compared]

    def others(self, factor: str) -> list[str]:
        return [level for level in self.levels[factor] if level != self.reference[factor]]

    def effects(self, *factors: str, within: Levels | None = None) -> list[Effect]:
        """Of one factor, or the interaction of two: how the first one's ratio changes with the second. These make up
        one family of comparisons."""
        within = within or {}
        points = [dict(zip(factors, point, strict=True)) for point in itertools.product(*map(self.others, factors))]
        return [self._effect(changed, within, len(points)) for changed in points]

    def _effect(self, changed: Levels, within: Levels, comparisons: int) -> Effect:
        slices = [list(self._corners(changed, setting | within)) for setting in self.settings(*changed, *within)]
        whole = [corners for corners in slices if all(losses for _, losses in corners)]
        terms = [(sign / len(whole), losses) for corners in whole for sign, losses in corners]
        return Effect(changed, within, contrast(terms, comparisons), len(slices) - len(whole))

    def _corners(self, changed: Levels, held: Levels) -> Iterator[tuple[int, Losses]]:
        """The two arms of a difference, or the four of a difference of differences, each with its sign."""
        for corner in itertools.product((True, False), repeat=len(changed)):
            levels = {f: changed[f] if moved else self.reference[f] for f, moved in zip(changed, corner, strict=True)}
            yield (-1) ** corner.count(False), self._losses.get(self._key(held | levels), {})

    def _key(self, levels: Levels) -> tuple[str, ...]:
        return tuple(levels[factor] for factor in self.reference)
