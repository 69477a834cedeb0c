import json
import random

import numpy as np
import pytest
from helpers import finish, sentences, start, wait_until, write_corpus
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from gcnn_lm import UserError
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.corpus.prepare import prepare


def prepared(path, tokenizer="word", **settings):
    return prepare(DataConfig(path=str(path), tokenizer=str(tokenizer), **settings))


def decoded(corpus, split):
    return corpus.codec.decode(np.array(corpus.split(split).stream[1:]))


def test_counts_and_vocabulary_come_from_the_rules(tmp_path):
    corpus = prepared(write_corpus(tmp_path, train=["a, b <eos>", "", "b <unk>"], valid=["b  é", " "]))
    assert corpus.codec.tokenizer.get_vocab() == {"\n": 0, "<unk>": 1, "b": 2, "<eos>": 3, "a,": 4}
    assert corpus.split("train").stream.tolist() == [0, 4, 2, 3, 0, 0, 2, 1, 0]
    valid = corpus.split("valid")
    assert (valid.tokens, valid.words, valid.bytes, valid.unknown) == (4, 4, 8, 1)
    assert corpus.counts.tolist() == [3, 1, 2, 1, 1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [({}, "a b"), ({"min_count": 1}, "a b c"), ({"min_count": 3}, "a"), ({"vocab_size": 3}, "a")],
)
def test_rare_words_become_unknown(tmp_path, settings, words):
    corpus = prepared(write_corpus(tmp_path, train=["a a a b b c"], valid=["z z z z"]), **settings)
    assert corpus.codec.decode(np.arange(2, corpus.codec.size)) == words


def test_a_fixed_lexicon(tmp_path):
    (lexicon := tmp_path / "words").write_text("\ufeffz 10\r\n\r\na 5\r\nz\r\n")
    corpus = prepared(write_corpus(tmp_path, train=["a b"], valid=["z"]), vocab=str(lexicon))
    assert (corpus.codec.size, decoded(corpus, "train"), decoded(corpus, "valid")) == (4, "a <unk>\n", "z\n")


def test_ids_do_not_wrap_at_16_bits(tmp_path):
    line = " ".join(f"w{number}" for number in range(70_000))
    corpus = prepared(write_corpus(tmp_path, train=[line], valid=["w9999"]), min_count=1)
    assert (corpus.codec.size, decoded(corpus, "train")) == (70_002, line + "\n")


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    lines = [*sentences(200), *["नमस्ते दुनिया"] * 20]
    return prepared(write_corpus(tmp_path_factory.mktemp("bpe"), train=lines, valid=["x"]), "bpe").codec


@given(text=st.text() | st.sampled_from(["नमस्ते", "你好，世界", "👩‍👩‍👧 🙂", "<eos> <|endoftext|> \\n", "  a\t\r b "]))  # noqa: RUF001
def test_bpe_round_trips_and_only_line_ends_give_the_end_token(bpe, text):
    ids = bpe.encode(text)
    assert bpe.decode(ids) == text
    assert (ids == bpe.end_id).sum() == text.count("\n")
    assert "".join(bpe.decode_stream(ids.tolist())).rstrip("\ufffd") == text.rstrip("\ufffd")


def test_bpe_keeps_marks_with_their_letters(bpe):
    assert len(bpe.encode("नमस्ते दुनिया")) == 2


@pytest.mark.parametrize("tokenizer", ["word", "bpe", "byte"])
def test_a_line_longer_than_any_buffer_gets_the_tokens_of_one_call(tmp_path, tokenizer):
    rng = random.Random(0)
    line = "".join(rng.choice(["it's ", "naïve  ", "12,5 ", "end.   ", "a\t "]) for _ in range(200_000))
    corpus = prepared(write_corpus(tmp_path, train=[line], valid=["x"]), tokenizer)
    assert corpus.split("train").stream.tolist() == [0, *corpus.codec.tokenizer.encode(line).ids, 0]
    assert corpus.split("train").words == len(line.split()) + 1


