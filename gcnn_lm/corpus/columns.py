"""Chooses the column of a table that holds the text, and reads its cells."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.rules import RULES
from gcnn_lm.corpus.text import as_lines, decoding
from gcnn_lm.errors import UserError

Row = Mapping[str, Any]
Cell = str | list[int]  # LF-ended lines, or token ids

IDS_COLUMN = "input_ids"
SAMPLE_ROWS = 100  # read to find the header and the text column
NUMBER = re.compile(r"\s*[-+]?[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)  # an empty cell matches too


def fold(column: str) -> str:
    return column.strip().casefold()


def wanted_columns(config: DataConfig) -> list[str]:
    return [fold(config.column)] if config.column else ["text", IDS_COLUMN]


def choose_column(sample: list[Row], name: object, config: DataConfig) -> str:
    columns = list(dict.fromkeys(key for row in sample for key in row))
    if config.column in columns:
        return config.column
    for wanted in wanted_columns(config):
        if matches := [column for column in columns if fold(column) == wanted]:
            if any(len(row.keys() & matches) > 1 for row in sample):
                raise _ambiguous(name, matches)
            return matches[0]
    if config.column:
        raise UserError(f"{name} has no column '{config.column}'. {_choices(columns)}")
    worded = [column for column in columns if any(_is_words(row.get(column)) for row in sample)]
    empty = [column for column in columns if column and all(row.get(column) in (None, "") for row in sample)]
    if len(worded) != 1 or (empty and RULES[config.rules].strict):
        raise _ambiguous(name, columns)
    return worded[0]


def read_cells(rows: Iterable[Row], column: str, name: object, config: DataConfig, every_row: bool) -> Iterator[Cell]:
    """The document in each row that has one, or else in `every_row`."""
    if fold(column) not in wanted_columns(config):
        rows = _without_rivals(rows, column, name, RULES[config.rules].strict)
    for number, row in enumerate(rows, start=1):
        key = column if column in row else next((key for key in row if fold(key) == fold(column)), None)
        if key is None and row:
            raise UserError(f"{name}: row {number} has no column '{column}'. Mend or remove the row.")
        cell = None if key is None else row[key]
        if isinstance(cell, bytes):
            with decoding(f"{name}: row {number} of column '{column}'", config.encoding):
                cell = cell.decode(config.encoding)
        if fold(column) == IDS_COLUMN or isinstance(cell, list):
            if (ids := _token_ids(cell, f"{name}: row {number} of column '{column}'")) or every_row:
                yield ids
        elif isinstance(cell, dict):
            raise UserError(f"{name}: column '{column}' does not hold text. Name another with --data.column.")
        elif (text := "" if cell is None else str(cell)).strip() or config.keep_empty_rows or every_row:
            yield as_lines(text)


def _without_rivals(rows: Iterable[Row], column: str, name: object, strict: bool) -> Iterator[Row]:
    """A column that was guessed stands only while nothing else, in any row, could be the text."""
    sizes: Counter[str] = Counter()
    for row in rows:
        for key, cell in row.items():
            if key == column or isinstance(cell, list | dict | bytes) or _is_words(cell):
                sizes[key] += len(str(cell))
                if strict and fold(key) != fold(column):
                    raise _ambiguous(name, list(row))
        yield row
    if not strict and max(sizes, key=sizes.__getitem__) != column:
        raise _ambiguous(name, list(sizes))


def _is_words(cell: Any) -> bool:
    return isinstance(cell, str) and not NUMBER.fullmatch(cell)


def _ambiguous(name: object, columns: list[str]) -> UserError:
    return UserError(f"{name} has no one clear text column. {_choices(columns)} It must hold a string in each row.")


def _choices(columns: list[str]) -> str:
    return f"Name one with --data.column; it has: {', '.join(columns)[:300]}."


def _token_ids(cell: Any, place: str) -> list[int]:
    fields = re.findall(r"[^\s,\[\]]+", cell) if isinstance(cell, str) else cell or []
    try:
        return [int(str(field)) for field in fields]
    except (ValueError, TypeError):
        raise UserError(
            f"{place} is neither text nor a list of token ids. Join it into one string, or check --data.column."
        ) from None
