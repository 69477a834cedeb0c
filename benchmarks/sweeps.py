"""What a sweep's cell costs beyond its training, and how long a report on some 200 runs takes."""

import argparse
import itertools
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks import common
from benchmarks.common import GCNN_LM, run
from gcnn_lm.gates import GATES

SHORT_CELLS = {
    "base": "study",
    "settings": {"train.max_steps": 80},
    "grid": {"model.gate": ["glu", "gtu"]},
    "rate_factors": [1],
}
BUSY_LOG = ["--train.max_steps", 100, "--log.every", 2, "--log.diagnostics_every", 10, "--train.valid_every", 20]
REPORTS = {
    "216 runs in 72 arms": {
        "model.gate": list(GATES),
        "model.kernel": [2, 3, 4, 5],
        "model.residual": ["add", "none"],
        "seed": [1, 2, 3],
    },
    "200 runs in 200 arms": {
        "optim.lr": [n / 1000 for n in range(1, 21)],
        "model.dropout": [n / 20 for n in range(10)],
    },
}


def cell_seconds(corpus, scratch):
    """The median cell's seconds of training, and in all."""
    (sweep := scratch / "sweep.yaml").write_text(json.dumps(SHORT_CELLS))
    out = Path(tempfile.mkdtemp(dir=scratch))
    run(*GCNN_LM, "sweep", "--config", sweep, "--data.path", corpus, "--data.vocab_size", 4096, "--out", out)
    results = list(out.glob("arms/*/seed-*/result.json"))
    return (
        statistics.median(common.summary(path.parent)["train_seconds"] for path in results),
        statistics.median(json.loads(path.read_text())["wall_seconds"] for path in results),
    )


def report_seconds(original, grid, scratch):
    """On copies of one run, relabelled: the time depends on the amount of data, not on its values."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for number, point in enumerate(itertools.product(*grid.values())):
        (copy := folder / str(number)).mkdir()
        shutil.copy(original / "metrics.jsonl", copy)
        summary = common.summary(original)
        summary["identity"] |= zip(grid, point, strict=True)
        summary["valid_loss"] += number / 1000
        (copy / "summary.json").write_text(json.dumps(summary))
    return run(*GCNN_LM, "report", *sorted(folder.iterdir()), "--out", folder / "report").seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", help="to time cells on, beside the built-in one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        common.print_header("A cell on", "Seconds of training", "Seconds in all")
        for corpus in ["builtin", *options.corpora]:
            common.print_row(corpus, *(f"{seconds:.1f}" for seconds in cell_seconds(corpus, scratch)))
        print()
        common.train(scratch / "run", "--config", "study", *BUSY_LOG)
        common.print_header("A report on", "Seconds")
        for title, grid in REPORTS.items():
            common.print_row(title, f"{report_seconds(scratch / 'run', grid, scratch):.0f}")


if __name__ == "__main__":
    main()
