"""Puts results into words and tables."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from gcnn_lm.ablation.factors import Design, Effect, Levels
from gcnn_lm.ablation.results import ArmResults, Results
from gcnn_lm.ablation.statistics import NOT_DISTINGUISHABLE, ONE_SEED
from gcnn_lm.inference.caveats import caveats

WORDING = {"better": "better than", "worse": "worse than", NOT_DISTINGUISHABLE: "not distinguishable from"}
NO_TEST = "one seed cannot show whether that is more than noise"
NOT_TESTED = "not tested against"
MOST_LISTED = 8


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def verdict(results: Results) -> str:
    """Validation chooses the arm. In a sweep, test says whether it differs from the baseline."""
    sound = [arm for arm in results.arms if arm.finished and not arm.diverged]
    if not sound:
        return "No arm has finished its runs without diverging, so there is no verdict."
    if not results.is_comparable:
        return "These runs were validated on different tokens, so their perplexities do not compare."
    best = min(sound, key=lambda arm: fmean(results.losses(arm, "valid").values()))
    found = results.perplexity(best)
    assert found is not None
    figure = f"a {results.split_name} {results.measure} of {found.mean:.1f}"
    if len(results.arms) == 1:
        return f"{best.name} has {figure}."
    among = " among the arms that never diverged" if any(arm.diverged for arm in results.arms) else ""
    so_far = "So far, " if results.missing_runs else ""
    return f"{so_far}{best.name} is best on validation{among}, with {figure}{_against_the_rest(results, best)}."


def _against_the_rest(results: Results, best: ArmResults) -> str:
    if results.design:  # the findings compare like with like
        return ""
    baseline, on = results.baseline.name, f"; on {results.split_name} it is"
    if best is not results.baseline:
        if (found := results.comparison(best)) is None:
            return f"; the baseline, {baseline}, has no finished run to pair it with"
        if found.finding == ONE_SEED:
            return f"; {NO_TEST}"
        return f"{on} {WORDING[found.finding]} {baseline} (ratio {found.ratio.text('.3f')})"
    others = {arm.name: found.finding for arm in results.arms if (found := results.comparison(arm))}
    reverse = {"worse": "better", "better": "worse", NOT_DISTINGUISHABLE: NOT_DISTINGUISHABLE}
    clauses = [
        f"{WORDING[ours]} {listed(names)}"
        for theirs, ours in reverse.items()
        if (names := [name for name, finding in others.items() if finding == theirs])
    ]
    return f"{on} {', and '.join(clauses)}" if clauses else f"; {NO_TEST}" if others else ""


def findings(design: Design) -> Iterator[str]:
    """A sentence for each factor, and one for each pair of factors."""
    for factor in design.levels:
        simple = [effect for held in design.settings(factor) for effect in design.effects(factor, within=held)]
        if all(not effect.comparison or effect.comparison.finding == ONE_SEED for effect in simple):
            yield f"The levels of {factor} cannot be told apart, since no comparison has two seeds."
            continue
        for level in design.others(factor):
            yield _where_it_differs(design, factor, level, [e for e in simple if e.changed[factor] == level])
    for first, second in itertools.combinations(design.levels, 2):
        tested = [e for e in design.effects(first, second) if e.comparison and e.comparison.finding != ONE_SEED]
        if found := [_named(e.changed) for e in tested if e.comparison and e.comparison.finding != NOT_DISTINGUISHABLE]:
            yield f"The effect of {first} depends on {second}, at {listed(found)}."
        elif tested:
            yield f"These runs cannot show that the effect of {first} depends on {second}."


def _where_it_differs(design: Design, factor: str, level: str, effects: list[Effect]) -> str:
    places: dict[str, list[str]] = defaultdict(list)
    for effect in effects:
        finding = effect.comparison.finding if effect.comparison else ""
        places[WORDING.get(finding, NOT_TESTED)].append(_named(effect.within))
    reference = _named({factor: design.reference[factor]})
    where = {words: f"at {listed(places[words])}" for words in [*WORDING.values(), NOT_TESTED] if words in places}
    if len(places[usual := max(places, key=lambda words: len(places[words]))]) == len(effects):
        where[usual] = "in every setting"
    elif len(places[usual]) > 2:
        del where[usual]  # so that it comes last
        where[usual] = f"in the other {len(places[usual])} settings"
    clauses = [f"{words} {reference} {place}" for words, place in where.items()]
    return f"{_named({factor: level})} is {'. It is '.join(clauses)}."


def tables(results: Results) -> Iterator[Table]:
    """The first is the main one."""
    header = ["arm", f"{results.split_name} {results.measure} (95%)", f"ratio to {results.baseline.name}", "finding"]
    header += ["valid", "rate", "stack size", "diverged"]
    rows = [_row(results, arm) for arm in results.arms]
    shown = [index for index in range(len(header)) if any(row[index] is not None for row in rows)]
    yield Table("Arms", [header[i] for i in shown], [[row[i] or "-" for i in shown] for row in rows])
    if design := results.design:
        yield from (_factor_table(design, factor) for factor in design.levels)
        pairs = itertools.combinations(design.levels, 2)
        rows = [[_named(e.changed), _cell(e, "shrinks", "grows")] for pair in pairs for e in design.effects(*pair)]
        yield Table("Interactions", ["levels", "the first one's ratio here, over that at the baseline's level"], rows)  # type: ignore[arg-type]


def _row(results: Results, arm: ArmResults) -> list[str | None]:
    """None marks a column that these results have no use for."""
    main, valid, found = results.perplexity(arm), results.perplexity(arm, "valid"), results.comparison(arm)
    against: list[str | None] = [found.ratio.text(".3f"), found.finding] if found else ["-", "-"]
    against[1] = "baseline" if arm is results.baseline else against[1]
    return [
        arm.name,
        main.text(".1f") if main else "-",
        *(against if len(results.arms) > 1 and results.is_comparable and not results.design else [None, None]),
        None if results.split == "valid" else f"{valid.mean:.1f}" if valid else "-",
        f"{arm.search['lr']:g}{'*' * arm.search['at_edge']}" if arm.search else "-",
        f"{arm.plan['stack_parameters']:,}",
        f"{arm.diverged} of {len(arm.runs)}",
    ]


def _factor_table(design: Design, factor: str) -> Table:
    rows = [[_named(held), *map(_cell, design.effects(factor, within=held))] for held in design.settings(factor)]
    rows.append(["main effect", *map(_cell, design.effects(factor))])
    header = ["at", *(_named({factor: level}) for level in design.others(factor))]
    return Table(f"Ratio of perplexity to {_named({factor: design.reference[factor]})}", header, rows)


def _cell(effect: Effect, lower: str = "better", higher: str = "worse") -> str:
    if effect.comparison is None:
        return "no runs to pair"
    ratio, finding = effect.comparison
    word = {"better": f", {lower}", "worse": f", {higher}"}.get(finding, "")
    return ratio.text(".3f") + word + (f", without {effect.left_out} of the settings" if effect.left_out else "")


def notes(results: Results) -> list[str]:
    arms = results.arms
    found = list(_fairness(results)) if len(arms) > 1 else []
    if edge := [arm.name for arm in arms if arm.search.get("at_edge")]:
        found.append(f"* The best rate for {listed(edge)} lies at the edge of the widened grid.")
    found += [
        f"{a.name}: {a.diverged} of {len(a.runs)} runs diverged; its figures omit them." for a in arms if a.diverged
    ]
    if results.missing_runs:
        found.append(f"{results.missing_runs} runs are not done yet.")
    if len(arms) > 1 and max(len(arm.finished) for arm in arms) == 1:
        found.append("Each arm has one seed, so there are no intervals.")
    return found + results.remarks + caveats(results.evaluations, about_unknowns=results.per_word)


def _fairness(results: Results) -> Iterator[str]:
    groups: dict[str, list[int]] = defaultdict(list)
    for arm in results.arms:
        groups[str([arm.plan["swept"].get(key) for key in results.match_within])].append(arm.plan["stack_parameters"])
    ratio = max(max(sizes) / min(sizes) for sizes in groups.values())
    sizing = {"parameters": "Equal stack parameters", "width": "Equal width, not equal size"}.get(results.match)
    within = f" within each level of {listed(results.match_within)}" if results.match_within else ""
    sizing = sizing or ("Sizes agree" if ratio <= 1.02 else "The sizes differ, which makes the comparison unfair")
    yield f"{sizing}{within}: the largest stack is {ratio:.3f} times the smallest."
    if not results.rates_are_tuned:
        yield "The learning rates were not tuned."
    tokens = [arm.plan["tokens"] for arm in results.arms]
    if not math.isclose(min(tokens), max(tokens), rel_tol=0.02):
        yield f"The arms train on unequal budgets, from {min(tokens):,} to {max(tokens):,} tokens."


def _named(levels: Levels) -> str:
    return ", ".join(levels.values())


def listed(names: list[str]) -> str:
    separator = "; " if any("," in name for name in names) else ", "
    names = names if len(names) <= MOST_LISTED else [*names[: MOST_LISTED - 1], f"{len(names) - MOST_LISTED + 1} more"]
    return names[0] if len(names) == 1 else f"{separator.join(names[:-1])} and {names[-1]}"
