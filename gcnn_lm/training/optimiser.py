"""The optimiser, and the schedule of its learning rate."""

import torch

from gcnn_lm.config import OptimConfig
from gcnn_lm.model.language_model import LanguageModel


def rate_factor(config: OptimConfig, step: int, used: float) -> float:
    """For the update after `step` earlier ones: a linear rise, a plateau, then a linear fall to zero."""
    rise = (step + 1) / config.warmup_steps if config.warmup_steps else 1.0
    fall = (1 - used) / config.decay_share if config.decay_share else 1.0
    return max(0.0, min(1.0, rise, fall))


def make_optimiser(model: LanguageModel, config: OptimConfig) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    inner = {parameter for part in (*model.stack, model.to_head) for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        in_stack = parameter in inner
        is_matrix = parameter.ndim > 1 and not name.endswith("original0")  # that is weight norm's gain
        rate = config.lr * (1 if in_stack else config.embedding_lr_scale)
        decay = config.weight_decay * (1 if in_stack else 2) * is_matrix
        groups.setdefault((rate, decay), []).append(parameter)
    settings = [{"params": p, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), p in groups.items()]
    if config.name == "nesterov":
        return torch.optim.SGD(settings, momentum=config.momentum, nesterov=True, fused=True)
    return torch.optim.AdamW(settings, betas=(config.momentum, 0.99), fused=True)
