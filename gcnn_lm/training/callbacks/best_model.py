"""Keeps the model that is best on validation."""

import copy
import math
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from gcnn_lm.errors import UserError
from gcnn_lm.runs.model_folder import WEIGHTS, read_description
from gcnn_lm.runs.weights import load_weights, read_record
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.ranks import from_leader
from gcnn_lm.training.validation import HeldOutPieces, mean_loss


class KeepBestModel(Callback):
    """In a model folder, which `gcnn_lm.load` opens. A model that is already there stays until it is beaten."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self._rescored: dict[tuple[int, str], float] = {}

    def record(self) -> dict[str, Any]:
        """The step and validation loss of the model that is kept; empty if there is none."""
        return from_leader(lambda: read_record(self.folder) if (self.folder / WEIGHTS).exists() else {})

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.record():
            config, stored = read_description(self.folder)
            if (config, stored["vocab_size"]) != (pl_module.model.config, pl_module.model.vocab_size):
                raise UserError(f"{self.folder} holds a model of other settings, which would be lost.")

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        pieces = trainer.val_dataloaders
        if trainer.sanity_checking or not isinstance(pieces, HeldOutPieces):
            return
        if pl_module.valid_loss < self.kept_loss(pl_module, pieces):
            facts = {"valid_loss": pl_module.valid_loss, "valid_sample": pieces.name, "valid_tokens": pieces.tokens}
            facts["valid_unknown_rate"] = pieces.split.unknown / pieces.split.tokens
            from_leader(lambda: pl_module.save(self.folder, **facts))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Until the first validation the latest weights stand in, so that a stopped run has a trained model."""
        if self.record().get("valid_loss") is None:
            from_leader(lambda: pl_module.save(self.folder))

    def kept_loss(self, module: LanguageModelModule, pieces: HeldOutPieces) -> float:
        """On these pieces: a model that was chosen on other text is scored again."""
        record = self.record()
        if record.get("valid_loss") is None:
            return math.inf
        if record.get("valid_sample") == pieces.name:
            return record["valid_loss"]
        if (key := (record["step"], pieces.name)) not in self._rescored:
            load_weights(self.folder, kept := copy.deepcopy(module.model))
            self._rescored[key] = mean_loss(kept, pieces)
        return self._rescored[key]
