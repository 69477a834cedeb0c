"""Intervals and paired comparisons, on losses in nats."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
NOT_DISTINGUISHABLE, ONE_SEED = "not distinguishable", "one seed: no test"

Losses = Mapping[int, float]  # by seed


class Estimate(NamedTuple):
    mean: float
    low: float | None = None  # one seed gives no interval
    high: float | None = None

    def exp(self) -> "Estimate":
        """A loss as a perplexity, or a difference of losses as a ratio of perplexities."""
        if self.low is None or self.high is None:
            return Estimate(math.exp(self.mean))
        return Estimate(*(math.exp(min(value, 700)) for value in (self.mean, self.low, self.high)))

    def text(self, style: str) -> str:
        if self.low is None or self.high is None:
            return f"{self.mean:{style}}"
        return f"{self.mean:{style}} ({self.low:{style}} to {self.high:{style if self.high < 1e6 else '.0e'}})"


class Comparison(NamedTuple):
    ratio: Estimate  # of this arm's perplexity to the baseline's
    finding: str


def estimate(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """The mean and its Student's t interval."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    margin = float(stats.t.ppf((1 + confidence) / 2, len(values) - 1) * np.std(values, ddof=1)) / len(values) ** 0.5
    return Estimate(mean, mean - margin, mean + margin)


def contrast(terms: Sequence[tuple[float, Losses]], comparisons: int) -> Comparison | None:
    """A weighted sum of arms' losses, whose variances may differ. Bonferroni's correction widens the interval.

    It is taken seed by seed if that keeps most of each arm's runs. Otherwise the runs count as independent.
    """
    if not terms or not all(losses for _, losses in terms):
        return None
    shared = sorted(set.intersection(*(set(losses) for _, losses in terms)))
    counts = [len(losses) for _, losses in terms]
    if 2 * len(shared) > max(counts) or (shared and min(counts) == 1):
        sums = [math.fsum(weight * losses[seed] for weight, losses in terms) for seed in shared]
        return _judged(estimate(sums, _corrected(comparisons)))
    return _judged(_unpaired(terms, _corrected(comparisons)))


def _unpaired(terms: Sequence[tuple[float, Losses]], confidence: float) -> Estimate:
    """Welch's interval, for any number of arms."""
    samples = [weight * np.array([*losses.values()]) for weight, losses in terms]
    mean, counts = math.fsum(sample.mean() for sample in samples), np.array([*map(len, samples)])
    if counts.min() < 2:
        return Estimate(mean)
    variances = np.array([sample.var(ddof=1) for sample in samples]) / counts  # of each mean
    if not variances.any():
        return Estimate(mean, mean, mean)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()  # Satterthwaite's
    margin = float(stats.t.ppf((1 + confidence) / 2, freedom) * variances.sum() ** 0.5)
    return Estimate(mean, mean - margin, mean + margin)


def compare(losses: Losses, baseline: Losses, comparisons: int) -> Comparison | None:
    return contrast([(1, losses), (-1, baseline)], comparisons)


def _corrected(comparisons: int) -> float:
    return 1 - (1 - CONFIDENCE) / comparisons


def _judged(difference: Estimate) -> Comparison:
    if difference.low is None or difference.high is None:
        return Comparison(difference.exp(), ONE_SEED)
    finding = "better" if difference.high < 0 else "worse" if difference.low > 0 else NOT_DISTINGUISHABLE
    return Comparison(difference.exp(), finding)
