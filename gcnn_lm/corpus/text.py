"""Opening text files, and cutting text into pieces of bounded size."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gcnn_lm.errors import UserError

CHUNK_CHARACTERS = 1 << 20


def _open_zstd(path: Path) -> Any:
    import pyarrow  # unlike zstandard's reader, it reports a file that is cut short

    return pyarrow.input_stream(path.open("rb"), compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def format_suffix(path: Path) -> str:
    """The lower-case extension that says what a file holds: `.csv` for `A.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def without_mark(encoding: str) -> str:
    """The codec that drops a byte-order mark."""
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


@contextmanager
def decoding(name: object, encoding: str, flag: str = "--data.encoding") -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{name} is not {encoding} text ({getattr(error, 'reason', error)}). "
            f"Name its encoding with {flag}, such as cp1252 or utf-16."
        ) from error


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        decompress = DECOMPRESSORS.get(path.suffix.lower())
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except BrokenPipeError:  # from the caller's output, not from this file
        raise
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def open_text(path: Path, encoding: str, newline: str = "\n") -> Iterator[IO[str]]:
    with open_bytes(path) as file, decoding(path, encoding):
        yield io.TextIOWrapper(file, without_mark(encoding), newline=newline)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """A text file in chunks that join into LF-ended lines. A lone CR is text, not a line end."""
    with open_text(path, encoding) as file:
        last = "\n"
        while chunk := file.read(CHUNK_CHARACTERS):
            while chunk.endswith("\r") and (following := file.read(1)):
                chunk += following
            yield chunk.replace("\r\n", "\n")
            last = chunk[-1]
        if last != "\n":
            yield "\n"


def as_lines(document: str) -> str:
    """A document in memory, as `read_lines` would give it."""
    return document.replace("\r\n", "\n").removesuffix("\n") + "\n"


def regroup(chunks: Iterable[str], size: int) -> Iterator[str]:
    """The same text in pieces of at most `size`, cut where tokenization does not notice: after a line if possible,
    or else before a run of spaces."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > size:
            window = text[start : start + size]
            length = window.rfind("\n") + 1 or len(window.rpartition(" ")[0].rstrip()) or size
            yield window[:length]
            start += length
        text = text[start:]
    if text:
        yield text


def count_words(text: str) -> int:
    """Whitespace-separated words, and one for the end of each line."""
    return len(text.split()) + text.count("\n")
