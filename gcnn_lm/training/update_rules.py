"""Update rules for particular weights, and an optimiser that applies several rules."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gcnn_lm.model.hardware import HALF_TYPES, choose_precision

Group = dict[str, Any]


class Muon(Optimizer):
    """Jordan et al. 2024: Nesterov momentum, with all singular values of a matrix's update set near 1.

    torch's own takes one matrix at a time, and always in bf16, which many CPUs only emulate.
    """

    def __init__(self, groups: list[Group], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                updates = _orthogonalised(torch.stack([self._direction(w, group["momentum"]) for w in weights]))
                rate = group["lr"] * 0.2 * max(shape) ** 0.5  # gives AdamW's usual size, and so suits its rates
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)

    def _direction(self, weight: Any, momentum: float) -> Tensor:
        if not (state := self.state[weight]):
            state["mean"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["mean"].lerp_(weight.grad, 1 - momentum), momentum)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps on (matrices, rows, columns)."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.bfloat16() if HALF_TYPES.get(choose_precision("auto", x.device)) == torch.bfloat16 else x
    x = x.mT if is_tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if is_tall else x).to(matrices.dtype)


class RowAdagrad(Optimizer):
    """Adagrad with one sum for each row of a table. A row that was not read stays as it is, and costs nothing."""

    def __init__(self, groups: list[Group]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in group["params"]:
                if not (state := self.state[table]):
                    state["squares"] = table.new_zeros(len(table))
                grad = table.grad.coalesce() if table.grad.is_sparse else table.grad
                rows, values = (grad.indices()[0], grad.values()) if grad.is_sparse else (slice(None), grad)
                state["squares"][rows] += values.square().mean(1)
                update = values * (-group["lr"] * (state["squares"][rows, None] + 1e-20).rsqrt())
                if isinstance(rows, Tensor):
                    table.index_add_(0, rows, update)
                else:
                    table.add_(update)


class SeveralRules(Optimizer):
    """One optimiser made of several, since Lightning steps only one by itself."""

    def __init__(self, rules: list[Optimizer]) -> None:
        self.rules = rules
        super().__init__(
            [group | {"rule": index} for index, rule in enumerate(rules) for group in rule.param_groups], {}
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for index, rule in enumerate(self.rules):  # loading a checkpoint replaces the groups and the state
            rule.param_groups = [group for group in self.param_groups if group["rule"] == index]
            rule.state = self.state
            rule.step()
        return loss
