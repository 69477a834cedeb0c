"""Validation shared among the ranks, and the best model that it keeps."""

import math
from collections.abc import Callable
from pathlib import Path

from gcnn_lm.corpus.prepared import Split
from gcnn_lm.inference.perplexity import stream_log_probs
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.store import load_model, read_record, save_weights
from gcnn_lm.training.ranks import Ranks


class Interrupted(Exception):
    """A rank was told to stop while validating. All ranks raise this together."""


class Validator:
    def __init__(self, split: Split, prefix: int, folder: Path, ranks: Ranks, told_to_stop: Callable[[], bool]) -> None:
        self.split, self.folder, self.ranks, self.told_to_stop = split, folder, ranks, told_to_stop
        self.prefix = min(prefix, split.tokens)

    def loss(self, model: LanguageModel, tokens: int) -> float:
        """The mean over the first `tokens`, in fp32. Each rank scores its own stretch, with the full context."""
        start, stop = (tokens * index // self.ranks.count for index in (self.ranks.index, self.ranks.index + 1))
        nats, count = 0.0, 0
        with model.without_dropout():
            for log_probs in stream_log_probs(model, self.split.stream[: stop + 1], skip=start):
                nats, count = nats - float(log_probs.double().sum()), count + len(log_probs)
                if self.told_to_stop():
                    break
        nats, total = self.ranks.gather([nats, count]).sum(0).tolist()
        if total != tokens:
            raise Interrupted
        return nats / tokens

    def keep_if_best(self, model: LanguageModel, step: int, loss: float) -> None:
        best = self.ranks.from_leader(lambda: read_record(self.folder))
        best_loss = math.inf if best["valid_loss"] is None else best["valid_loss"]
        if best["valid_tokens"] not in (None, self.prefix):  # measured before train.valid_tokens was changed
            best_loss = self.loss(self._stored(model), self.prefix)
        if loss < best_loss:
            self.ranks.from_leader(lambda: self.save(model, step, loss))

    def save(self, model: LanguageModel, step: int = 0, loss: float | None = None) -> None:
        record = {"step": step, "valid_loss": loss, "valid_tokens": None if loss is None else self.prefix}
        save_weights(self.folder, model, record | {"valid_unknown_rate": self.split.unknown / self.split.tokens})

    def judge_best(self, model: LanguageModel, step: int) -> tuple[int, float]:
        """The best model's step, and its loss on the whole split."""
        best = self.ranks.from_leader(lambda: read_record(self.folder))
        if best["valid_tokens"] == self.split.tokens:
            return best["step"], best["valid_loss"]
        return best["step"], self.loss(model if best["step"] == step else self._stored(model), self.split.tokens)

    def _stored(self, like: LanguageModel) -> LanguageModel:
        return load_model(self.folder).model.to(like.device)
