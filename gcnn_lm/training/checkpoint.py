"""`last.ckpt`. Lightning's own checkpoint is not atomic across volumes, and restores loop state that is not needed."""

import zipfile
from dataclasses import asdict
from pathlib import Path

import torch

from gcnn_lm.files import check_format, reading, replacing
from gcnn_lm.training.module import LanguageModelModule, Progress

FORMAT_VERSION = 1


def save_checkpoint(path: Path, module: LanguageModelModule, tally: list[float]) -> None:
    """`tally` is the mean over the ranks, so that any number of them can take it up."""
    content = {
        "format_version": FORMAT_VERSION,
        "model": module.model.state_dict(),
        "optimiser": module.optimiser.state_dict(),
        "progress": asdict(module.progress),
        "tally": tally,
    }
    with replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch's writer hides a failed write behind a failure to close
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_checkpoint(path: Path, module: LanguageModelModule) -> None:
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load does not look at the checksums
                raise ValueError("a checksum does not match")
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_format(path, content, FORMAT_VERSION)
        module.model.load_state_dict(content["model"])
        module.optimiser.load_state_dict(content["optimiser"])
        module.progress = Progress(**content["progress"])
        module.tally.copy_(torch.tensor(content["tally"]))
