"""Writing files so that a kill or a full disk never leaves half of one, and reading them back."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gcnn_lm.errors import UserError


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. Free some space or choose a folder that you can write to."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. It lies beside it: a rename cannot cross volumes."""
    partial = path.with_name(f".{path.name}.partial")
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and the infinities become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_cell(value: Any) -> Any:
    """For a CSV or TSV file. A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json(path: Path, required: Iterable[str] = (), newest_format: int | None = None) -> dict[str, Any]:
    with reading(path):
        stored = dict(json.loads(path.read_bytes()))
        if newest_format and "format_version" in stored:
            check_format(path, stored, newest_format)
        if missing := [key for key in required if key not in stored]:
            raise ValueError(f"it has no '{missing[0]}'")
        return stored


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names a stored file that cannot be read. Parsers raise errors of many types, some of them a bare Exception."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        problem = f"damaged or unreadable ({reason})" if path.exists() else "missing"
        raise UserError(f"{path} is {problem}. Restore it from a copy, or make it again.") from error


def check_format(path: Path, stored: dict[str, Any], supported: int) -> None:
    with reading(path):
        if stored["format_version"] > supported:
            raise UserError(
                f"{path} has format {stored['format_version']}, and this version reads up to {supported}. "
                "Upgrade gcnn-lm."
            )


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
