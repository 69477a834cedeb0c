"""Reads a sweep file into arms."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gcnn_lm.config import Config
from gcnn_lm.config.layers import PRESETS, checked, find_file, flatten, load_config, read_yaml
from gcnn_lm.errors import UserError, unknown_name
from gcnn_lm.files import value_hash

SEARCH_SEED = 1_000_003  # for the rate search alone
MOST_ARMS = 1000
SIZE_SETTINGS = ("model.depth", "model.width")
DEFAULTS: dict[str, Any] = {
    "base": None,
    "settings": {},
    "grid": {},
    "arms": {},
    "baseline": None,
    "seeds": [1, 2, 3],
    "match": "parameters",
    "match_within": [],
    "rate_factors": [0.5, 1, 2],
}


class Arm(NamedTuple):
    name: str
    swept: dict[str, Any]  # this arm's value of each setting that the sweep varies
    config: Config
    levels: dict[str, str]  # the name of its level of each factor: the grid's keys, and the named arms


@dataclass(frozen=True)
class Sweep:
    name: str
    arms: list[Arm]
    baseline: str
    seeds: list[int]
    match: str
    rate_factors: list[float]
    match_within: list[str]  # sizes are matched among the arms that agree in these settings
    says_how_to_match: bool

    def distance_from_baseline(self, arm: Arm) -> int:
        """In how many factors they differ."""
        baseline = next(other for other in self.arms if other.name == self.baseline)
        return len(arm.levels.items() - baseline.levels.items())

    @property
    def default_out(self) -> str:
        """Named after the first arm, so that more seeds and arms find the same folder."""
        first = self.arms[0].config
        defaults = Config().flat()
        settings = first.identity() | first.budget() | first.data.flat() | {"data.cache": None}
        return f"runs/{self.name}-{value_hash({k: v for k, v in settings.items() if v != defaults[k]})[:8]}"


def load_sweep(
    source: str, configs: Sequence[str] = (), flags: Mapping[str, Any] | None = None, **overrides: Any
) -> Sweep:
    """Each arm's settings are the base, the file's `settings`, further configs, the flags, and then its own."""
    path = find_file(source, PRESETS / "sweeps")
    given = {key: value for key, value in [*read_yaml(path).items(), *overrides.items()] if value is not None}
    try:
        return _build(path, given, configs, flags or {})
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _build(path: Path, given: dict[str, Any], configs: Sequence[str], flags: Mapping[str, Any]) -> Sweep:
    for key, value in given.items():
        if key not in DEFAULTS:
            raise unknown_name("sweep key", str(key), DEFAULTS)
        if DEFAULTS[key] is not None and not isinstance(value, type(DEFAULTS[key])):
            raise UserError(f"'{key}' must be written like {json.dumps(DEFAULTS[key])}, not {value!r}.")
    spec = DEFAULTS | given
    base = [find_file(str(spec["base"]), beside=path.parent)] if spec["base"] else []
    shared = load_config(*base, spec["settings"], *configs, flags)
    variations = _variations(spec["grid"], spec["arms"])
    keys = list(dict.fromkeys(key for _, settings, _ in variations for key in settings))
    for key in keys:
        if key in ("seed", "out"):
            raise UserError(f"a sweep sets each cell's {key} itself. List seeds under 'seeds'.")
        if key in flags:
            raise UserError(f"--{key} was given, but the sweep varies it. Drop the flag, or edit the grid.")
    if "seed" in flags:
        raise UserError("a sweep takes --seeds, such as [1,2,3], in place of --seed.")
    arms = []
    for name, settings, levels in variations:
        config = load_config(settings, base=shared)
        _check_arm(config)
        arms.append(Arm(name, {key: config.flat()[key] for key in keys}, config, levels))

    seeds, factors, names = spec["seeds"], spec["rate_factors"], [arm.name for arm in arms]
    if not seeds or not all(type(seed) is int and 0 <= seed < SEARCH_SEED for seed in seeds):
        raise UserError(f"'seeds' must list whole numbers from 0 to 1,000,000, not {seeds}.")
    if len(set(seeds)) < len(seeds):
        raise UserError("'seeds' lists a seed twice, which would make the intervals too narrow.")
    if not factors or not all(type(factor) in (int, float) and 0 < factor < math.inf for factor in factors):
        raise UserError(f"'rate_factors' must list numbers above 0, not {factors}.")
    if spec["match"] not in ("parameters", "width"):
        raise unknown_name("match", spec["match"], ["parameters", "width"])
    if (baseline := names[0] if spec["baseline"] is None else _label(spec["baseline"])) not in names:
        raise unknown_name("baseline arm", baseline, names)
    match = "width" if any(arm.config.model.blocks for arm in arms) else spec["match"]
    factors = [1] if "optim.lr" in flatten(spec["grid"]) else sorted(set(factors))  # then the rate is the subject
    is_said = bool(given.keys() & {"match", "match_within"})
    within = spec["match_within"] if is_said else [key for key in SIZE_SETTINGS if key in flatten(spec["grid"])]
    if unknown := [key for key in within if key not in keys]:
        raise UserError(
            f"'match_within' names {unknown[0]}, which the sweep does not vary. It varies {', '.join(keys)}."
        )
    return Sweep(path.stem, arms, baseline, seeds, match, factors, within if match == "parameters" else [], is_said)


def _variations(grid: dict[str, Any], named: dict[Any, Any]) -> list[tuple[str, dict[str, Any], dict[str, str]]]:
    """Every named arm with every point of the grid: its name, its settings and its levels."""
    grid = flatten(grid)
    if not grid and not named:
        raise UserError("the grid is empty. Write, say, grid: {model.gate: [glu, gtu]}.")
    axes = []
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"the grid needs a list of at least one value for {key}.")
        axes.append([(level_name(key, value, grid), checked({key: value})) for value in values])
    if not all(isinstance(settings, dict | None) for settings in named.values()):
        raise UserError("each entry of 'arms' must be a name and its settings, such as wide: {model.width: 512}.")
    if named:
        axes.insert(0, [(_label(name), checked(settings or {})) for name, settings in named.items()])
    if math.prod(map(len, axes)) > MOST_ARMS:
        raise UserError(f"the grid has over {MOST_ARMS} arms. Split it into several sweeps.")
    factors = [*["arms"] * bool(named), *grid]
    variations: dict[str, tuple[dict[str, Any], dict[str, str]]] = {}
    for point in itertools.product(*axes):
        name = ", ".join(labels := [label for label, _ in point])
        unique = next(n for i in itertools.count(1) if (n := f"{name} ({i})" if i > 1 else name) not in variations)
        settings = {key: value for _, given in point for key, value in given.items()}
        variations[unique] = settings, dict(zip(factors, labels, strict=True))
    return [(name, *variation) for name, variation in variations.items()]


def level_name(key: str, value: Any, varied: Iterable[str]) -> str:
    """Such as `glu` or `depth=6`. A key keeps its section only where another that is varied has the same name."""
    short = key.rpartition(".")[2]
    short = key if sum(name.endswith(f".{short}") for name in varied) > 1 else short
    return _label(value) if key == "model.gate" else f"{short}={_label(value)}"


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def _check_arm(config: Config) -> None:
    if config.train.max_seconds:
        raise UserError("a time budget would give arms unequal tokens. Use train.max_steps or train.max_epochs.")
    if isinstance(config.train.devices, int) and config.train.devices > 1:
        raise UserError("each cell runs on one device. Use --workers to set how many run at once.")
    if config.init_from:
        raise UserError("a sweep trains each cell from the start, so init_from cannot be set.")
