"""Long-lived worker processes, one for each GPU or core, so that imports are paid for once."""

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
    signal_children,
    usable_cores,
)

Submit = Callable[[Config, bool], Future[dict[str, Any]]]  # queues a cell: its settings, and whether it is final

SECONDS_TO_SAVE = 8

_closing: Event  # in a worker: set once the sweep is ending


class Slots(NamedTuple):
    gpus: list[str | None]  # for each worker; None on the CPU
    threads: int


def find_slots(config: TrainConfig, workers: int | None) -> Slots:
    import torch

    from gcnn_lm.model.hardware import choose_device

    if choose_device(config.devices).type == "cpu":
        count = workers or max(1, usable_cores() // (config.threads or 1))
        return Slots([None] * count, config.threads or max(1, usable_cores() // count))
    found = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")
    return Slots([visible[index % found] for index in range(workers or found)], config.threads or 1)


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
        signal_children(signal.SIGTERM)
        # A broken pool waits for its idle workers to die of SIGTERM, which they ignore.
        (last_resort := threading.Timer(SECONDS_TO_SAVE, signal_children, [signal.SIGKILL])).start()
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


def _work(config: Config, is_final: bool) -> dict[str, Any]:
    with on_stop_signal(raise_stopped):
        if _closing.is_set():
            raise Stopped(signal.SIGTERM)
        from gcnn_lm.ablation.cell import run_cell

        return run_cell(config, is_final)
