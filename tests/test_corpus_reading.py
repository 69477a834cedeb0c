import bz2
import csv
import gzip
import io
import json
import lzma
import socket
import sys
import types

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from helpers import sentences, write_corpus
from hypothesis import given
from hypothesis import strategies as st

from gcnn_lm import UserError
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus import text
from gcnn_lm.corpus.discovery import find_splits
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.corpus.sources import read_documents

LINES = ["NA", "007", "null", 'she said, "ja"; then left', "2024-01-02", "1.50", "नमस्ते 你好 🙂"]
CLEAN = "".join(f"{line}\n" for line in LINES)


def table(header=("id", "text"), above="", **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *enumerate(LINES)])
    return above + out.getvalue()


def parquet():
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"n": range(len(LINES) + 1), "Text": [*LINES, None]}), out)
    return out.getvalue()


JSONL = "".join(json.dumps({"id": "x", "text": line}) + "\n" for line in LINES)
FORMS = {
    "bom.txt": "\ufeff" + CLEAN,
    "crlf.txt": CLEAN.replace("\n", "\r\n"),
    "unended.TXT": CLEAN[:-1],
    "b[1] *é::x.txt": CLEAN,
    "a.txt.gz": gzip.compress(CLEAN.encode()),
    "a.TXT.BZ2": bz2.compress(CLEAN.encode()),
    "a.txt.xz": lzma.compress(CLEAN.encode()),
    "frames.txt.zst": zstandard.compress(CLEAN[:9].encode()) + zstandard.compress(CLEAN[9:].encode()),
    "a.CSV": table(),
    "bom.csv": "\ufeff" + table(("ID", " TEXT ")),
    "semicolons.csv": table(delimiter=";"),
    "sep.csv": table(above="sep=;\r\n", delimiter=";"),
    "title.csv": table(above="My corpus,\r\n,\r\n\r\n") + ",\r\n\r\n",
    "other-name.csv": table(("id", "sentence")),
    "one-column.csv": "text\n" + CLEAN,
    "a.tsv": table(delimiter="\t"),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + '{"text": null}\n{"text": " "}',
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
    "array.json": json.dumps([{"text": line} for line in LINES], indent=1),
    "a.Parquet": parquet(),
}


