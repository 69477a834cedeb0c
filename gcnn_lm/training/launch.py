"""Prepares a run's corpus, names its folder, and starts its ranks."""

import logging
import os
import socket
from dataclasses import replace
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import torch.multiprocessing

from gcnn_lm.config import Config
from gcnn_lm.corpus.prepare import prepare, with_absolute_paths
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.errors import GcnnError, Stopped, UserError
from gcnn_lm.model.checks import probe_plugins
from gcnn_lm.model.hardware import choose_device, tune_process
from gcnn_lm.processes import end_with_parent, on_stop_signal, raise_stopped, show_notices, stop_children
from gcnn_lm.runs.run_folder import MISREAD, RunFolder, default_out, run_identity
from gcnn_lm.training.fit import fit
from gcnn_lm.training.ranks import Ranks

log = logging.getLogger(__name__)


def launch(config: Config, given: Ranks | None = None) -> dict[str, Any]:
    """Returns the run's summary, with its folder under `out`. `given` overrides torchrun's or srun's word."""
    given, devices = given or Ranks.from_launcher(), config.train.devices
    count = given.total if given else devices if isinstance(devices, int) else 1
    if given and given.rank > 0:
        logging.getLogger("gcnn_lm").setLevel(logging.ERROR)
    # What can fail does so before a long preparation.
    config.train.micro_batches(count)
    choose_device(devices, given.device_index if given else count - 1, training=True)
    probe_plugins(config.model)
    config = replace(config, data=with_absolute_paths(config.data))
    try:
        corpus = prepare(config.data)  # the cache's lock lets one rank do it while the others wait
    except UserError as error:
        raise UserError(f"{error} {MISREAD}" if config.data.rules == 1 else str(error)) from error
    out = str(Path(config.out or default_out(config, run_identity(config, corpus))).expanduser())
    config = replace(config, out=out)
    if given or count == 1:
        fit(config, corpus, given or Ranks())
    else:
        _spawn(config, corpus, count)
    return RunFolder(Path(out)).summary() | {"out": out}


def _spawn(config: Config, corpus: Corpus, count: int) -> None:
    """Lightning's own launcher runs the user's script again, and kills every rank as soon as one exits with 143."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    errors = torch.multiprocessing.get_context("spawn").SimpleQueue()
    arguments = (count, port, config, corpus.folder, log.getEffectiveLevel(), errors)
    received: list[int] = []
    job = torch.multiprocessing.start_processes(_run_rank, arguments, nprocs=count, join=False)

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        stop_children()

    with on_stop_signal(pass_on):
        try:
            while not job.join(timeout=0.2):
                if not errors.empty():  # a rank that fails alone would leave the others waiting
                    job.join(timeout=1)
                    break
        except (torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException):
            if errors.empty() and not received:
                raise
        finally:
            for process in job.processes:
                process.kill()
    if not errors.empty():
        error = errors.get()
        raise Stopped(received[0]) if received and isinstance(error, Stopped) else error
    if received:
        raise Stopped(received[0])


def _run_rank(index: int, count: int, port: int, config: Config, corpus: Path, level: int, errors: SimpleQueue) -> None:
    end_with_parent()
    tune_process()
    show_notices(level if index == 0 else logging.ERROR)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        with on_stop_signal(raise_stopped):
            fit(config, Corpus(corpus), Ranks(index, count, index, count))
    except GcnnError as error:
        errors.put(error)
