"""Turns files, rows and strings into documents, and notes whatever it chose or left out on the way."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.columns import SAMPLE_ROWS, Cell, Row, choose_column, read_cells
from gcnn_lm.corpus.tables import TABLE_READERS, Notes
from gcnn_lm.corpus.text import format_suffix, read_lines, without_sentence_markers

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

    def rows(self, rows: Iterable[Row], name: object) -> Iterator[list[Cell]]:
        rows = iter(rows)
        if sample := list(itertools.islice(rows, SAMPLE_ROWS)):
            column = choose_column(sample, name, self.config)
            note = f"rows read from the column '{column}'"
            for cell in read_cells(itertools.chain(sample, rows), column, name, self.config):
                self.notes[note] += 1
                yield [self._unwrapped(cell) if isinstance(cell, str) else cell]

    def _unwrapped(self, text: str) -> str:
        text, count = without_sentence_markers(text)
        if count:
            self.notes["lines whose <s> and </s> markers were left out"] += count
        return text


def announce(notes: Mapping[str, int]) -> None:
    for note, count in notes.items():
        log.info("%s: %s", note, f"{count:,}")
