"""Where a corpus comes from: local files, or a dataset on the Hugging Face Hub."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gcnn_lm.config.settings import BUILTIN_CORPUS, DataConfig
from gcnn_lm.corpus.discovery import SPLIT_NAMES, SPLITS, describe, find_splits
from gcnn_lm.corpus.tables import TABLE_READERS, Cell, cells
from gcnn_lm.corpus.text import format_suffix, read_lines
from gcnn_lm.errors import UserError
from gcnn_lm.files import file_hash, reading

log = logging.getLogger(__name__)

Document = Iterable[Cell]  # in chunks, since a file may not fit in memory


class LocalSource:
    """Read without `datasets`, whose text reader ends lines at a lone CR and takes file names for patterns."""

    revision = None

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.files = find_splits(config)
        for split, files in self.files.items():
            log.info("%s: %s", split, describe(files))

    def fingerprint(self) -> Any:
        return {split: [_fingerprint(path) for path in files] for split, files in self.files.items()}

    def splits(self) -> dict[str, Iterator[Document]]:
        return {split: read_documents(files, self.config) for split, files in self.files.items()}


def _fingerprint(path: Path) -> tuple[str, str]:
    with reading(path):
        return format_suffix(path), file_hash(path)


def read_documents(files: list[Path], config: DataConfig) -> Iterator[Document]:
    for path in files:
        if reader := TABLE_READERS.get(format_suffix(path)):
            yield from ([cell] for cell in cells(reader(path, config), path, config))
        else:
            yield read_lines(path, config.encoding)


class HubSource:
    def __init__(self, config: DataConfig) -> None:
        if any(getattr(config, split) for split in SPLITS):
            raise UserError(f"'{config.path}' is not a local corpus, so --data.train, valid and test cannot join it.")
        self.config = config
        self.revision: str | None = None

    def fingerprint(self) -> Any:
        """By name, so that a warm cache needs no network."""
        return [self.config.path, self.config.subset, self.config.revision]

    def splits(self) -> dict[str, Iterator[Document]]:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        import datasets
        import huggingface_hub

        name, subset = self.config.path, self.config.subset
        with self._asking_the_hub():
            self.revision = huggingface_hub.dataset_info(name, revision=self.config.revision, timeout=15).sha
            streams = datasets.load_dataset(name, subset, revision=self.revision, streaming=True)
        found = {SPLIT_NAMES[split]: rows for split, rows in streams.items() if split in SPLIT_NAMES}
        if "train" not in found:
            raise UserError(f"{name} has no train split, only: {', '.join(streams)}. Save one to a file and use that.")
        log.info("%s at revision %s: %s", name, self.revision, ", ".join(found))
        return {split: self._documents(rows) for split, rows in found.items()}

    def _documents(self, rows: Any) -> Iterator[Document]:
        with self._asking_the_hub():
            yield from ([cell] for cell in cells(rows, self.config.path, self.config))

    @contextmanager
    def _asking_the_hub(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the Hub's clients raise errors of many unrelated types
            raise UserError(
                f"'{self.config.path}' is not a local path, and the Hugging Face Hub did not give it: "
                f"{' '.join(str(error).split())[:300]} Check --data.path, --data.subset and the network."
            ) from error


def is_hub_name(name: str | None) -> bool:
    """True for `name` or `owner/name` that nothing on this machine answers to. A mistyped path stays off the net."""
    if not name or name == BUILTIN_CORPUS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return False
    path = Path(name)
    return not Path(path.parts[0]).exists() and format_suffix(path) not in {".txt", ".tokens", ".md", *TABLE_READERS}


def open_source(config: DataConfig) -> LocalSource | HubSource:
    return HubSource(config) if is_hub_name(config.path) else LocalSource(config)
