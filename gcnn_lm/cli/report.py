import logging
from pathlib import Path
from typing import TYPE_CHECKING

from gcnn_lm.cli.arguments import Parser
from gcnn_lm.cli.tables import print_table
from gcnn_lm.errors import UserError
from gcnn_lm.runs.sweep_folder import SweepFolder

if TYPE_CHECKING:
    from gcnn_lm.ablation.report import Report

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> None:
    parser = Parser("report", "SWEEP | RUN [RUN ...] --out DIR")
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="a sweep's folder, or run folders")
    parser.add_argument("--out", type=str, help="the folder for a report on runs")
    parser.add_trust_code()
    options, _ = parser.read(arguments)
    folders = [Path(folder).expanduser() for folder in options.folders]
    if not options.out and (len(folders) > 1 or (folders[0] / "summary.json").exists()):
        raise UserError("name the folder for a report on runs with --out.")

    from gcnn_lm.ablation.report import report_on_runs, report_on_sweep

    if options.out:
        show_report(report_on_runs(folders, out := Path(options.out).expanduser()), out)
    else:
        show_report(report_on_sweep(SweepFolder(folders[0]), lambda _: options.trust_code), folders[0])


def show_report(report: "Report", folder: Path) -> None:
    print(report.verdict, *report.findings, sep="\n")
    for table in report.tables:
        print(f"\n{table.title}" if len(report.tables) > 1 else "")
        print_table(table.header, table.rows)
    print("", *report.notes, sep="\n", flush=True)
    log.info("report: %s", folder / "report.html")
