"""Intervals and paired comparisons, on losses in nats."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95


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
        interval = "" if self.low is None else f" ({self.low:{style}} to {self.high:{style}})"
        return f"{self.mean:{style}}{interval}"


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


def compare(losses: Mapping[int, float], baseline: Mapping[int, float], comparisons: int) -> Comparison | None:
    """A paired t interval over the seeds that both finished, widened by Bonferroni's correction."""
    differences = [losses[seed] - baseline[seed] for seed in sorted(losses.keys() & baseline.keys())]
    if not differences:
        return None
    difference = estimate(differences, 1 - (1 - CONFIDENCE) / comparisons)
    if difference.low is None or difference.high is None:
        return Comparison(difference.exp(), "one seed: no test")
    finding = "better" if difference.high < 0 else "worse" if difference.low > 0 else "not distinguishable"
    return Comparison(difference.exp(), finding)
