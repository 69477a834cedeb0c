"""Reads the rows of CSV, TSV, JSON Lines, Parquet and Arrow files."""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.columns import NUMBER, SAMPLE_ROWS, Row, fold, wanted_columns
from gcnn_lm.corpus.rules import RULES
from gcnn_lm.corpus.text import open_bytes, open_text
from gcnn_lm.errors import UserError

DELIMITERS = ",\t;|"
USUAL_NAMES = {"sentence", "content", "body", "document", "paragraph", "article", "review", "comment", "line"}

Notes = Counter[str]  # what a reader chose or left out, and how often


class JsonNumber(str):
    """It stays as it was typed, since it may be the text."""


def _json_rows(path: Path, config: DataConfig, notes: Notes) -> Iterator[Row]:
    parse = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber).decode
    with open_text(path, config.encoding) as file:
        filled = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
        for index, (number, line) in enumerate(filled):
            try:
                rows = parse(line + file.read()) if index == 0 and line.lstrip().startswith("[") else [parse(line)]
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{path}: line {number + error.lineno - 1} is not valid JSON ({error.msg}). "
                    "Each line must hold one object."
                ) from error
            yield from (row if isinstance(row, dict) else {"text": row} for row in rows)


def _parquet_rows(path: Path, config: DataConfig, notes: Notes) -> Iterator[Row]:
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            for batch in pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256):
                yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def _arrow_rows(path: Path, config: DataConfig, notes: Notes) -> Iterator[Row]:
    """`datasets` writes Arrow's stream format, and pandas its file format, which is a stream after 8 bytes."""
    import pyarrow.ipc

    with open_bytes(path) as file:
        is_file_format = file.read(6) == b"ARROW1"
    with open_bytes(path) as file:
        file.read(8 if is_file_format else 0)
        try:
            for batch in pyarrow.ipc.open_stream(file):
                yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise UserError(f"{path} is not a readable Arrow file: {error}") from error


def _delimited_rows(path: Path, config: DataConfig, notes: Notes) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path, config.encoding, newline="") as file:
        top = list(itertools.islice(file, SAMPLE_ROWS)) or [""]
    delimiter, lines_above = _find_header(top, path, config)
    if title := sum(bool(line.strip(DELIMITERS + " \r\n")) for line in top[:lines_above]):
        notes["lines left out above a table's header"] += title
    spaced = f"{delimiter} " in top[lines_above]  # then the space belongs to the separator

    def records(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        with open_text(path, config.encoding, newline="") as file:
            lines = itertools.islice(file, lines_above, None)
            reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
            try:
                yield from ((lines_above + reader.line_num, record) for record in reader)
            except csv.Error as error:
                raise UserError(
                    f"{path}: line {lines_above + reader.line_num} has a misplaced quotation mark ({error}). "
                    "Quote the whole cell, and double the marks inside it."
                ) from error

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # TSV comes quoted (spreadsheets) or bare (data sets); one that breaks the rules is bare
        try:
            sum(1 for _ in records(quoting))
        except UserError:
            quoting = csv.QUOTE_NONE
    numbered = records(quoting)
    _, header = next(numbered, (0, []))
    if any(sum(fold(column) == wanted for column in header) > 1 for wanted in wanted_columns(config)):
        raise UserError(f"{path} names its text column twice. Rename one of them.")
    for line, record in numbered:
        if any(cell.strip() for cell in record[len(header) :]):
            raise UserError(
                f"{path}: line {line} has {len(record)} cells, but the header has {len(header)}. "
                "Quote cells that hold the separator; under a title, name the text column with --data.column."
            )
        yield dict(zip(header, record + [""] * len(header), strict=False))


def _find_header(lines: list[str], path: Path, config: DataConfig) -> tuple[str, int]:
    """The separator, and how many lines (a title, blanks, Excel's `sep=`) stand above the header."""
    filled = [(index, line) for index, line in enumerate(lines) if line.strip(DELIMITERS + " \r\n")]
    filled = [(index, line) for index, line in filled if not line.startswith("sep=")] or [(0, "")]

    def split(line: str) -> tuple[str, list[str]]:
        return max(((mark, next(csv.reader([line], delimiter=mark))) for mark in DELIMITERS), key=lambda s: len(s[1]))

    first_index, first_line = filled[0]
    first_delimiter, first_names = split(first_line)
    for index, line in filled:
        delimiter, names = split(line)
        # Under a first line as full as this one, "text" is a value in a row, not a header under a title.
        heads_table = index == first_index or sum(map(bool, first_names)) < sum(map(bool, names))
        if heads_table and set(map(fold, names)) & set(wanted_columns(config)):
            return delimiter if len(names) > 1 else "\x1f", index  # one column: no character separates
        if not heads_table and [fold(name) for name in names] in [[wanted] for wanted in wanted_columns(config)]:
            raise UserError(f"{path}: either line {first_index + 1} or line {index + 1} is the header. Remove one.")
    rows = list(csv.reader((line for _, line in filled[1:]), delimiter=first_delimiter))
    if not config.column and not _is_header(first_names, [row for row in rows if len(row) >= len(first_names)], config):
        raise UserError(
            f"{path}: line {first_index + 1} may be a header or a row of data: {first_line.strip()[:80]!r}. "
            "If it is a header, name the text column with --data.column; if not, add one that calls that column text."
        )
    return first_delimiter, first_index


def _is_header(names: list[str], rows: list[list[str]], config: DataConfig) -> bool:
    """Of a first row that does not name the text column: it has a usual name, or a word above a column of numbers."""
    if any(name.strip() and NUMBER.fullmatch(name) for name in names):
        return False
    heads_numbers = (
        name.strip() and any(cells) and all(map(NUMBER.fullmatch, cells))
        for name, *cells in zip(names, *rows, strict=False)
    )
    if not any(names) or USUAL_NAMES & {fold(name) for name in names} or any(heads_numbers):
        return True
    return not RULES[config.rules].strict and all(name.strip().isidentifier() for name in names)


TABLE_READERS: dict[str, Callable[[Path, DataConfig, Notes], Iterator[Row]]] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], _delimited_rows),
    **dict.fromkeys([".json", ".jsonl", ".jl", ".jsonlines", ".ndjson", ".ldjson"], _json_rows),
    **dict.fromkeys([".parquet", ".pq", ".parq"], _parquet_rows),
    **dict.fromkeys([".arrow", ".feather"], _arrow_rows),
}
