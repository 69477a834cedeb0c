"""The kinds of figure. Each is one column wide, so that it flows on a narrow screen and drops into a paper."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from gcnn_lm.ablation.statistics import Estimate

WIDTH = 4.6  # inches
MOST_MARKERS = 12  # on one line
WIDE_PERPLEXITIES = 5  # the ratio of highest to lowest past which a scale is logarithmic

Style = dict[str, Any]


class Line(NamedTuple):
    name: str
    style: Style
    x: Sequence[Any]
    y: Any
    low: Any = None  # of its band
    high: Any = None


def plain(name: str, most: int = 32) -> str:
    """Short enough to leave room for the plot, and not read as mathematics."""
    return (name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}").replace("$", r"\$")


def _grid(count: int, columns: int, height: float, gap: float, top: float) -> tuple[Figure, list[Axes]]:
    """The margins are set in inches, since matplotlib's own layout draws every figure twice."""
    rows, bottom = math.ceil(count / columns), 0.55
    total = top + rows * (height + gap) - gap + bottom
    figure = Figure(figsize=(WIDTH, total))
    margins = {"left": 0.16, "right": 0.97, "top": 1 - top / total, "bottom": bottom / total}
    grid = figure.add_gridspec(rows, columns, hspace=gap / height, wspace=0.3, **margins)
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def _label(figure: Figure, x: str, y: str) -> None:
    figure.supxlabel(plain(x, 50), x=0.56, y=0.06 / figure.get_figheight(), fontsize="medium")
    figure.supylabel(y, x=0.005, fontsize="medium")


def _style_axes(axes: Axes, x: str, y: str, ticks: int = 5) -> None:
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6", axis="both" if y else "x")
    for axis, label in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_major_locator(MaxNLocator(ticks, integer=label in ("layer", "step"), steps=[1, 2, 5, 10]))
        if label.startswith("share"):
            axis.set_major_formatter(PercentFormatter(1))
        elif "tokens" in label or "parameters" in label:
            axis.set_major_formatter(EngFormatter(sep=""))