def read(folder, name, content, **settings):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return "".join(chunk for document in read_documents([path], DataConfig(**settings)) for chunk in document)


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.txt", "a\rb\x0cc\u2028d\n\n", {}, "a\rb\x0cc\u2028d\n\n"),
        ("a.txt", "é\n".encode("utf-16"), {"encoding": "utf-16"}, "é\n"),
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n2\tbye\n', {}, '"Hi" she said\nbye\n'),
        ("a.csv", 'text\n"two\r\nlines"\n', {}, "two\nlines\n"),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', {}, "a, b\nc\n"),
        ("a.csv", "q,a\nwhy,because\n", {"column": "A"}, "because\n"),
        ("a.csv", "n,body\n1,a\n2,text\n3,b\n", {}, "a\ntext\nb\n"),
        ("a.jsonl", '{"text":""}\n{"text":" a \\n"}\n', {"keep_empty_rows": True}, "\n a \n"),
    ],
)
def test_reading_rules(tmp_path, name, content, settings, expected):
    assert read(tmp_path, name, content, **settings) == expected


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", "café".encode("cp1252"), {}, r"a\.txt is not utf-8.*--data\.encoding"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), {}, r"a\.csv is not utf-8"),
        ("a.csv", "q,a\nwhy,because\n", {}, r"--data\.column; it has: q, a"),
        ("a.csv", table(), {"column": "body"}, "no column 'body'"),
        ("a.csv", "id,text\n1,one, two\n", {}, "line 2 has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', {}, "quotation mark"),
        ("a.jsonl", '{"text": "a"}\n{oops\n', {}, "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', {}, "row 2 has no column"),
        ("a.parquet", b"nonsense", {}, "not a readable Parquet"),
        ("a.txt.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], {}, "cannot read"),
        ("a.txt.zst", zstandard.compress(CLEAN.encode())[:-9], {}, "cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, settings, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content, **settings)


def test_crlf_survives_a_chunk_boundary(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 2)
    assert read(tmp_path, "a.txt", "a\r\nb\r\r\nc\r\n") == "a\nb\r\nc\n"


@given(chunks=st.lists(st.text("ab \n")), size=st.integers(1, 9))
def test_regrouping_loses_nothing_and_bounds_the_pieces(chunks, size):
    pieces = list(text.regroup(chunks, size))
    assert "".join(pieces) == "".join(chunks)
    assert all(0 < len(piece) <= size for piece in pieces)


def discovered(folder, names, **settings):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    splits = find_splits(DataConfig(path=str(folder), **{key: str(folder / name) for key, name in settings.items()}))
    return {split: " ".join(str(path.relative_to(folder)) for path in paths) for split, paths in splits.items()}


@pytest.mark.parametrize(
    ("expected", "ignored"),
    [
        ({"train": "ptb.train.txt", "valid": "ptb.valid.txt", "test": "ptb.test.txt"}, "README latest.txt"),
        ({"train": "wiki.TRAIN.tokens", "valid": "dev.tokens"}, ".train.txt.swp"),
        ({"train": "d/train-0-of-2-ab.parquet d/train-1-of-2-cd.parquet", "valid": "d/validation.parquet"}, ""),
        ({"train": "train/a.txt train/the-test.txt", "test": "test/b.txt"}, ""),
        ({"train": "a.md contest.txt latest.txt"}, ".git/HEAD run/summary.json run/config.yaml run/x/y.txt a.png"),
        ({"train": "book.txt", "test": "test.txt"}, ""),
        ({"train": "a.txt b.txt c.txt d.txt dev-notes.txt nuclear-test-ban.txt", "test": "test_1.txt"}, ""),
    ],
)
def test_splits_are_found_by_name(tmp_path, expected, ignored):
    assert discovered(tmp_path, " ".join([*expected.values(), ignored]).split()) == expected


@pytest.mark.parametrize(
    "names",
    ["train.txt train.jsonl", "ptb.train.txt ptb.char.train.txt", "w2/train.txt w103/train.txt", "w2.train w103.train"],
)
def test_two_versions_of_a_split_are_refused_until_one_is_named(tmp_path, names):
    with pytest.raises(UserError, match="two versions of the train split"):
        discovered(tmp_path, names.split())
    assert discovered(tmp_path, [], train=names.split()[0]) == {"train": names.split()[0]}


def test_a_named_training_folder_leaves_out_the_held_out_files(tmp_path):
    assert discovered(tmp_path, ["a.txt", "b.txt"], train=".", valid="b.txt") == {"train": "a.txt", "valid": "b.txt"}


def test_one_document_with_train_in_its_name_does_not_hide_the_rest(tmp_path):
    with pytest.raises(UserError, match="belong to no split"):
        discovered(tmp_path, ["the-night-train.txt", *(f"story{n}.txt" for n in range(9))])


def test_local_data_causes_no_network_use(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert prepare(DataConfig(path=str(write_corpus(tmp_path, book=sentences(50))))).split("train").tokens > 200


@pytest.fixture
def hub(monkeypatch):
    """The Hub's two entry points, replaced; the streams are real `datasets` ones."""
    import datasets
    import huggingface_hub

    def endless():
        for number in range(10**12):
            yield {"text": f"w{number % 7} and more\n" if number % 2 else ""}

    def load_dataset(name, subset, revision, streaming):
        calls.append((name, subset, revision, streaming))
        valid = datasets.Dataset.from_dict({"text": ["w1 and", "", "w2"]}).to_iterable_dataset()
        return {"train": datasets.IterableDataset.from_generator(endless), "validation": valid}

    calls = []
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: types.SimpleNamespace(sha="abc123"))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


def test_an_endless_hub_stream_is_capped_and_cached(hub):
    config = DataConfig(path="someone/stream", subset="en", tokenizer="word", max_tokens=1000, keep_empty_rows=True)
    corpus = prepare(config)
    assert (corpus.split("train").tokens, corpus.split("valid").tokens) == (1000, 6)
    assert prepare(config).manifest["hub_revision"] == "abc123"
    assert hub == [("someone/stream", "en", "abc123", True)]
