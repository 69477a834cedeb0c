"""Reads the text column of CSV, TSV, JSON Lines, Parquet and Hub tables."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.text import as_lines, open_bytes, open_text
from gcnn_lm.errors import UserError

log = logging.getLogger(__name__)

Row = Mapping[str, Any]
Cell = str | list[int]  # LF-ended lines, or token ids

IDS_COLUMN = "input_ids"
SAMPLE_ROWS = 100  # read to find the header and the text column
DELIMITERS = ",\t;|"
NUMBER = re.compile(r"\s*[-+]?[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)


def cells(rows: Iterable[Row], name: object, config: DataConfig) -> Iterator[Cell]:
    """The document in each row."""
    rows = iter(rows)
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    column = _choose_column(sample, name, config)
    for number, row in enumerate(itertools.chain(sample, rows), start=1):
        key = column if column in row else next((key for key in row if _fold(key) == _fold(column)), None)
        if key is None and row:
            raise UserError(f"{name}: row {number} has no column '{column}'. Mend or remove the row.")
        cell = None if key is None else row[key]
        if _fold(column) == IDS_COLUMN or isinstance(cell, list):
            if ids := _token_ids(cell, f"{name}: row {number} of column '{column}'"):
                yield ids
        elif isinstance(cell, dict | bytes):
            raise UserError(f"{name}: column '{column}' does not hold text. Name another with --data.column.")
        elif (text := "" if cell is None else str(cell)).strip() or config.keep_empty_rows:
            yield as_lines(text)


def _fold(column: str) -> str:
    return column.strip().casefold()


def _wanted_columns(config: DataConfig) -> list[str]:
    return [_fold(config.column)] if config.column else ["text", IDS_COLUMN]


def _choose_column(sample: list[Row], name: object, config: DataConfig) -> str:
    columns = list(dict.fromkeys(key for row in sample for key in row))
    if config.column in columns:
        return config.column
    for wanted in _wanted_columns(config):
        if matches := [column for column in columns if _fold(column) == wanted]:
            return matches[0]
    worded = [
        column
        for column in columns
        if any(isinstance(cell := row.get(column), str) and not NUMBER.fullmatch(cell) for row in sample)
    ]
    if len(worded) == 1 and not config.column:
        log.info("%s: reading the column '%s'", name, worded[0])
        return worded[0]
    problem = f"has no column '{config.column}'" if config.column else "has no one clear text column"
    raise UserError(f"{name} {problem}. Name one with --data.column; it has: {', '.join(columns)[:300]}.")


def _token_ids(cell: Any, place: str) -> list[int]:
    fields = re.findall(r"[^\s,\[\]]+", cell) if isinstance(cell, str) else cell or []
    try:
        return [int(str(field)) for field in fields]
    except (ValueError, TypeError):
        raise UserError(f"{place} is neither text nor a list of token ids. Check --data.column.") from None


def _json_rows(path: Path, config: DataConfig) -> Iterator[Row]:
    parse = json.JSONDecoder(parse_int=str, parse_float=str).decode  # numbers stay as they were typed
    with open_text(path, config.encoding) as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                rows = parse(line + file.read()) if number == 1 and line.lstrip().startswith("[") else [parse(line)]
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{path}: line {number + error.lineno - 1} is not valid JSON ({error.msg}). "
                    "Each line must hold one object."
                ) from error
            yield from (row if isinstance(row, dict) else {"text": row} for row in rows)


def _parquet_rows(path: Path, config: DataConfig) -> Iterator[Row]:
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            for batch in pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256):
                yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def _delimited_rows(path: Path, config: DataConfig) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path, config.encoding, newline="") as file:
        top = list(itertools.islice(file, SAMPLE_ROWS)) or [""]
    delimiter, lines_above = _find_header(top, path, config)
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
    if any(sum(_fold(column) == wanted for column in header) > 1 for wanted in _wanted_columns(config)):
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
        if heads_table and set(map(_fold, names)) & set(_wanted_columns(config)):
            return delimiter if len(names) > 1 else "\x1f", index  # one column: no character separates
        if not heads_table and [_fold(name) for name in names] in [[wanted] for wanted in _wanted_columns(config)]:
            raise UserError(f"{path}: either line {first_index + 1} or line {index + 1} is the header. Remove one.")
    return first_delimiter, first_index


TABLE_READERS: dict[str, Callable[[Path, DataConfig], Iterator[Row]]] = {
    ".csv": _delimited_rows,
    ".tsv": _delimited_rows,
    ".json": _json_rows,
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".parquet": _parquet_rows,
}
