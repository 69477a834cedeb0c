"""A split's text, copied once to a clean UTF-8 file, so that a source of any kind or size is read only once."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from gcnn_lm.corpus.documents import Document
from gcnn_lm.corpus.text import CHUNK_CHARACTERS, count_words, regroup
from gcnn_lm.errors import UserError

MOST_BYTES_PER_WORD = 32  # ends a capped stream that has few spaces


@dataclass(frozen=True)
class Spool:
    path: Path
    spans: list[tuple[int, int]]  # byte ranges, each of which starts a document or a block
    holds_ids: bool  # each line is token ids, written as decimal numbers
    was_cut: bool = False  # its source had more than the words that were asked for

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    def pieces(self, size: int = CHUNK_CHARACTERS) -> Iterator[str]:
        return regroup(self._chunks(), size)

    def _chunks(self) -> Iterator[str]:
        decode = codecs.getincrementaldecoder("utf-8")().decode
        with self.path.open("rb") as file:
            for index, (start, stop) in enumerate(self.spans):
                file.seek(start)
                for position in range(start, stop, CHUNK_CHARACTERS):
                    yield (chunk := decode(file.read(min(CHUNK_CHARACTERS, stop - position))))
                continues = index + 1 < len(self.spans) and self.spans[index + 1][0] == stop
                if not continues and not chunk.endswith("\n"):  # a block that was cut from a very long line
                    yield "\n"


def progress_bar(action: str, total: int | None = None) -> tqdm:
    return tqdm(desc=action, total=total, unit="B", unit_scale=True, leave=False, disable=None)


def write_spool(path: Path, documents: Iterable[Document], max_words: int | None = None) -> Spool:
    spans: list[tuple[int, int]] = []
    kinds: set[type] = set()
    start = size = words = 0
    has_text = full = False
    with path.open("wb") as file, progress_bar(f"reading {path.stem}") as bar:
        for document in documents:
            for cell in document:
                kinds.add(type(cell))
                text = cell if isinstance(cell, str) else " ".join(map(str, cell)) + "\n"
                has_text = has_text or bool(text.strip())
                written = file.write(_utf8(text, path.stem))
                size += written
                bar.update(written)
                if max_words:
                    words += count_words(text)
                    if full := words >= max_words or size >= max_words * MOST_BYTES_PER_WORD:
                        break
            if size - start > size // 20_000:  # short documents share a span, so that the list stays small
                spans.append((start, size))
                start = size
            if full:
                break
    if not has_text:
        raise UserError(f"the {path.stem} split is empty. Check its files and --data.column.")
    if len(kinds) > 1:
        raise UserError(f"the {path.stem} split mixes text with token ids. Keep one kind.")
    return Spool(path, spans + [(start, size)] * (size > start), holds_ids=list in kinds, was_cut=full)


def _utf8(text: str, split: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair
        near = ascii(text[max(0, error.start - 30) : error.end])
        raise UserError(f"the {split} split holds half of a Unicode character, at {near}. Remove it.") from error
