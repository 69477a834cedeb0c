"""One cell, run inside a worker: an ordinary training run, then its evaluation."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gcnn_lm.config import Config
from gcnn_lm.errors import Diverged
from gcnn_lm.files import write_json
from gcnn_lm.inference.evaluation import evaluate
from gcnn_lm.inference.trained import TrainedModel
from gcnn_lm.model.hardware import using_threads
from gcnn_lm.runs.run_folder import RunFolder
from gcnn_lm.runs.sweep_folder import RESULT
from gcnn_lm.training.launch import launch
from gcnn_lm.training.ranks import Ranks


def run_cell(config: Config, is_final: bool) -> dict[str, Any]:
    """Only a final cell is scored on the test split."""
    assert config.out is not None
    folder, start = RunFolder(Path(config.out)), time.monotonic()
    with suppress(Diverged):
        launch(config, Ranks())  # alone, even where srun started several shards
    summary = folder.summary()
    result = {"lr": config.optim.lr, "seed": config.seed, "status": summary["status"]}
    if summary["status"] == "finished":
        result["valid_loss"] = summary["valid_loss"]
        if is_final:
            device = "cpu" if config.train.devices == "cpu" else "auto"
            with using_threads(config.train.threads):  # the other cores are the other workers'
                result["test"] = evaluate(TrainedModel(folder.path, device, trust_code=True), "test")
    result["wall_seconds"] = time.monotonic() - start
    write_json(folder.path / RESULT, result)
    return result
