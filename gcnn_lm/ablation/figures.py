"""What the report draws."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from gcnn_lm.ablation import drawing
from gcnn_lm.ablation.drawing import Line, Style
from gcnn_lm.ablation.results import ArmResults, Results, Run
from gcnn_lm.gates import GATES
from gcnn_lm.plugins import MIXERS

# Okabe and Ito's colours, then three of Paul Tol's: both sets are made for colour-blind readers.
COLOURS = ["#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#000000", "#56B4E9", "#882255", "#999933", "#332288"]
MARKERS = "os^DvPX<>*"
LINES = ["-", "--", ":", "-."]
MOST_LINES = 10  # in one plot

Points = dict[Any, Any]  # a run's y at each x
LayerFigure = Callable[[dict[str, Any]], Any]


class Panel(NamedTuple):
    section: str
    name: str
    caption: str
    figure: Figure | None


def draw_panels(results: Results, probes: dict[str, Any]) -> Iterator[Panel]:
    painter = _Painter(results)
    panels = (painter.perplexity(), painter.learning(), painter.gradients(), painter.gates(), painter.cost())
    for section in (*panels, _probe_panels(results, probes)):
        yield from (panel for panel in section if panel.figure is not None)


class _Painter:
    def __init__(self, results: Results) -> None:
        self.results, self.facets = results, _facets(results)
        self.styles = {name: style for arms in self.facets.values() for name, style in _styles(results, arms).items()}
        self.finished = [arm for arm in results.drawn if arm.finished]

    def perplexity(self) -> Iterator[Panel]:
        results, section = self.results, "Perplexity"
        measure = f"{results.split_name} {results.measure}"
        if self.finished and len(results.arms) > 1:
            rows = {
                arm.name: (results.perplexity(arm), np.exp([*results.losses(arm).values()]).tolist())
                for arm in results.drawn
            }
            caption = "With 95% intervals, cut short if they are very wide. Small marks are seeds."
            yield Panel(section, "perplexity", caption, drawing.dots(rows, self.styles, measure))
        for factor in results.levels[results.baseline.name]:
            if all(type(arm.plan["swept"].get(factor)) in (int, float) for arm in results.arms):
                figure = drawing.lines(self._against(factor), factor, measure, ticked=True)
                name = re.sub(r"\W+", "-", f"perplexity-{factor}")
                yield Panel(
                    section, name, f"Against {factor}. Bands are 95% intervals, cut short if very wide.", figure
                )
        trials = {
            arm.name: [{t["lr"]: _exp(t["valid_loss"]) for t in arm.search.get("trials", [])}] for arm in results.arms
        }
        figure = self._lines(lambda arm: trials[arm.name], "learning rate", "validation perplexity", ticked=True)
        yield Panel(section, "learning-rate", "The rate search. A rate that diverged has no point.", figure)

    def learning(self) -> Iterator[Panel]:
        def curves(key: str, x: str) -> Callable[[ArmResults], list[Points]]:
            def of_arm(arm: ArmResults) -> list[Points]:
                runs = _drawn(arm)  # seeds share their steps but not their seconds, so they take the first one's
                places = {row["step"]: row.get(x) for run in reversed(runs) for row in run.metrics}
                rows = [[row for row in run.metrics if key in row and x in row] for run in runs]
                return _aligned([{places[row["step"]]: _exp(row[key]) for row in of_run} for of_run in rows])

            return of_arm

        section, bands = "Learning curves", "Bands span the seeds."
        for x in ("tokens", "seconds"):
            figure = self._lines(curves("valid_loss", x), f"training {x}", "validation perplexity")
            yield Panel(section, f"learning-{x}", f"Against {x}, on the validation sample. {bands}", figure)
        figure = self._lines(curves("loss", "tokens"), "training tokens", "training perplexity")
        yield Panel(section, "training", f"On the training batches, with dropout. {bands}", figure)

    def gradients(self) -> Iterator[Panel]:
        section, maps = "Gradient flow", {}
        for what in ("weight", "input"):
            for moment, name, when in ((0, "start", "After warm-up"), (-1, "end", "At the end")):
                figure = self._by_layer(itemgetter(f"{what}_grad_norm"), f"{what} gradient norm", moment)
                caption = f"{when}, at each layer's {what}s. A logarithmic scale has no place for a zero."
                yield Panel(section, f"{what}-gradient-{name}", caption, figure)
        for arm in (arm for arms in self.facets.values() for arm in arms):
            rows = [
                {step: [layer["input_grad_norm"] for layer in layers] for step, layers in _diagnosed(run).items()}
                for run in _drawn(arm)
            ]
            if steps := _shared(rows):
                maps[arm.name] = steps, np.array([[row[step] for step in steps] for row in rows], dtype=float).mean(0)
        caption = "At each layer's input, at each step that was diagnosed. All maps share one scale."
        yield Panel(section, "gradient-over-time", caption, drawing.heat_maps(maps, "input gradient norm"))

    def gates(self) -> Iterator[Panel]:
        figures: dict[str, tuple[LayerFigure, str, str]] = {
            "paths": (_path_ratio, "value path / gate path", "Gradient through the value over that through the gate"),
            "saturation": (
                itemgetter("saturated"),
                "share saturated",
                "Slopes under a tenth of the full slope",
            ),
            "opening": (itemgetter("gate_opening"), "mean opening", "The mean output of the gate"),
            "dead-units": (itemgetter("dead"), "share dead", "Units saturated on every sampled token"),
            "memory": (lambda layer: layer.get("memory_length"), "memory length", "How long the forget gates remember"),
        }
        for name, (value, y, caption) in figures.items():
            yield Panel("Inside the gates", name, f"{caption}, at the end.", self._by_layer(value, y))
            if name in ("paths", "saturation"):
                caption = f"{caption}: the mean of the layers, over time."
                yield Panel("Inside the gates", f"{name}-over-time", caption, self._over_time(value, y))

    def cost(self) -> Iterator[Panel]:
        figures: dict[str, tuple[Callable[[ArmResults], float], str, str]] = {
            "clipping": (
                lambda arm: arm.mean("clipped_share"),
                "share of steps clipped",
                "Steps whose gradient was clipped.",
            ),
            "speed": (
                lambda arm: arm.mean("tokens_per_second"),
                "training tokens/s",
                "Other runs may have shared the machine.",
            ),
            "size": (
                lambda arm: arm.plan["stack_parameters"],
                "stack parameters",
                "Without the embedding and the head.",
            ),
        }
        for name, (value, x, caption) in figures.items() if len(self.finished) > 1 else ():
            yield Panel(
                "Cost", name, caption, drawing.bars({arm.name: value(arm) for arm in self.finished}, self.styles, x)
            )

    def _lines(
        self, points: Callable[[ArmResults], list[Points]], x: str, y: str, ticked: bool = False
    ) -> Figure | None:
        def line(title: str, arm: ArmResults) -> Line:
            runs = points(arm)
            places = _shared(runs)
            values = np.array([[run[place] for place in places] for run in runs] or [[]], dtype=float)
            band = (values.min(0), values.max(0)) if len(runs) > 1 else ()
            name = ", ".join(v for v in self.results.levels[arm.name].values() if v not in title.split(", "))
            return Line(
                name if title and self.results.design else arm.name,
                self.styles[arm.name],
                places,
                values.mean(0),
                *band,
            )

        return drawing.lines(
            {title: [line(title, arm) for arm in arms] for title, arms in self.facets.items()}, x, y, ticked
        )

    def _by_layer(self, value: LayerFigure, y: str, moment: int = -1) -> Figure | None:
        def points(run: Run) -> Points:
            warm = min(run.summary["identity"]["optim.warmup_steps"], run.summary["steps"])
            reports = [layers for step, layers in _diagnosed(run).items() if step >= warm]
            found = dict(enumerate(map(value, reports[moment]))) if reports else {}
            return {layer: figure for layer, figure in found.items() if figure is not None}

        return self._lines(lambda arm: [*map(points, _drawn(arm))], "layer", y)

    def _over_time(self, value: LayerFigure, y: str) -> Figure | None:
        def points(run: Run) -> Points:
            found = {step: [v for v in map(value, layers) if v is not None] for step, layers in _diagnosed(run).items()}
            return {step: np.mean(values) for step, values in found.items() if values}

        return self._lines(lambda arm: [*map(points, _drawn(arm))], "step", y)

    def _against(self, factor: str) -> dict[str, list[Line]]:
        """A line for each gate, in a plot for each setting of the other factors."""
        groups: dict[tuple[str, str], list[ArmResults]] = defaultdict(list)
        for arm in sorted(self.results.drawn, key=lambda arm: arm.plan["swept"][factor]):
            rest = [level for key, level in self.results.levels[arm.name].items() if key not in (factor, "model.gate")]
            groups[", ".join(rest), arm.plan["gate"]].append(arm)
        facets = defaultdict(list)
        for (title, gate), arms in groups.items():
            if len(arms) == 1:  # as in a random search, where no two arms differ in this factor alone
                continue
            found = np.array([self.results.perplexity(arm) or [None] * 3 for arm in arms], dtype=float).T
            style = _style(_units(self.results).index(gate))
            facets[title].append(Line(gate, style, [arm.plan["swept"][factor] for arm in arms], *found))
        return facets


def _probe_panels(results: Results, probes: dict[str, Any]) -> Iterator[Panel]:
    for start, words in (("shared", "one initial gain for all gates"), ("own", "each gate's own initial gain")):
        lines = [
            Line(gate, _style(_units(results).index(gate)), probe["depths"], np.array(probe[start], dtype=float))
            for gate, probe in probes.items()
        ]
        figure = drawing.lines({"": lines}, "stack depth", "gradient norm at the input")
        yield Panel("Depth probe", f"probe-{start}", f"Untrained, with no skips or norms; {words}.", figure)


def _facets(results: Results) -> dict[str, list[ArmResults]]:
    """Arms that share a plot. In a grid they differ in one factor, the gate if it varies."""
    groups: dict[str, list[ArmResults]] = defaultdict(list)
    factors = list(results.design.levels) if results.design else []
    inner = "model.gate" if "model.gate" in factors else next(iter(factors), None)
    for arm in results.drawn:
        groups[", ".join(results.levels[arm.name][key] for key in factors if key != inner)].append(arm)
    facets = {}
    for title, arms in groups.items():
        size = math.ceil(len(arms) / math.ceil(len(arms) / MOST_LINES))
        for start in range(0, len(arms), size):
            part = f"arms {start + 1} to {min(start + size, len(arms))}" if size < len(arms) else ""
            facets[", ".join(filter(None, [title, part]))] = arms[start : start + size]
    return facets


def _style(index: int, variant: int = 0) -> Style:
    line = LINES[(variant + index // len(COLOURS)) % len(LINES)]
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[(index + variant) % len(MARKERS)], "ls": line}


def _units(results: Results) -> list[str]:
    """The built-in gates and mixers, then the plug-ins."""
    return list(dict.fromkeys([*GATES, *list(MIXERS)[1:], *(arm.plan["gate"] for arm in results.arms)]))


def _styles(results: Results, arms: list[ArmResults]) -> dict[str, Style]:
    """A gate keeps its colour in every report. Where all arms share one gate, colour tells the arms apart instead."""
    units = _units(results)
    if len({arm.plan["gate"] for arm in arms}) == 1:
        return {arm.name: _style(units.index(arm.plan["gate"]) + index) for index, arm in enumerate(arms)}
    seen: Counter[str] = Counter()
    styles = {}
    for arm in arms:
        styles[arm.name] = _style(units.index(arm.plan["gate"]), variant=seen[arm.plan["gate"]])
        seen[arm.plan["gate"]] += 1
    return styles


def _drawn(arm: ArmResults) -> list[Run]:
    """Where no run finished, the others show what went wrong."""
    return list((arm.finished or arm.runs).values())


def _diagnosed(run: Run) -> dict[int, list[dict[str, Any]]]:
    return {row["step"]: row["gradients"] for row in run.metrics if "gradients" in row}


def _shared(runs: list[Points]) -> list[Any]:
    return sorted(set.intersection(*map(set, runs))) if runs else []


def _aligned(runs: list[Points]) -> list[Points]:
    """Each run at the places of the one that ends first. Runs with a time budget end at different steps."""
    runs = [dict(sorted(run.items())) for run in runs if run]
    places = list(min(runs, key=max, default={}))
    return [dict(zip(places, np.interp(places, list(run), list(run.values())), strict=True)) for run in runs]


def _exp(loss: float | None) -> float:
    return math.nan if loss is None else math.exp(min(loss, 100))


def _path_ratio(layer: dict[str, Any]) -> float | None:
    return (
        layer["value_path_norm"] / layer["gate_path_norm"]
        if layer["value_path_norm"] and layer["gate_path_norm"]
        else None
    )
