"""A prepared corpus: a folder with a tokenizer, a memory-mapped token file for each split, and their counts."""

import filecmp
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gcnn_lm.corpus.codec import Codec
from gcnn_lm.errors import UserError
from gcnn_lm.files import file_hash, read_json, reading, replacing

FORMAT_VERSION = 2  # format 1 lacks "reading"
MANIFEST = "corpus.json"


@dataclass(frozen=True)
class Split:
    stream: np.ndarray  # an end token as the first context, then the split's tokens
    words: int
    bytes: int
    unknown: int

    @property
    def tokens(self) -> int:
        return len(self.stream) - 1


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_json(
            folder / MANIFEST, ["vocab_size", "tokenizer_hash", "dtype", "splits"], FORMAT_VERSION
        )
        self._verified: set[str] = set()

    @staticmethod
    def is_at(folder: Path) -> bool:
        return (folder / MANIFEST).is_file() and (folder / "counts.npy").is_file()

    @cached_property
    def codec(self) -> Codec:
        codec = Codec.load(self.folder / "tokenizer.json")
        with reading(self.folder / "counts.npy"):
            codec.counts = np.load(self.folder / "counts.npy")
        return codec

    @property
    def counts(self) -> np.ndarray:
        """How often each token occurs in the training split."""
        assert self.codec.counts is not None
        return self.codec.counts

    @property
    def hashes(self) -> dict[str, Any]:
        splits = {name: facts["sha256"] for name, facts in self.manifest["splits"].items()}
        return {"corpus_hashes": splits, "tokenizer_hash": self.manifest["tokenizer_hash"]}

    def split(self, name: str) -> Split:
        if name not in self.manifest["splits"]:
            raise UserError(f"the corpus has no {name} split. Add a file for it, or use the valid split.")
        facts, path = self.manifest["splits"][name], self.folder / f"{name}.bin"
        with reading(path):
            if name not in self._verified and file_hash(path) != facts["sha256"]:
                raise UserError(f"{path} is damaged. Delete {self.folder}, and prepare the corpus again.")
            self._verified.add(name)
            stream = np.memmap(path, self.manifest["dtype"], mode="r", shape=facts["tokens"] + 1)
        return Split(stream, facts["words"], facts["bytes"], facts["unknown"])

    def copy_to(self, folder: Path) -> "Corpus":
        """Never replaces a file with a different one. The manifest comes last, so half a copy is not a corpus."""
        sources = sorted(self.folder.iterdir(), key=lambda path: path.name == MANIFEST)
        for source in sources:
            if (target := folder / source.name).exists() and not filecmp.cmp(source, target, shallow=False):
                raise UserError(f"{target} exists and would be lost. Choose another --out.")
        for source in sources:
            with source.open("rb") as original, replacing(folder / source.name) as copy:
                shutil.copyfileobj(original, copy)
        return Corpus(folder)
