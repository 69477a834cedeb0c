"""What `score` reads: lines as they arrive, the rows of a table, or documents."""

import codecs
import itertools
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.discovery import text_files
from gcnn_lm.corpus.documents import Document, DocumentReader, announce
from gcnn_lm.corpus.text import decoding, open_bytes, require_text, without_mark
from gcnn_lm.errors import UserError

ROWS_AT_ONCE = 4096


def documents(path: Path, reading: DataConfig, id_column: str | None) -> Iterator[tuple[dict[str, Any], Document]]:
    reader = DocumentReader(reading)
    yield from reader.labelled(text_files(path), id_column)
    announce(reader.notes)


def table_lines(path: Path, reading: DataConfig) -> Iterator[list[str]]:
    reader = DocumentReader(reading)
    cells = itertools.chain.from_iterable(document for _, document in reader.labelled([path], None))
    while group := list(itertools.islice(cells, ROWS_AT_ONCE)):
        lines = [cell[:-1] for cell in group if isinstance(cell, str) and "\n" not in cell[:-1]]
        if len(lines) < len(group):
            raise UserError(f"{path} has a row that is not one line of text. Score its rows with --documents.")
        yield lines
    announce(reader.notes)


def waiting_lines(file: str, encoding: str) -> Iterator[list[str]]:
    """The whole lines that have arrived: many at once from a file, and without delay from a pipe."""
    name, decoder = "standard input" if file == "-" else file, codecs.getincrementaldecoder(without_mark(encoding))()
    unfinished: list[str] = []
    with nullcontext(sys.stdin.buffer) if file == "-" else open_bytes(Path(file)) as source:
        read = getattr(source, "read1", source.read)
        with decoding(name, encoding, flag="--encoding"):
            while data := read(1 << 19):
                if not unfinished:
                    require_text(data, name, encoding, flag="--encoding")
                *lines, rest = decoder.decode(data).split("\n")
                if lines:
                    yield [line.removesuffix("\r") for line in ("".join([*unfinished, lines[0]]), *lines[1:])]
                    unfinished = []
                unfinished.append(rest)
            if last := "".join(unfinished) + decoder.decode(b"", final=True):
                yield [last]
