"""The speed table of Dauphin et al. (750 lines of 20 tokens; one text of 15,000), generation, and start-up."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gcnn_lm
from benchmarks import common
from benchmarks.common import GCNN_LM, run, seconds_of, spread
from gcnn_lm.model.hardware import tune_process

LSTM = {"model.kind": "lstm"}
PAPER_LSTM = LSTM | {"model.depth": 1, "model.inner_width": 2048, "model.width": 128, "model.projection": False}
RIVALS = ("best", "baseline-conv", "baseline-lstm", "baseline-attention")
MODELS = {
    "`small`": ["small"],
    "LSTM of `small`'s size": ["small", LSTM | {"model.depth": 2, "model.inner_width": 397}],
    **{f"`{name}`": [name, {"data.tokenizer": "word", "data.vocab_size": None}] for name in RIVALS},
    "`gcnn-8b`": ["gcnn-8b", {"model.sentence_level": False}],
    "LSTM-2048": ["small", PAPER_LSTM | {"model.head": "adaptive", "model.cutoffs": [4000]}],
}


def generating(model, prompt):
    """Tokens a second, once the prompt has been read."""
    next(pieces := model.stream(prompt, max_tokens=201, seed=0))
    return 200 / seconds_of(lambda: list(pieces))


def seconds_to_first_line(*command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("the first line", file=process.stdin, flush=True)
        assert process.stdout.readline()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ptb", type=Path, required=True, help="a folder with train.txt, valid.txt and test.txt")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tune_process()
    words = (options.ptb / "valid.txt").read_text().split()
    inputs = [[" ".join(words[19 * n : 19 * (n + 1)]) for n in range(750)], [" ".join(words[:14_999])]]
    with tempfile.TemporaryDirectory() as scratch:
        (valid := Path(scratch, "valid.txt")).write_text(inputs[0][0])
        one_step = {"data.path": options.ptb, "data.valid": valid, "train.max_steps": 1}  # speed ignores the weights
        titles = ["750 lines of 20", "One text of 15,000", "Generating after 300", "After 3,000"]
        common.print_header("Model", "Stack parameters", *titles)
        for index, (name, layers) in enumerate(MODELS.items()):
            summary = gcnn_lm.train(*layers, one_step | {"out": Path(scratch, str(index))})
            model = gcnn_lm.load(summary["out"])
            model.score(inputs[0][:100])
            rounds = [
                [15_000 / seconds_of(partial(model.score, lines)) for lines in inputs]
                + [generating(model, " ".join(words[:length])) for length in (300, 3000)]
                for _ in range(options.rounds)
            ]
            common.print_row(name, f"{summary['stack_parameters']:,}", *map(spread, zip(*rounds, strict=True)))
        print()
        common.print_header("Start-up", "Seconds")
        for name, measure in {
            "`gcnn-lm --help`": lambda: run(*GCNN_LM, "--help").seconds,
            "`import torch`": lambda: seconds_to_first_line(sys.executable, "-uc", "import torch; print(input())"),
            "`score`, first line": lambda: seconds_to_first_line(*GCNN_LM, "score", Path(scratch, "0")),
        }.items():
            common.print_row(name, spread([measure() for _ in range(5)], ".2f"))


if __name__ == "__main__":
    main()
