"""Saves a model to its folder, and loads it again."""

import json
import logging
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gcnn_lm.config.fields import plain
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.errors import UserError
from gcnn_lm.files import file_hash, read_json, reading, replacing, to_json, write_json, write_text
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.runs.model_folder import FORMAT_VERSION, SHAPE, WEIGHTS, find_model, read_description, require_trust

log = logging.getLogger(__name__)


class StoredModel(NamedTuple):
    model: LanguageModel
    codec: Codec
    record: dict[str, Any]  # the step and validation loss of these weights


def save_model(folder: Path, model: LanguageModel, codec: Codec, record: dict[str, Any]) -> None:
    """The weights come last, and share a file with their record, so that no kill can part the two."""
    write_text(folder / "tokenizer.json", codec.to_json())
    shape = {name: getattr(model, name) for name in SHAPE} | {"tokenizer_sha256": file_hash(folder / "tokenizer.json")}
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION, **shape, "model": plain(model.config)})
    tensors = {
        name: tensor.to("cpu", copy=not tensor.is_cpu).contiguous() for name, tensor in model.state_dict().items()
    }
    metadata = {"record": to_json(record), "crc32": _checksum(tensors)}
    # The library's `save` holds two more copies of the weights in memory. Its `save_file` holds none, but makes a file
    # that only its owner can read, under a random name that a kill would leave behind.
    staging = folder / ".staging"
    with replacing(folder / WEIGHTS) as file:
        staging.mkdir(exist_ok=True)
        try:
            safetensors.torch.save_file(_unshared(tensors), staging / WEIGHTS, metadata)
            with (staging / WEIGHTS).open("rb") as staged:
                shutil.copyfileobj(staged, file)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses two names for one memory, which a plug-in's tied weights are."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    return {name: tensor if name in owners.values() else tensor.clone() for name, tensor in tensors.items()}


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _metadata(folder: Path) -> dict[str, str]:
    with reading(folder / WEIGHTS), safetensors.safe_open(folder / WEIGHTS, "pt") as file:
        return file.metadata()


def read_record(folder: Path) -> dict[str, Any]:
    with reading(folder / WEIGHTS):
        return json.loads(_metadata(folder)["record"])


def save_cache_numbers(folder: Path, numbers: dict[str, float]) -> None:
    write_json(folder / "cache.json", {"step": read_record(folder)["step"], **numbers})


def read_cache_numbers(folder: Path) -> dict[str, float]:
    """Empty if none were chosen for the weights that the folder now holds."""
    keys = ("sharpness", "share")
    stored = read_json(path, ("step", *keys)) if (path := folder / "cache.json").exists() else None
    return {key: stored[key] for key in keys} if stored and stored["step"] == read_record(folder)["step"] else {}


def load_weights(folder: Path, model: LanguageModel) -> None:
    with reading(folder / WEIGHTS):
        tensors, metadata = safetensors.torch.load_file(folder / WEIGHTS), _metadata(folder)
        if "crc32" in metadata and metadata["crc32"] != _checksum(tensors):
            raise ValueError("its checksum does not match")
        model.load_state_dict(tensors)


def load_model(path: str | Path, trust_code: bool = False) -> StoredModel:
    folder = find_model(path)
    config, stored = read_description(folder)
    require_trust(config.plugins, folder, trust_code)
    codec, tokenizer = Codec.load(folder / "tokenizer.json"), folder / "tokenizer.json"
    is_changed = "tokenizer_sha256" in stored and stored["tokenizer_sha256"] != file_hash(tokenizer)
    if is_changed or (codec.size, codec.end_id) != (stored["vocab_size"], stored["end_id"]):
        raise UserError(f"{tokenizer} is not the tokenizer of this model. Restore it from a copy.")
    with torch.random.fork_rng(devices=[]):
        model = LanguageModel(config, **{name: stored[name] for name in SHAPE})
    load_weights(folder, model)
    if (record := read_record(folder)).get("step") == 0:
        log.warning("%s holds the weights of step 0, before any training", folder)
    return StoredModel(model.eval(), codec, record)
