"""The sweep folder: its plan, and where each cell lies. Shards and later commands add to it under a lock."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from gcnn_lm.errors import UserError
from gcnn_lm.files import read_json, value_hash, writing_to

FORMAT_VERSION = 2  # format 1 follows the first data.rules, and matches sizes over all of its arms
PLAN_KEYS = ("format_version", "name", "baseline", "match", "rate_factors", "seeds", "arms")
REPORT_FILES = ("results.csv", "curves.csv", "gradients.csv", "results.md", "results.tex", "report.html", "figures")
RESULT = "result.json"  # in a cell's run folder, once the cell is done


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan_path = path / "sweep.json"

    def plan(self) -> dict[str, Any]:
        if not self.plan_path.exists():
            raise UserError(f"{self.path} holds no sweep. Name the --out folder of `gcnn-lm sweep`.")
        return {"rules": 1, "match_within": []} | read_json(self.plan_path, PLAN_KEYS, FORMAT_VERSION)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with writing_to(self.path), FileLock(self.path / ".lock"):
            yield

    def arm(self, name: str) -> Path:
        is_safe = re.fullmatch(r"[a-z0-9][a-z0-9_=.-]{0,60}", name)
        readable = re.sub(r"[^a-z0-9=.]+", "_", name.lower()).strip("_.")[:60]
        return self.path / "arms" / (name if is_safe else f"{readable}_{value_hash(name)[:8]}")

    def search(self, name: str) -> Path:
        """The outcome of an arm's rate search."""
        return self.arm(name) / "search.json"

    def search_cell(self, name: str, rate: float) -> Path:
        return self.arm(name) / f"rate-{rate:.6g}"

    def final_cell(self, name: str, seed: int) -> Path:
        return self.arm(name) / f"seed-{seed}"
