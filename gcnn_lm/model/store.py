"""The model folder: safetensors weights, JSON settings and the tokenizer. Loading it runs no code."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch

from gcnn_lm.config import ModelConfig
from gcnn_lm.config.fields import plain
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.errors import UserError
from gcnn_lm.files import check_format, read_json, reading, replacing, to_json, write_json, write_text
from gcnn_lm.model.language_model import LanguageModel

FORMAT_VERSION = 2  # format 1 lacks model.long_kernel, and opens with its default
WEIGHTS = "model.safetensors"


class StoredModel(NamedTuple):
    model: LanguageModel
    codec: Codec
    record: dict[str, Any]  # the step and validation loss of these weights


def save_description(folder: Path, model: LanguageModel, codec: Codec) -> None:
    shape = {"vocab_size": model.vocab_size, "end_id": model.end_id, "window": model.window}
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION, **shape, "model": plain(model.config)})
    write_text(folder / "tokenizer.json", codec.to_json())


def save_weights(folder: Path, model: LanguageModel, record: dict[str, Any]) -> None:
    """The record shares a file with the weights, so that no kill can part them."""
    tensors = {name: tensor.to("cpu", copy=tensor.is_cuda) for name, tensor in model.state_dict().items()}
    # The library's `save` holds two more copies of the weights in memory. Its `save_file` holds none, but makes a file
    # that only its owner can read, under a random name that a kill would leave behind.
    staging = folder / ".staging"
    with replacing(folder / WEIGHTS) as file:
        staging.mkdir(exist_ok=True)
        try:
            safetensors.torch.save_file(tensors, staging / WEIGHTS, metadata={"record": to_json(record)})
            with (staging / WEIGHTS).open("rb") as staged:
                shutil.copyfileobj(staged, file)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def model_folder(path: str | Path) -> Path:
    """Takes a run folder, or the model folder itself."""
    path = Path(path).expanduser()
    for folder in (path / "model", path):
        if (folder / WEIGHTS).exists() or (folder / "config.json").exists():
            return folder
    raise UserError(f"{path} holds no model. Name a run folder, or the model folder inside it.")


def read_record(folder: Path) -> dict[str, Any]:
    with reading(folder / WEIGHTS), safetensors.safe_open(folder / WEIGHTS, "pt") as file:
        return json.loads(file.metadata()["record"])


def read_model_config(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    stored = read_json(folder / "config.json")
    check_format(folder / "config.json", stored, FORMAT_VERSION)
    with reading(folder / "config.json"):
        return ModelConfig(**stored["model"]), {name: stored[name] for name in ("vocab_size", "end_id", "window")}


def load_weights(folder: Path, model: LanguageModel) -> None:
    with reading(folder / WEIGHTS):
        model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))


def load_model(path: str | Path) -> StoredModel:
    folder = model_folder(path)
    config, shape = read_model_config(folder)
    model, codec = LanguageModel(config, **shape), Codec.load(folder / "tokenizer.json")
    if (codec.size, codec.end_id) != (model.vocab_size, model.end_id):
        raise UserError(f"{folder / 'tokenizer.json'} is not the tokenizer of this model. Restore it from a copy.")
    load_weights(folder, model)
    return StoredModel(model.eval(), codec, read_record(folder))
