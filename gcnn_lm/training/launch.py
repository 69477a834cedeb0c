"""Resolves a run's settings, prepares its corpus, and starts its ranks."""

import logging
import os
import socket
from dataclasses import replace
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import torch.multiprocessing

from gcnn_lm.config import Config, ModelConfig
from gcnn_lm.config.settings import TRAINED_TOKENIZERS
from gcnn_lm.corpus.prepare import prepare, with_absolute_paths
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.errors import GcnnError, Stopped, UserError
from gcnn_lm.model.hardware import choose_device
from gcnn_lm.model.store import model_folder, read_model_config
from gcnn_lm.processes import end_with_parent, on_stop_signal, raise_stopped, show_notices, signal_children
from gcnn_lm.training.fit import fit
from gcnn_lm.training.ranks import Ranks
from gcnn_lm.training.run_folder import RunFolder, default_out, run_identity

log = logging.getLogger(__name__)

FREE_IN_FINE_TUNING = ("dropout", "embedding_dropout")


def launch(config: Config, given: Ranks | None = None) -> dict[str, Any]:
    """Returns the run's summary, with its folder under `out`. `given` overrides torchrun's or srun's word."""
    given, devices = given or Ranks.from_launcher(), config.train.devices
    count = given.count if given else devices if isinstance(devices, int) else 1
    if given and not given.leads:
        logging.getLogger("gcnn_lm").setLevel(logging.ERROR)
    _check_batch(config, count)
    if devices != "auto":  # fail before a long preparation
        choose_device(devices, given.local_index if given else count - 1)
    config = resolve(config)
    corpus = prepare(config.data)  # the cache's lock lets one rank do it while the others wait
    out = str(Path(config.out or default_out(config, run_identity(config, corpus))).expanduser())
    config = replace(config, out=out)
    if given or count == 1:
        fit(config, corpus, given or Ranks())
    else:
        _spawn(config, corpus, count)
    return RunFolder(Path(out)).summary() | {"out": out}


def resolve(config: Config) -> Config:
    """Makes paths absolute, and takes the model and the tokenizer from `init_from`."""
    if config.init_from:
        source = model_folder(config.init_from).absolute()
        stored, _ = read_model_config(source)
        model = replace(stored, **{name: getattr(config.model, name) for name in FREE_IN_FINE_TUNING})
        wanted, default = config.model.flat(), ModelConfig().flat()
        for name, value in model.flat().items():
            if wanted[name] not in (value, default[name]):
                raise UserError(f"{name} is {value} in {config.init_from}, and --init_from cannot change it. Unset it.")
        if config.data.tokenizer not in (*TRAINED_TOKENIZERS, str(source / "tokenizer.json")):
            log.warning("--init_from brings its own tokenizer, in place of %s", config.data.tokenizer)
        data = replace(config.data, tokenizer=str(source / "tokenizer.json"), vocab=None)
        config = replace(config, model=model, data=data, init_from=str(source))
    return replace(config, data=with_absolute_paths(config.data))


def _check_batch(config: Config, ranks: int) -> None:
    batch, micro = config.train.batch_size, config.train.micro_batch_size or 1
    if batch % (ranks * micro):
        parts = f"{ranks} ranks" if micro == 1 else f"{ranks} rank(s) with micro-batches of {micro}"
        raise UserError(f"train.batch_size {batch} does not divide among {parts}. Use a multiple of {ranks * micro}.")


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
        signal_children(number)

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
        raise errors.get()
    if received:
        raise Stopped(received[0])


def _run_rank(index: int, count: int, port: int, config: Config, corpus: Path, level: int, errors: SimpleQueue) -> None:
    end_with_parent()
    show_notices(level if index == 0 else logging.ERROR)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        with on_stop_signal(raise_stopped):
            fit(config, Corpus(corpus), Ranks(index, count, index, count))
    except GcnnError as error:
        errors.put(error)
