"""A trained model at work: n-best lists, words, documents and ONNX, through Python and through the commands."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import gcnn_lm
from benchmarks import common
from benchmarks.common import GCNN_LM, run, seconds_of
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.inference.export import perplexities
from gcnn_lm.inference.scoring import Line, LineScorer
from gcnn_lm.model.hardware import tune_process

FIRST_SCORE = """
import sys, numpy, onnxruntime, tokenizers
ids = tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json").encode("the first line").ids
print(onnxruntime.InferenceSession(sys.argv[1] + "/score.onnx").run(None, {"x": [ids], "x_lens": [len(ids)]}))
"""


def n_best(sentence, words, random):
    """The 100 cheapest paths of a confusion network, in which a third of the words have two rivals."""
    paths = [(0.0, [])]
    for word in sentence:
        rivals = [
            (random.exponential(3), words[random.integers(len(words))]) for _ in range(2 * (random.random() < 1 / 3))
        ]
        paths = sorted((cost + more, [*path, w]) for cost, path in paths for more, w in [(0, word), *rivals])[:100]
    return [" ".join(path) for _, path in paths]


def fastest(action, rounds=2):
    return min(seconds_of(action) for _ in range(rounds))


def rescoring(model, words):
    random = np.random.default_rng(0)
    lists = [n_best(words[20 * n : 20 * n + 20], words, random) for n in range(20)]
    lines = [line for hypotheses in lists for line in hypotheses]

    def unshared(lines):
        return LineScorer(model.model).log_probs(
            [Line([*ids, model.end_id]) for ids in model.codec.encode_lines(lines)]
        )

    rows = [(*ids, model.end_id) for ids in model.codec.encode_lines(lines)]
    distinct = len({row[:length] for row in rows for length in range(1, len(row) + 1)})
    yield "The most that sharing could give on these lists", f"{sum(map(len, rows)) / distinct:.1f} times"
    plain = fastest(lambda: unshared(lines))
    for name, action in {
        "in one call": lambda: model.score(lines),
        "a call each": lambda: [*map(model.score, lists)],
    }.items():
        yield f"20 lists of 100 hypotheses, {name}", f"{plain / fastest(action):.1f} times as fast as without sharing"


def stepping(model, folder, steps=500):
    session = onnxruntime.InferenceSession(folder / "step.onnx")
    names, start = [i.name for i in session.get_inputs()], model.model.initial_state(1).tensors()

    def exported():
        state, token = [part.numpy() for part in start if part.numel()], np.array([5])
        for _ in range(steps):
            _, *state = session.run(None, dict(zip(names, [token, *state], strict=True)))

    def in_python():
        state = None
        for _ in range(steps):
            _, state = model.step([5], state)

    return steps / fastest(exported), steps / fastest(in_python)


def exports(model, run_folder, test_lines, scratch):
    (line := scratch / "line.txt").write_text("the first line\n")
    command, tokens = min(run(*GCNN_LM, "score", run_folder, line).seconds for _ in range(2)), sum(map(len, test_lines))
    for name, flags in {"fp32": [], "int8": ["--int8", "--text", line]}.items():
        seconds = run(*GCNN_LM, "export", run_folder, "--out", folder := scratch / name, *flags).seconds
        yield (
            f"`export` in {name}",
            f"{seconds:.0f} s; each file has {(folder / 'score.onnx').stat().st_size / 1e6:.1f} MB",
        )
        exported, own = stepping(model, folder)
        yield "One step of one stream", f"{exported:,.0f} a second, against {own:,.0f} in Python"
        first = min(run(sys.executable, "-c", FIRST_SCORE, folder).seconds for _ in range(2))
        yield "From start to first score", f"{first:.2f} s, against {command:.2f} s for `score`"
        session, batch = (
            onnxruntime.InferenceSession(folder / "score.onnx"),
            np.random.default_rng(0).integers(99, size=(100, 29)),
        )
        speed = 3000 / fastest(lambda s=session, x=batch: s.run(None, {"x": x, "x_lens": np.full(100, 29)}))
        yield "`score.onnx`, 100 lines of 30 tokens", f"{speed:,.0f} tokens/s"
    full, rounded = perplexities(model, folder, test_lines)
    yield (
        f"Test perplexity, each line alone ({tokens + len(test_lines):,} tokens)",
        f"{full:.2f} in fp32, {rounded:.2f} in int8",
    )


def interfaces(model, run_folder, text, scratch):
    """Each use on one line and on the whole text: as a process, and as a call."""
    common.print_header(
        "Use", "Command, one line, s", "Command, all, s", "Python, one line, ms", "Python, all, tokens/s"
    )
    lines, cached = [line for line in text.split("\n") if line], gcnn_lm.load(run_folder, cache=2000)
    tokens = len(model.encode("\n".join(lines)))
    for name, rows in {"one": lines[:1], "all": lines}.items():
        (scratch / f"{name}.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    uses = {
        "`evaluate --text`": (["evaluate", run_folder, "--text"], model.perplexity),
        "The same with the cache": (["evaluate", run_folder, "--cache", 2000, "--text"], cached.perplexity),
        "`score`": (["score", run_folder], model.score),
        "`--per_word`": (["score", run_folder, "--per_word"], lambda x: model.score(x, per_word=True)),
        "`--prefix`": (["score", run_folder, "--prefix", "He said: "], lambda x: model.score(x, prefix="He said: ")),
        "`--documents`": (["score", run_folder, "--documents"], lambda x: [*model.score_documents(x)]),
    }
    for name, (arguments, call) in uses.items():
        commands = [f"{run(*GCNN_LM, *arguments, scratch / f'{size}.jsonl').seconds:.1f}" for size in ("one", "all")]
        small, large = fastest(lambda call=call: call(lines[:1])), fastest(lambda call=call: call(lines))
        common.print_row(name, *commands, f"{1000 * small:.0f}", f"{tokens / large:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run that was trained on the corpus, with a BPE of 4,096")
    parser.add_argument("corpus")
    options = parser.parse_args()
    tune_process()
    model = gcnn_lm.load(options.run, device="cpu")
    stream = np.asarray(prepare(DataConfig(options.corpus, vocab_size=4096)).split("test").stream)
    text, ends = model.decode(stream[1:]), np.flatnonzero(stream == model.end_id)
    test_lines = [line[1:].tolist() for line in np.split(stream, ends)[1:-1]]
    with tempfile.TemporaryDirectory() as scratch:
        interfaces(model, options.run, text[: len(text) // 2], Path(scratch))
        print()
        common.print_header("Work", "Result")
        for rows in (rescoring(model, text.split()), exports(model, options.run, test_lines, Path(scratch))):
            for row in rows:
                common.print_row(*row)


if __name__ == "__main__":
    main()
