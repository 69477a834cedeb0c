"""Trains presets from a cold cache: the whole process's seconds, the perplexity, and how busy a GPU was kept."""

import argparse
import json
import statistics
import tempfile
import threading
from pathlib import Path

from benchmarks import common
from benchmarks.common import GCNN_LM, run


def watch_gpu(run_folder, done, shares):
    """The share of time in which a kernel ran. The first logged line ends start-up and compilation."""
    while not done.wait(0.2):
        if (metrics := run_folder / "metrics.jsonl").exists() and metrics.stat().st_size:
            query = run("nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits")
            shares.append(float(query.output) / 100)


def measure(preset, corpus, device, seed):
    with tempfile.TemporaryDirectory() as scratch:
        out, done, shares = Path(scratch, "run"), threading.Event(), []
        if device == "cuda":
            threading.Thread(target=watch_gpu, args=(out, done, shares), daemon=True).start()
        settings = ["--data.path", corpus, "--data.cache", Path(scratch, "cache"), "--train.devices", device]
        seconds = common.train(out, "--config", preset, *settings, "--seed", seed).seconds
        done.set()
        printed = run(*GCNN_LM, "evaluate", out, "--split", "test", "--json").output.splitlines()
        test = next(json.loads(line) for line in printed if line.startswith("{"))  # the rest are notices
        busy = [statistics.mean(shares)] if shares else []
        return seconds, common.summary(out)["valid_perplexity"], test["perplexity"], *busy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with train.txt, valid.txt and test.txt")
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=1, help="each has a seed of its own")
    options = parser.parse_args()
    common.print_header("Preset", "Seconds", "Validation", "Test", *["GPU busy"] * (options.device == "cuda"))
    for preset in options.presets:
        rounds = [measure(preset, options.corpus, options.device, seed) for seed in range(options.rounds)]
        styles = (",.0f", ".1f", ".1f", ".0%")
        common.print_row(f"`{preset}`", *map(common.spread, zip(*rounds, strict=True), styles))


if __name__ == "__main__":
    main()
