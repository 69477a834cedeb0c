"""Counts a sweep's cells, and says how long the rest may take."""

import logging
import threading
from collections import defaultdict
from datetime import timedelta
from statistics import fmean

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, left: dict[str, int], done: int, workers: int) -> None:
        """`left` has the cells that each arm is expected to run. A rate search that widens adds to them."""
        self.left, self.done, self.workers = left, done, workers
        self._queued, self._lock = 0, threading.Lock()
        self._seconds: dict[str, list[float]] = defaultdict(list)
        log.info("%d cells are done and %d are left, for %d workers", done, sum(left.values()), workers)

    def queue(self, arm: str, is_expected: bool) -> None:
        with self._lock:
            self._queued += 1
            self.left[arm] += not is_expected

    def finish(self, arm: str, seconds: float, outcome: str) -> None:
        with self._lock:
            self._queued, self.done = self._queued - 1, self.done + 1
            self.left[arm] -= 1
            self._seconds[arm].append(seconds)
            typical = fmean(map(fmean, self._seconds.values()))
            work = sum(count * fmean(self._seconds.get(name, [typical])) for name, count in self.left.items())
            total, left = self.done + sum(self.left.values()), timedelta(seconds=round(work / self.workers))
            log.info(
                "[%d of %d done, %d running, %s left] %s",
                self.done,
                total,
                min(self._queued, self.workers),
                left,
                outcome,
            )