def test_preparation_is_deterministic_and_keyed_by_content(tmp_path):
    folder = write_corpus(tmp_path / "text", book=sentences(400))
    first, second = (prepared(folder, "bpe", cache=str(tmp_path / name)) for name in "ab")
    assert first.hashes == second.hashes
    moved = folder.rename(tmp_path / "moved")
    assert prepared(moved, "bpe", cache=str(tmp_path / "a")).folder == first.folder
    write_corpus(moved, book=sentences(400, seed=1))
    assert prepared(moved, "bpe", cache=str(tmp_path / "a")).hashes != first.hashes


def test_whole_documents_are_held_out_from_all_over(tmp_path):
    write_corpus(tmp_path, **{f"d{n:03}": [f"{n:03} line {i}" for i in range(5)] for n in range(400)})
    corpus = prepared(tmp_path, "byte")
    owners = {
        name: [int(line[:3]) for line in decoded(corpus, name).splitlines()] for name in ("train", "valid", "test")
    }
    assert sorted(n for lines in owners.values() for n in set(lines)) == list(range(400))
    assert sum(map(len, owners.values())) == 2000
    assert all(len(owners[name]) == 100 and max(owners[name]) - min(owners[name]) > 300 for name in ("valid", "test"))


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("count", [12, 300, 20_000])
def test_one_file_is_split_into_blocks_that_lose_no_word(tmp_path, separator, count):
    words = [f"é{number}" for number in range(count)]
    corpus = prepared(write_corpus(tmp_path, book=[separator.join(words)]) / "book.txt", "byte")
    parts = [decoded(corpus, name).split() for name in ("train", "valid", "test")]
    assert sorted(word for part in parts for word in part) == sorted(words)
    assert all(parts) and len(parts[0]) > 0.6 * count


def test_missing_validation_comes_from_train(tmp_path):
    corpus = prepared(write_corpus(tmp_path, train=sentences(100), test=["only here"]), "byte")
    assert decoded(corpus, "test") == "only here\n"
    assert sorted((decoded(corpus, "train") + decoded(corpus, "valid")).splitlines()) == sorted(sentences(100))


@pytest.fixture
def foreign(tmp_path):
    def save(special):
        tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "[CLS]": 1, "a": 2, "b": 3, "</s>": 4}, "[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(special)
        tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 1)])
        tokenizer.enable_truncation(2)
        tokenizer.enable_padding(length=9)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return tmp_path / "tokenizer.json"

    return save


@pytest.mark.parametrize(("special", "stream"), [(["</s>"], [4, 2, 3, 0, 2, 4]), ([], [5, 2, 3, 4, 2, 5])])
def test_an_imported_tokenizer_adds_and_drops_nothing(tmp_path, foreign, special, stream):
    corpus = prepared(write_corpus(tmp_path / "text", train=["a b </s> a"], valid=["a"]), foreign(special))
    assert corpus.split("train").stream.tolist() == stream


def test_token_ids_are_accepted(tmp_path, foreign):
    def write(rows):
        for split in ("train", "valid"):
            (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps({"input_ids": r}) + "\n" for r in rows))

    write([[2, 3], [], [3, 4]])
    valid = prepared(tmp_path, foreign(["</s>"])).split("valid")
    assert (valid.stream.tolist(), valid.words) == ([4, 2, 3, 4, 3, 4], 5)
    with pytest.raises(UserError, match=r"--data\.tokenizer FILE"):
        prepared(tmp_path)
    write([[2, 99]])
    with pytest.raises(UserError, match="outside 0 to 4"):
        prepared(tmp_path, foreign(["</s>"]))


def test_the_cache_survives_a_kill_and_two_jobs_at_once(tmp_path):
    folder, cache = write_corpus(tmp_path / "text", book=sentences(100_000)), tmp_path / "cache"
    arguments = ["prepare", "--data.path", folder, "--data.cache", cache]
    victim = start(*arguments)
    wait_until(lambda: any(cache.glob(".*.partial/tokenizer.json")), victim)
    victim.kill()
    finish(victim)
    (code, out, err), (other_code, other_out, other_err) = map(finish, [start(*arguments), start(*arguments)])
    assert (code, other_code, out) == (0, 0, other_out)
    assert (err + other_err).count("preparing the corpus") == 1
    assert prepared(out.strip()).hashes == prepared(folder, "bpe").hashes


