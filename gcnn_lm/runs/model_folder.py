"""The model folder: safetensors weights, JSON settings and the tokenizer. Reading it runs no code."""

from pathlib import Path
from typing import Any

from gcnn_lm.config import ModelConfig
from gcnn_lm.errors import UserError
from gcnn_lm.files import read_json, reading

FORMAT_VERSION = 3  # format 2 lacks the checksums, and format 1 also lacks model.long_kernel; both open as they are
WEIGHTS = "model.safetensors"
SHAPE = ("vocab_size", "end_id", "window")


def find_model(path: str | Path) -> Path:
    """Takes a run folder, or the model folder itself."""
    path = Path(path).expanduser()
    for folder in (path / "model", path):
        if (folder / WEIGHTS).exists() or (folder / "config.json").exists():
            return folder
    raise UserError(f"{path} holds no model. Name a run folder that has kept one, or the model folder inside it.")


def read_description(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    """The model's settings, and all of config.json."""
    stored = read_json(folder / "config.json", ["format_version", "model", *SHAPE], FORMAT_VERSION)
    with reading(folder / "config.json"):
        return ModelConfig(**stored["model"]), stored


def require_trust(plugins: list[str], where: Path, trust_code: bool) -> None:
    if plugins and not trust_code:
        raise UserError(
            f"opening {where} would import and run {' and '.join(plugins)}. "
            "If you trust that code, pass --trust_code, or trust_code=True in Python."
        )


def require_same_model(config: ModelConfig, folder: Path) -> None:
    """For starting from stored weights, with which only the dropout may differ."""
    stored = read_description(folder)[0].flat()
    for name, value in config.flat().items():
        if value != stored[name] and not name.endswith("dropout"):
            raise UserError(f"{name} is {stored[name]} in {folder}, and --init_from cannot change it. Unset it.")
