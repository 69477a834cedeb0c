import bz2
import csv
import gzip
import io
import json
import lzma
import socket
import sys

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from helpers import sentences, write_corpus
from hypothesis import given
from hypothesis import strategies as st

from gcnn_lm import UserError
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus import text
from gcnn_lm.corpus.documents import DocumentReader
from gcnn_lm.corpus.prepare import prepare

LINES = ["NA", "007", "null", 'she said, "ja"; then left', "2024-01-02", "1.50", "नमस्ते 你好 🙂"]
CLEAN = "".join(f"{line}\n" for line in LINES)


def table(header=("id", "text"), above="", **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *enumerate(LINES)])
    return above + out.getvalue()


def columnar(write, **columns):
    out = io.BytesIO()
    write(pyarrow.table(columns or {"n": range(len(LINES) + 1), "Text": [*LINES, None]}), out)
    return out.getvalue()


def parquet(**columns):
    return columnar(pyarrow.parquet.write_table, **columns)


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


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
    "a.pq": parquet(),
    "bytes.parquet": parquet(text=[line.encode() for line in LINES]),
    "a.arrow": columnar(pyarrow.feather.write_feather),
    "a.jl": JSONL,
    "spaced-array.json": "\n" + json.dumps(LINES, indent=1),
    "unusual-name.csv": table(("n", "utterance")),
    "markers.txt": "".join(f"<s> {line} </s>\r\n" for line in LINES),
    "end-markers.txt": "".join(f"{line} </S> \n" for line in LINES),
    "markers.jsonl": jsonl(*({"text": f"<s> {line} </s>"} for line in LINES)),
}


def read(folder, name, content, **settings):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return "".join(chunk for document in DocumentReader(DataConfig(**settings)).files([path]) for chunk in document)


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.txt", "a\rb\x0cc\u2028d\n\n", {}, "a\rb\x0cc\u2028d\n\n"),
        ("a.txt", "é\n".encode("utf-16"), {"encoding": "utf-16"}, "é\n"),
        ("a.txt", "é\n".encode("utf-16-le"), {"encoding": "utf-16-le"}, "é\n"),
        ("a.txt", "<s> </s>\n<s>struck</s>\n<s> opens a line\n", {}, "\n<s>struck</s>\n<s> opens a line\n"),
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
        ("a.csv", "q,a\nwhy,because\n", {}, r"--data\.column"),
        ("a.csv", "n,q,a\n1,why,because\n", {}, r"--data\.column; it has: n, q, a"),
        ("a.csv", table(), {"column": "body"}, "no column 'body'"),
        ("a.csv", "id,text\n1,one, two\n", {}, "line 2 has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', {}, "quotation mark"),
        ("a.jsonl", '{"text": "a"}\n{oops\n', {}, "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', {}, "row 2 has no column"),
        ("a.jsonl", jsonl({"id": "chat-1", "messages": [{"content": "hi"}]}), {}, "it has: id, messages"),
        ("a.jsonl", jsonl({"title": "A b", "paragraphs": ["c d"]}), {}, "it has: title, paragraphs"),
        ("a.jsonl", jsonl({"source": "web", "doc": {"text": "c d"}}), {}, "it has: source, doc"),
        ("a.jsonl", jsonl(*[{"id": "x", "body": None}] * 100, {"id": "y", "body": "c"}), {}, "it has: id, body"),
        ("a.jsonl", jsonl(*[{"id": "x"}] * 100, {"id": "y", "body": "c d"}), {}, "it has: id, body"),
        ("a.jsonl", jsonl(*[{"id": "x", "body": 1}] * 100, {"id": "y", "body": "c"}), {}, "it has: id, body"),
        ("a.jsonl", jsonl({"text": "a", "Text": "b"}), {}, "it has: text, Text"),
        ("a.parquet", parquet(id=["x"], body=[b"c d"]), {}, "it has: id, body"),
        ("a.csv", "the first row\nthe second row\n", {}, "line 1 may be a header or a row of data"),
        ("a.csv", "Hello\nthe second row\n", {}, "line 1 may be a header"),
        ("a.tsv", "1\tcontent\n2\tthe second row\n", {}, "line 1 may be a header"),
        ("a.txt", "a b\n".encode("utf-16-le"), {}, r"NUL.*--data\.encoding utf-16-le"),
        ("a.csv", "text\na b\n".encode("utf-16-be"), {}, r"NUL.*--data\.encoding utf-16-be"),
        ("a.txt", gzip.compress(b"a", mtime=0), {}, r"is gzip data, not text\. End its name with \.gz"),
        ("a.data", parquet(), {}, "is Parquet data"),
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


def test_local_data_causes_no_network_use(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert prepare(DataConfig(path=str(write_corpus(tmp_path, book=sentences(50))))).split("train").tokens > 200
