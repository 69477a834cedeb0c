"""The command's Lightning loggers: metrics.jsonl and the terminal always, and on request TensorBoard and wandb."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger
from tqdm import tqdm

from gcnn_lm.config import Config
from gcnn_lm.config.fields import plain
from gcnn_lm.errors import Stopped
from gcnn_lm.runs.metrics import MetricsFile, Row
from gcnn_lm.runs.run_folder import RunFolder

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
SECONDS_TO_UPLOAD = 300  # at the end of a run; wandb shows one whose upload is cut short as crashed


def open_loggers(config: Config, run: RunFolder, step: int, valid_tokens: int, resources: ExitStack) -> list[Logger]:
    loggers: list[Logger] = [MetricsLogger(MetricsFile(run.metrics, step)), TerminalLogger(valid_tokens, resources)]
    if config.log.tensorboard:
        loggers.append(TensorBoard(run.path, "tensorboard", version="", default_hp_metric=False, purge_step=step + 1))
    if config.log.wandb != "disabled":
        loggers.append(WandbLogger(resources.enter_context(_wandb_run(config, run.path, run.summary()["id"]))))
    return loggers


class _RunLogger(Logger):
    name, version = "", ""

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        """They are in the run's config.yaml."""


class MetricsLogger(_RunLogger):
    """Unlike Lightning's CSVLogger, it keeps history whole across restarts, and takes nested figures."""

    def __init__(self, file: MetricsFile) -> None:
        self.file = file

    def log_metrics(self, metrics: Any, step: Any = None) -> None:
        self.file.add(step, metrics)


class TerminalLogger(_RunLogger):
    """A live bar on a terminal, and plain lines, not too often, anywhere else."""

    def __init__(self, valid_tokens: int, resources: ExitStack) -> None:
        self.valid_tokens, self.last_line = valid_tokens, -float(SECONDS_BETWEEN_LINES)
        shown, layout = log.isEnabledFor(logging.INFO) and sys.stderr.isatty(), "{percentage:3.0f}% |{bar}| {desc}"
        bar = tqdm(total=1.0, bar_format=layout, disable=not shown, leave=False, dynamic_ncols=True)
        self.bar = resources.enter_context(bar)

    def log_metrics(self, metrics: Row, step: Any = None) -> None:
        if "valid_loss" in metrics:
            of = f" on a sample of {metrics['valid_tokens']:,} tokens" * (metrics["valid_tokens"] < self.valid_tokens)
            with tqdm.external_write_mode(sys.stderr):
                log.info("step %s  validation perplexity %.2f%s", f"{step:,}", metrics["valid_perplexity"], of)
        elif metrics.get("tokens_per_second"):
            line = (
                f"step {step:,}  perplexity {metrics['perplexity'] or float('inf'):,.1f}  "
                f"{metrics['tokens_per_second']:,.0f} tokens/s  {tqdm.format_interval(metrics['seconds_left'])} left"
            )
            self.bar.n = min(1.0, metrics["budget_used"])
            self.bar.set_description_str(line)
            if self.bar.disable and time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES:
                log.info("%s", line)
                self.last_line = time.monotonic()


class TensorBoard(TensorBoardLogger):
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        super().log_metrics({name: value for name, value in metrics.items() if value is not None}, step)


class WandbLogger(_RunLogger):
    """Lightning's own counts calls, not steps, so a resumed run would log some steps twice."""

    def __init__(self, run: Any) -> None:
        self.run = run

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self.run.log({"step": step, **metrics}, step=step)


@contextmanager
def _wandb_run(config: Config, folder: Path, run_id: str) -> Iterator[Any]:
    """Never asks for a login and never waits long to start: where the server cannot be had, it logs offline."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def start(mode: Any) -> Any:
        limits = {"login_timeout": 1, "init_timeout": 20, "finish_timeout": SECONDS_TO_UPLOAD}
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
            settings=wandb.Settings(silent=True, console="off", **limits),
        )

    try:
        run = start(config.log.wandb)
    except wandb.Error as error:
        log.warning("wandb is logging offline, for `wandb sync` to upload later: %s", error)
        run = start("offline")
    try:
        yield run
    except BaseException as error:
        # The checkpoint is saved, and a stopped job has only its grace period to go in.
        finishing = threading.Thread(target=run.finish, args=(1,), daemon=True)
        finishing.start()
        finishing.join(5 if isinstance(error, Stopped) else None)
        raise
    run.finish(0)
