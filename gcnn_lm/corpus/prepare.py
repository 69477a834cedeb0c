"""Turns a source into a prepared corpus, once: the result is cached under a hash of the content and the settings."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from gcnn_lm.config.settings import BUILTIN_CORPUS, TRAINED_TOKENIZERS, DataConfig
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.corpus.holdout import hold_out
from gcnn_lm.corpus.prepared import FORMAT_VERSION, MANIFEST, Corpus
from gcnn_lm.corpus.sources import HubSource, LocalSource, is_hub_name, open_source
from gcnn_lm.corpus.spool import Spool, write_spool
from gcnn_lm.corpus.token_file import token_dtype, write_token_file
from gcnn_lm.corpus.vocabulary import import_codec, train_codec
from gcnn_lm.errors import UserError
from gcnn_lm.files import file_hash, reading, value_hash, write_json, write_text, writing_to

log = logging.getLogger(__name__)

KEYED_SETTINGS = ("column", "encoding", "keep_empty_rows", "max_tokens", "vocab_size", "min_count")


def prepare(config: DataConfig) -> Corpus:
    if config.path and Corpus.is_at(Path(config.path).expanduser()):
        return _already_prepared(config, Corpus(Path(config.path).expanduser()))
    source = open_source(config)
    imported = None if config.tokenizer in TRAINED_TOKENIZERS else _import_once(config)
    settings = {name: getattr(config, name) for name in KEYED_SETTINGS}
    settings["tokenizer"] = imported.hash() if imported else config.tokenizer
    if config.vocab:
        with reading(lexicon := Path(config.vocab).expanduser()):
            settings["vocab"] = file_hash(lexicon)
    folder = cache_folder(config) / value_hash([FORMAT_VERSION, source.fingerprint(), settings])[:24]
    if not folder.exists():
        with writing_to(folder), FileLock(_hidden(folder, "lock")):
            if not folder.exists():  # another job may have made it while this one waited
                _build_in_place(folder, source, config, imported)
    return Corpus(folder)


def cache_folder(config: DataConfig) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gcnn-lm"
    folder = config.cache or os.environ.get("GCNN_LM_CACHE") or shared
    return Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's own raises for a uid with no home)


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """The same settings, valid from any working directory."""
    paths: dict[str, Any] = {}
    for name in ("path", "train", "valid", "test", "tokenizer", "vocab", "cache"):
        value = getattr(config, name)
        is_keyword = value in (TRAINED_TOKENIZERS if name == "tokenizer" else [BUILTIN_CORPUS])
        if value and not is_keyword and not (name in ("path", "tokenizer") and is_hub_name(value)):
            paths[name] = str(Path(value).expanduser().absolute())
    return replace(config, **paths)


def _hidden(path: Path, suffix: str) -> Path:
    """So that a cache inside a corpus folder is not taken for text."""
    return path.with_name(f".{path.name}.{suffix}")


def _already_prepared(config: DataConfig, corpus: Corpus) -> Corpus:
    for name in ("train", "valid", "test", "max_tokens"):
        if getattr(config, name):
            raise UserError(f"{corpus.folder} is already prepared, so data.{name} cannot change it. Unset that.")
    if config.tokenizer not in TRAINED_TOKENIZERS and _import_once(config).hash() != corpus.hashes["tokenizer_hash"]:
        raise UserError(f"{corpus.folder} was prepared with another tokenizer than {config.tokenizer}. Pass its text.")
    log.info("%s is already prepared, with its own tokenizer", corpus.folder)
    return corpus


def _import_once(config: DataConfig) -> Codec:
    """A tokenizer from the Hub is kept in the cache, so that a warm cache needs no network."""
    if not is_hub_name(config.tokenizer):
        return import_codec(config.tokenizer)
    kept = cache_folder(config) / value_hash(config.tokenizer)[:24] / "tokenizer.json"
    if not kept.exists():
        with writing_to(kept), FileLock(_hidden(kept, "lock")):
            write_text(kept, import_codec(config.tokenizer).to_json())
    return Codec.load(kept)


def _build_in_place(folder: Path, source: LocalSource | HubSource, config: DataConfig, codec: Codec | None) -> None:
    staging = _hidden(folder, "partial")
    shutil.rmtree(staging, ignore_errors=True)  # left by a job that was killed
    staging.mkdir()
    log.info("preparing the corpus in %s", folder)
    try:
        _build(staging, source, config, codec)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _build(folder: Path, source: LocalSource | HubSource, config: DataConfig, codec: Codec | None) -> None:
    spools = _read_splits(folder, source, config)
    if codec is None and any(spool.holds_ids for spool in spools.values()):
        raise UserError("the corpus holds token ids. Name the tokenizer that made them with --data.tokenizer FILE.")
    codec = codec or train_codec(config, spools["train"])
    write_text(folder / "tokenizer.json", codec.to_json())
    splits = {}
    for name, spool in spools.items():
        cap = config.max_tokens if name == "train" else None
        splits[name], counts = write_token_file(folder / f"{name}.bin", spool, codec, cap)
        if name == "train":
            np.save(folder / "counts.npy", counts)
    for path in folder.glob("*.txt"):
        path.unlink()
    manifest = {
        "format_version": FORMAT_VERSION,
        "hub_revision": source.revision,
        "vocab_size": codec.size,
        "tokenizer_hash": codec.hash(),
        "dtype": token_dtype(codec),
        "splits": splits,
    }
    write_json(folder / MANIFEST, manifest)


def _read_splits(folder: Path, source: LocalSource | HubSource, config: DataConfig) -> dict[str, Spool]:
    # A word is at least one token, and the margin covers what may be held out.
    max_words = config.max_tokens and config.max_tokens * 5 // 4 + 100
    spools = {
        name: write_spool(folder / f"{name}.txt", documents, max_words if name == "train" else None)
        for name, documents in source.splits().items()
    }
    if "valid" not in spools:
        missing = [name for name in ("valid", "test") if name not in spools]
        spools |= hold_out(spools["train"], missing)
        for name in missing:
            log.info("no %s split was given: holding out %s bytes of the training text", name, f"{spools[name].size:,}")
    return spools
