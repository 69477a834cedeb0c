"""Which files of a folder are used, for which split, and that none goes unmentioned."""

import csv
import gzip
import io
import json
import logging
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from gcnn_lm import UserError
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.discovery import find_splits
from gcnn_lm.corpus.prepare import prepare


def discovered(folder, names, sizes=None, **settings):
    """Names are separated by spaces, and + stands for a space within one."""
    for name in names.split():
        (path := folder / name.replace("+", " ")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x" * (sizes or {}).get(name, 1))
    splits = find_splits(DataConfig(path=str(folder), **{key: str(folder / name) for key, name in settings.items()}))
    return {
        split: " ".join(path.relative_to(folder).as_posix().replace(" ", "+") for path in paths)
        for split, paths in splits.items()
    }


@pytest.mark.parametrize(
    ("expected", "ignored"),
    [
        ({"train": "ptb.train.txt", "valid": "ptb.valid.txt", "test": "ptb.test.txt"}, "README latest.txt"),
        ({"train": "wiki.TRAIN.tokens", "valid": "dev.tokens"}, ".train.txt.swp"),
        ({"train": "d/train-0-of-2-ab.parquet d/train-1-of-2-cd.parquet", "valid": "d/validation.parquet"}, ""),
        ({"train": "train_10.txt.bz2 train_8.txt.bz2 train_9.txt.bz2"}, "notes.txt"),
        ({"train": "train/a.txt train/the-test.txt", "test": "test/b.txt"}, ""),
        ({"train": "news_train.txt", "test": "wiki_test.txt"}, ""),
        ({"train": "my+text+train.txt", "test": "my+text+test.txt"}, ""),
        ({"train": "a.md contest.txt latest.txt"}, ".git/HEAD run/summary.json run/config.yaml run/x/y.txt a.png"),
        ({"train": "book.txt", "test": "test.txt"}, ""),
        ({"train": "d/a.txt d/b.txt", "valid": "d/valid.txt"}, ""),
        ({"train": "a.txt b.txt c.txt d.txt dev-notes.txt nuclear-test-ban.txt", "test": "test_1.txt"}, ""),
        ({"train": "A.txt B.txt The+Night+Train.txt"}, ""),
        ({"train": "A+Test+of+Will.txt The+Night+Train.txt"}, ""),
        ({"train": "a-test-of-will.txt the-night-train.txt"}, ""),
        ({"train": "A.txt B.txt C.txt The+Test.txt The+Train.txt"}, ""),
        ({"train": "api/README.md guide/README.md guide/test.md index.md training.md"}, "README.md LICENSE"),
    ],
)
def test_splits_are_found_by_name_and_titles_are_documents(tmp_path, expected, ignored):
    assert discovered(tmp_path, " ".join([*expected.values(), ignored])) == expected


def test_thousands_of_titles_with_split_words_are_books(tmp_path):
    titles = ["The+Night+Train", "A+Test+of+Will", "Val+and+Dev", "Training+Day", "Emma"]
    found = discovered(tmp_path, " ".join(f"{title}+{n}.txt" for title in titles for n in range(600)))
    assert {split: len(names.split()) for split, names in found.items()} == {"train": 3000}


@pytest.mark.parametrize(
    "names",
    [
        "train.txt train.jsonl",
        "ptb.train.txt ptb.char.train.txt",
        "w2/train.txt w103/train.txt",
        "w2.train w103.train",
        "train_10k.txt train_100k.txt",
        "train_1000.txt train_5000.txt",
        "train_v1.txt train_v2.txt",
        "train-0-of-1.txt train-1-of-2.txt",
    ],
)
def test_two_versions_of_a_split_are_refused_until_one_is_named(tmp_path, names):
    with pytest.raises(UserError, match="two versions of the train split"):
        discovered(tmp_path, names)
    assert discovered(tmp_path, "", train=names.split()[0]) == {"train": names.split()[0]}


def test_a_named_training_folder_leaves_out_the_held_out_files(tmp_path):
    assert discovered(tmp_path, "a.txt b.txt", train=".", valid="b.txt") == {"train": "a.txt", "valid": "b.txt"}


@pytest.mark.parametrize(
    ("names", "message"),
    [("Train.txt big.txt", "1 bytes would be used and 9 left"), ("big_train.txt x_test.txt a.txt", "or one document")],
)
def test_a_doubtful_folder_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        discovered(tmp_path, names, {"big.txt": 9, "big_train.txt": 9})


def test_a_saved_dataset_is_read_without_its_cached_results(tmp_path):
    import datasets

    rows = {"train": {"text": ["a b", "c"]}, "validation": {"text": ["d"]}}
    datasets.DatasetDict({name: datasets.Dataset.from_dict(row) for name, row in rows.items()}).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert any(tmp_path.glob("train/cache-*.arrow"))
    corpus = prepare(DataConfig(path=str(tmp_path), tokenizer="byte"))
    assert [corpus.codec.decode(corpus.split(name).stream[1:]) for name in ("train", "valid")] == ["a b\nc\n", "d\n"]


def as_csv(rows, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(rows)
    return out.getvalue().encode()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


SHAPES = [
    (".txt", lambda lines: "\n".join(lines).encode()),
    (".md", lambda lines: "\r\n".join(lines).encode("utf-8-sig")),
    (".txt.gz", lambda lines: gzip.compress("\n".join(lines).encode())),
    (".csv", lambda lines: as_csv([("id", "Text"), *enumerate(lines)])),
    (".tsv", lambda lines: as_csv([("n", "said"), *enumerate(lines)], "\t")),
    (".jl", lambda lines: as_jsonl({"id": "x", "text": line} for line in lines)),
    (".jsonl", lambda lines: as_jsonl({"n": 1, "body": line} for line in lines)),
]
TRAPS = [
    (".txt", lambda lines: "\n".join(lines).encode("utf-16-le")),
    (".csv", lambda lines: as_csv([line] for line in lines)),
    (".tsv", lambda lines: as_csv(enumerate(lines), "\t")),
    (".jsonl", lambda lines: as_jsonl({"id": "x", "parts": [line]} for line in lines)),
    (".jsonl", lambda lines: as_jsonl({"id": "x", "doc": {"text": line}} for line in lines)),
]
STEMS = "A|B|The Night Train|A Test of Will|train|valid|test|train_10k|train_1|train_2|p.train|p.dev|x/README|x/test"
FILES = st.dictionaries(
    st.sampled_from([*STEMS.split("|"), "train/a", "test/b", "training"]),
    st.tuples(st.sampled_from(SHAPES * 6 + TRAPS), st.integers(20, 150)),
    min_size=1,
    max_size=5,
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(files=FILES)
def test_the_text_prepared_and_the_text_named_as_left_out_are_the_text_given(caplog, files):
    caplog.clear()
    with tempfile.TemporaryDirectory() as folder, caplog.at_level(logging.INFO, "gcnn_lm"):
        texts = {}
        for stem, ((suffix, save), count) in files.items():
            (path := Path(folder, stem + suffix)).parent.mkdir(exist_ok=True)
            texts[path] = [f'é {stem}, "line" {number}' for number in range(count)]
            path.write_bytes(save(texts[path]))
        try:
            corpus = prepare(DataConfig(path=folder, tokenizer="byte"))
        except UserError as error:
            event("refused")
            has_trap = any(shape in TRAPS for shape, _ in files.values())
            assert re.search(r"--data\.\w+", str(error))
            assert has_trap or re.search("split|no training text", str(error))
            return
    named = " ".join(message for message in caplog.messages if message.startswith("left out"))
    left_out = [
        line for path, lines in texts.items() if re.search(f"{re.escape(str(path))}[, ]", named) for line in lines
    ]
    streams = (np.array(corpus.split(name).stream[1:]) for name in corpus.manifest["splits"])
    prepared = [line for stream in streams for line in corpus.codec.decode(stream).splitlines()]
    assert Counter(prepared + left_out) == Counter(line for lines in texts.values() for line in lines)
