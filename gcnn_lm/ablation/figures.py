"""The report's figures, one panel each, so that they flow on a narrow screen and drop into a paper."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from gcnn_lm.ablation.results import ArmResults, Results, Run
from gcnn_lm.gates import GATES
from gcnn_lm.plugins import MIXERS

# Okabe and Ito's colours, then three of Paul Tol's: both sets are made for colour-blind readers.
COLOURS = ["#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#000000", "#56B4E9", "#882255", "#999933", "#332288"]
MARKERS = "os^DvPX<>*"
LINES = ["-", "--", ":", "-."]

Style = dict[str, Any]
Curve = tuple[Sequence[Any], Sequence[Any]]


class Panel(NamedTuple):
    section: str
    name: str
    caption: str
    figure: Figure


def draw_panels(results: Results, probes: dict[str, Any]) -> Iterator[Panel]:
    arms = [arm for arm in results.arms if arm.finished]
    styles = _styles(results.arms)

    def lines(curve: Callable[[ArmResults], Curve], x: str, y: str, among: list[ArmResults] = arms) -> Figure:
        return _lines({arm.name: curve(arm) for arm in among}, styles, x, y)

    def by_layer(figure: str, y: str, moment: int = -1) -> Figure:
        return lines(lambda arm: _layer_curve(arm, lambda layer: layer[figure], moment), "layer", y)

    def bars(value: Callable[[ArmResults], Any], x: str) -> Figure:
        return _bars({arm.name: value(arm) for arm in arms}, styles, x)

    if arms:
        section = "Perplexity"
        yield Panel(section, "perplexity", "Test, with 95% intervals. Small marks are seeds.", _dots(results, styles))
        searched = [arm for arm in results.arms if arm.search.get("trials")]
        if searched:
            figure = lines(_rate_curve, "learning rate", "validation perplexity", searched)
            yield Panel(section, "learning-rate", "The rate search. A rate that diverged has no point.", figure)
        for x, label in (("tokens", "training tokens"), ("seconds", "training seconds")):
            figure = lines(lambda arm, x=x: _learning_curve(arm, x), label, "validation perplexity")  # type: ignore[misc]
            yield Panel("Learning curves", f"learning-{x}", f"Against {x}, on the validation sample.", figure)

        section = "Gradient flow"
        for figure_name, what in (("weight_grad_norm", "weight"), ("input_grad_norm", "input")):
            for moment, name, when in ((0, "start", "After warm-up"), (-1, "end", "At the end")):
                figure = by_layer(figure_name, f"{what} gradient norm", moment)
                yield Panel(section, f"{what}-gradient-{name}", f"{when}, at each layer's {what}s.", figure)

        section = "Inside the gates"
        paths = lines(lambda arm: _layer_curve(arm, _path_ratio), "layer", "value path / gate path")
        yield Panel(section, "paths", "Gradient through the value over that through the gate; gated units only.", paths)
        yield Panel(section, "opening", "The mean output of the gate.", by_layer("gate_opening", "mean opening"))
        caption = "Activations whose slope is under a tenth of the full slope."
        yield Panel(section, "saturation", caption, by_layer("saturated", "share saturated"))
        yield Panel(section, "dead-units", "Units saturated on every sampled token.", by_layer("dead", "share dead"))

        section = "Cost"
        figure = bars(lambda arm: arm.mean("clipped_share"), "share of steps clipped")
        yield Panel(section, "clipping", "Steps whose gradient was clipped.", figure)
        figure = bars(lambda arm: arm.mean("tokens_per_second"), "training tokens/s")
        yield Panel(section, "speed", "Speed of one cell, while others ran beside it.", figure)
        figure = bars(lambda arm: arm.plan["stack_parameters"], "stack parameters")
        yield Panel(section, "size", "Parameters without the embedding and the head.", figure)

    gate_styles = {gate: _style(_units(results.arms).index(gate)) for gate in probes}
    for start, words in (("shared", "one initial gain for all gates"), ("own", "each gate's own initial gain")):
        curves = {gate: (probe["depths"], probe[start]) for gate, probe in probes.items()}
        figure = _lines(curves, gate_styles, "stack depth", "gradient norm at the input")
        yield Panel("Depth probe", f"probe-{start}", f"Untrained, with no skips or norms; {words}.", figure)


def _style(index: int, variant: int = 0) -> Style:
    line = LINES[(variant + index // len(COLOURS)) % len(LINES)]
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[(index + variant) % len(MARKERS)], "ls": line}


def _units(arms: list[ArmResults]) -> list[str]:
    """The built-in gates and mixers, then the plug-ins."""
    return list(dict.fromkeys([*GATES, *list(MIXERS)[1:], *(arm.plan["gate"] for arm in arms)]))


def _styles(arms: list[ArmResults]) -> dict[str, Style]:
    """A gate keeps its colour in every report. Where all arms share one gate, colour tells the arms apart instead."""
    units = _units(arms)
    if len({arm.plan["gate"] for arm in arms}) == 1:
        return {arm.name: _style(units.index(arm.plan["gate"]) + index) for index, arm in enumerate(arms)}
    seen: Counter[str] = Counter()
    styles = {}
    for arm in arms:
        styles[arm.name] = _style(units.index(arm.plan["gate"]), variant=seen[arm.plan["gate"]])
        seen[arm.plan["gate"]] += 1
    return styles


def _mean_over_seeds(arm: ArmResults, values: Callable[[Run], list[Any]]) -> np.ndarray:
    """A missing value (null) becomes NaN, which is not drawn."""
    rows = [values(run) for run in arm.finished.values()]
    return np.array([row for row in rows if len(row) == len(rows[0])], dtype=float).mean(axis=0)


def _learning_curve(arm: ArmResults, x: str) -> Curve:
    points = _mean_over_seeds(
        arm, lambda run: [(row[x], row["valid_loss"]) for row in run.metrics if {x, "valid_loss"} <= row.keys()]
    ).reshape(-1, 2)
    return points[:, 0].tolist(), np.exp(points[:, 1]).tolist()


def _rate_curve(arm: ArmResults) -> Curve:
    trials = arm.search["trials"]
    return [trial["lr"] for trial in trials], np.exp(np.array([t["valid_loss"] for t in trials], dtype=float)).tolist()


def _layer_curve(arm: ArmResults, value: Callable[[dict[str, Any]], Any], moment: int = -1) -> Curve:
    def layers(run: Run) -> list[Any]:
        warm = min(run.summary["identity"]["optim.warmup_steps"], run.summary["steps"])
        diagnosed = [row["gradients"] for row in run.metrics if "gradients" in row and row["step"] >= warm]
        return [value(layer) for layer in diagnosed[moment]] if diagnosed else []

    means = _mean_over_seeds(arm, layers).tolist()
    return range(len(means)), means


def _path_ratio(layer: dict[str, Any]) -> float | None:
    return layer["value_path_norm"] / layer["gate_path_norm"] if layer["gate_path_norm"] else None


def _axes(x: str, y: str = "", rows: int = 0) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, max(3.2, 0.25 * rows)), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6", axis="both" if y else "x")
    for axis, label in ((axes.xaxis, x), (axes.yaxis, y)):
        if label.startswith("share"):
            axis.set_major_formatter(PercentFormatter(1))
        elif "tokens" in label or "parameters" in label:
            axis.set_major_formatter(EngFormatter(sep=""))
            axis.set_major_locator(MaxNLocator(5))
    return figure, axes


def _plain(name: str) -> str:
    """Short enough to leave room for the plot, and not read as mathematics."""
    return (name if len(name) <= 32 else f"{name[:16]}…{name[-15:]}").replace("$", r"\$")


def _lines(curves: dict[str, Curve], styles: dict[str, Style], x: str, y: str) -> Figure:
    figure, axes = _axes(x, y)
    drawn, everything = {}, []
    for name, (xs, ys) in curves.items():
        values = np.array(ys, dtype=float)
        if np.isfinite(values).any():
            (drawn[_plain(name)],) = axes.plot(xs, values, markersize=4, linewidth=1.4, clip_on=False, **styles[name])
            everything += values[np.isfinite(values) & (values > 0)].tolist()
    if y.startswith("share"):
        axes.set_ylim(0, max(0.01, axes.get_ylim()[1]))
    elif everything and max(everything) > 10 * min(everything):
        axes.set_yscale("log")
    elif x == "layer":
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    if x == "layer":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif x == "learning rate" and drawn:
        axes.set_xscale("log")
        rates = sorted({rate for xs, _ in curves.values() for rate in xs})
        rates = rates[:: 1 + len(rates) // 8]
        axes.set_xticks(rates, [f"{rate:.3g}" for rate in rates])
        axes.minorticks_off()
    if 0 < len(drawn) <= 20:  # a longer legend would leave no room; the bars show each arm's colour
        columns = max(1, min(5, 52 // (max(map(len, drawn)) + 7)))
        figure.legend(list(drawn.values()), list(drawn), loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [_plain(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def _bars(values: dict[str, float], styles: dict[str, Style], x: str) -> Figure:
    figure, axes = _axes(x, rows=len(values))
    colours = [styles[name]["color"] for name in values]
    bars = axes.barh(range(len(values)), list(values.values()), height=0.6, color=colours)
    axes.bar_label(bars, fmt="{:.1%}" if x.startswith("share") else "{:,.0f}", padding=3)
    axes.set_xlim(0, max(0.01, 1.2 * axes.get_xlim()[1]))
    _name_rows(axes, list(values))
    return figure


def _dots(results: Results, styles: dict[str, Style]) -> Figure:
    figure, axes = _axes(f"test {results.measure}", rows=len(results.arms))
    for row, arm in enumerate(results.arms):
        if (found := results.perplexity(arm, "test")) is None:
            continue
        colour, seeds = styles[arm.name]["color"], np.exp(list(results.losses(arm, "test").values()))
        axes.plot(seeds, [row + 0.18] * len(seeds), "|", color=colour, markersize=6)
        axes.plot(found.mean, row, styles[arm.name]["marker"], color=colour, markersize=5)
        if found.low is not None and found.high is not None:
            axes.hlines(row, found.low, found.high, color=colour, linewidth=2)
    _name_rows(axes, [arm.name for arm in results.arms])
    return figure
