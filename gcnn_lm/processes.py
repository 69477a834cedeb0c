"""What a process needs from the operating system: its share of the cores, signals, and standard error."""

import logging
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from gcnn_lm.errors import Stopped

# The last is SLURM's warning before a requeue. Windows lacks it.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGUSR1")]


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, less what a container's CPU quota withholds."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup versions 2 and 1
        with suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = (int(field) for name in names for field in (cgroup / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def usable_threads() -> int:
    """The usable cores, and no more than OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable_cores(), int(limit)) if limit.isdigit() and int(limit) else usable_cores()


@contextmanager
def on_stop_signal(handler: Any) -> Iterator[None]:
    """Installs a handler for each signal that stops a job. Python lets only the main thread do that."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stopping_at_once() -> AbstractContextManager[None]:
    """For a long native call, during which no Python handler runs. A caller's own handlers are left alone."""
    return on_stop_signal(signal.SIG_DFL) if signal.getsignal(signal.SIGTERM) is raise_stopped else nullcontext()


def raise_stopped(number: int, _: object = None) -> None:
    raise Stopped(number)


def stop_children(at_once: bool = False) -> None:
    for child in multiprocessing.active_children():
        child.kill() if at_once else child.terminate()


def usable_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes: the machine's memory and swap, or a container's limit."""
    import psutil

    total = psutil.virtual_memory().total + psutil.swap_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return min(total, int((cgroup / name).read_text()))
    return total


def end_with_parent() -> None:
    """Without this, the worker of a killed job would go on writing to the run folder and holding its lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def show_notices(level: int = logging.INFO) -> None:
    logger = logging.getLogger("gcnn_lm")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(level)
