"""The effects in a grid of two or more factors. Each level is compared with the baseline's level of its factor."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gcnn_lm.ablation.statistics import Comparison, Losses, contrast

Levels = dict[str, str]  # by factor


class Effect(NamedTuple):
    changed: Levels  # one level for a simple or a main effect, and two for an interaction
    within: Levels  # the levels that are held; it is a mean over the other factors
    comparison: Comparison | None
    left_out: int  # settings of those other factors, in which an arm has no finished run


class Design:
    def __init__(self, cells: list[tuple[Levels, Losses]], reference: Levels) -> None:
        self.reference = reference
        self.levels = {factor: list(dict.fromkeys(levels[factor] for levels, _ in cells)) for factor in reference}
        self._losses = {self._key(levels): losses for levels, losses in cells}

    def settings(self, *without: str) -> list[Levels]:
        """Every combination of the other factors' levels."""
        factors = [factor for factor in self.levels if factor not in without]
        return [
            dict(zip(factors, point, strict=True))
            for point in itertools.product(*map(self.levels.__getitem__, factors))
        ]

    def others(self, factor: str) -> list[str]:
        return [level for level in self.levels[factor] if level != self.reference[factor]]

    def effects(self, *factors: str, within: Levels | None = None) -> list[Effect]:
        """Of one factor, or the interaction of two: how the first one's ratio changes with the second. These make up
        one family of comparisons."""
        within = within or {}
        points = [dict(zip(factors, point, strict=True)) for point in itertools.product(*map(self.others, factors))]
        return [self._effect(changed, within, len(points)) for changed in points]

    def _effect(self, changed: Levels, within: Levels, comparisons: int) -> Effect:
        slices = [list(self._terms(changed, setting | within)) for setting in self.settings(*changed, *within)]
        whole = [terms for terms in slices if all(losses for _, losses in terms)]
        terms = [(sign / len(whole), losses) for terms in whole for sign, losses in terms]
        return Effect(changed, within, contrast(terms, comparisons), len(slices) - len(whole))

    def _terms(self, changed: Levels, held: Levels) -> Iterator[tuple[int, Losses]]:
        for corner in itertools.product((True, False), repeat=len(changed)):
            levels = {f: changed[f] if moved else self.reference[f] for f, moved in zip(changed, corner, strict=True)}
            yield (-1) ** corner.count(False), self._losses.get(self._key(held | levels), {})

    def _key(self, levels: Levels) -> tuple[str, ...]:
        return tuple(levels[factor] for factor in self.reference)
