"""Where each logged step goes: metrics.jsonl always, the terminal, and on request TensorBoard and wandb."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gcnn_lm.config import Config
from gcnn_lm.config.fields import plain
from gcnn_lm.files import to_json, writing_to

log = logging.getLogger(__name__)

Row = dict[str, Any]
Logger = Callable[[Row], None]
SECONDS_BETWEEN_LINES = 10


def cut_metrics(path: Path, size: int) -> None:
    """Drops the steps that were logged after the checkpoint, since they will be taken again."""
    with writing_to(path), path.open("ab") as file:
        file.truncate(min(size, file.tell()))


def append_metrics(path: Path, row: Row) -> int:
    """Returns the file's new size."""
    with writing_to(path), path.open("ab") as file:
        file.write(f"{to_json(row)}\n".encode())
        return file.tell()


def requested_loggers(config: Config, folder: Path, run_id: str, step: int) -> Iterator[AbstractContextManager[Logger]]:
    yield _terminal()
    if config.log.tensorboard:
        yield _tensorboard(folder / "tensorboard", step)
    if config.log.wandb != "disabled":
        yield _wandb(config, folder, run_id)


def scalars(row: Row) -> dict[str, float]:
    layers = {
        f"{name}/layer_{layer['layer']}": value
        for layer in row.get("gradients", [])
        for name, value in layer.items()
        if name not in ("layer", "block")
    }
    return {name: value for name, value in (row | layers).items() if isinstance(value, int | float)}


@contextmanager
def _terminal() -> Iterator[Logger]:
    """A live bar on a terminal, and plain lines, not too often, anywhere else."""
    shown = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    last_line = -float(SECONDS_BETWEEN_LINES)

    def show(row: Row) -> None:
        nonlocal last_line
        line = (
            f"step {row['step']:,}  perplexity {row['perplexity'] or float('inf'):,.1f}  "
            f"{row['tokens_per_second']:,.0f} tokens/s  {tqdm.format_interval(row['seconds_left'])} left"
        )
        bar.n = min(1.0, row["budget_used"])
        bar.set_description_str(line)
        if "valid_loss" in row:
            with tqdm.external_write_mode(sys.stderr):
                log.info("%s  valid %.1f", line, row["valid_perplexity"] or float("inf"))
        elif not shown and time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            log.info("%s", line)
            last_line = time.monotonic()

    layout = "{percentage:3.0f}% |{bar}| {desc}"
    with tqdm(total=1.0, bar_format=layout, disable=not shown, leave=False, dynamic_ncols=True) as bar:
        yield show


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Logger]:
    from torch.utils.tensorboard import SummaryWriter

    def write(row: Row) -> None:
        for name, value in scalars(row).items():
            writer.add_scalar(name, value, row["step"])

    with SummaryWriter(str(folder), purge_step=step + 1) as writer:
        yield write


@contextmanager
def _wandb(config: Config, folder: Path, run_id: str) -> Iterator[Logger]:
    """Never asks for a login and never waits long: where the server cannot be had, the run is logged offline."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def start(mode: Any) -> Any:
        return wandb.init(
            project=config.log.wandb_project,
            group=config.log.wandb_group,
            name="/".join(folder.parts[-2:]) if config.log.wandb_group else folder.name,
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=folder,
            config=plain(config),
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", login_timeout=1, init_timeout=20, finish_timeout=5),
        )

    try:
        run = start(config.log.wandb)
    except wandb.Error as error:
        log.warning("wandb is logging offline, for `wandb sync` to upload later: %s", error)
        run = start("offline")
    exit_code = 1
    try:
        yield lambda row: run.log(scalars(row), step=row["step"], commit=True)
        exit_code = 0
    finally:
        run.finish(exit_code)
