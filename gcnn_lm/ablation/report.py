"""Writes a report: its tables, its figures, and one self-contained report.html."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib

from gcnn_lm.ablation import data_files, findings
from gcnn_lm.ablation.figures import Panel, draw_panels
from gcnn_lm.ablation.findings import Table
from gcnn_lm.ablation.results import Results, read_runs, read_sweep
from gcnn_lm.errors import UserError
from gcnn_lm.files import read_json, replacing, write_json, write_text
from gcnn_lm.gates import GATES
from gcnn_lm.runs.sweep_folder import REPORT_FILES, SweepFolder

PAPER_GATES = ["glu", "gtu", "tanh", "relu"]


class Report(NamedTuple):
    verdict: str
    findings: list[str]
    tables: list[Table]
    notes: list[str]


def report_on_sweep(folder: SweepFolder, trusts: Callable[[str], bool] = lambda _: False) -> Report:
    """`trusts` says whether a plug-in gate may be imported, for a depth probe that is not stored yet."""
    folder.plan()  # before the lock, which would make a mistyped folder
    with folder.lock():
        results = read_sweep(folder)
        return _write(results, _probes(results, folder, trusts), folder.path)


def report_on_runs(paths: list[Path], out: Path) -> Report:
    is_earlier_report = (page := out / "report.html").exists() and b"gcnn-lm report" in page.read_bytes()[:2000]
    taken = [name for name in REPORT_FILES if (out / name).exists()]
    if taken and (SweepFolder(out).plan_path.exists() or not is_earlier_report):
        raise UserError(f"{out} already holds {taken[0]}, which would be lost. Choose another --out.")
    return _write(read_runs(paths), {}, out)


def _write(results: Results, probes: dict[str, Any], out: Path) -> Report:
    found = list(findings.findings(results.design)) if results.design else []
    report = Report(findings.verdict(results), found, list(findings.tables(results)), findings.notes(results))
    texts = {"results.md": data_files.markdown(*report), "results.tex": data_files.latex(report.tables[0])}
    with matplotlib.rc_context({"font.size": 9, "pdf.fonttype": 42, "svg.hashsalt": "gcnn-lm"}):
        panels = [_save(panel, out / "figures") for panel in draw_panels(results, probes)]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("gcnn_lm.ablation", "."), autoescape=True)
    page = templates.get_template("report.html").render(report=report, results=results, panels=panels)
    for name, text in ({"report.html": page} | texts | data_files.csv_files(results)).items():
        write_text(out / name, text)
    return report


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
    assert panel.figure is not None
    for suffix, metadata in (("pdf", {"CreationDate": None}), ("svg", {"Date": None})):
        with replacing(folder / f"{panel.name}.{suffix}") as file:
            panel.figure.savefig(file, format=suffix, metadata=metadata)
    image = base64.b64encode((folder / f"{panel.name}.svg").read_bytes()).decode()
    return {"section": panel.section, "name": panel.name, "caption": panel.caption, "image": image}
