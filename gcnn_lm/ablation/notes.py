"""What a reader must know before believing a report: what was unfair, what is missing, and how sure it is."""

import math
from collections import defaultdict
from collections.abc import Iterator

from gcnn_lm.ablation.findings import listed
from gcnn_lm.ablation.results import LEAST_FALL, MOST_DRAWN, ArmResults, Results
from gcnn_lm.inference.caveats import caveats

SAME_SIZE = 1.02


def notes(results: Results) -> list[str]:
    arms = results.arms
    found = [*_sizes(results), *_training(results)] if len(arms) > 1 else []
    if edge := [arm.name for arm in arms if arm.search.get("at_edge")]:
        found.append(f"* The best rate for {listed(edge)} lies at the edge of the widened grid.")
    found += [
        f"{a.name}: {a.diverged} of {len(a.runs)} runs diverged; its figures omit them." for a in arms if a.diverged
    ]
    if stalled := [f"{arm.name} ({arm.stalled} of {len(arm.runs)} runs)" for arm in arms if arm.stalled]:
        found.append(f"The training loss fell by under {LEAST_FALL:.0%}, so little was learnt, in {listed(stalled)}.")
    if results.missing_runs:
        found.append(f"Not done yet: {listed(results.missing_runs)}.")
    if len(arms) > len(results.drawn):
        found.append(f"The figures show the baseline and the arms that did best on validation, {MOST_DRAWN} in all.")
    if len(arms) > 1:
        found += _intervals(results)
    return found + results.remarks + caveats(results.evaluations, about_unknowns=results.per_word)


def _sizes(results: Results) -> Iterator[str]:
    groups: dict[str, list[ArmResults]] = defaultdict(list)
    for arm in results.arms:
        groups[str([arm.plan["swept"].get(key) for key in results.match_within])].append(arm)
    stack, whole = (max(_spread(arms, size) for arms in groups.values()) for size in ("stack_parameters", "parameters"))
    sizing = {"parameters": "Equal stack parameters", "width": "Sizes were not matched"}.get(results.match)
    sizing = sizing or ("Stacks agree" if stack <= SAME_SIZE else "The sizes differ, which makes the comparison unfair")
    within = f" within each level of {listed(results.match_within)}" if results.match_within else ""
    yield f"{sizing}{within}: the largest stack is {stack:.3f} times the smallest."
    if (overall := _spread(results.arms, "stack_parameters")) > SAME_SIZE * stack:
        yield f"Across those levels it is {overall:.1f} times, so their comparison is also one of sizes."
    if whole > SAME_SIZE * stack:
        yield f"With the embeddings and the head, the largest model is {whole:.2f} times the smallest, which is unfair."


def _spread(arms: list[ArmResults], size: str) -> float:
    return float(max(arm.plan[size] for arm in arms) / min(arm.plan[size] for arm in arms))


def _training(results: Results) -> Iterator[str]:
    if not results.rates_are_tuned:
        yield "The learning rates were not tuned."
    tokens = [arm.plan["tokens"] for arm in results.arms]
    if not math.isclose(min(tokens), max(tokens), rel_tol=0.02):
        yield f"The arms train on unequal budgets, from {min(tokens):,} to {max(tokens):,} tokens."


def _intervals(results: Results) -> Iterator[str]:
    if max(len(arm.finished) for arm in results.arms) == 1:
        yield "Each arm has one seed, so there are no intervals."
    elif design := results.design:
        varied = [*((factor,) for factor in design.compared), *design.pairs()]
        families = sum(len(design.settings(*factors)) + (len(factors) < len(design.levels)) for factors in varied)
        yield (
            f"The 95% intervals are widened within each of {families} families of comparisons, not across them. "
            "About one family in twenty shows a difference by chance."
        )
    if len({frozenset(arm.finished) for arm in results.arms if arm.finished}) > 1:
        yield "The arms' seeds differ. A ratio pairs the seeds that its arms share, unless that drops half of an arm's."
