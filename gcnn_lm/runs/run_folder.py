"""The run folder: who may write to it, and whether a command starts it, continues it or is refused."""

import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

from filelock import FileLock, Timeout

from gcnn_lm.config import Config
from gcnn_lm.config.budget import Budget
from gcnn_lm.config.layers import dump_config, load_config
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.errors import Diverged, UserError
from gcnn_lm.files import file_hash, read_json, value_hash, write_json, write_text, writing_to
from gcnn_lm.runs.model_folder import WEIGHTS

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # format 1 has no data.rules in config.yaml, and followed the first rules
CONTENTS = ("config.yaml", "metrics.jsonl", "summary.json", "model", "checkpoints")
SUMMARY_KEYS = ("format_version", "identity", "status", "budget", "steps", "corpus_hashes", "tokenizer_hash")
MISREAD = (
    "The run dates from before the present rules for reading text, so if the corpus is unchanged, it was misread "
    "then. The model still works: score a file with `evaluate --text FILE`, or train on from it with --init_from."
)


def run_identity(config: Config, corpus: Corpus) -> dict[str, Any]:
    """What must match for two commands to mean the same run. Starting weights that are gone are not compared."""
    identity = config.identity() | corpus.hashes
    if not config.init_from:
        return identity | {"init_from": None}
    return identity | ({"init_from": file_hash(path)} if (path := Path(config.init_from, WEIGHTS)).exists() else {})


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """In words. A setting that is newer than the stored run counts as having had its default."""
    stored = Config().identity() | stored
    hashed = {"corpus_hashes": "the corpus", "tokenizer_hash": "the tokenizer", "init_from": "init_from"}
    return [
        f"{hashed[name]} differs" if name in hashed else f"{name} was {stored.get(name)} and is now {value}"
        for name, value in wanted.items()
        if stored.get(name) != value
    ]


def corpus_name(train: str | None, path: str | None) -> str:
    return re.sub(r"\W+", "_", Path(train or path or "").stem)[:40]


def default_out(config: Config, identity: dict[str, Any]) -> str:
    """The budget is left out of the name, so that a larger one finds the run that it extends."""
    defaults = Config().identity()
    changed = {name: value for name, value in identity.items() if defaults.get(name) != value}
    unit = re.sub(r"\W+", "_", config.model.unit_name)[-40:]
    return f"runs/{corpus_name(config.data.train, config.data.path)}-{unit}-{value_hash(changed)[:8]}"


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
        self.config_file = path / "config.yaml"
        self.summary_file = path / "summary.json"

    def summary(self) -> dict[str, Any]:
        return read_json(self.summary_file, SUMMARY_KEYS, FORMAT_VERSION)

    def update_summary(self, **changes: Any) -> None:
        write_json(self.summary_file, self.summary() | changes)

    def config(self) -> Config:
        return load_config({"data.rules": 1}, self.config_file)  # a later format states its own

    def holds_a_run(self) -> bool:
        """A run that never took a step holds nothing, so its folder takes any settings."""
        if not self.summary_file.exists():
            return False
        has_logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        summary = self.summary()
        return has_logged or self.checkpoint.exists() or summary["steps"] > 0 or summary["status"] == "diverged"

    def has_work(self, config: Config, corpus: Corpus, budget: Budget) -> bool:
        """Whether there is anything left to do. Refuses a folder that is not this run's, and writes nothing."""
        if self.holds_a_run():
            return self._continues(self.summary(), run_identity(config, corpus), budget, config.data.rules)
        taken = [name for name in CONTENTS if (self.path / name).exists()]
        if taken and not self.summary_file.exists():
            raise UserError(f"{self.path} already holds {taken[0]}, which would be lost. Choose another --out.")
        return True

    def claim(self, config: Config, corpus: Corpus, budget: Budget, facts: dict[str, Any]) -> None:
        if self.holds_a_run():
            stored = self.summary()
        else:
            shutil.rmtree(self.model, ignore_errors=True)  # an older run saved its untrained weights
            stored = {"id": uuid.uuid4().hex[:12], "steps": 0, "extended": False, **corpus.hashes}
            stored |= {"hub_revision": corpus.manifest["hub_revision"], "identity": run_identity(config, corpus)}
        if self.checkpoint.exists() and (earlier := Budget(**stored["budget"])) != budget:
            log.info("extending the run from %s to %s, on the new schedule", earlier, budget)
            stored["extended"] = True
        packages = ("gcnn-lm", "torch", "pytorch-lightning", "tokenizers")
        versions = {"python": python_version(), **{name: _version(name) for name in packages}}
        stored |= {"status": "running", "budget": budget._asdict(), "valid_perplexity": None, "versions": versions}
        stored |= {"format_version": FORMAT_VERSION, "reading": corpus.manifest.get("reading")}
        write_json(self.summary_file, stored | facts)
        write_text(self.config_file, dump_config(config))

    def _continues(self, stored: dict[str, Any], identity: dict[str, Any], budget: Budget, rules: int) -> bool:
        if changed := differences(stored["identity"], identity):
            misread = f" {MISREAD}" if rules == 1 and stored["corpus_hashes"] != identity["corpus_hashes"] else ""
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(changed)}. Choose another --out, "
                f"or continue that run with --config {self.config_file}.{misread}"
            )
        if stored["status"] == "diverged":
            raise Diverged(f"the run in {self.path} diverged. Lower --optim.lr, and choose another --out.")
        earlier, has_model = Budget(**stored["budget"]), (self.model / WEIGHTS).exists()
        if earlier == budget and stored["status"] == "finished" and has_model:
            return False
        if earlier != budget and stored["steps"]:
            position = (stored["steps"], stored["train_seconds"])
            if budget.used(*position) >= min(1, earlier.used(*position)):
                raise UserError(
                    f"{self.path} holds a run with a budget of {earlier}, and {budget} is not larger. "
                    "Restore the budget, raise it, or choose another --out."
                )
        if stored["steps"] and not self.checkpoint.exists():
            mend = "Start from it with --init_from." if has_model else f"So is {self.model}. Choose another --out."
            raise UserError(f"{self.checkpoint} is missing, so the run cannot go on. {mend}")
        if stored["steps"] and not has_model:
            log.warning("%s is missing, so the checkpoint's weights take the place of the best ones", self.model)
        return True


def _version(package: str) -> str | None:
    try:
        return version(package)
    except ModuleNotFoundError:  # train.py also runs in a checkout that was never installed
        return None
