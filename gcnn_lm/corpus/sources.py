"""Where a corpus comes from: local files, texts in memory, or the Hugging Face Hub."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from gcnn_lm.config.settings import DataConfig
from gcnn_lm.corpus.columns import Row
from gcnn_lm.corpus.discovery import find_splits
from gcnn_lm.corpus.documents import Document, DocumentReader
from gcnn_lm.corpus.hub import HubSource, is_hub_name
from gcnn_lm.corpus.text import format_suffix
from gcnn_lm.errors import UserError
from gcnn_lm.files import file_hash, reading

Texts = Iterable[str] | Iterable[Row]  # a datasets.Dataset or IterableDataset gives rows


class Source(Protocol):
    revision: str | None

    def fingerprint(self) -> Any:
        """What identifies the content; None if only reading it can tell."""

    def splits(self, reader: DocumentReader, downloads: Path) -> Mapping[str, Iterator[Document]]: ...


class LocalSource:
    revision: str | None = None

    def __init__(self, config: DataConfig) -> None:
        self.files = find_splits(config)

    def fingerprint(self) -> Any:
        return {split: [_fingerprint(path) for path in files] for split, files in self.files.items()}

    def splits(self, reader: DocumentReader, downloads: Path) -> Mapping[str, Iterator[Document]]:
        return {split: reader.files(files) for split, files in self.files.items()}


def _fingerprint(path: Path) -> tuple[str, str]:
    with reading(path):
        return format_suffix(path), file_hash(path)


class MemorySource:
    revision: str | None = None

    def __init__(self, texts: Mapping[str, Texts], config: DataConfig) -> None:
        if "train" not in texts:
            raise UserError("texts for validation or test need texts for training too. Pass train=.")
        for split, given in texts.items():
            if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
                raise UserError(f"{split}= takes a list of strings or one split of a dataset, not {type(given)}.")
        self.texts, self.column = texts, config.column or "text"

    def fingerprint(self) -> Any:
        return None

    def splits(self, reader: DocumentReader, downloads: Path) -> Mapping[str, Iterator[Document]]:
        return {split: reader.rows(map(self._row, texts), f"{split}=") for split, texts in self.texts.items()}

    def _row(self, item: Any) -> Row:
        if not isinstance(item, str | Mapping | None):
            raise UserError(f"each text must be a string or a dataset's row, not {type(item)}.")
        return item if isinstance(item, Mapping) else {self.column: item}


def open_source(config: DataConfig, texts: Mapping[str, Texts] | None = None) -> Source:
    if texts:
        return MemorySource(texts, config)
    return HubSource(config) if is_hub_name(config.path) else LocalSource(config)
