"""The budget, the schedule that ends with it, and the optimiser."""

import math
from typing import NamedTuple

import torch

from gcnn_lm.config import OptimConfig, TrainConfig
from gcnn_lm.model.language_model import LanguageModel


class Budget(NamedTuple):
    steps: int | None
    seconds: float | None

    @classmethod
    def plan(cls, config: TrainConfig, train_tokens: int) -> "Budget":
        limits = [config.max_steps] if config.max_steps else []
        if config.max_epochs:
            limits.append(math.ceil(config.max_epochs * train_tokens / (config.batch_size * config.window)))
        return cls(min(limits, default=None), config.max_seconds)

    def used(self, steps: int, seconds: float) -> float:
        """The share that is spent; training ends at 1."""
        return max(steps / (self.steps or math.inf), seconds / (self.seconds or math.inf))

    def __str__(self) -> str:
        limits = [self.steps and f"{self.steps:,} steps", self.seconds and f"{self.seconds:g} seconds"]
        return " or ".join(limit for limit in limits if limit)


def rate_factor(config: OptimConfig, step: int, used: float) -> float:
    """For the update after `step` earlier ones: a linear rise, a plateau, then a linear fall to zero."""
    rise = (step + 1) / config.warmup_steps if config.warmup_steps else 1.0
    fall = (1 - used) / config.decay_share if config.decay_share else 1.0
    return max(0.0, min(1.0, rise, fall))


def make_optimiser(model: LanguageModel, config: OptimConfig) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        in_stack = name.startswith(("blocks.", "token_memory.", "long.", "to_head."))
        is_matrix = parameter.ndim == 2 and not name.endswith("original0")  # that is weight norm's gain
        rate = config.lr * (1 if in_stack else config.embedding_lr_scale)
        decay = config.weight_decay * (1 if in_stack else 2) * is_matrix
        groups.setdefault((rate, decay), []).append(parameter)
    settings = [{"params": p, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), p in groups.items()]
    if config.name == "nesterov":
        return torch.optim.SGD(settings, momentum=config.momentum, nesterov=True, fused=True)
    return torch.optim.AdamW(settings, betas=(config.momentum, 0.99), fused=True)
