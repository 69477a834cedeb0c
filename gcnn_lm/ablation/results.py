"""The results of each arm, read from a sweep's folder or from runs that were made by hand."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from gcnn_lm.ablation.factors import Design, Levels
from gcnn_lm.ablation.statistics import Comparison, Estimate, compare, estimate
from gcnn_lm.ablation.sweep_file import level_name
from gcnn_lm.config import Config, ModelConfig
from gcnn_lm.errors import UserError
from gcnn_lm.files import read_json
from gcnn_lm.runs.metrics import read_metrics
from gcnn_lm.runs.run_folder import RunFolder
from gcnn_lm.runs.sweep_folder import RESULT, SweepFolder

MOST_DRAWN = 72  # arms: nine gates in eight settings
LEAST_FALL = 0.02  # of the training loss, in a run that learns; less is the noise between batches


@dataclass
class Run:
    name: str
    result: dict[str, Any]
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]

    @property
    def has_stalled(self) -> bool:
        losses = [row["loss"] for row in self.metrics if row.get("loss") is not None]
        # In a log of a few lines, most of the fall can lie within the first.
        return len(losses) >= 5 and losses[-1] > (1 - LEAST_FALL) * losses[0]


@dataclass
class ArmResults:
    name: str
    plan: dict[str, Any]
    search: dict[str, Any]
    runs: dict[int, Run]  # by seed, diverged ones too
    text: str = ""  # arms compare only if they were scored on the same one

    @property
    def finished(self) -> dict[int, Run]:
        return {seed: run for seed, run in self.runs.items() if run.result["status"] == "finished"}

    @property
    def diverged(self) -> int:
        return sum(run.result["status"] == "diverged" for run in self.runs.values())

    @property
    def stalled(self) -> int:
        return sum(run.has_stalled for run in self.finished.values())

    def mean(self, figure: str) -> float:
        values = [value for run in self.finished.values() if (value := run.summary.get(figure)) is not None]
        return fmean(values) if values else 0


@dataclass
class Results:
    title: str
    arms: list[ArmResults]
    baseline: ArmResults
    split: str  # on which the arms are compared
    match: str = ""
    match_within: list[str] = field(default_factory=list)
    rates_are_tuned: bool = False
    per_word: bool = False  # different tokenizers cut a text into different numbers of tokens, so only words compare
    missing_runs: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def is_comparable(self) -> bool:
        return len({arm.text for arm in self.arms}) == 1

    @property
    def measure(self) -> str:
        return "word perplexity" if self.per_word else "perplexity"

    @property
    def split_name(self) -> str:
        return "validation" if self.split == "valid" else self.split

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [run.result["test"] for arm in self.arms for run in arm.finished.values() if "test" in run.result]

    def losses(self, arm: ArmResults, split: str | None = None) -> dict[int, float]:
        split, losses = split or self.split, {}
        for seed, run in arm.finished.items():
            loss = run.result["test"]["nll"] if split == "test" else run.result["valid_loss"]
            losses[seed] = loss * (arm.plan["tokens_per_word"][split] if self.per_word else 1)
        return losses

    def perplexity(self, arm: ArmResults, split: str | None = None) -> Estimate | None:
        return estimate(list(self.losses(arm, split).values())).exp() if arm.finished else None

    def comparison(self, arm: ArmResults) -> Comparison | None:
        if arm is self.baseline:
            return None
        found = compare(self.losses(arm), self.losses(self.baseline), len(self.arms) - 1)
        return found._replace(finding="diverged") if found and arm.diverged else found

    @cached_property
    def drawn(self) -> list[ArmResults]:
        """The arms that the figures show. Of very many, those are the baseline and the best on validation."""

        def rank(arm: ArmResults) -> tuple[bool, float]:
            return arm is not self.baseline, fmean(self.losses(arm, "valid").values()) if arm.finished else math.inf

        kept = {arm.name for arm in sorted(self.arms, key=rank)[:MOST_DRAWN]}
        return [arm for arm in self.arms if arm.name in kept]

    @cached_property
    def levels(self) -> dict[str, Levels]:
        """For each arm, its level of each factor that varies. A plan that does not state them has its settings."""
        stated = [arm.plan.get("levels") for arm in self.arms]
        if not all(levels and levels.keys() == (stated[0] or {}).keys() for levels in stated):
            keys = list(dict.fromkeys(key for arm in self.arms for key in arm.plan["swept"]))
            values = [arm.plan["identity"] | arm.plan["swept"] for arm in self.arms]
            stated = [{key: level_name(key, value.get(key), keys) for key in keys} for value in values]
        every: list[Any] = stated
        varied = [key for key in every[0] if len({levels[key] for levels in every}) > 1]
        return {arm.name: {key: levels[key] for key in varied} for arm, levels in zip(self.arms, every, strict=True)}

    @cached_property
    def design(self) -> Design | None:
        """Where the arms cross two or more factors, and fill most of that grid."""
        # The runs that survived would flatter an arm that diverged.
        cells = [(self.levels[arm.name], {} if arm.diverged else self.losses(arm)) for arm in self.arms]
        reference = self.levels[self.baseline.name]
        design = Design(cells, reference, [factor for factor in reference if self._changes_the_text(factor)])
        points = len({tuple(levels.values()) for levels in self.levels.values()})
        is_grid = points == len(self.arms) > 0.75 * math.prod(map(len, design.levels.values()))
        return design if is_grid and len(design.levels) > 1 and design.compared else None

    def _changes_the_text(self, factor: str) -> bool:
        texts: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for arm in self.arms:
            texts[tuple(level for key, level in self.levels[arm.name].items() if key != factor)].add(arm.text)
        return any(len(found) > 1 for found in texts.values())


def read_sweep(folder: SweepFolder) -> Results:
    plan, arms, remarks = folder.plan(), {}, []
    for name, entry in plan["arms"].items():
        search = read_json(folder.search(name)) if folder.search(name).exists() else {}
        arms[name] = ArmResults(name, entry, search, {})
        for seed in plan["seeds"]:
            if ((cell := folder.final_cell(name, seed)) / RESULT).exists():
                run = _read_run(cell, cell.relative_to(folder.path).as_posix(), read_json(cell / RESULT, ["status"]))
                if run.summary["extended"]:  # it followed another schedule
                    remarks.append(f"{cell} was extended, and is left out.")
                else:
                    arms[name].runs[seed] = run
    per_word = len({arm.plan["identity"]["tokenizer_hash"] for arm in arms.values()}) > 1
    if not per_word or all("test_size" in arm.plan for arm in arms.values()):
        for arm in arms.values():  # the hash is of the tokens, so across tokenizers the text is known by its size
            arm.text = str(arm.plan["test_size"] if per_word else arm.plan["identity"]["corpus_hashes"]["test"])
    corpus = plan["corpus"] if len({arm.text for arm in arms.values()}) == 1 else "several corpora"
    seeds, tokens = len(plan["seeds"]), arms[plan["baseline"]].plan["tokens"]
    return Results(
        f"Sweep {plan['name']} on {corpus}: {seeds} seed{'s' * (seeds > 1)}, {tokens:,} training tokens a run",
        list(arms.values()),
        arms[plan["baseline"]],
        "test",
        plan["match"],
        plan["match_within"],
        rates_are_tuned=len(plan["rate_factors"]) > 1,
        per_word=per_word,
        missing_runs=[f"{a.name}, seed {seed}" for a in arms.values() for seed in plan["seeds"] if seed not in a.runs],
        remarks=remarks,
    )


def _read_run(path: Path, name: str, result: dict[str, Any] | None = None) -> Run:
    folder = RunFolder(path)
    if not folder.summary_file.exists():
        raise UserError(f"{path} holds no run. Name run folders, or one sweep's folder without --out.")
    summary = folder.summary()
    own = {"lr": summary["identity"]["optim.lr"], "seed": summary["identity"]["seed"], "status": summary["status"]}
    return Run(name, result or own | {"valid_loss": summary.get("valid_loss")}, summary, read_metrics(folder.metrics))


def read_runs(paths: list[Path]) -> Results:
    """Runs that differ only in their seeds make one arm. The first run's arm is the baseline."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for path in paths:
        run = _read_run(path, str(path))
        groups[json.dumps(_settings(run), sort_keys=True)].append(run)
    settings = [_settings(runs[0]) for runs in groups.values()]
    differing = [key for key in settings[0] if any(other[key] != settings[0][key] for other in settings)]
    arms, remarks = [], []
    for runs, values in zip(groups.values(), settings, strict=True):
        arms.append(arm := _arm_of(runs, values, differing))
        for run in runs:
            if (same := arm.runs.setdefault(run.result["seed"], run)) is not run:
                remarks.append(f"{run.name} has the settings and the seed of {same.name}, and is left out.")
            elif run.result["status"] not in ("finished", "diverged"):
                remarks.append(f"{run.name} is {run.result['status']}, so it has no final figure.")
    if "tokenizer" in differing:
        remarks.append("The tokenizers differ. Compare the bits per byte that `evaluate` gives on one text.")
    if "corpus" in differing:
        remarks.append("The corpora differ, which makes the comparison unfair.")
    if "model.sentence_level" in differing:
        remarks.append("Some runs score each line alone, and others see the lines before it.")
    if "init_from" in differing:
        remarks.append("The runs start from different weights, whose own training is not counted here.")
    if "extended" in differing:
        remarks.append("Some runs were extended, and so followed another schedule.")
    title = f"Run {paths[0]}" if len(paths) == 1 else f"{len(paths)} runs, grouped by their settings"
    return Results(title, arms, arms[0], "valid", remarks=remarks)


