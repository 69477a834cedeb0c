"""The object that `gcnn_lm.load` returns."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from gcnn_lm.config.settings import Device, Precision
from gcnn_lm.corpus.text import as_lines, without_sentence_markers
from gcnn_lm.errors import UserError, unknown_name
from gcnn_lm.inference.perplexity import perplexity, state_after, total_nats
from gcnn_lm.inference.sampling import Sampling
from gcnn_lm.inference.scoring import Score, line_log_probs
from gcnn_lm.model.hardware import choose_device, choose_precision, evaluating_in
from gcnn_lm.model.state import State
from gcnn_lm.runs.model_folder import find_model
from gcnn_lm.runs.weights import load_model

log = logging.getLogger(__name__)

LINES_AT_ONCE = 4096  # sorted by length together
TOKENS_TO_JUDGE = 50  # before an unknown rate is believed


class TrainedModel:
    def __init__(
        self, path: str | Path, device: str = "auto", precision: str = "fp32", trust_code: bool = False
    ) -> None:
        for kind, name, known in [("device", device, Device), ("precision", precision, Precision)]:
            if name not in get_args(known):
                raise unknown_name(kind, name, get_args(known))
        self.path, self.folder = path, find_model(path)
        self.model, self.codec, self.record = load_model(self.folder, trust_code)
        self.model.to(choose_device(device))
        self.precision = choose_precision(precision, self.model.device)
        self._noticed: set[str] = set()
        for module in list(self.model.modules()):
            for name in list(getattr(module, "parametrizations", [])):
                parametrize.remove_parametrizations(module, name)  # or weight norm would run again for each token

    @property
    def end_id(self) -> int:
        """The token that ends each line, and so starts the next."""
        return self.codec.end_id

    def encode(self, text: str) -> list[int]:
        """Token ids. Each line break becomes the end token; none is added."""
        return self._stream(_text("text", text))[1:].tolist()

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
        state = context if isinstance(context, State | None) else self.read_context(context)
        remaining = iter(as_lines(lines).split("\n")[:-1] if isinstance(lines, str) else lines)
        scores = []
        while group := [_clean("each line", line)[:-1] for line in itertools.islice(remaining, LINES_AT_ONCE)]:
            if any("\n" in line for line in group):
                raise UserError("a line to score holds a line break. Split it, or use perplexity() for running text.")
            rows = [row + [self.end_id] * end_token for row in self.codec.encode_lines(group)]
            self._notice_unknown("the text", rows)
            with self._arithmetic():
                log_probs = line_log_probs(self.model, rows, state)
            unknown = self.codec.unknown_id
            for row, values in zip(rows, log_probs, strict=True):
                if unknown_penalty:
                    values = [v - unknown_penalty * (token == unknown) for token, v in zip(row, values, strict=True)]
                scores.append(Score(math.fsum(values), 0 if unknown is None else row.count(unknown), row, values))
        return scores

    def read_context(self, text: str) -> State | None:
        """Reads a context once, for many calls of `score`."""
        ids = self._stream(_clean("context", text))[:-1]
        self._notice_unknown("the context", [ids.tolist()])
        with self._arithmetic():
            return state_after(self.model, ids) if text else None

    def perplexity(self, text: str | Iterable[str]) -> float | None:
        """Of running text, or of its lines, per token, as `evaluate --text` reports it: context crosses lines."""
        parts = ([text] if text else []) if isinstance(text, str) else text
        stream = self._stream("".join(_clean("each line", part) for part in parts))
        self._notice_unknown("the text", [stream.tolist()])
        with self._arithmetic():
            return perplexity(total_nats(self.model, stream), len(stream) - 1)

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The text that follows the prompt. Takes `max_tokens`, `temperature`, `top_k`, `top_p` and `seed`."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """Like `generate`, piece by piece. No piece ends inside a character."""
        ids = self._stream(_text("prompt", prompt))
        self._notice_unknown("the prompt", [ids.tolist()])
        return self.codec.decode_stream(self._sample(ids, Sampling(**sampling)), after=prompt)

    @torch.no_grad()
    def step(self, tokens: Tensor | Sequence[int], state: State | None = None) -> tuple[Tensor, State]:
        """Feeds one token to each row of a batch; returns the next token's log-probabilities (batch, vocabulary).

        Start with `end_id` and no state. `state.select(rows)` forks and reorders rows, as a beam search needs.
        """
        with self._arithmetic():
            hidden, state = self.model(torch.as_tensor(tokens, device=self.model.device)[:, None], state)
            return self.model.head.log_probs(hidden[:, 0]), state

    @torch.inference_mode()
    def _sample(self, ids: np.ndarray, sampling: Sampling) -> Iterator[int]:
        random, token = np.random.default_rng(sampling.seed), int(ids[-1])
        with self._arithmetic():
            state = state_after(self.model, ids[:-1])
        for _ in range(sampling.max_tokens):
            log_probs, state = self.step([token], state)
            yield (token := sampling.draw(log_probs[0].cpu().numpy(), random))

    def _notice_unknown(self, what: str, rows: list[list[int]]) -> None:
        """Once for each kind of text: where a line is mostly unknown, or a long text is unusually so."""
        if self.codec.unknown_id is None or what in self._noticed:
            return
        usual = self.record.get("valid_unknown_rate") or 0
        counts = [(row.count(self.codec.unknown_id), len(row) - row.count(self.end_id)) for row in rows]
        unknown, tokens = map(sum, zip(*counts, strict=True))
        worst = max(found / max(1, size) for found, size in counts)
        is_unusual = tokens >= TOKENS_TO_JUDGE and unknown / tokens > 2 * usual + 0.1
        if is_unusual or worst > max(0.5, usual):
            self._noticed.add(what)
            place, share = (what, unknown / tokens) if is_unusual or len(rows) == 1 else (f"a line of {what}", worst)
            mend = "Match the letter case and spacing of the training text."
            log.warning("%.0f%% of the words in %s are unknown. %s", 100 * share, place, mend)

    def _stream(self, text: str) -> np.ndarray:
        return self.codec.encode("\n" + text.replace("\r\n", "\n"))

    def _arithmetic(self) -> Any:
        return evaluating_in(self.precision, self.model.device)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"{name} must be one string, not {type(value).__name__}. Join several lines with line breaks.")
    return value


def _clean(name: str, value: Any) -> str:
    """As training would have read it."""
    return without_sentence_markers(as_lines(_text(name, value)))[0]
