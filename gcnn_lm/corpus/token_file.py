"""Encodes a split, piece by piece, and counts what its figures are divided by."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.corpus.documents import DocumentReader, announce
from gcnn_lm.corpus.prepared import Split
from gcnn_lm.corpus.spool import Spool, progress_bar, write_spool
from gcnn_lm.corpus.text import count_words
from gcnn_lm.errors import UserError
from gcnn_lm.files import file_hash, replacing, writing_to


def token_dtype(codec: Codec) -> str:
    return "<u2" if codec.size <= 1 << 16 else "<u4"


def write_token_file(path: Path, spool: Spool, codec: Codec, cap: int | None) -> tuple[dict[str, Any], np.ndarray]:
    """Returns the split's facts for the manifest, and each token's count."""
    dtype, counts = token_dtype(codec), np.zeros(codec.size, dtype=np.int64)
    tokens = words = size = 0
    with replacing(path) as file:
        file.write(np.array(codec.end_id, dtype).tobytes())
        for ids, text in _encoded_pieces(spool, codec, f"encoding {path.stem}"):
            if cap and tokens + len(ids) > cap:
                ids = ids[: cap - tokens]
                text = codec.decode(ids)
            file.write(ids.astype(dtype).tobytes())
            counts += np.bincount(ids, minlength=codec.size)
            tokens, words, size = tokens + len(ids), words + count_words(text), size + len(text.encode())
            if tokens == cap:
                break
    unknown = 0 if codec.unknown_id is None else int(counts[codec.unknown_id])
    return {"tokens": tokens, "words": words, "bytes": size, "unknown": unknown, "sha256": file_hash(path)}, counts


def encode_file(path: Path, codec: Codec, config: DataConfig) -> Split:
    """One file of any supported format, as a split of its own."""
    reader = DocumentReader(config)
    # Windows cannot delete a file that is mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, writing_to(Path(folder)):
        spool = write_spool(Path(folder, "given.txt"), reader.files([path]))
        announce(reader.notes)
        facts, _ = write_token_file(token_path := Path(folder, "given.bin"), spool, codec, cap=None)
        stream = np.memmap(token_path, token_dtype(codec), mode="r")  # the mapping outlives the file
    return Split(stream, facts["words"], facts["bytes"], facts["unknown"])


def _encoded_pieces(spool: Spool, codec: Codec, action: str) -> Iterator[tuple[np.ndarray, str]]:
    with progress_bar(action, spool.size) as bar:
        for piece in spool.pieces():
            if spool.holds_ids:
                ids = checked_ids([[int(field) for field in line.split()] for line in piece.split("\n")], codec)
                yield ids, codec.decode(ids)
            else:
                yield codec.encode(piece), piece
            bar.update(len(piece))


def checked_ids(rows: list[list[int]], codec: Codec) -> np.ndarray:
    """The rows, with an end token between each two."""
    for row in rows:
        if row and (min(row) < 0 or max(row) >= codec.size):
            raise UserError(f"the corpus has token ids outside 0 to {codec.size - 1}. Check --data.tokenizer.")
    # A row that brings its own end token does not get a second.
    return codec.join([*(row[:-1] if row[-1:] == [codec.end_id] else row for row in rows[:-1]), rows[-1]])
