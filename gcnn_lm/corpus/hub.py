"""Datasets on the Hugging Face Hub: which of its faults may pass, and a download that outlives them."""

import copy
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gcnn_lm.config.settings import BUILTIN_CORPUS, DataConfig
from gcnn_lm.corpus.documents import Document, DocumentReader
from gcnn_lm.corpus.split_names import SPLIT_NAMES, SPLITS
from gcnn_lm.corpus.tables import TABLE_READERS
from gcnn_lm.corpus.text import format_suffix
from gcnn_lm.errors import GcnnError, TemporaryFailure, UserError
from gcnn_lm.files import read_json, value_hash, write_json

log = logging.getLogger(__name__)

ROWS_BETWEEN_BOOKMARKS = 1000  # more than the rows that are read ahead to choose the column


def is_hub_name(name: str | None) -> bool:
    """True for `name` or `owner/name` that nothing on this machine answers to. A mistyped path stays off the net."""
    if not name or name == BUILTIN_CORPUS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return False
    path = Path(name)
    return not Path(path.parts[0]).exists() and format_suffix(path) not in {
        ".txt",
        ".tokens",
        ".md",
        ".model",
        *TABLE_READERS,
    }


@contextmanager
def asking_the_hub(preamble: str, mend: str) -> Iterator[None]:
    try:
        yield
    except GcnnError:
        raise
    except Exception as error:  # the Hub's clients raise errors of many unrelated types, and wrap one another's
        causes = list(_causes(error))
        statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
        kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
        failed = f"{preamble}, and the Hugging Face Hub did not give it: {' '.join(str(error).split())[:300]}"
        if statuses & {401, 403} or "gated" in str(error):
            raise UserError(f"{failed} If it is private or gated, set HF_TOKEN. {mend}") from error
        is_busy = any(status in (408, 429) or status >= 500 for status in statuses)
        is_unreachable = kinds & {"ConnectionError", "TimeoutError", "TransportError"}
        if is_busy or (is_unreachable and "OfflineModeIsEnabled" not in kinds):
            raise TemporaryFailure(f"{failed} This may pass; the same command goes on from where it was.") from error
        raise UserError(f"{failed} {mend}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


class HubSource:
    def __init__(self, config: DataConfig) -> None:
        if any(getattr(config, split) for split in SPLITS):
            raise UserError(f"'{config.path}' is not a local corpus, so --data.train, valid and test cannot join it.")
        self.config = config
        self.revision: str | None = None

    def fingerprint(self) -> Any:
        """By name, so that a warm cache needs no network."""
        return [self.config.path, self.config.subset, self.config.revision]

    def splits(self, reader: DocumentReader, downloads: Path) -> dict[str, Iterator[Document]]:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        import datasets
        import huggingface_hub

        name, subset = self.config.path, self.config.subset
        with self._asking():
            self.revision = huggingface_hub.dataset_info(name, revision=self.config.revision, timeout=15).sha
            streams = datasets.load_dataset(name, subset, revision=self.revision, streaming=True)
        chosen = {SPLIT_NAMES[split]: split for split in reversed(list(streams)) if split in SPLIT_NAMES}
        if "train" not in chosen:
            raise UserError(f"{name} has no train split, only: {', '.join(streams)}. Save one to a file and use that.")
        log.info("%s at revision %s: %s", name, self.revision, ", ".join(chosen.values()))
        for split in streams.keys() - chosen.values():
            reader.notes[f"splits left out, named '{split}'"] += 1
        downloads.mkdir(exist_ok=True)
        return {
            split: self._download(streams[chosen[split]], reader, downloads / value_hash([self.revision, split])[:16])
            for split in SPLITS
            if split in chosen
        }

    def _download(self, stream: Any, reader: DocumentReader, path: Path) -> Iterator[Document]:
        """Keeps each document in `path`, with a bookmark in the stream beside it, for the next attempt."""
        bookmark_path = path.with_suffix(".json")
        bookmark = read_json(bookmark_path) if bookmark_path.exists() else {"bytes": 0, "state": None}
        with path.open("a+b") as file:
            file.truncate(bookmark["bytes"])
            file.seek(0)
            yield from map(json.loads, file)
            if bookmark["state"]:
                stream.load_state_dict(bookmark["state"])
            try:
                for count, document in enumerate(reader.rows(self._rows(stream), self.config.path), start=1):
                    file.write(json.dumps(document).encode() + b"\n")
                    if count % ROWS_BETWEEN_BOOKMARKS == 0:
                        bookmark = {"bytes": file.tell(), "state": copy.deepcopy(stream.state_dict())}
                    yield document
            finally:
                file.flush()
                write_json(bookmark_path, bookmark)

    def _rows(self, stream: Any) -> Iterator[Any]:
        with self._asking():
            yield from stream

    def _asking(self) -> Any:
        return asking_the_hub(f"'{self.config.path}' is not a local path", "Check --data.path and --data.subset.")
