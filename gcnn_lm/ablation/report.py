"""Writes a report: its tables, its figures, and one self-contained report.html."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib

from gcnn_lm.ablation import data_files
from gcnn_lm.ablation.figures import Panel, draw_panels
from gcnn_lm.ablation.findings import findings, verdict
from gcnn_lm.ablation.notes import notes
from gcnn_lm.ablation.results import Results, read_runs, read_sweep
from gcnn_lm.ablation.tables import Table, tables
from gcnn_lm.errors import UserError
from gcnn_lm.files import read_json, replacing, write_json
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
    report = Report(verdict(results), list(findings(results)), list(tables(results)), notes(results))
    panels = []
    figures: dict[str, bytes] = {}
    with matplotlib.rc_context({"font.size": 9, "pdf.fonttype": 42, "svg.hashsalt": "gcnn-lm"}):
        for panel in draw_panels(results, probes):
            figures |= _rendered(panel)
            image = base64.b64encode(figures[f"figures/{panel.name}.svg"]).decode()
            panels.append({"section": panel.section, "caption": panel.caption, "image": image})
    templates = jinja2.Environment(loader=jinja2.PackageLoader("gcnn_lm.ablation", "."), autoescape=True)
    texts = {  # the page comes first, since it marks the folder as a report's
        "report.html": templates.get_template("report.html").render(report=report, results=results, panels=panels),
        "results.md": data_files.markdown(*report),
        "results.tex": data_files.latex(report.tables[0]),
        **data_files.csv_files(results),
    }
    _remove_earlier_figures(out)
    for name, content in ({name: text.encode() for name, text in texts.items()} | figures).items():
        with replacing(out / name) as file:
            file.write(content)
    return report


def _remove_earlier_figures(out: Path) -> None:
    """They might be taken for this report's. Only those that the earlier page embeds are known to be ours."""
    page = (out / "report.html").read_bytes() if (out / "report.html").exists() else b""
    for path in out.glob("figures/*.svg"):
        if b'base64,%s"' % base64.b64encode(path.read_bytes()) in page:
            path.unlink()
            path.with_suffix(".pdf").unlink(missing_ok=True)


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


def _rendered(panel: Panel) -> dict[str, bytes]:
    assert panel.figure is not None
    files = {}
    for suffix, metadata in (("pdf", {"CreationDate": None}), ("svg", {"Date": None})):
        panel.figure.savefig(content := io.BytesIO(), format=suffix, metadata=metadata)
        files[f"figures/{panel.name}.{suffix}"] = content.getvalue()
    return files
