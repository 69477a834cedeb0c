"""The LightningModule: one optimiser step for each batch, with nothing that waits for the device."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

from gcnn_lm.config import Config
from gcnn_lm.model.hardware import autocast, choose_precision, upload
from gcnn_lm.model.heads import Candidates, FullSoftmax
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.loss import softmax_gradient
from gcnn_lm.training.batches import DROPOUT, Batch
from gcnn_lm.training.optimiser import Budget, make_optimiser, rate_factor


@dataclass
class Progress:
    """Where a run stands. With the weights and the optimiser, it is all that a checkpoint needs."""

    step: int = 0
    seconds: float = 0.0  # of training, without validation and checkpoints
    logged_step: int = 0  # the last step with a line in metrics.jsonl
    logged_seconds: float = 0.0
    metrics_bytes: int = 0
    clipped_steps: int = 0


class LanguageModelModule(LightningModule):
    def __init__(self, model: LanguageModel, config: Config, budget: Budget) -> None:
        super().__init__()
        self.automatic_optimization = False  # a Lightning batch is a whole step, micro-batches included
        self.model, self.config, self.budget = model, config, budget
        self.precision = choose_precision(config.train.precision, model.device)
        self.progress = Progress()
        self.optimiser = make_optimiser(model, config.optim)
        # Summed on the device since the last logged step: the loss, the gradient norm, the steps that were clipped.
        self.tally = torch.zeros(3, device=model.device)
        # Functions are compiled, not the model, so its keys stay the same and evaluation stays eager.
        suits_compiler = model.device.type == "cuda" and config.model.kind == "conv"  # it does not trace nn.LSTM
        compiled = suits_compiler if config.train.compile is None else config.train.compile
        self.run_stack = torch.compile(self._hidden, dynamic=False) if compiled else self._hidden
        self.softmax_kernel = torch.compile(softmax_gradient, dynamic=True) if compiled else softmax_gradient

    @property
    def budget_used(self) -> float:
        return self.budget.used(self.progress.step, self.progress.seconds)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimiser

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def training_step(self, batch: Batch) -> None:
        self._seed_dropout()
        loss = self._accumulate_gradients(batch)
        parameters, clip = list(self.model.parameters()), self.config.optim.clip
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=True)
        if clip:
            torch.nn.utils.clip_grads_with_norm_(parameters, clip, norm, foreach=True)
        factor = rate_factor(self.config.optim, self.progress.step, self.budget_used)
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.tally += torch.stack([loss, norm, norm > (clip or torch.inf)])
        self.progress.step += 1

    def _seed_dropout(self) -> None:
        """The noise is a function of the step, so a resumed run draws what an uninterrupted one does."""
        entropy = np.random.SeedSequence([self.config.seed, DROPOUT, self.progress.step, self.global_rank])
        cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator
        generator.manual_seed(int(entropy.generate_state(1)[0]))

    def _accumulate_gradients(self, batch: Batch) -> Tensor:
        """Returns this rank's mean loss. DDP's mean over equal slices makes it that of the global batch."""
        windows, strategy = torch.from_numpy(batch.windows), self.trainer.strategy
        parts = windows.split(self.config.train.micro_batch_size or len(windows))
        losses = []
        for part in parts:
            holds_back = isinstance(strategy, DDPStrategy) and part is not parts[-1]
            with strategy.block_backward_sync() if holds_back else nullcontext():  # type: ignore[attr-defined]
                loss = self.summed_loss(part, batch.candidates) / windows[:, 1:].numel()
                self.manual_backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def summed_loss(self, windows: Tensor, candidates: tuple[np.ndarray, np.ndarray] | None) -> Tensor:
        head, targets = self.model.head, windows[:, 1:].flatten()
        with autocast(self.precision, self.device):
            hidden = self.run_stack(upload(windows[:, :-1].contiguous(), self.device))
            if candidates and isinstance(head, FullSoftmax):
                sample = Candidates(*map(torch.from_numpy, candidates))
                return head.sampled_loss(hidden, targets, sample, self.softmax_kernel)
            return head.loss(hidden, targets, self.softmax_kernel)

    def _hidden(self, tokens: Tensor) -> Tensor:
        return self.model(tokens)[0].flatten(0, 1)
