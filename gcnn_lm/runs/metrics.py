"""metrics.jsonl: one JSON object on a line for each logged step."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from gcnn_lm.files import reading, to_json, write_text, writing_to

log = logging.getLogger(__name__)

Row = dict[str, Any]


def read_metrics(path: Path) -> list[Row]:
    """The lines that are whole."""
    rows = []
    with reading(path):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, KeyError):
                rows.append({"step": (row := json.loads(line))["step"], **row})
    return rows


class MetricsFile:
    def __init__(self, path: Path, last_step: int) -> None:
        """Drops damaged lines, and those after `last_step`, which will be taken again."""
        self.path = path
        before, rows = (path.read_bytes(), read_metrics(path)) if path.exists() else (b"", [])
        if last_step and len(rows) < len(before.splitlines()):
            log.warning("%s had a line that was cut or damaged, which is dropped", path)
        rows = [row for row in rows if row["step"] <= last_step]
        lines = [_line(row) for row in rows]
        if not path.exists() or before.decode(errors="replace") != "".join(lines):
            write_text(path, "".join(lines))
        self._last: Row = rows[-1] if rows else {}
        self._last_start = sum(map(len, lines[:-1]))

    def add(self, step: int, figures: Row) -> None:
        """More figures for the last step join its line."""
        if self._last.get("step") != step:
            self._last_start += len(_line(self._last)) if self._last else 0
            self._last = {"step": step}
        self._last |= figures
        with writing_to(self.path), self.path.open("r+b") as file:
            file.seek(self._last_start)
            file.write(_line(self._last).encode())
            file.truncate()


def _line(row: Row) -> str:
    return f"{to_json(row)}\n"  # in ASCII, so its length is its size
