"""Reads a sweep folder into results for each arm, and words the verdict."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from gcnn_lm.ablation.statistics import Comparison, Estimate, compare, estimate
from gcnn_lm.files import read_json
from gcnn_lm.inference.caveats import caveats
from gcnn_lm.runs.metrics import read_metrics
from gcnn_lm.runs.run_folder import RunFolder
from gcnn_lm.runs.sweep_folder import RESULT, SweepFolder


@dataclass
class Run:
    folder: Path
    result: dict[str, Any]
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]


@dataclass
class ArmResults:
    name: str
    plan: dict[str, Any]
    search: dict[str, Any]
    runs: dict[int, Run]  # by seed: the cells that are done, diverged ones too

    @property
    def finished(self) -> dict[int, Run]:
        return {seed: run for seed, run in self.runs.items() if run.result["status"] == "finished"}

    @property
    def diverged(self) -> int:
        return len(self.runs) - len(self.finished)

    def mean(self, figure: str) -> float | None:
        return fmean(run.summary[figure] for run in self.finished.values()) if self.finished else None


class Results:
    def __init__(self, folder: SweepFolder) -> None:
        self.plan = folder.plan()
        self.left_out: list[Path] = []
        self.arms = [self._read_arm(folder, name) for name in self.plan["arms"]]
        self.baseline = next(arm for arm in self.arms if arm.name == self.plan["baseline"])
        # Different tokenizers cut the same text into different numbers of tokens, so only words compare.
        self.per_word = len({arm.plan["identity"]["tokenizer_hash"] for arm in self.arms}) > 1
        self.measure = "word perplexity" if self.per_word else "perplexity"

    def _read_arm(self, folder: SweepFolder, name: str) -> ArmResults:
        runs = {}
        for seed in self.plan["seeds"]:
            if ((cell := folder.final_cell(name, seed)) / RESULT).exists():
                run = RunFolder(cell)
                runs[seed] = Run(cell, read_json(cell / RESULT, ["status"]), run.summary(), read_metrics(run.metrics))
                if runs[seed].summary["extended"]:  # it followed another schedule
                    self.left_out.append(runs.pop(seed).folder)
        search = read_json(folder.search(name)) if folder.search(name).exists() else {}
        return ArmResults(name, self.plan["arms"][name], search, runs)

    def losses(self, arm: ArmResults, split: str) -> dict[int, float]:
        losses = {}
        for seed, run in arm.finished.items():
            loss = run.result["test"]["nll"] if split == "test" else run.result["valid_loss"]
            losses[seed] = loss * (arm.plan["tokens_per_word"][split] if self.per_word else 1)
        return losses

    def perplexity(self, arm: ArmResults, split: str) -> Estimate | None:
        return estimate(list(self.losses(arm, split).values())).exp() if arm.finished else None

    def comparison(self, arm: ArmResults) -> Comparison | None:
        if arm is self.baseline:
            return None
        return compare(self.losses(arm, "test"), self.losses(self.baseline, "test"), len(self.arms) - 1)

    def verdict(self) -> str:
        """Validation chooses the arm; test says whether it differs from the baseline."""
        sound = [arm for arm in self.arms if arm.finished and not arm.diverged]
        if not sound:
            return "No arm has finished its runs without diverging, so there is no verdict."
        best = min(sound, key=lambda arm: fmean(self.losses(arm, "valid").values()))
        test = self.perplexity(best, "test")
        assert test is not None
        among = " among the arms that never diverged" if any(arm.diverged for arm in self.arms) else ""
        opening = f"{best.name} is best on validation{among}, with a test {self.measure} of {test.mean:.1f}"
        return f"{'So far, ' if self.missing_runs else ''}{opening}{self._against_the_rest(best)}."

    def _against_the_rest(self, best: ArmResults) -> str:
        if best is not self.baseline:
            if (found := self.comparison(best)) is None:
                return f"; the baseline, {self.baseline.name}, has no finished run to pair it with"
            if found.ratio.low is None:
                return "; one seed cannot show whether that is more than noise"
            link = "from" if found.finding == "not distinguishable" else "than"
            return f"; on test it is {found.finding} {link} {self.baseline.name} (ratio {found.ratio.text('.3f')})"
        others = {arm.name: found for arm in self.arms if (found := self.comparison(arm))}
        wording = {"worse": "better than", "better": "worse than", "not distinguishable": "not distinguishable from"}
        clauses = [
            f"{words} {_listed(names)}"
            for finding, words in wording.items()
            if (names := [name for name, found in others.items() if found.finding == finding])
        ]
        if clauses:
            return f"; on test it is {', and '.join(clauses)}"
        return "; one seed cannot show whether that is more than noise" if others else ""

    @property
    def missing_runs(self) -> int:
        return sum(len(self.plan["seeds"]) - len(arm.runs) for arm in self.arms)

    def notes(self) -> list[str]:
        sizes = [arm.plan["stack_parameters"] for arm in self.arms]
        sizing = "Equal stack parameters" if self.plan["match"] == "parameters" else "Equal width, not equal size"
        notes = [f"{sizing}: the largest stack is {max(sizes) / min(sizes):.3f} times the smallest."]
        if len(self.plan["rate_factors"]) == 1:
            notes.append("The learning rates were not tuned.")
        if edge := [arm.name for arm in self.arms if arm.search.get("at_edge")]:
            notes.append(f"* The best rate for {_listed(edge)} lies at the edge of the widened grid.")
        tokens = [arm.plan["tokens"] for arm in self.arms]
        if not math.isclose(min(tokens), max(tokens), rel_tol=0.02):
            notes.append(f"The arms train on unequal budgets, from {min(tokens):,} to {max(tokens):,} tokens.")
        for arm in self.arms:
            if arm.diverged:
                notes.append(f"{arm.name}: {arm.diverged} of {len(arm.runs)} runs diverged; its figures omit them.")
        if self.missing_runs:
            notes.append(f"{self.missing_runs} runs are not done yet.")
        notes += [f"{folder} was extended, and is left out." for folder in self.left_out]
        tests = [run.result["test"] for arm in self.arms for run in arm.finished.values()]
        return notes + caveats(tests, about_unknowns=self.per_word)


def _listed(names: list[str]) -> str:
    separator = "; " if any("," in name for name in names) else ", "
    return names[0] if len(names) == 1 else f"{separator.join(names[:-1])} and {names[-1]}"
