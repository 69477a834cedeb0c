"""Makes a tokenizer from the training split."""

import heapq
import itertools
import math
from collections import Counter
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.codec import END, PIECE_CHARACTERS, UNKNOWN, Codec
from gcnn_lm.corpus.spool import Spool, progress_bar
from gcnn_lm.corpus.text import open_text
from gcnn_lm.errors import UserError
from gcnn_lm.processes import stopping_at_once

BPE_SIZE = 8192
BPE_SAMPLE_BYTES = 20_000_000  # the trainer's memory grows with its text, and more text hardly changes the merges
MOST_COUNTED_WORDS = 4_000_000

# GPT-2's pattern, but marks and joiners stay with their letters, and runs are bounded: merging is slow in long ones.
_LETTER = r"\p{L}\p{M}\x{200c}\x{200d}"
BPE_PATTERN = (
    rf"'(?:[sdmt]|ll|ve|re)| ?[{_LETTER}]{{1,32}}| ?\p{{N}}{{1,32}}| ?[^\s\p{{N}}{_LETTER}]{{1,32}}"
    r"|\s{1,32}(?!\S)|\s"
)


def train_codec(config: DataConfig, train: Spool) -> Codec:
    return Codec(_word_tokenizer(config, train) if config.tokenizer == "word" else _byte_tokenizer(config, train))


def _word_tokenizer(config: DataConfig, train: Spool) -> Tokenizer:
    words = _read_lexicon(Path(config.vocab).expanduser(), config) if config.vocab else _frequent_words(config, train)
    tokens = list(dict.fromkeys([END, UNKNOWN, *words]))[: config.vocab_size]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token=UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def _read_lexicon(path: Path, config: DataConfig) -> list[str]:
    with open_text(path, config.encoding) as file:
        words = [line.split()[0] for line in file if line.strip()]  # a count may follow the word
    if not words:
        raise UserError(f"the lexicon {path} is empty.")
    return words


def _frequent_words(config: DataConfig, train: Spool) -> list[str]:
    """Counted here because the library's trainer hides its counts and leaves a hole in the ids at a literal <unk>."""
    counts: Counter[str] = Counter()
    with progress_bar("counting words", train.size) as bar:
        for piece in train.pieces():
            counts.update(piece.split())
            bar.update(len(piece))
            if len(counts) > MOST_COUNTED_WORDS:
                floor = heapq.nlargest(MOST_COUNTED_WORDS // 2, counts.values())[-1]
                counts = Counter({word: count for word, count in counts.items() if count > floor})
    least = config.min_count or (1 if UNKNOWN in counts else 2)  # else the unknown token would never be trained
    return sorted((word for word, count in counts.items() if count >= least), key=lambda word: (-counts[word], word))


def _byte_tokenizer(config: DataConfig, train: Spool) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate([END, *alphabet])}, []))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    if config.tokenizer == "bpe":
        split = pre_tokenizers.Split(Regex(BPE_PATTERN), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        trainer = trainers.BpeTrainer(
            vocab_size=config.vocab_size or BPE_SIZE,
            min_frequency=config.min_count or 2,
            special_tokens=[END],
            initial_alphabet=alphabet,
            show_progress=False,
        )
        sample = itertools.islice(train.pieces(PIECE_CHARACTERS), 0, None, math.ceil(train.size / BPE_SAMPLE_BYTES))
        with stopping_at_once():
            tokenizer.train_from_iterator((piece.split("\n") for piece in sample), trainer)
    return tokenizer