def _settings(run: Run) -> dict[str, Any]:
    """What makes two runs alike, apart from the seed."""
    summary = run.summary
    values = Config().identity() | summary["identity"]
    hashes = {"corpus": values.pop("corpus_hashes")["train"], "tokenizer": values.pop("tokenizer_hash")}
    hashes |= {"valid": summary["corpus_hashes"]["valid"], "init_from": values.pop("init_from", None)}
    del values["seed"]
    short = {name: value and value[:6] for name, value in hashes.items()}
    budget = {f"budget.{unit}": amount for unit, amount in summary["budget"].items()}
    return values | short | budget | {"extended": summary["extended"]}


def _arm_of(runs: list[Run], values: dict[str, Any], differing: list[str]) -> ArmResults:
    summary, swept = runs[0].summary, {key: values[key] for key in differing}
    unit = ModelConfig(kind=values["model.kind"], gate=values["model.gate"]).unit_name
    plan = {key: summary.get(key) for key in ("stack_parameters", "parameters", "receptive_field")}
    plan |= {
        "swept": swept,
        "gate": unit,
        "identity": values,
        "tokens": max(run.summary.get("tokens", 0) for run in runs),
    }
    name = ", ".join(level_name(key, value, differing) for key, value in swept.items()) or unit
    text = summary["tokenizer_hash"] + summary["corpus_hashes"]["valid"]
    return ArmResults(name, plan, {"lr": values["optim.lr"], "at_edge": False}, {}, text)
