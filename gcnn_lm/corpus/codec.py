"""Text to token ids and back, with one end token after each line."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders

from gcnn_lm.corpus.text import regroup
from gcnn_lm.files import reading, value_hash

END = "\n"  # no line holds one, so no text can produce it
UNKNOWN = "<unk>"
FOREIGN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
PIECE_CHARACTERS = 1 << 14  # the library spends hundreds of bytes on each character that it holds
MOST_WAITING_TOKENS = 16  # for the rest of a character; after so many, the bytes are invalid


class Codec:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
        end = next((name for name in FOREIGN_ENDS if name in special), END)
        if tokenizer.token_to_id(end) is None:
            tokenizer.add_special_tokens([AddedToken(end, normalized=False)])
        tokenizer.encode_special_tokens = True  # text that spells a special token is still text
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        self.tokenizer = tokenizer
        vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.end_id = vocabulary[end]
        self.size = max(vocabulary.values()) + 1
        self.unknown_id = _unknown_id(tokenizer)
        self.counts: np.ndarray | None = None  # of each token in the training text, where that is at hand

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled Tokenizer forgets what the constructor has set."""
        return Codec, (self.tokenizer,), {"counts": self.counts}

    @classmethod
    def load(cls, path: Path) -> "Codec":
        with reading(path):
            return cls(Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))

    def to_json(self) -> str:
        return self.tokenizer.to_str()

    def hash(self) -> str:
        return value_hash(json.loads(self.to_json()))

    def encode_lines(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line's ids, without the end token."""
        pieces = [[line] if len(line) <= PIECE_CHARACTERS else [*regroup([line], PIECE_CHARACTERS)] for line in lines]
        flat = list(itertools.chain.from_iterable(pieces))
        batches = (flat[start : start + 256] for start in range(0, len(flat), 256))
        encoded = (
            encoding.ids
            for batch in batches
            for encoding in self.tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        )
        rows = [
            next(encoded) if len(parts) == 1 else [*itertools.chain.from_iterable(next(encoded) for _ in parts)]
            for parts in pieces
        ]
        if self.unknown_id is None:
            return rows
        # An imported vocabulary may list its end token as an ordinary word as well.
        return [
            [self.unknown_id if i == self.end_id else i for i in row] if self.end_id in row else row for row in rows
        ]

    def spans(self, line: str) -> list[tuple[int, int]]:
        """The characters of each token that `encode_lines` gives."""
        spans, offset = [], 0
        for piece in regroup([line], PIECE_CHARACTERS):
            spans += [
                (offset + a, offset + b) for a, b in self.tokenizer.encode(piece, add_special_tokens=False).offsets
            ]
            offset += len(piece)
        return spans

    @cached_property
    def boundaries(self) -> np.ndarray:
        """For each token, whether it shows that the word before it is over."""
        word = self.encode_lines(["a"])[0]
        known = self._decoder.decode(word, skip_special_tokens=False)
        texts = self._decoder.decode_batch([[*word, token] for token in range(self.size)], skip_special_tokens=False)
        boundaries = np.array([text[len(known) :][:1].isspace() for text in texts])
        boundaries[self.end_id] = True
        return boundaries

    def encode(self, text: str) -> np.ndarray:
        return self.join(self.encode_lines(text.split("\n")))

    def join(self, rows: Iterable[list[int]]) -> np.ndarray:
        """The rows with an end token between each two."""
        ids: list[int] = []
        for row in rows:
            ids += row
            ids.append(self.end_id)
        return np.array(ids[:-1], dtype=np.int64)

    def decode(self, ids: np.ndarray) -> str:
        lines = np.split(ids, np.flatnonzero(ids == self.end_id))
        rows = [line[line != self.end_id].tolist() for line in lines]
        return "\n".join(self._decoder.decode_batch(rows, skip_special_tokens=False))

    def decode_stream(self, ids: Iterable[int], after: str = "") -> Iterator[str]:
        """Text as the ids arrive, in whole characters. `after` is the text before them, which decides the spacing."""
        # The library's DecodeStream raises an error at the invalid bytes that a model may sample.
        decode = partial(self._decoder.decode, skip_special_tokens=False)
        shown, waiting = self.encode(after.rpartition("\n")[2]).tolist(), []
        for token in ids:
            waiting += [] if token == self.end_id else [token]
            before, text = decode(shown), decode(shown + waiting)
            text = text[len(before) :] if text.startswith(before) else decode(waiting)
            if token == self.end_id:
                yield text + "\n"
                shown, waiting = [], []
            elif text and (not text.endswith("\ufffd") or len(waiting) >= MOST_WAITING_TOKENS):
                yield text
                shown, waiting = waiting, []

    @cached_property
    def _decoder(self) -> Tokenizer:
        """A tokenizer with no decoder would print its marks for spaces. A copy gets one, so that the hash stays."""
        if self.tokenizer.decoder is not None:
            return self.tokenizer
        spec = json.loads(self.to_json())
        model, before_model = spec["model"], json.dumps([spec["normalizer"], spec["pre_tokenizer"]])
        steps: list[Any] = [decoders.ByteFallback()] if model.get("byte_fallback") else []
        if "ByteLevel" in before_model:
            steps.append(decoders.ByteLevel())
        elif "Metaspace" in before_model or "\\u2581" in before_model:
            steps.append(decoders.Metaspace())
        elif prefix := model.get("continuing_subword_prefix"):
            steps.append(decoders.WordPiece(prefix, cleanup=False))
        elif suffix := model.get("end_of_word_suffix"):
            steps.append(decoders.BPEDecoder(suffix))
        copy = Tokenizer.from_str(self.to_json())
        if steps:
            copy.decoder = decoders.Sequence(steps)
        return copy


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    if hasattr(tokenizer.model, "unk_token"):
        return tokenizer.token_to_id(tokenizer.model.unk_token) if tokenizer.model.unk_token else None
    return json.loads(tokenizer.to_str())["model"].get("unk_id")  # Unigram shows it nowhere else
