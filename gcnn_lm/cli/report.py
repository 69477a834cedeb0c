import logging
from collections.abc import Callable
from pathlib import Path

from gcnn_lm.cli.arguments import Parser
from gcnn_lm.cli.tables import print_table

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> None:
    parser = Parser("report", "DIR")
    parser.add_argument("folder", metavar="DIR", help="a sweep's folder")
    parser.add_trust_code()
    options, _ = parser.read(arguments)
    show_report(Path(options.folder).expanduser(), lambda _: options.trust_code)


def show_report(folder: Path, trusts: Callable[[str], bool]) -> None:
    from gcnn_lm.ablation.report import write_report
    from gcnn_lm.runs.sweep_folder import SweepFolder

    report = write_report(SweepFolder(folder), trusts)
    print(report.verdict, end="\n\n")
    print_table(report.header, report.rows)
    print("", *report.notes, sep="\n")
    log.info("report: %s", folder / "report.html")
