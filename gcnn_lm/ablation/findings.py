"""Puts results into words."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from gcnn_lm.ablation.factors import Design, Effect, Levels
from gcnn_lm.ablation.results import ArmResults, Results
from gcnn_lm.ablation.statistics import NOT_DISTINGUISHABLE, ONE_SEED

WORDING = {"better": "better than", "worse": "worse than", NOT_DISTINGUISHABLE: "not distinguishable from"}
NO_TEST = "one seed cannot show whether that is more than noise"
NOT_TESTED = "not tested against"
MOST_LISTED = 8


def verdict(results: Results) -> str:
    """Validation chooses the arm. In a sweep, test says whether it differs from the baseline."""
    sound = [arm for arm in results.arms if arm.finished and not arm.diverged]
    if not sound:
        return "No arm has finished its runs without diverging, so there is no verdict."
    if not results.is_comparable:
        return "These runs were scored on different tokens, so their perplexities do not compare."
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
            return f"; the baseline, {baseline}, has no finished run"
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


def findings(results: Results) -> Iterator[str]:
    """For a grid: what diverged, each level of each factor, and each pair of factors."""
    if design := results.design:
        if diverged := [f"{arm.name} ({arm.diverged} of {len(arm.runs)} runs)" for arm in results.arms if arm.diverged]:
            yield f"These arms diverged, and are left out of every comparison: {listed(diverged)}."
        yield from effects_in_words(design)


def effects_in_words(design: Design) -> Iterator[str]:
    for factor in design.compared:
        simple = [effect for held in design.settings(factor) for effect in design.effects(factor, within=held)]
        if not any(effect.is_tested for effect in simple):
            yield f"{listed(design.levels[factor])} cannot be told apart, since no comparison has two seeds."
            continue
        for level in design.others(factor):
            yield _where_it_differs(level, design.reference[factor], [e for e in simple if e.changed[factor] == level])
    for first, second in design.pairs():
        yield from _interaction(design, first, second)


def _where_it_differs(level: str, reference: str, effects: list[Effect]) -> str:
    places: dict[str, list[Levels]] = {words: [] for words in [*WORDING.values(), NOT_TESTED]}
    for effect in effects:
        finding = effect.comparison.finding if effect.comparison else ""
        places[WORDING.get(finding, NOT_TESTED)].append(effect.within)
    usual = max(places, key=lambda words: len(places[words]))
    count, every = len(places[usual]), [effect.within for effect in effects]
    if count == len(every):
        return f"{level} is {usual} {reference} in every setting."
    rest = [f"{usual} {reference} in the other {count} settings"] if count > 2 else []
    spelt_out = [words for words in places if places[words] and not (rest and words == usual)]
    clauses = [f"{words} {reference} {_where(places[words], every)}" for words in spelt_out]
    return f"{level} is {'. It is '.join(clauses + rest)}."


def _where(settings: list[Levels], every: list[Levels]) -> str:
    for factor, level in settings[0].items():
        if len(settings) > 1 and settings == [setting for setting in every if setting[factor] == level]:
            return f"in every setting with {level}"
    return f"at {listed([*map(named, settings)])}"


def _interaction(design: Design, first: str, second: str) -> Iterator[str]:
    """Within each setting of any further factors, since opposite changes would cancel in their mean."""
    shown: list[tuple[float, Effect]] = []  # with its ratio of ratios
    is_shown: dict[str, bool] = defaultdict(bool)  # in each setting that could be tested
    for held in design.settings(first, second):
        for effect in design.effects(first, second, within=held):
            if effect.comparison and effect.is_tested:
                differs = effect.comparison.finding != NOT_DISTINGUISHABLE
                is_shown[named(held)] |= differs
                shown += [(effect.comparison.ratio.mean, effect)] if differs else []
    claim = f"effect of {factor_name(design, first)} depends on {factor_name(design, second)}"
    if not shown:
        if is_shown:
            yield f"These runs cannot show that the {claim}."
        return
    change, largest = max(shown, key=lambda found: abs(math.log(found[0])))
    where, elsewhere = (
        [place for place in is_shown if place and is_shown[place] == wanted] for wanted in (True, False)
    )
    text = f"The {claim}{f' at {listed(where)}' if where else ''}. "
    text += f"The largest change{f', at {named(largest.within)},' if len(where) > 1 else ''} is in the ratio of "
    text += f"{largest.changed[first]} to {design.reference[first]}, which is {change:.3f} times as large at "
    text += f"{largest.changed[second]} as at {design.reference[second]}."
    yield text + (f" These runs cannot show a change at {listed(elsewhere)}." if elsewhere else "")


def factor_name(design: Design, factor: str) -> str:
    return f"the choice between {listed(design.levels[factor])}" if factor == "arms" else factor


def named(levels: Levels) -> str:
    return ", ".join(levels.values())


def listed(names: list[str]) -> str:
    separator = "; " if any("," in name for name in names) else ", "
    names = names if len(names) <= MOST_LISTED else [*names[: MOST_LISTED - 1], f"{len(names) - MOST_LISTED + 1} more"]
    return names[0] if len(names) == 1 else f"{separator.join(names[:-1])} and {names[-1]}"
