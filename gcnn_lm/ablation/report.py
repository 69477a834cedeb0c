"""Writes a sweep's report: results.csv, results.md, the figures, and one self-contained report.html."""

import base64
import csv
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib

from gcnn_lm.ablation.figures import Panel, draw_panels
from gcnn_lm.ablation.results import ArmResults, Results
from gcnn_lm.files import read_json, replacing, write_json, write_text
from gcnn_lm.gates import GATES
from gcnn_lm.runs.sweep_folder import SweepFolder

PAPER_GATES = ["glu", "gtu", "tanh", "relu"]
TEST_FIGURES = ["nll", "perplexity", "word_perplexity", "bits_per_byte", "unknown_rate"]
SUMMARY_FIGURES = ["valid_perplexity", "steps", "tokens", "train_seconds", "tokens_per_second", "clipped_share"]


class Report(NamedTuple):
    verdict: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def write_report(folder: SweepFolder, trusts: Callable[[str], bool] = lambda _: False) -> Report:
    """`trusts` says whether a plug-in gate may be imported, for a depth probe that is not stored yet."""
    folder.plan()  # before the lock, which would make a mistyped folder
    with folder.lock():
        results = Results(folder)
        header = ["arm", f"test {results.measure} (95%)", f"ratio to {results.baseline.name}", "finding", "valid"]
        header += ["rate", "stack size", "diverged"]
        report = Report(results.verdict(), header, [_row(results, arm) for arm in results.arms], results.notes())
        write_text(folder.path / "results.csv", _csv(results))
        write_text(folder.path / "results.md", _markdown(report))
        with matplotlib.rc_context({"font.size": 9, "pdf.fonttype": 42, "svg.hashsalt": "gcnn-lm"}):
            panels = [
                _save(panel, folder.path / "figures")
                for panel in draw_panels(results, _probes(results, folder, trusts))
            ]
        templates = jinja2.Environment(loader=jinja2.PackageLoader("gcnn_lm.ablation", "."), autoescape=True)
        page = templates.get_template("report.html").render(
            report=report, plan=results.plan, baseline=results.baseline.plan, panels=panels
        )
        write_text(folder.path / "report.html", page)
    return report


def _row(results: Results, arm: ArmResults) -> list[str]:
    test, valid, found = results.perplexity(arm, "test"), results.perplexity(arm, "valid"), results.comparison(arm)
    return [
        arm.name,
        test.text(".1f") if test else "-",
        found.ratio.text(".3f") if found else "-",
        found.finding if found else "baseline" if arm is results.baseline else "-",
        f"{valid.mean:.1f}" if valid else "-",
        f"{arm.search['lr']:g}{'*' * arm.search['at_edge']}" if arm.search else "-",
        f"{arm.plan['stack_parameters']:,}",
        f"{arm.diverged} of {len(arm.runs)}",
    ]


def _probes(results: Results, folder: SweepFolder, trusts: Callable[[str], bool]) -> dict[str, Any]:
    """Kept in the folder, so that a rebuilt report needs no torch and runs no plug-in."""
    used = [arm.plan["gate"] for arm in results.arms if arm.plan["gate"] == arm.plan["identity"]["model.gate"]]
    gates = [gate for gate in dict.fromkeys([*GATES, *used]) if gate in used]
    gates = gates if len(gates) > 1 else list(dict.fromkeys(PAPER_GATES + gates))
    path = folder.path / "probe.json"
    stored = read_json(path) if path.exists() else {}
    if missing := [gate for gate in gates if gate not in stored and (gate in GATES or trusts(gate))]:
        from gcnn_lm.ablation.probe import probe

        write_json(path, stored | {gate: probe(gate) for gate in missing})
    return {gate: probe for gate, probe in (read_json(path) if path.exists() else {}).items() if gate in gates}


def _save(panel: Panel, folder: Path) -> dict[str, str]:
    for suffix, metadata in (("pdf", {"CreationDate": None}), ("svg", {"Date": None})):
        with replacing(folder / f"{panel.name}.{suffix}") as file:
            panel.figure.savefig(file, format=suffix, metadata=metadata)
    image = base64.b64encode((folder / f"{panel.name}.svg").read_bytes()).decode()
    return {"section": panel.section, "name": panel.name, "caption": panel.caption, "image": image}


def _csv(results: Results) -> str:
    swept = list(dict.fromkeys(key for arm in results.arms for key in arm.plan["swept"]))
    sizes = ["stack_parameters", "parameters", "inner_width", "receptive_field"]
    columns = ["arm", *swept, "seed", "status", "lr", *sizes, *TEST_FIGURES, *SUMMARY_FIGURES, "run"]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    for arm in results.arms:
        for run in arm.runs.values():
            row = arm.plan["identity"] | arm.plan["swept"] | run.result.get("test", {}) | run.summary | run.result
            row |= {"arm": arm.name, "optim.lr": run.result["lr"], "run": Path(*run.folder.parts[-3:]).as_posix()}
            writer.writerow({key: _as_cell(value) for key, value in (arm.plan | row).items() if key in columns})
    return text.getvalue()


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def _markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))

    rule = ["---"] * len(report.header)
    table = [f"| {' | '.join(map(escaped, row))} |" for row in [report.header, rule, *report.rows]]
    return "\n".join([escaped(report.verdict), "", *table, "", *(f"- {escaped(note)}" for note in report.notes), ""])
