"""The run folder: who may write to it, and whether a command starts it, continues it or is refused."""

import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

from filelock import FileLock, Timeout

from gcnn_lm.config import Config
from gcnn_lm.config.layers import dump_config
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.errors import Diverged, UserError
from gcnn_lm.files import check_format, file_hash, read_json, value_hash, write_json, write_text, writing_to
from gcnn_lm.model.store import WEIGHTS, model_folder
from gcnn_lm.training.optimiser import Budget

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONTENTS = ("config.yaml", "metrics.jsonl", "summary.json", "model", "checkpoints")


def run_identity(config: Config, corpus: Corpus) -> dict[str, Any]:
    """What must match for two commands to mean the same run."""
    start = config.init_from and file_hash(model_folder(config.init_from) / WEIGHTS)
    return config.identity() | corpus.hashes | {"init_from": start}


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """In words. A setting that is newer than the stored run counts as having had its default."""
    stored = Config().identity() | stored
    hashed = {"corpus_hashes": "the corpus", "tokenizer_hash": "the tokenizer", "init_from": "init_from"}
    return [
        f"{hashed[name]} differs" if name in hashed else f"{name} was {stored.get(name)} and is now {value}"
        for name, value in wanted.items()
        if stored.get(name) != value
    ]


def default_out(config: Config, identity: dict[str, Any]) -> str:
    """The budget is left out of the name, so that a larger one finds the run that it extends."""
    defaults = Config().identity()
    changed = {name: value for name, value in identity.items() if defaults.get(name) != value}
    corpus = re.sub(r"\W+", "_", Path(config.data.train or config.data.path or "").stem)[:40]
    return f"runs/{corpus}-{config.model.unit_name}-{value_hash(changed)[:8]}"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel holds the lock, so it ends with the process."""
    lock = FileLock(folder / ".lock", timeout=3)  # the ranks of a killed job take a moment to go
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"another job is using {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.metrics = path / "metrics.jsonl"
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self._summary = path / "summary.json"

    def summary(self) -> dict[str, Any]:
        """Empty where no run has started."""
        if not self._summary.exists():
            return {}
        summary = read_json(self._summary)
        if "identity" not in summary:
            raise UserError(f"{self._summary} is not a gcnn-lm summary. Choose another --out.")
        check_format(self._summary, summary, FORMAT_VERSION)
        return summary

    def update_summary(self, **changes: Any) -> None:
        write_json(self._summary, self.summary() | changes)

    def has_work(self, identity: dict[str, Any], budget: Budget) -> bool:
        """Whether there is training left to do. Refuses a folder that is not this run's, and writes nothing."""
        if stored := self.summary():
            return self._continues(stored, identity, budget)
        if taken := [name for name in CONTENTS if (self.path / name).exists()]:
            raise UserError(f"{self.path} already holds {taken[0]}, which would be lost. Choose another --out.")
        return True

    def claim(self, config: Config, corpus: Corpus, budget: Budget, facts: dict[str, Any]) -> None:
        stored = self.summary() or {
            "format_version": FORMAT_VERSION,
            "id": uuid.uuid4().hex[:12],
            "steps": 0,
            "extended": False,
            "hub_revision": corpus.manifest["hub_revision"],
            **corpus.hashes,
            "identity": run_identity(config, corpus),
        }
        if self.checkpoint.exists() and (earlier := Budget(**stored["budget"])) != budget:
            log.info("extending the run from %s to %s, on the new schedule", earlier, budget)
            stored["extended"] = True
        packages = ("gcnn-lm", "torch", "pytorch-lightning", "tokenizers")
        versions = {"python": python_version(), **{name: _version(name) for name in packages}}
        stored |= {"status": "running", "budget": budget._asdict(), "valid_perplexity": None, "versions": versions}
        write_json(self._summary, stored | facts)
        write_text(self.path / "config.yaml", dump_config(config))

    def _continues(self, stored: dict[str, Any], identity: dict[str, Any], budget: Budget) -> bool:
        if changed := differences(stored["identity"], identity):
            raise UserError(f"{self.path} holds a different run: {'; '.join(changed)}. Choose another --out.")
        if stored["status"] == "diverged":
            raise Diverged(f"the run in {self.path} diverged. Lower --optim.lr, and choose another --out.")
        earlier = Budget(**stored["budget"])
        if earlier == budget and stored["status"] == "finished":
            log.info("the run in %s is already finished; a larger budget would extend it", self.path)
            return False
        if earlier != budget and stored["steps"]:
            position = (stored["steps"], stored["train_seconds"])
            if budget.used(*position) >= min(1, earlier.used(*position)):
                raise UserError(
                    f"{self.path} holds a run with a budget of {earlier}, and {budget} is not larger. "
                    "Restore the budget, raise it, or choose another --out."
                )
        if stored["steps"] and not self.checkpoint.exists():
            raise UserError(f"{self.checkpoint} is missing, so the run cannot go on. Start from it with --init_from.")
        return True


def _version(package: str) -> str | None:
    try:
        return version(package)
    except ModuleNotFoundError:  # train.py also runs in a checkout that was never installed
        return None
