"""Opening text files, and cutting text into pieces of bounded size."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gcnn_lm.errors import UserError

CHUNK_CHARACTERS = 1 << 20
OPENING_MARKER = re.compile(r"^\s*<s>\s+", re.IGNORECASE)
SIGNATURES = {
    b"\x1f\x8b": ("gzip", ".gz"),
    b"BZh91AY&SY": ("bzip2", ".bz2"),
    b"\xfd7zXZ": ("xz", ".xz"),
    b"\x28\xb5\x2f\xfd": ("Zstandard", ".zst"),
    b"PAR1\x15": ("Parquet", ".parquet"),
    b"ARROW1\0": ("Arrow", ".arrow"),
    b"\xff\xff\xff\xff": ("Arrow", ".arrow"),
    b"PK\x03\x04": ("ZIP", None),
    b"%PDF-": ("PDF", None),
}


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


def require_text(start: bytes, name: object, encoding: str, flag: str = "--data.encoding") -> None:
    """Refuses, by its first bytes, what would be decoded into nonsense or blamed on its encoding."""
    for signature, (kind, suffix) in SIGNATURES.items():
        if start.startswith(signature):
            mend = f"End its name with {suffix}" if suffix else "Unpack or convert it first"
            raise UserError(f"{name} is {kind} data, not text. {mend}.")
    if start.count(0) > len(start) / 100 and not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
        has_mark = start.startswith((codecs.BOM_LE, codecs.BOM_BE))
        likely = "utf-16" if has_mark else "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
        raise UserError(f"{name} is not {encoding} text: it holds NUL bytes. If it is UTF-16, pass {flag} {likely}.")


@contextmanager
def decoding(name: object, encoding: str, flag: str = "--data.encoding") -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{name} is not {encoding} text ({getattr(error, 'reason', error)}). "
            f"Name its encoding with {flag}, such as cp1252, utf-16 or, without a byte-order mark, utf-16-le."
        ) from error


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        decompress = DECOMPRESSORS.get(path.suffix.lower())
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def open_text(path: Path, encoding: str, newline: str = "\n") -> Iterator[IO[str]]:
    with open_bytes(path) as file, decoding(path, encoding):
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        require_text(buffered.peek(), path, encoding)
        yield io.TextIOWrapper(buffered, without_mark(encoding), newline=newline)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """A text file in chunks of LF-ended lines; only a very long line spans chunks. A lone CR is text."""
    with open_text(path, encoding) as file:
        last = "\n"
        while chunk := file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS):
            while chunk.endswith("\r") and (following := file.read(1)):
                chunk += following
            yield chunk.replace("\r\n", "\n")
            last = chunk[-1]
        if last != "\n":
            yield "\n"


def as_lines(document: str) -> str:
    """A document in memory, as `read_lines` would give it."""
    return document.replace("\r\n", "\n").removesuffix("\n") + "\n"


def without_sentence_markers(text: str) -> tuple[str, int]:
    """Unwraps the `<s> ... </s>` of n-gram toolkits, which the end token stands for. Also counts such lines."""
    if "</s>" not in text and "</S>" not in text:
        return text, 0
    lines, count = text.split("\n"), 0
    for index, line in enumerate(lines):
        if line.lower().rsplit(maxsplit=1)[-1:] == ["</s>"]:
            lines[index], count = OPENING_MARKER.sub("", line.rstrip()[: -len("</s>")]).rstrip(), count + 1
    return "\n".join(lines), count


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
