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
from gcnn_lm.corpus.documents import Document
from gcnn_lm.errors import UserError, unknown_name
from gcnn_lm.inference.cache import MOST_TOKENS, Cache
from gcnn_lm.inference.documents import DocumentScore, score_documents
from gcnn_lm.inference.perplexity import advance, perplexity, state_after, total_nats
from gcnn_lm.inference.prefix_tree import shared_log_probs
from gcnn_lm.inference.requests import (
    Request,
    clean,
    continuation_line,
    encode_requests,
    joins_words,
    make_score,
    pair_up,
    require_string,
)
from gcnn_lm.inference.sampling import Sampling
from gcnn_lm.inference.scoring import LineScorer, Score
from gcnn_lm.model.hardware import choose_device, choose_precision, evaluating_in
from gcnn_lm.model.state import State
from gcnn_lm.runs.model_folder import find_model
from gcnn_lm.runs.weights import load_model, read_cache_numbers

log = logging.getLogger(__name__)

LINES_AT_ONCE = 4096  # sorted by length together
TOKENS_TO_JUDGE = 50  # before an unknown rate is believed


class TrainedModel:
    def __init__(
        self,
        path: str | Path,
        device: str = "auto",
        precision: str = "fp32",
        trust_code: bool = False,
        cache: int | None = None,
    ) -> None:
        for kind, name, known in [("device", device, Device), ("precision", precision, Precision)]:
            if name not in get_args(known):
                raise unknown_name(kind, name, get_args(known))
        if cache and not 0 < cache <= MOST_TOKENS:
            raise UserError(f"cache must be from 0 to {MOST_TOKENS:,} tokens, not {cache}.")
        self.path, self.folder = path, find_model(path)
        self.model, self.codec, self.record = load_model(self.folder, trust_code)
        self.model.to(choose_device(device))
        self.precision = choose_precision(precision, self.model.device)
        self.cache = Cache(cache, **read_cache_numbers(self.folder)) if cache else None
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
        return self._stream(require_string("text", text))[1:].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self.codec.decode(np.array(ids, dtype=np.int64))

    def score(
        self,
        lines: str | Iterable[str],
        *,
        context: str | State | Iterable[str] | None = None,
        prefix: str | Iterable[str] = "",
        end_token: bool = True,
        unknown_penalty: float = 0.0,
        per_word: bool = False,
    ) -> list[Score]:
        """One Score for each line, in order. No line affects another.

        `context` is the text on the lines before each one, or `read_context` of it. `prefix` is the text before each
        on its own line. Either may be a list with one for each line. `unknown_penalty`, in nats, is taken off for each
        unknown word, since the unknown token is likelier than any one rare word.
        """
        if not (math.isfinite(unknown_penalty) and unknown_penalty >= 0):
            raise UserError(f"unknown_penalty is taken off a score, so it must be at least 0, not {unknown_penalty}.")
        state = self.read_context(context) if isinstance(context, str) else context
        state, contexts = (state, "") if isinstance(state, State | None) else (None, state)
        boundaries = torch.from_numpy(self.codec.boundaries).to(self.model.device) if per_word else None
        scorer, remaining, scores = (
            LineScorer(self.model, state, self.cache, boundaries),
            pair_up(lines, prefix, contexts),
            [],
        )
        while group := list(itertools.islice(remaining, LINES_AT_ONCE)):
            requests = encode_requests(self.codec, group, end_token or per_word)  # the last word must be seen to end
            self._notice_unknown("the text", [line.ids[line.given :] for line in requests])
            self._notice_joined(group)
            with self._arithmetic():
                found = shared_log_probs(scorer, requests)
            for request, line, log_probs in zip(group, requests, found, strict=True):
                scores.append(make_score(self.codec, request, line, log_probs, end_token, unknown_penalty))
        return scores

    def score_documents(self, documents: Iterable[str | Document]) -> Iterator[DocumentScore]:
        """One result for each document, in order, as they are read. Context crosses a document's lines."""
        if isinstance(documents, str):
            raise UserError("score_documents takes a list of documents. Put a single one in a list.")
        chunked = ([clean("each document", text)] if isinstance(text, str) else text for text in documents)
        return score_documents(LineScorer(self.model, None, self.cache), self.codec, chunked, self.precision)

    def continuations(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """For each text and what follows it, over any number of lines: the log-probability of what follows, with no end
        token added, and whether each of its tokens is the likeliest one."""
        lines = [continuation_line(self.codec, before, after) for before, after in pairs]
        with self._arithmetic():
            found = LineScorer(self.model, None, self.cache, finds_likeliest=True).log_probs(lines)
        return [(float(own.sum(dtype=np.float64)), bool((own >= best).all())) for own, best in found]

    def read_context(self, text: str) -> State | None:
        """Reads a context once, for many calls of `score`."""
        ids = self._stream(clean("context", text))[:-1]
        self._notice_unknown("the context", [ids.tolist()])
        with self._arithmetic():
            return state_after(self.model, ids, self.cache) if text else None

    def perplexity(self, text: str | Iterable[str]) -> float | None:
        """Of running text, or of its lines, per token, as `evaluate --text` reports it: context crosses lines."""
        parts = ([text] if text else []) if isinstance(text, str) else text
        stream = self._stream("".join(clean("each line", part) for part in parts))
        self._notice_unknown("the text", [stream.tolist()])
        with self._arithmetic():
            return perplexity(total_nats(self.model, stream, cache=self.cache), len(stream) - 1)

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The text that follows the prompt. Takes `max_tokens`, `temperature`, `top_k`, `top_p` and `seed`."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """Like `generate`, piece by piece. No piece ends inside a character."""
        ids = self._stream(require_string("prompt", prompt))
        self._notice_unknown("the prompt", [ids.tolist()])
        return self.codec.decode_stream(self._sample(ids, Sampling(**sampling)), after=prompt)

    @torch.no_grad()
    def step(self, tokens: Tensor | Sequence[int], state: State | None = None) -> tuple[Tensor, State]:
        """Feeds one token to each row of a batch; returns the next token's log-probabilities (batch, vocabulary).

        Start with `end_id` and no state. `state.select(rows)` forks and reorders rows, as a beam search needs.
        """
        with self._arithmetic():
            inputs = torch.as_tensor(tokens, device=self.model.device)[:, None]
            hidden, state = advance(self.model, inputs, state, self.cache)
            log_probs = self.model.head.log_probs(hidden[:, 0])
            return self.cache.mix(log_probs[:, None], state)[:, 0] if self.cache else log_probs, state

    @torch.inference_mode()
    def _sample(self, ids: np.ndarray, sampling: Sampling) -> Iterator[int]:
        random, token = np.random.default_rng(sampling.seed), int(ids[-1])
        with self._arithmetic():
            state = state_after(self.model, ids[:-1], self.cache)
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

    def _notice_joined(self, requests: list[Request]) -> None:
        if "joined" not in self._noticed and (found := next((r for r in requests if joins_words(self.codec, r)), None)):
            self._noticed.add("joined")
            joined = found.prefix.split()[-1] + found.line.split()[0]
            log.warning("a prefix and its line run together as '%s'. If they are two words, add a space.", joined)

    def _stream(self, text: str) -> np.ndarray:
        return self.codec.encode("\n" + text.replace("\r\n", "\n"))

    def _arithmetic(self) -> Any:
        return evaluating_in(self.precision, self.model.device)
