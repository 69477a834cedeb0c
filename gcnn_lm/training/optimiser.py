"""The optimiser, and the schedule of its learning rate."""

from collections import defaultdict

import torch

from gcnn_lm.config import OptimConfig
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.training.update_rules import Group, Muon, RowAdagrad, SeveralRules


def rate_factor(config: OptimConfig, step: int, used: float) -> float:
    """For the update after `step` earlier ones: a linear rise, a plateau, then a linear fall to zero."""
    rise = (step + 1) / config.warmup_steps if config.warmup_steps else 1.0
    fall = (1 - used) / config.decay_share if config.decay_share else 1.0
    return max(0.0, min(1.0, rise, fall))


def make_optimiser(model: LanguageModel, config: OptimConfig) -> torch.optim.Optimizer:
    groups = _groups(model, config)
    if config.name == "nesterov":
        main: torch.optim.Optimizer = torch.optim.SGD(
            groups["main"], momentum=config.momentum, nesterov=True, fused=True
        )
    else:
        main = torch.optim.AdamW(groups["main"], betas=(config.momentum, 0.99), fused=True)
    rules = [main]
    if groups["muon"]:
        rules.append(Muon(groups["muon"], config.momentum))
    if groups["ngrams"]:
        rules.append(RowAdagrad(groups["ngrams"]))
    return SeveralRules(rules) if len(rules) > 1 else main


def _groups(model: LanguageModel, config: OptimConfig) -> dict[str, list[Group]]:
    """For each update rule, the weights that share a rate and a decay."""
    members: dict[tuple[str, float, float], list[torch.nn.Parameter]] = {}
    inner = {parameter for part in (*model.stack, model.to_head) for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        in_stack = parameter in inner
        is_matrix = parameter.ndim > 1 and not name.endswith(("original0", ".taps"))  # the first is weight norm's gain
        rate = config.lr * (1 if in_stack else config.embedding_lr_scale)
        decay = config.weight_decay * (1 if in_stack else 2) * is_matrix
        suits_muon = config.name == "muon" and in_stack and parameter.ndim == 2 and min(parameter.shape) >= 16
        key = ("muon" if suits_muon and is_matrix else "main", rate, decay)
        members.setdefault(("ngrams", config.ngram_lr, 0) if name == "ngrams.table" else key, []).append(parameter)
    groups = defaultdict(list)
    for (rule, rate, decay), parameters in members.items():
        groups[rule].append({"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay})
    return groups
