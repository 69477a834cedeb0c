"""Small models on a GPU: the default one, compiled and eager; or the sweep of all gates."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import common


def default_model(scratch, settings, device):
    steps = 3000 if device == "cuda" else 4
    settings = [*settings, "--train.max_steps", steps, "--train.valid_every", steps, "--log.diagnostics_every", steps]
    common.print_header("Step", "Tokens/s", "Seconds compiling", *["GPU busy"] * (device == "cuda"))
    for name, choice in {"Default": "null", "Eager": "false"}.items():
        with common.watching_gpu(out := scratch / name, device) as busy:
            common.train(out, *settings, "--train.compile", choice, "--log.every", min(20, steps // 2))
        speed, compiling = common.steady_tokens_per_second(out, steps // 2), common.summary(out)["compile_seconds"]
        common.print_row(name, f"{speed:,.0f}", f"{compiling:.0f}", *(f"{share:.0%}" for share in busy))


def sweep(scratch, settings, device):
    rehearsal = [
        "--train.max_steps",
        1,
        "--model.width",
        32,
        "--model.depth",
        1,
        "--train.batch_size",
        1,
        "--seeds",
        [1],
    ]
    size = ["--train.max_steps", 1000] if device == "cuda" else rehearsal
    finished = common.run(*common.GCNN_LM, "sweep", "--config", "gates", *settings, *size, "--out", scratch / "sweep")
    print((scratch / "sweep" / "results.md").read_text(), f"The sweep took {finished.seconds:.0f} s.", sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["default", "sweep"])
    parser.add_argument("corpus", type=Path, help="its text, or the output of `gcnn-lm prepare`")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu only tries the script out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings = ["--data.path", options.corpus, "--train.devices", options.device]
        (sweep if options.part == "sweep" else default_model)(Path(scratch), settings, options.device)


if __name__ == "__main__":
    main()
