"""Times each command, whole process, and the Python API at a usual size and at ten times it, on random text."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import yaml

import gcnn_lm
from benchmarks import common
from benchmarks.common import GCNN_LM, run, seconds_of

MODEL = ["--config", "study", "--train.max_steps", 20]
WORDS = ["--data.tokenizer", "word"]


def command(*arguments):
    return run(*GCNN_LM, *arguments).seconds


def spellings(count):
    return [np.base_repr(index * 7919, 36).lower() for index in range(count)]


def write_words(path, count, vocabulary=10_000, line=25):
    path.parent.mkdir(exist_ok=True)
    words = np.array(spellings(vocabulary), dtype=object)[common.zipf_ids(count, vocabulary)].tolist()
    path.write_text("".join(" ".join(words[start : start + line]) + "\n" for start in range(0, count, line)))
    return path


def write_corpus(folder, count, **shape):
    for name, words in (("train", count), ("valid", 2000), ("test", 2000)):
        write_words(folder / "corpus" / f"{name}.txt", words, **shape)
    return ["--data.path", folder / "corpus", "--data.cache", folder / "cache"]


def using_a_model(folder, text):
    yield "`evaluate --text`", command("evaluate", folder / "run", "--text", text)
    yield "`score`", command("score", folder / "run", text)
    model, content = gcnn_lm.load(folder / "run"), text.read_text()
    model.score(content[:10_000])  # to warm up
    yield "`model.score`", seconds_of(lambda: model.score(content))
    yield "`model.perplexity`", seconds_of(lambda: model.perplexity(content))


def corpus(folder, scale):
    """Corpus: 1M words, and 20,000 to score"""
    data = write_corpus(folder, 1_000_000 * scale)
    yield "`prepare`, words", command("prepare", *data, *WORDS)
    yield "`prepare`, BPE", command("prepare", *data)
    yield "`train`, 20 steps", command("train", *MODEL, *data, *WORDS, "--out", folder / "run")
    yield from using_a_model(folder, write_words(folder / "text.txt", 20_000 * scale))


def vocabulary(folder, scale):
    """Vocabulary: 30,000 words; the larger has an adaptive softmax"""
    size = 30_000 * scale
    (lexicon := folder / "words.txt").write_text("\n".join(spellings(size)))
    data = [*write_corpus(folder, 1_000_000, vocabulary=size), *WORDS, "--data.vocab", lexicon]
    yield "`prepare`", command("prepare", *data)
    yield "`train`, 20 steps", command("train", *MODEL, *data, "--out", folder / "run")
    yield from using_a_model(folder, write_words(folder / "text.txt", 20_000, size))
    yield "`generate`, 200 tokens", command("generate", folder / "run", "--max_tokens", 200, "--top_p", 0.9)


def line(folder, scale):
    """Line: 20,000 words"""
    length = 20_000 * scale
    data = write_corpus(folder, 1_000_000, line=length)
    yield "`prepare`, words", command("prepare", *data, *WORDS)
    yield "`prepare`, BPE", command("prepare", *data)
    command("train", *MODEL, *data, *WORDS, "--out", folder / "run")
    yield from using_a_model(folder, text := write_words(folder / "text.txt", length, line=length))
    model = gcnn_lm.load(folder / "run")
    yield "`model.generate` after it", seconds_of(lambda: model.generate(text.read_text().strip(), max_tokens=20))
    yield "`model.generate`, a 40th as long", seconds_of(lambda: model.generate(max_tokens=length // 40))


def sweep(folder, scale):
    """Sweep: 8 runs of 2 steps"""
    grid = {"model.gate": ["glu", "gtu"], "model.dropout": [index / 100 for index in range(2 * scale)]}
    plan = {"base": "study", "settings": {"train.max_steps": 2}, "grid": grid, "seeds": [1, 2], "rate_factors": [1]}
    (path := folder / "sweep.yaml").write_text(yaml.safe_dump(plan))
    data = write_corpus(folder, 100_000, vocabulary=1000)
    yield "`sweep`", command("sweep", "--config", path, *data, *WORDS, "--out", folder / "sweep")
    yield "`report`", command("report", folder / "sweep")


def main():
    axes = {axis.__name__: axis for axis in (corpus, vocabulary, line, sweep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=axes, default=list(axes))
    options = parser.parse_args()
    common.print_header("What grows, from", "Work", "Seconds", "At ten times", "Growth")
    for axis in map(axes.get, options.only):
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            pairs = zip(axis(Path(small), 1), axis(Path(large), 10), strict=True)
            for index, ((work, before), (_, after)) in enumerate(pairs):
                common.print_row(
                    "" if index else axis.__doc__, work, f"{before:.2f}", f"{after:.2f}", f"{after / before:.1f}"
                )


if __name__ == "__main__":
    main()
