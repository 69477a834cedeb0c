"""Turns files, rows and strings into documents, and notes whatever it chose or left out on the way."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.columns import SAMPLE_ROWS, Cell, Row, choose_column, fold, read_cells
from gcnn_lm.corpus.tables import TABLE_READERS, JsonNumber, Notes
from gcnn_lm.corpus.text import format_suffix, read_lines, without_sentence_markers
from gcnn_lm.errors import UserError

log = logging.getLogger(__name__)

Document = Iterable[Cell]  # in chunks, since a file may not fit in memory


class DocumentReader:
    """Files are read without `datasets`, whose text reader ends lines at a lone CR and takes names for patterns."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.notes = Notes()

    def files(self, paths: Iterable[Path]) -> Iterator[Document]:
        for path in paths:
            if read_rows := TABLE_READERS.get(format_suffix(path)):
                yield from self.rows(read_rows(path, self.config, self.notes), path)
            else:
                yield map(self._unwrapped, read_lines(path, self.config.encoding))

    def labelled(self, paths: Iterable[Path], id_column: str | None) -> Iterator[tuple[dict[str, Any], Document]]:
        """Each document with its file and, in a table, its row's number and id."""
        for path in paths:
            if not (read_rows := TABLE_READERS.get(format_suffix(path))):
                yield {"file": str(path)}, next(self.files([path]))
                continue
            rows, same_rows = itertools.tee(read_rows(path, self.config, self.notes))
            for number, (document, row) in enumerate(zip(self.rows(rows, path, True), same_rows, strict=True), start=1):
                ids = [cell for name, cell in row.items() if fold(name) == fold(id_column or "id")]
                if id_column and not ids:
                    raise UserError(f"{path}: row {number} has no column '{id_column}'. It has: {', '.join(row)}.")
                yield {"file": str(path), "row": number} | ({"id": _plain(ids[0])} if ids else {}), document

    def rows(self, rows: Iterable[Row], name: object, every_row: bool = False) -> Iterator[list[Cell]]:
        rows = iter(rows)
        if sample := list(itertools.islice(rows, SAMPLE_ROWS)):
            column = choose_column(sample, name, self.config)
            note = f"rows read from the column '{column}'"
            for cell in read_cells(itertools.chain(sample, rows), column, name, self.config, every_row):
                self.notes[note] += 1
                yield [self._unwrapped(cell) if isinstance(cell, str) else cell]

    def _unwrapped(self, text: str) -> str:
        text, count = without_sentence_markers(text)
        if count:
            self.notes["lines whose <s> and </s> markers were left out"] += count
        return text


def _plain(cell: Any) -> Any:
    """What JSON can hold."""
    if isinstance(cell, JsonNumber):
        return json.loads(cell)
    return cell if isinstance(cell, str | int | float | None) else str(cell)


def announce(notes: Mapping[str, int]) -> None:
    for note, count in notes.items():
        log.info("%s: %s", note, f"{count:,}")
