"""How the command's Trainer writes and reads its run's checkpoint."""

from pathlib import Path
from typing import Any

from pytorch_lightning.plugins.io import TorchCheckpointIO

from gcnn_lm.runs.checkpoint import read_checkpoint, write_checkpoint
from gcnn_lm.runs.run_folder import RunFolder


class RunCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes to the temporary folder and moves the file, which is a copy onto a mounted volume."""

    def __init__(self, run: RunFolder, tokens_per_step: int, accumulation: int) -> None:
        self.run, self.tokens_per_step, self.accumulation = run, tokens_per_step, accumulation

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(path), checkpoint)
        steps, clock, log = (
            checkpoint["global_step"],
            *map(checkpoint["callbacks"].get, ["TrainingClock", "TrainingLog"]),
        )
        timed_tokens = (steps - clock["compile_steps"]) * self.tokens_per_step
        self.run.update_summary(
            steps=steps,
            tokens=steps * self.tokens_per_step,
            train_seconds=clock["seconds"],
            compile_seconds=clock["compile_seconds"],
            tokens_per_second=timed_tokens / (clock["seconds"] - clock["compile_seconds"]) if timed_tokens else None,
            clipped_share=log["clipped_steps"] / log["logged"][0] if log["logged"][0] else None,
        )

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning counts batches, whose number in a step may have changed, so its loops are set from the step."""
        content = read_checkpoint(Path(path))
        steps = content["global_step"]
        batches = dict.fromkeys(["ready", "started", "processed", "completed"], steps * self.accumulation)
        taken = {"total": {"ready": steps, "completed": steps}, "current": {"ready": 0, "completed": 0}}
        fit_loop = {
            "epoch_loop.batch_progress": {
                "total": batches,
                "current": dict.fromkeys(batches, 0),
                "is_last_batch": False,
            },
            "epoch_loop.automatic_optimization.optim_progress": {
                "optimizer": {"step": taken, "zero_grad": {"total": {}, "current": {}}}
            },
        }
        return content | {"loops": {"fit_loop": fit_loop, "validate_loop": {}}}
