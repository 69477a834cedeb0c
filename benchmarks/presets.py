"""Trains presets from a cold cache: the whole process's seconds, the perplexity, and how busy a GPU was kept."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import common


def measure(preset, seed, options):
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        settings = ["--data.path", options.corpus, "--data.cache", Path(scratch, "cache"), "--seed", seed]
        settings += [
            "--train.devices",
            options.device,
            *["--train.max_steps", options.max_steps] * bool(options.max_steps),
        ]
        with common.watching_gpu(out, options.device) as busy:
            seconds = common.train(out, "--config", preset, *settings).seconds
        summary, test = common.summary(out), common.evaluate(out, "--split", "test", "--cache", 2000)
        perplexities = summary["valid_perplexity"], test["perplexity"], test["cached"]["perplexity"]
        return summary["train_seconds"], seconds, *perplexities, *busy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="any corpus with a test split")
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=1, help="each has a seed of its own")
    parser.add_argument("--max_steps", type=int, help="to try the script out")
    options = parser.parse_args()
    titles = ["Preset", "Training seconds", "Whole process", "Validation", "Test", "Test with the cache"]
    common.print_header(*titles, *["GPU busy"] * (options.device == "cuda"))
    for preset in options.presets:
        rounds = [measure(preset, seed, options) for seed in range(options.rounds)]
        styles = (",.0f", ",.0f", ".1f", ".1f", ".1f", ".0%")
        common.print_row(f"`{preset}`", *map(common.spread, zip(*rounds, strict=True), styles))


if __name__ == "__main__":
    main()
