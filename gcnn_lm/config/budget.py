"""How long a run trains."""

import math
from typing import NamedTuple

from gcnn_lm.config.settings import TrainConfig


class Budget(NamedTuple):
    steps: int | None
    seconds: float | None

    @classmethod
    def plan(cls, config: TrainConfig, train_tokens: int) -> "Budget":
        limits = [config.max_steps] if config.max_steps else []
        if config.max_epochs:
            limits.append(math.ceil(config.max_epochs * train_tokens / config.tokens_per_step))
        return cls(min(limits, default=None), config.max_seconds)

    def used(self, steps: int, seconds: float) -> float:
        """The share that is spent; training ends at 1."""
        return max(steps / (self.steps or math.inf), seconds / (self.seconds or math.inf))

    def __str__(self) -> str:
        limits = [self.steps and f"{self.steps:,} steps", self.seconds and f"{self.seconds:g} seconds"]
        return " or ".join(limit for limit in limits if limit)
