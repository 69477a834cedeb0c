"""Turns a source into a prepared corpus, once: the result is cached under a hash of the content and the settings."""

import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from gcnn_lm.config.settings import BUILTIN_CORPUS, TRAINED_TOKENIZERS, DataConfig
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.corpus.documents import DocumentReader, announce
from gcnn_lm.corpus.holdout import hold_out
from gcnn_lm.corpus.hub import is_hub_name
from gcnn_lm.corpus.imported import import_codec
from gcnn_lm.corpus.prepared import FORMAT_VERSION, MANIFEST, Corpus
from gcnn_lm.corpus.rules import RULES
from gcnn_lm.corpus.sources import Source, Texts, open_source
from gcnn_lm.corpus.spool import Spool, write_spool
from gcnn_lm.corpus.token_file import token_dtype, write_token_file
from gcnn_lm.corpus.vocabulary import train_codec
from gcnn_lm.errors import UserError
from gcnn_lm.files import file_hash, reading, value_hash, write_json, write_text, writing_to

log = logging.getLogger(__name__)

KEYED_SETTINGS = ("column", "encoding", "keep_empty_rows", "max_tokens", "vocab_size", "min_count")


def prepare(config: DataConfig, texts: Mapping[str, Texts] | None = None) -> Corpus:
    """`texts`, by split, take the place of the corpus that the settings name."""
    if not texts and config.path and Corpus.is_at(Path(config.path).expanduser()):
        corpus = _already_prepared(config, Corpus(Path(config.path).expanduser()))
    else:
        corpus = _cached(open_source(config, texts), config)
    record = corpus.manifest.get("reading", {})
    announce(record.get("notes", {}))
    for name, held in record.get("held_out", {}).items():
        share = f"{held['share']:.1%}"
        log.info("%s: none was given, so %s of the text is held out, as %s", name, share, held["unit"])
    return corpus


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
    return import_codec(str(kept))


def _cached(source: Source, config: DataConfig) -> Corpus:
    imported = None if config.tokenizer in TRAINED_TOKENIZERS else _import_once(config)
    settings = {name: getattr(config, name) for name in KEYED_SETTINGS}
    settings["tokenizer"] = imported.hash() if imported else config.tokenizer
    if config.vocab:
        with reading(lexicon := Path(config.vocab).expanduser()):
            settings["vocab"] = file_hash(lexicon)
    cache, fingerprint = cache_folder(config), source.fingerprint()
    if fingerprint is None:
        return _cached_by_result(cache, source, config, imported)
    # Under the first rules a Hub dataset keeps its old name, and so needs no network. Files are cheap to read again.
    version = 1 if config.rules == 1 and is_hub_name(config.path) else [FORMAT_VERSION, config.rules]
    folder = cache / value_hash([version, fingerprint, settings])[:24]
    if not folder.exists():
        with writing_to(folder), FileLock(_hidden(folder, "lock")):
            if not folder.exists():  # another job may have made it while this one waited
                _build_in_place(folder, source, config, imported)
    return Corpus(folder)


def _cached_by_result(cache: Path, source: Source, config: DataConfig, codec: Codec | None) -> Corpus:
    """Texts in memory can be read only once, so their folder is named afterwards."""
    with writing_to(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
            _build_in_place(built := Path(scratch, "corpus"), source, config, codec)
            folder = cache / file_hash(built / MANIFEST)[:24]
            with FileLock(_hidden(folder, "lock")):
                if not folder.exists():
                    built.rename(folder)
    return Corpus(folder)


def _build_in_place(folder: Path, source: Source, config: DataConfig, codec: Codec | None) -> None:
    staging, downloads = _hidden(folder, "partial"), _hidden(folder, "download")
    shutil.rmtree(staging, ignore_errors=True)  # left by a job that was killed
    staging.mkdir()
    log.info("preparing the corpus in %s", folder)
    try:
        spools, record = _read_splits(staging, downloads, source, config)
        _encode(staging, spools, codec, config, {"hub_revision": source.revision, "reading": record})
        staging.rename(folder)
        shutil.rmtree(downloads, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _read_splits(
    folder: Path, downloads: Path, source: Source, config: DataConfig
) -> tuple[dict[str, Spool], dict[str, Any]]:
    """Each split's text, and a record of how it was read."""
    reader, rules, spools = DocumentReader(config), RULES[config.rules], {}
    for name, documents in source.splits(reader, downloads).items():
        most_words = None
        if config.max_tokens and name == "train":  # a word is at least one token; the margin is for held-out text
            most_words = config.max_tokens * 5 // 4 + 100
        elif config.max_tokens and rules.uncapped_words:
            most_words = max(config.max_tokens, rules.uncapped_words)
        with closing(documents):  # type: ignore[type-var]
            spools[name] = write_spool(folder / f"{name}.txt", documents, most_words)
        if spools[name].was_cut and config.max_tokens:
            reader.notes[f"tokens at which data.max_tokens cut the {name} split"] = config.max_tokens
    held_out: dict[str, Any] = {}
    if "valid" not in spools:
        carved, held_out = hold_out(spools["train"], [name for name in ("valid", "test") if name not in spools], rules)
        spools |= carved
    return spools, {"notes": dict(reader.notes), "held_out": held_out, "rules": rules._asdict()}


def _encode(
    folder: Path, spools: dict[str, Spool], codec: Codec | None, config: DataConfig, origin: dict[str, Any]
) -> None:
    if codec is None and any(spool.holds_ids for spool in spools.values()):
        raise UserError("the corpus holds token ids. Name the tokenizer that made them with --data.tokenizer FILE.")
    codec = codec or train_codec(config, spools["train"])
    write_text(folder / "tokenizer.json", codec.to_json())
    splits = {}
    for name, spool in spools.items():
        is_capped = name == "train" or (spool.was_cut and name not in origin["reading"]["held_out"])
        cap = config.max_tokens if is_capped else None
        splits[name], counts = write_token_file(folder / f"{name}.bin", spool, codec, cap)
        if name == "train":
            np.save(folder / "counts.npy", counts)
    for path in folder.glob("*.txt"):
        path.unlink()
    vocabulary = {"vocab_size": codec.size, "tokenizer_hash": codec.hash(), "dtype": token_dtype(codec)}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **origin, **vocabulary, "splits": splits})
