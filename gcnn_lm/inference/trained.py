"""The object that `gcnn_lm.load` returns."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from gcnn_lm.corpus.text import as_lines
from gcnn_lm.errors import UserError, unknown_name
from gcnn_lm.inference.perplexity import perplexity, read, total_nats
from gcnn_lm.inference.sampling import Sampling
from gcnn_lm.inference.scoring import Score, line_log_probs
from gcnn_lm.model.hardware import autocast, choose_device, choose_precision
from gcnn_lm.model.language_model import State
from gcnn_lm.model.store import load_model

LINES_AT_ONCE = 4096  # sorted by length together


class TrainedModel:
    def __init__(self, path: str | Path, device: str = "auto", precision: str = "fp32") -> None:
        for kind, name, known in [("device", device, "auto cpu cuda"), ("precision", precision, "auto bf16 fp32")]:
            if name not in known.split():
                raise unknown_name(kind, name, known.split())
        self.model, self.codec, self.record = load_model(path)
        self.model.to(choose_device(device))
        self.precision = choose_precision(precision, self.model.device)
        for module in list(self.model.modules()):
            if parametrize.is_parametrized(module):  # or weight norm would be computed again for each token
                parametrize.remove_parametrizations(module, "weight")

    @property
    def end_id(self) -> int:
        """The token that ends each line, and so starts the next."""
        return self.codec.end_id

    def encode(self, text: str) -> list[int]:
        """Token ids. Each line break becomes the end token; none is added."""
        return self._stream(text)[1:].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self.codec.decode(np.array(ids, dtype=np.int64))

    def score(
        self,
        lines: str | Iterable[str],
        *,
        context: str | State | None = None,
        end_token: bool = True,
        unknown_penalty: float = 0.0,
    ) -> list[Score]:
        """One Score for each line, in order. No line affects another.

        `context` is the text on the lines before each one, or `read_context` of it. `unknown_penalty`, in nats, is
        taken off for each unknown word, since the unknown token is likelier than any one rare word.
        """
        if not (math.isfinite(unknown_penalty) and unknown_penalty >= 0):
            raise UserError(f"unknown_penalty is taken off a score, so it must be at least 0, not {unknown_penalty}.")
        state = self.read_context(context) if isinstance(context, str) else context
        remaining = iter(as_lines(lines).split("\n")[:-1] if isinstance(lines, str) else lines)
        scores = []
        while group := [as_lines(line)[:-1] for line in itertools.islice(remaining, LINES_AT_ONCE)]:
            if any("\n" in line for line in group):
                raise UserError("a line to score holds a line break. Split it, or use perplexity() for running text.")
            rows = [row + [self.end_id] * end_token for row in self.codec.encode_lines(group)]
            with self._autocast():
                log_probs = line_log_probs(self.model, rows, state)
            unknown = self.codec.unknown_id
            for row, values in zip(rows, log_probs, strict=True):
                if unknown_penalty:
                    values = [v - unknown_penalty * (token == unknown) for token, v in zip(row, values, strict=True)]
                scores.append(Score(math.fsum(values), 0 if unknown is None else row.count(unknown), row, values))
        return scores

    def read_context(self, text: str) -> State | None:
        """Reads a context once, for many calls of `score`."""
        return self._read(self._stream(as_lines(text))[:-1])[1] if text else None

    def perplexity(self, text: str) -> float | None:
        """Of running text, per token, as `evaluate --text` reports it: context crosses lines."""
        stream = self._stream(as_lines(text) if text else "")
        with self._autocast():
            return perplexity(total_nats(self.model, stream), len(stream) - 1)

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The text that follows the prompt. Takes `max_tokens`, `temperature`, `top_k`, `top_p` and `seed`."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """Like `generate`, piece by piece. No piece ends inside a character."""
        return self.codec.decode_stream(self._sample(prompt, Sampling(**sampling)), after=prompt)

    @torch.no_grad()
    def step(self, tokens: Tensor | Sequence[int], state: State | None = None) -> tuple[Tensor, State]:
        """Feeds one token to each row of a batch; returns the next token's log-probabilities (batch, vocabulary).

        Start with `end_id` and no state. `state.select(rows)` forks and reorders rows, as a beam search needs.
        """
        with self._autocast():
            hidden, state = self.model(torch.as_tensor(tokens, device=self.model.device)[:, None], state)
            return self.model.head.log_probs(hidden[:, 0]), state

    @torch.inference_mode()
    def _sample(self, prompt: str, sampling: Sampling) -> Iterator[int]:
        random, ids = np.random.default_rng(sampling.seed), self._stream(prompt)
        token, state = int(ids[-1]), self._read(ids[:-1])[1] if len(ids) > 1 else None
        for _ in range(sampling.max_tokens):
            log_probs, state = self.step([token], state)
            yield (token := sampling.draw(log_probs[0].cpu().numpy(), random))

    @torch.no_grad()
    def _read(self, ids: np.ndarray) -> tuple[Tensor, State]:
        with self._autocast():
            return deque(read(self.model, ids), maxlen=1)[0]

    def _stream(self, text: str) -> np.ndarray:
        return self.codec.encode("\n" + text.replace("\r\n", "\n"))

    def _autocast(self) -> torch.autocast:
        return autocast(self.precision, self.model.device)