def lines(facets: dict[str, list[Line]], x: str, y: str, ticked: bool = False) -> Figure | None:
    """A small plot for each facet. `ticked` puts a tick at each x, on a logarithmic scale. None if all is NaN."""
    facets = {title: kept for title, every in facets.items() if (kept := [c for c in every if np.isfinite(c.y).any()])}
    if not facets:
        return None
    named = {(plain(line.name), str(line.style)): line for every in facets.values() for line in every}
    is_single, has_own_legends = len(facets) == 1, len(named) > 10
    legend_columns = max(1, min(5, 52 // (max(len(name) for name, _ in named) + 7)))
    top = 0.3 if has_own_legends else 0.2 * math.ceil(len(named) / legend_columns) + (0.15 if is_single else 0.4)
    figure, grid = _grid(len(facets), 1 if is_single or has_own_legends else 2, 2.4 if is_single else 1.5, 0.55, top)
    handles = {}
    for axes, (title, every) in zip(grid, facets.items(), strict=True):
        _style_axes(axes, x, y, 5 if is_single else 3)
        for line in every:
            marks: Style = {"markersize": 4 if is_single else 3, "markevery": math.ceil(len(line.x) / MOST_MARKERS)}
            (handles[plain(line.name), str(line.style)],) = axes.plot(
                line.x, line.y, linewidth=1.4, **marks, **line.style
            )
        _scale(axes, every, x, y, ticked)
        bottom, top_of_lines = axes.get_ylim()
        for line in (line for line in every if line.low is not None):
            axes.fill_between(line.x, line.low, line.high, color=line.style["color"], alpha=0.15, linewidth=0)
        low, high = axes.get_ylim()  # with the bands, of which a very wide one must not flatten the lines
        axes.set_ylim(max(low, min(bottom, bottom / 1.25)), min(high, 1.25 * top_of_lines))
        axes.set_title("" if is_single else plain(title, 30), fontsize=7.5, y=1, pad=3)
        if has_own_legends:
            box = axes.get_position()
            axes.set_position((box.x0, box.y0, 0.58 * box.width, box.height))
            names = [plain(line.name, 20) for line in every]
            axes.legend(axes.lines, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7)
    if not has_own_legends:
        figure.legend(
            list(handles.values()), [n for n, _ in handles], loc="upper center", ncols=legend_columns, frameon=False
        )
    _label(figure, x, y)
    return figure


def _scale(axes: Axes, every: list[Line], x: str, y: str, ticked: bool) -> None:
    values = np.concatenate([np.asarray(line.y, dtype=float) for line in every])
    values = values[np.isfinite(values) & (values > 0)]
    if y.startswith("share"):
        axes.set_ylim(0, max(0.01, axes.get_ylim()[1]))
    elif len(values) and (span := values.max() / values.min()) > (WIDE_PERPLEXITIES if "perplexity" in y else 10):
        axes.set_yscale("log")
        _log_ticks(axes.yaxis, span)
    elif x in ("layer", "step") and "perplexity" not in y:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    if ticked:
        places = sorted({place for line in every for place in line.x})
        axes.set_xscale("log" if places[0] > 0 else "linear")
        places = places[:: 1 + len(places) // (8 if axes.get_position().width > 0.5 else 4)]
        axes.set_xticks(places, [f"{place:.3g}" if place < 100 else f"{place:,.0f}" for place in places])
        axes.xaxis.set_minor_locator(NullLocator())


def _log_ticks(axis: Axis, span: float) -> None:
    axis.set(major_locator=LogLocator(subs=[1, 2, 5] if span < 50 else [1], numticks=5), minor_locator=NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def heat_maps(maps: dict[str, tuple[list[int], np.ndarray]], what: str) -> Figure | None:
    """Each is the steps, and the values (steps, layers). They share one logarithmic scale."""
    values = np.concatenate([[], *(table.ravel() for _, table in maps.values())])
    if not len(values := values[np.isfinite(values) & (values > 0)]):
        return None
    lowest = max(np.quantile(values, 0.05), 1e-8 * values.max())  # one dead stack must not wash out the others
    norm = LogNorm(lowest, 1.001 * values.max())
    columns = 1 if len(maps) == 1 else 2
    figure, grid = _grid(len(maps), columns, 2.0 if columns == 1 else 0.9, 0.5, top=0.95)
    for axes, (name, (steps, table)) in zip(grid, maps.items(), strict=True):
        image = axes.imshow(table.T.clip(lowest), norm=norm, aspect="auto", origin="lower", interpolation="none")
        axes.set_xticks([0, len(steps) - 1], [f"{steps[0]:,}", f"{steps[-1]:,}"])
        axes.set_yticks([0, table.shape[1] - 1])
        axes.set_title(plain(name, 30), fontsize=7.5, y=1, pad=3)
    height = figure.get_figheight()
    bar = figure.add_axes((0.16, 1 - 0.35 / height, 0.81, 0.1 / height))
    figure.colorbar(image, bar, orientation="horizontal", extend="min")
    bar.set_title(what, fontsize="medium", y=1, pad=3)
    _label(figure, "step", "layer")
    return figure


def _rows(names: list[str], x: str) -> tuple[Figure, Axes]:
    figure, (axes,) = _grid(1, 1, max(1.2, 0.22 * len(names)), 0, top=0.1)
    names = [plain(name) for name in names]
    box, left = axes.get_position(), 0.05 + 0.0145 * max(map(len, names))
    axes.set_position((left, box.y0, box.x1 - left, box.height))
    _style_axes(axes, x, "", ticks=4)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel=x, ylim=(len(names) - 0.5, -0.5))
    return figure, axes


def bars(values: dict[str, float], styles: dict[str, Style], x: str) -> Figure:
    figure, axes = _rows(list(values), x)
    drawn = axes.barh(range(len(values)), list(values.values()), 0.6, color=[styles[name]["color"] for name in values])
    axes.bar_label(drawn, fmt="{:.1%}" if x.startswith("share") else "{:,.0f}", padding=3)
    axes.set_xlim(0, max(0.01, 1.35 * axes.get_xlim()[1]))
    return figure


def dots(rows: dict[str, tuple[Estimate | None, Sequence[float]]], styles: dict[str, Style], x: str) -> Figure:
    """For each row, an estimate with its interval, and small marks for the values behind it."""
    figure, axes = _rows(list(rows), x)
    seen = [value for _, values in rows.values() for value in values]
    for row, (name, (found, values)) in enumerate(rows.items()):
        if found is not None:
            colour = styles[name]["color"]
            axes.plot(values, [row + 0.18] * len(values), "|", color=colour, markersize=6)
            axes.plot(found.mean, row, styles[name]["marker"], color=colour, markersize=5)
            if found.low is not None and found.high is not None:
                axes.hlines(row, max(found.low, min(seen) / 1.5), min(found.high, 1.5 * max(seen)), colour, linewidth=2)
    if seen and (span := max(seen) / min(seen)) > WIDE_PERPLEXITIES:
        axes.set_xscale("log")
        _log_ticks(axes.xaxis, span)
    return figure
