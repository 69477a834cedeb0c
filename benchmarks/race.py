"""Validation perplexity against training seconds: `best`, its three baselines, and KenLM.

Each point is a run of its own, whose learning rate falls to zero at that budget. Points that are done are kept.
"""

import argparse
import json
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks import common, kenlm_peer
from gcnn_lm.ablation.figures import COLOURS, MARKERS
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.prepare import prepare

BUDGETS = {
    "best": [39, 75, 150, 300],
    "baseline-lstm": [300],
    "baseline-conv": [300],
    "baseline-attention": [300],
}


def measure(preset, seconds, corpus, out):
    run = out / f"{preset}-{seconds}"
    common.train(run, "--config", preset, "--data.path", corpus.folder, "--train.max_seconds", seconds)
    return common.summary(run)


def seconds_to_reach(perplexity, points):
    """Between two of our points, on logarithmic axes. Outside them there is only a bound."""
    seconds, perplexities = np.log([(point["train_seconds"], point["valid_perplexity"]) for point in points]).T
    found = np.exp(np.interp(-np.log(perplexity), -perplexities, seconds))
    if not perplexities.min() <= np.log(perplexity) <= perplexities.max():
        return f"{'over' if np.log(perplexity) < perplexities.min() else 'under'} {found:.0f}"
    return f"{found:.0f}"


def draw(points, kenlm, path):
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for (preset, runs), colour, marker in zip(points.items(), COLOURS, MARKERS, strict=False):
        x, y = zip(*((run["train_seconds"], run["valid_perplexity"]) for run in runs), strict=True)
        axes.plot(x, y, color=colour, marker=marker, label=preset)
        if len(x) == 1:
            axes.hlines(y, BUDGETS["best"][0], x, colour, ":")
    if kenlm:
        axes.hlines(kenlm["valid"], kenlm["seconds"], 300, "#555555", "--", label="KenLM 5-gram, once built")
    axes.set(xscale="log", yscale="log", xlabel="training seconds", ylabel="validation perplexity")
    axes.minorticks_off()
    low, high = axes.get_ylim()
    for axis, ticks in ((axes.xaxis, BUDGETS["best"]), (axes.yaxis, range(10 * int(low / 10 + 1), int(high) + 1, 10))):
        axis.set_ticks(ticks, map(str, ticks))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "gcnn-lm"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="any corpus with a test split")
    parser.add_argument("--kenlm", type=Path, help="the folder of KenLM's programs")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    options = parser.parse_args()
    corpus, stored = prepare(DataConfig(options.corpus, vocab_size=4096)), options.out / "kenlm.json"
    points = {name: [measure(name, s, corpus, options.out) for s in budgets] for name, budgets in BUDGETS.items()}
    if options.kenlm and not stored.exists():
        with tempfile.TemporaryDirectory() as scratch:
            stored.write_text(json.dumps(kenlm_peer.measure(options.kenlm, corpus, Path(scratch))))
    kenlm = json.loads(stored.read_text()) if stored.exists() else None

    common.print_header(
        "Model", "Seconds", "Tokens", "Validation", "Test", "Test with the cache", "Seconds that `best` needs"
    )
    for name, runs in points.items():
        for seconds, run in zip(BUDGETS[name], runs, strict=True):
            test = common.evaluate(options.out / f"{name}-{seconds}", "--split", "test", "--cache", 2000)
            figures = [f"{x:.1f}" for x in (run["valid_perplexity"], test["perplexity"], test["cached"]["perplexity"])]
            needs = "" if name == "best" else seconds_to_reach(run["valid_perplexity"], points["best"])
            common.print_row(f"`{name}`", seconds, f"{run['tokens'] / 1e6:.1f}M", *figures, needs)
    if kenlm:
        figures = [
            f"{kenlm['seconds']:.0f}",
            f"{corpus.split('train').tokens / 1e6:.1f}M",
            f"{kenlm['valid']:.1f}",
            f"{kenlm['test']:.1f}",
        ]
        common.print_row("KenLM 5-gram", *figures, "", seconds_to_reach(kenlm["valid"], points["best"]))
        print(
            f"\nKenLM's model has {kenlm['megabytes']:,.0f} MB, and scores {kenlm['tokens_per_second']:,.0f} tokens/s."
        )
    draw(points, kenlm, options.out / "race.svg")


if __name__ == "__main__":
    main()
