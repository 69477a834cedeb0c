"""Evaluates a run's model on a split of its corpus, or on a file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gcnn_lm.config import Config, DataConfig
from gcnn_lm.config.layers import load_config
from gcnn_lm.config.settings import TRAINED_TOKENIZERS
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.corpus.token_file import encode_file
from gcnn_lm.errors import UserError
from gcnn_lm.inference.diagnostics import diagnose, fixed_sample
from gcnn_lm.inference.perplexity import figures, stream_log_probs, summed_nats
from gcnn_lm.inference.trained import TrainedModel
from gcnn_lm.model.hardware import evaluating_in
from gcnn_lm.runs.run_folder import MISREAD, RunFolder


def evaluate(
    trained: TrainedModel,
    split: str = "valid",
    text: Path | None = None,
    data_settings: Mapping[str, Any] | None = None,
    chunk: int | None = None,
) -> dict[str, Any]:
    """`data_settings` say where the corpus is now, or how to read `text`."""
    model, (run, summary) = trained.model, _run_around(trained, text)
    if text:
        scored = sampled = encode_file(text, trained.codec, load_config(data_settings or {}).data)
    else:
        corpus = _open_corpus(run, summary, data_settings or {})
        scored, sampled = corpus.split(split), corpus.split("valid")
    with evaluating_in(trained.precision, model.device):
        parts = stream_log_probs(model, scored.stream, chunk=chunk, cache=trained.cache)
        nats, cached_nats = np.sum([(summed_nats(part.own), summed_nats(part.cached)) for part in parts], 0).tolist()
    cached = {"cached": trained.cache._asdict() | figures(cached_nats, scored)} if trained.cache else {}
    return {
        "run": str(trained.path),
        "gate": model.config.unit_name,
        "status": summary.get("status"),
        "step": trained.record["step"],
        "split": str(text) if text else split,
        **figures(nats, scored),
        **cached,
        "tokenizer_hash": trained.codec.hash(),
        "split_hash": None if text else summary["corpus_hashes"][split],
        "sentence_level": model.config.sentence_level,
        **diagnose(model, fixed_sample(sampled.stream, model.window)),
    }


def held_out_lines(trained: TrainedModel, text: Path | None, most_tokens: int = 50_000) -> list[list[int]]:
    """Lines spread over a file or else the validation split, without their end tokens, and cut to 1,000 tokens."""
    run, summary = _run_around(trained, text)
    split = encode_file(text, trained.codec, DataConfig()) if text else _open_corpus(run, summary, {}).split("valid")
    lines = np.split(split.stream, np.flatnonzero(split.stream == trained.end_id))[1:-1] or [split.stream]
    return [line[1:1001].tolist() for line in lines[:: 1 + split.tokens // most_tokens]]


def _run_around(trained: TrainedModel, text: Path | None) -> tuple[RunFolder, dict[str, Any]]:
    """The run and its summary, which is empty for a model folder alone."""
    run = RunFolder(trained.folder.absolute().parent)
    is_in_a_run = trained.folder.absolute() == run.model and run.summary_file.exists()
    if not is_in_a_run and not text:
        raise UserError(f"{trained.folder} has no run around it, and so no corpus. Name a file to score with --text.")
    return run, run.summary() if is_in_a_run else {}


def _open_corpus(run: RunFolder, summary: dict[str, Any], data_settings: Mapping[str, Any]) -> Corpus:
    data = _where_now(run.config().data, data_settings)
    misread = f" {MISREAD}" if data.rules == 1 else ""
    if data.tokenizer not in TRAINED_TOKENIZERS:  # the run's copy, since the original may be gone
        data = replace(data, tokenizer=str(run.model / "tokenizer.json"))
    try:
        corpus = prepare(data)
    except UserError as error:
        raise UserError(f"{error} If the corpus of {run.path} has moved, pass --data.path.{misread}") from error
    if corpus.hashes != {name: summary[name] for name in corpus.hashes}:
        original = f"--data.revision {summary['hub_revision']}" if summary["hub_revision"] else "--data.path"
        raise UserError(
            f"{data.train or data.path} is not the corpus that {run.path} was trained on: its hashes differ. "
            f"Pass the original with {original}, or score other text with --text FILE.{misread}"
        )
    return corpus


def _where_now(stored: DataConfig, given: Mapping[str, Any]) -> DataConfig:
    if "data.path" in given:  # files that were named outright have moved with the corpus
        stored = replace(stored, train=None, valid=None, test=None)
    return load_config(given, base=Config(data=replace(stored, cache=_if_present(stored.cache)))).data


def _if_present(folder: str | None) -> str | None:
    return folder if folder and Path(folder).is_dir() else None
