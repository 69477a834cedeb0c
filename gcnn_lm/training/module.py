"""The LightningModule. An ordinary step has nothing in it that waits for the device."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import Timer
from tokenizers import Tokenizer
from torch import Tensor
from torch.optim import Optimizer

from gcnn_lm.config import Config
from gcnn_lm.config.fields import plain
from gcnn_lm.config.layers import load_config
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.errors import UserError
from gcnn_lm.inference.perplexity import perplexity
from gcnn_lm.model.checks import probe_plugins
from gcnn_lm.model.hardware import upload
from gcnn_lm.model.kernels.padding import FixedSizes, Pad, no_padding
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.runs.checkpoint import FORMAT_VERSION, read_checkpoint
from gcnn_lm.runs.model_folder import require_same_model, require_trust
from gcnn_lm.runs.run_folder import RunFolder
from gcnn_lm.runs.weights import load_weights, save_model
from gcnn_lm.training.batches import DROPOUT, Batch, TrainingBatches
from gcnn_lm.training.compiling import Loss, compiled_loss
from gcnn_lm.training.optimiser import make_optimiser, rate_factor
from gcnn_lm.training.ranks import gather
from gcnn_lm.training.validation import MeanLoss, Piece


class LanguageModelModule(LightningModule):
    def __init__(self, settings: Config, tokenizer: Codec) -> None:
        super().__init__()
        self.save_hyperparameters({"settings": plain(settings)})  # plain data, since checkpoints load weights-only
        self.settings, self.tokenizer = settings, tokenizer
        probe_plugins(settings.model)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.model = LanguageModel(settings.model, tokenizer.size, tokenizer.end_id, settings.train.window)
        if settings.init_from:
            _start_from(Path(settings.init_from), self.model, tokenizer)
        elif tokenizer.counts is not None:
            self.model.head.start_from_unigrams(torch.from_numpy(tokenizer.counts))

        # What callbacks read.
        self.steps_taken = 0
        self.budget_steps: float = math.inf
        self.step_figures: Tensor | None = None  # after a step: its loss, gradient norm, if clipped, if skipped
        self.rate_used = 0.0
        self.valid_loss, self.valid_tokens = math.nan, 0
        self.feeds_loggers = True  # a callback may take that over

        self.compiled: Loss | None = None
        self._pad: Pad = no_padding
        self._losses: list[Tensor] = []  # of the batches of this step
        self._held_out = MeanLoss()

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens (batch, time) to the log-probabilities (batch, time, vocabulary) of the token after each."""
        hidden, _ = self.model(tokens)
        return self.model.head.log_probs(hidden.flatten(0, 1)).unflatten(0, tokens.shape)

    def configure_optimizers(self) -> Optimizer:
        return make_optimiser(self.model, self.settings.optim)

    def on_train_start(self) -> None:
        trainer = self.trainer
        self.steps_taken, self._losses = trainer.global_step, []
        self.budget_steps = trainer.estimated_stepping_batches
        batches_per_step = trainer.accumulate_grad_batches * trainer.world_size
        self.compiled = compiled_loss(self.model, self.settings.train.compile, batches_per_step)
        if self.model.ngrams is not None:  # a GPU would wait to count the rows, and NCCL takes no sparse gradient
            self.model.ngrams.sparse = self.device.type == "cpu" and trainer.world_size == 1 and not self.compiled
        self._pad = FixedSizes() if self.compiled else no_padding
        if self.compiled and isinstance(trainer.train_dataloader, TrainingBatches):
            for batch in trainer.train_dataloader.typical():  # so that the sizes are settled before they are compiled
                self.model.head.route_on_host(batch.windows[:, 1:].flatten(), batch.candidates, self._pad)
        self._set_learning_rate()

    def training_step(self, batch: Batch) -> Tensor:
        if not self._losses:
            self._seed_dropout()
        tokens = upload(batch.windows[:, :-1], self.device)
        route = self.model.head.route(batch.windows[:, 1:], batch.candidates, self._pad)
        loss = (self.compiled or LanguageModel.loss)(self.model, tokens, route)
        self.step_figures = None
        self._losses.append(loss.detach())
        return loss

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clipping refuses a fused optimiser, and leaves its gradients scaled under fp16."""
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)
        grads = [_stored_values(parameter) for parameter in self.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(grads)
        limit = (self.settings.optim.clip if gradient_clip_val is None else gradient_clip_val) or math.inf
        if limit < math.inf and gradient_clip_val and gradient_clip_algorithm == "value":
            for grad in grads:
                grad.clamp_(-limit, limit)
        elif limit < math.inf:  # torch's own clipping takes no sparse gradient
            torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp_max(1))
        is_skipped = ~norm.isfinite() & (scaler is not None)  # the scaler tries a smaller scale
        norm = norm.masked_fill(is_skipped, 0)
        self.step_figures = torch.stack([torch.stack(self._losses).mean(), norm, norm > limit, is_skipped]).float()
        self.steps_taken, self._losses = self.steps_taken + 1, []

    def on_train_batch_end(self, *_: Any) -> None:
        if self.step_figures is not None:
            self._set_learning_rate()
            if self.feeds_loggers:
                self.log_dict({"loss": self.step_figures[0], "grad_norm": self.step_figures[1]}, prog_bar=False)

    def budget_used(self) -> float:
        """The share of the Trainer's steps or time that is spent. Rank 0's clock decides."""
        used = self.steps_taken / self.budget_steps
        for timer in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(timer, Timer) and (left := timer.time_remaining()) is not None:
                used = max(used, gather([1 - left / (left + timer.time_elapsed())])[0, 0])
        return float(used)

    def _set_learning_rate(self) -> None:
        """For the next step. It follows from the step and the budget, so there is no scheduler's state to restore."""
        factor = rate_factor(self.settings.optim, self.steps_taken, self.budget_used())
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.rate_used = self.settings.optim.lr * factor

    def _seed_dropout(self) -> None:
        """The noise is a function of the step, so a resumed run draws what an uninterrupted one does."""
        entropy = np.random.SeedSequence([self.settings.seed, DROPOUT, self.steps_taken, self.global_rank])
        backend = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
        backend.manual_seed(int(entropy.generate_state(1)[0]))

    def on_validation_epoch_start(self) -> None:
        self._held_out = MeanLoss()

    def validation_step(self, piece: Piece) -> None:
        self._held_out.add(self.model, piece)

    def on_validation_epoch_end(self) -> None:
        self.valid_loss, self.valid_tokens = self._held_out.result()
        self._log_loss("valid", self.valid_loss)

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_loss("test", self._held_out.result()[0])

    def _log_loss(self, split: str, loss: float) -> None:
        figures = {f"{split}_loss": loss, f"{split}_perplexity": perplexity(loss) or math.inf}
        # Every rank holds the same figures, which a mean over them could only round.
        self.log_dict(
            figures, prog_bar=True, logger=None if self.feeds_loggers else False, sync_dist=True, reduce_fx="max"
        )

    def save(self, folder: str | Path, **record: Any) -> None:
        """Writes a model folder, which `gcnn_lm.load` opens. In a job of several ranks, one of them writes."""
        if self.global_rank == 0:
            record = {"step": self.steps_taken, "valid_loss": None} | record
            save_model(Path(folder).expanduser(), self.model, self.tokenizer, record)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"format_version": FORMAT_VERSION, "tokenizer": self.tokenizer.to_json()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "tokenizer" in checkpoint and _stored_codec(checkpoint).hash() != self.tokenizer.hash():
            raise UserError("the checkpoint was made with another tokenizer. Give the data module the same corpus.")
        self.steps_taken = checkpoint["global_step"]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", trust_code: bool = False, **arguments: Any
    ) -> Self:
        """Unlike Lightning's, it imports nothing that the file names without `trust_code`."""
        content = read_checkpoint(path := Path(checkpoint_path).expanduser())
        if "tokenizer" in content:
            stored, tokenizer = load_config(content["hyper_parameters"]["settings"]), _stored_codec(content)
        else:  # format 1 leaves both to its run folder
            run = RunFolder(path.absolute().parents[1])
            stored, tokenizer = run.config(), Codec.load(run.model / "tokenizer.json")
        require_trust(stored.model.plugins, path, trust_code)
        strict, _ = arguments.pop("strict", True), arguments.pop("weights_only", None)
        own: dict[str, Any] = {"settings": load_config({"init_from": None}, base=stored), "tokenizer": tokenizer}
        module = cls(**own | arguments)
        module.on_load_checkpoint(content)
        module.load_state_dict(content["state_dict"], strict is not False)
        return module.to(map_location or "cpu")


def _stored_values(parameter: Any) -> Tensor:
    """Of its gradient."""
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad.values()
    return parameter.grad


def _stored_codec(checkpoint: dict[str, Any]) -> Codec:
    return Codec(Tokenizer.from_str(checkpoint["tokenizer"]))


def _start_from(folder: Path, model: LanguageModel, tokenizer: Codec) -> None:
    require_same_model(model.config, folder)
    if Codec.load(folder / "tokenizer.json").hash() != tokenizer.hash():
        raise UserError(
            f"the corpus does not have the tokenizer of {folder}. If that tokenizer has a gap in its ids, "
            "the model was trained on misread text: train a new one."
        )
    load_weights(folder, model)
