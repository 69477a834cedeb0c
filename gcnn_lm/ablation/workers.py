"""Long-lived worker processes, so that imports and compilation are paid for once."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Event
from typing import Any, NamedTuple

from gcnn_lm.config import Config, TrainConfig
from gcnn_lm.errors import Stopped, UserError
from gcnn_lm.processes import (
    STOP_SIGNALS,
    end_with_parent,
    on_stop_signal,
    raise_stopped,
    show_notices,
    stop_children,
    usable_memory,
    usable_threads,
)

Submit = Callable[[Config, bool], Future[dict[str, Any]]]  # queues a cell: its settings, and whether it is final

SECONDS_TO_SAVE = 8
SMALL_CELL = 30_000_000 * 8192  # parameters times tokens in a step
BYTES_PER_SMALL_CELL = 7 << 30
MOST_CELLS_PER_GPU = 4

_closing: Event  # in a worker: set once the sweep is ending


class Slots(NamedTuple):
    gpus: list[str | None]  # for each worker; None on the CPU
    threads: int


def find_slots(config: TrainConfig, workers: int | None, largest_cell: int) -> Slots:
    """`largest_cell` is its parameters times its tokens in a step."""
    import torch

    from gcnn_lm.model.hardware import choose_device

    device = choose_device(config.devices, training=True)
    if device.type != "cuda":
        count = workers or (max(1, usable_threads() // (config.threads or 1)) if device.type == "cpu" else 1)
        return Slots([None] * count, config.threads or max(1, usable_threads() // count))
    found = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")
    # A small cell leaves its GPU waiting for the host, so others fill the gaps.
    fitting = min(
        torch.cuda.get_device_properties(0).total_memory // BYTES_PER_SMALL_CELL,
        usable_memory() // BYTES_PER_SMALL_CELL // found,
        usable_threads() // found,
    )
    per_gpu = max(1, min(MOST_CELLS_PER_GPU, fitting)) if largest_cell <= SMALL_CELL else 1
    return Slots([visible[index % found] for index in range(workers or found * per_gpu)], config.threads or 1)


@contextmanager
def start_workers(slots: Slots) -> Iterator[Submit]:
    """However the block ends, running cells save and the workers exit."""
    context = multiprocessing.get_context("spawn")
    gpus, closing = context.SimpleQueue(), context.Event()
    for gpu in slots.gpus:
        gpus.put(gpu)
    pool = ProcessPoolExecutor(len(slots.gpus), context, initializer=_set_up, initargs=(gpus, closing))
    try:
        yield lambda config, is_final: pool.submit(_work, config, is_final)
    except BrokenProcessPool as error:
        raise UserError("a worker was killed, perhaps for memory. Run again with fewer --workers.") from error
    finally:
        closing.set()
        stop_children()
        # A broken pool waits for its idle workers to die of SIGTERM, which they ignore.
        (last_resort := threading.Timer(SECONDS_TO_SAVE, stop_children, [True])).start()
        pool.shutdown(cancel_futures=True)
        last_resort.cancel()


def _set_up(gpus: SimpleQueue, closing: Event) -> None:
    global _closing
    _closing = closing
    for number in STOP_SIGNALS:  # an idle worker that died would make the pool kill those that are saving
        signal.signal(number, signal.SIG_IGN)
    end_with_parent()
    show_notices(logging.WARNING)
    if (gpu := gpus.get()) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu  # before torch is imported
    import torch

    from gcnn_lm.model.hardware import tune_process

    tune_process()
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit  # one for each shape


def _work(config: Config, is_final: bool) -> dict[str, Any]:
    with on_stop_signal(raise_stopped):
        if _closing.is_set():
            raise Stopped(signal.SIGTERM)
        from gcnn_lm.ablation.cell import run_cell

        return run_cell(config, is_final)
