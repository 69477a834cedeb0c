"""Makes arms comparable: equal stack parameters, and one window that suits them all."""

import bisect
import json
import logging
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from gcnn_lm.ablation.sweep_file import Arm, Sweep
from gcnn_lm.config import ModelConfig
from gcnn_lm.config.layers import load_config
from gcnn_lm.errors import UserError
from gcnn_lm.model.language_model import outline

log = logging.getLogger(__name__)

TOLERANCE = 1.02  # largest over smallest
WIDEST = 1 << 16


def stack_parameters(config: ModelConfig) -> int:
    return outline(config).sizes()["stack_parameters"]


def make_comparable(sweep: Sweep, targets: dict[str, int] | None = None) -> Sweep:
    """`targets` are the sizes, by `size_group`, that an earlier form of the sweep was matched to. A new group takes the
    size of its arm that is most like the baseline."""
    arms, targets = _with_one_window(sweep.arms), dict(targets or {})
    if sweep.match == "parameters":
        for arm in sorted(arms, key=sweep.distance_from_baseline):
            targets.setdefault(size_group(arm.swept, sweep.match_within), stack_parameters(arm.config.model))
        arms = [_matched(arm, targets[size_group(arm.swept, sweep.match_within)]) for arm in arms]
        entries = {
            arm.name: {"swept": arm.swept, "stack_parameters": stack_parameters(arm.config.model)} for arm in arms
        }
        require_equal_sizes(entries, sweep.match_within)
    return replace(sweep, arms=arms)


def size_group(swept: dict[str, Any], within: list[str]) -> str:
    return json.dumps([swept.get(key) for key in within])


def require_equal_sizes(entries: dict[str, dict[str, Any]], within: list[str]) -> None:
    """Of a plan's arms."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for name, entry in entries.items():
        groups[size_group(entry["swept"], within)][name] = entry["stack_parameters"]
    for sizes in groups.values():
        _require_equal(sizes)


def _require_equal(sizes: dict[str, int]) -> None:
    small, large = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sizes[large] > TOLERANCE * sizes[small]:
        raise UserError(
            f"the arms '{small}' ({sizes[small]:,} stack parameters) and '{large}' ({sizes[large]:,}) cannot be "
            "matched within 2% by their inner width. Widen the model, keep model.projection, or pass --match width."
        )


def _matched(arm: Arm, target: int) -> Arm:
    model = arm.config.model
    if "model.inner_width" in arm.swept:
        raise UserError("matching sizes would undo the swept model.inner_width. Pass --match width.")
    if not model.projection or stack_parameters(model) == target:  # without a projection, inner width is the width
        return arm

    def size(inner_width: int) -> int:
        return stack_parameters(replace(model, inner_width=inner_width))

    bound = next((width for width in (2**n for n in range(2, 16)) if size(width) >= target), WIDEST)
    above = bisect.bisect_left(range(bound), target, lo=max(2, bound // 2), key=size)
    nearest = min(above - 1, above, key=lambda inner_width: abs(size(inner_width) - target))
    return arm._replace(config=replace(arm.config, model=replace(model, inner_width=nearest)))


def _with_one_window(arms: list[Arm]) -> list[Arm]:
    needed = 2 * max(outline(arm.config.model).context_to_train for arm in arms)
    if "train.window" in arms[0].swept or needed <= arms[0].config.train.window:
        return arms
    window = 32 * math.ceil(needed / 32)
    log.info("train.window is raised to %d in every arm, to suit the largest receptive field", window)
    return [arm._replace(config=load_config({"train.window": window}, base=arm.config)) for arm in arms]