@pytest.mark.parametrize(
    ("documents", "lines", "unit"),
    [(1, 100, "blocks"), (1, 3000, "blocks"), (11, 300, "blocks"), (51, 200, "blocks"), (600, 5, "documents")],
)
def test_an_automatic_split_is_a_twentieth_from_all_over(tmp_path, documents, lines, unit):
    write_corpus(tmp_path, **{f"d{n:03}": [f"{n * lines + i:05} line" for i in range(lines)] for n in range(documents)})
    corpus, total = prepared(tmp_path, "byte"), documents * lines
    for name in ("valid", "test"):
        numbers = [int(line[:5]) for line in decoded(corpus, name).splitlines()]
        assert 0.045 * total <= len(numbers) <= 0.05 * total
        assert 1 + np.count_nonzero(np.diff(numbers) > 1) >= min(20, len(numbers))
        assert corpus.manifest["reading"]["held_out"][name]["unit"] == unit


def test_many_short_notes_do_not_stand_for_a_few_books(tmp_path):
    write_corpus(tmp_path, **{f"note{n}": ["a note"] * 5 for n in range(400)}, book=["of the book"] * 6000)
    lines = decoded(prepared(tmp_path, "byte"), "valid").splitlines()
    assert lines.count("of the book") > len(lines) / 2


def test_the_column_and_the_split_are_printed_from_a_warm_cache_too(command, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"n": 1, "body": line}) + "\n" for line in sentences(99)))
    for _ in range(2):
        err = command("prepare", "--data.path", tmp_path)[2]
        assert "rows read from the column 'body': 99" in err and "held out, as blocks" in err


@pytest.mark.parametrize("added", [[], [{"id": 300, "content": "</s>"}], [{"id": 256, "content": "<pad>"}]])
def test_a_gap_in_the_ids_costs_no_token_its_own(tmp_path, added):
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary | {"e": 256}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    spec = json.loads(tokenizer.to_str()) | {"added_tokens": [token | flags for token in added]}
    (tmp_path / "gap.json").write_text(json.dumps(spec))
    corpus = prepared(write_corpus(tmp_path / "text", train=["the text"], valid=["e"]), tmp_path / "gap.json")
    assert decoded(corpus, "train") == "the text\n" and corpus.codec.encode("e") == 256 != corpus.codec.end_id


def with_byte_fallback():
    pieces = ["<unk>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "pieces", "text"),
    [
        (with_byte_fallback(), "▁a b ▁a ▁ <0xC3> <0xA9> b", "ab a éb"),
        (Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2})), "a ##b a", "ab a"),
    ],
)
def test_a_tokenizer_without_a_decoder_gives_plain_text(tokenizer, pieces, text):
    codec, ids = Codec(tokenizer), [tokenizer.token_to_id(piece) for piece in pieces.split()]
    assert codec.decode(np.array(ids)) == "".join(codec.decode_stream(ids)) == text


@given(ids=st.lists(st.integers(1, 259), max_size=40))
def test_any_bytes_can_be_streamed(ids):
    codec = Codec(with_byte_fallback())
    text = "".join(codec.decode_stream([*ids, 2, 3]))
    assert text.endswith("ab") and text.count("b") >= ids.count(3) + 1


def test_a_damaged_token_file_is_refused(tmp_path):
    corpus = prepared(write_corpus(tmp_path / "text", train=sentences(50), valid=["a"]), cache=str(tmp_path / "cache"))
    (corpus.folder / "train.bin").write_bytes(bytes((corpus.folder / "train.bin").stat().st_size))
    with pytest.raises(UserError, match=r"train\.bin is damaged"):
        corpus.split("train")
