"""The report's tables."""

from collections.abc import Iterator
from typing import NamedTuple

from gcnn_lm.ablation.factors import Design, Effect
from gcnn_lm.ablation.findings import factor_name, named
from gcnn_lm.ablation.results import ArmResults, Results


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(results: Results) -> Iterator[Table]:
    """The first is the main one."""
    header = ["arm", f"{results.split_name} {results.measure} (95%)", f"ratio to {results.baseline.name}", "finding"]
    header += ["valid", "rate", "stack size", "diverged"]
    rows = [_row(results, arm) for arm in results.arms]
    shown = [index for index in range(len(header)) if any(row[index] is not None for row in rows)]
    yield Table("Arms", [header[i] for i in shown], [[row[i] or "-" for i in shown] for row in rows])
    if design := results.design:
        yield from (_factor_table(design, factor) for factor in design.compared)
        yield from (_interaction_table(design, *pair) for pair in design.pairs())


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
    rows = [[named(held), *map(_cell, design.effects(factor, within=held))] for held in design.settings(factor)]
    rows.append(["main effect", *map(_cell, design.effects(factor))])
    header = ["at", *design.others(factor)]
    return Table(f"Ratio of perplexity to {design.reference[factor]}", header, rows)


def _interaction_table(design: Design, first: str, second: str) -> Table:
    """With a third factor, in each of its settings and then as their mean."""
    settings = [held for held in design.settings(first, second) if held]
    rows = []
    for held in [*settings, {}]:
        place = [named(held) or "the mean of these"] if settings else []
        for effect in design.effects(first, second, within=held):
            rows.append([named(effect.changed), *place, _cell(effect, "shrinks", "grows")])
    header = ["levels", *(["at"] if settings else []), f"over that at {design.reference[second]}"]
    return Table(f"How the ratio to {design.reference[first]} changes with {factor_name(design, second)}", header, rows)


def _cell(effect: Effect, lower: str = "better", higher: str = "worse") -> str:
    if effect.comparison is None:
        return "not compared"
    ratio, finding = effect.comparison
    word = {"better": f", {lower}", "worse": f", {higher}"}.get(finding, "")
    return ratio.text(".3f") + word + (f", without {effect.left_out} of the settings" if effect.left_out else "")
