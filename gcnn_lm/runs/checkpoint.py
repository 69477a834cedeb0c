"""A run's last.ckpt: Lightning's content, written so that a kill leaves it whole and read without running code."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from gcnn_lm.files import check_format, reading, replacing

FORMAT_VERSION = 2  # format 1 had keys of its own


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch's writer hides a failed write behind a failure to close
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load does not look at the checksums
                raise ValueError("a checksum does not match")
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_format(path, content, FORMAT_VERSION)
        return _from_format_1(content) if content["format_version"] == 1 else content


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    progress = old["progress"]
    return {
        "format_version": FORMAT_VERSION,
        "pytorch-lightning_version": "2.6.0",
        "global_step": progress["step"],
        "state_dict": {f"model.{name}": tensor for name, tensor in old["model"].items()},
        "optimizer_states": [old["optimiser"]],
        "lr_schedulers": [],
        "callbacks": {
            "TrainingClock": {"seconds": progress["seconds"], "compile_seconds": 0.0, "compile_steps": 0},
            "TrainingLog": {
                "sums": [*old["tally"], 0.0],
                "logged": [progress["logged_step"], progress["logged_step"], progress["logged_seconds"]],
                "clipped_steps": progress["clipped_steps"],
            },
        },
    }
