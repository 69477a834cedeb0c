"""The report's tables, in the forms that other programs read."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gcnn_lm.ablation.results import ArmResults, Results, Run
from gcnn_lm.ablation.tables import Table
from gcnn_lm.files import as_cell

SIZES = ["stack_parameters", "parameters", "inner_width", "receptive_field"]
TEST_FIGURES = ["nll", "perplexity", "word_perplexity", "bits_per_byte", "unknown_rate"]
SUMMARY_FIGURES = ["valid_perplexity", "steps", "tokens", "train_seconds", "tokens_per_second", "clipped_share"]
CURVE_FIGURES = [
    "step",
    "tokens",
    "seconds",
    "lr",
    "loss",
    "grad_norm",
    "clipped_share",
    "valid_loss",
    "valid_perplexity",
]
LAYER_FIGURES = [
    *("layer", "block", "weight_grad_norm", "weight_grad_rms", "input_grad_norm", "value_path_norm", "gate_path_norm"),
    *("gate_opening", "saturated", "dead", "memory_length", "residual_gate"),
]
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
LATEX |= {
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    "[": "{[}",
    "*": "{*}",
}


def csv_files(results: Results) -> dict[str, str]:
    swept = list(dict.fromkeys(key for arm in results.arms for key in arm.plan["swept"]))
    keys, runs = ["arm", *swept, "seed"], [(arm, run) for arm in results.arms for run in arm.runs.values()]
    labelled = [({key: row.get(key) for key in ["run", *keys]}, run) for arm, run in runs if (row := _row(arm, run))]
    test = TEST_FIGURES if results.split == "test" else []
    return {
        "results.csv": _csv(
            [*keys, "status", "lr", *SIZES, *test, *SUMMARY_FIGURES, "run"], (_row(*pair) for pair in runs)
        ),
        "curves.csv": _csv(
            ["run", *keys, *CURVE_FIGURES], (row | label for label, run in labelled for row in run.metrics)
        ),
        "gradients.csv": _csv(["run", *keys, "step", *LAYER_FIGURES], (r for pair in labelled for r in _layers(*pair))),
    }


def _row(arm: ArmResults, run: Run) -> dict[str, Any]:
    settings = arm.plan["identity"] | arm.plan["swept"] | {"optim.lr": run.result["lr"]}  # the rate that was chosen
    measured = run.result.get("test", {}) | run.summary | run.result
    return arm.plan | settings | measured | {"arm": arm.name, "run": run.name}


def _layers(label: dict[str, Any], run: Run) -> Iterator[dict[str, Any]]:
    return (layer | label | {"step": row["step"]} for row in run.metrics for layer in row.get("gradients", []))


def _csv(columns: list[str], rows: Iterable[dict[str, Any]]) -> str:
    text, columns = io.StringIO(), list(dict.fromkeys(columns))
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([as_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def latex(table: Table) -> str:
    """It needs the package booktabs."""

    def line(cells: list[str]) -> str:
        return " & ".join("".join(LATEX.get(mark, mark) for mark in " ".join(cell.split())) for cell in cells) + r" \\"

    opening = [rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}", r"\toprule", line(table.header), r"\midrule"]
    return "\n".join([*opening, *map(line, table.rows), r"\bottomrule", r"\end{tabular}", ""])


def markdown(verdict: str, findings: list[str], tables: list[Table], notes: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))

    def table_text(table: Table) -> str:
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        title = f"## {escaped(table.title)}\n\n" if len(tables) > 1 else ""
        return title + "\n".join(f"| {' | '.join(map(escaped, row))} |" for row in rows)

    found, noted = ("\n".join(f"- {escaped(line)}" for line in lines) for lines in (findings, notes))
    return "\n\n".join(filter(None, [escaped(verdict), found, *map(table_text, tables), noted])) + "\n"
