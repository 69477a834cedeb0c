"""Words, continuations, shared prefixes and documents."""

import csv
import itertools
import json
import math
import tracemalloc

import numpy as np
import pytest
from helpers import KINDS, TINY, random_model, sentences, write_corpus
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import gcnn_lm
from gcnn_lm.inference import prefix_tree
from gcnn_lm.inference.perplexity import state_after
from gcnn_lm.inference.scoring import Line, LineScorer


@pytest.fixture(scope="module")
def pieces(corpus, tmp_path_factory):
    """A model whose tokens begin with their space, and cut most words in several."""
    changes = {
        "data.path": corpus,
        "data.tokenizer": "bpe",
        "data.vocab_size": 266,
        "out": tmp_path_factory.mktemp("bpe"),
    }
    return gcnn_lm.load(gcnn_lm.train(TINY, changes)["out"])


def test_word_probabilities_equal_an_enumeration_and_sum_to_one(train, tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "▁": 2, "▁a": 3, "▁b": 4}, [("▁", "a"), ("▁", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tiny.json"))
    text = write_corpus(tmp_path / "text", train=["a ab b", "ab a ba a", "b ba"] * 99, valid=["a b"])
    model = gcnn_lm.load(train({"data.path": text, "data.tokenizer": tmp_path / "tiny.json", "train.max_steps": 80}))

    def probability(ids):
        state, total = None, 0
        for token, target in zip([model.end_id, *ids], ids, strict=False):
            log_probs, state = model.step([token], state)
            total += log_probs[0, target].item()
        return math.exp(total)

    def with_whole_words(text):  # every sequence of one more token in which the last word has not grown
        ids = model.encode(text)
        return sum(
            probability([*ids, t])
            for t in range(6)
            if model.decode([*ids, t]).split()[: len(text.split())] == text.split()
        )

    words = model.score("ab a ba", per_word=True)[0].words
    chances = [1, *map(with_whole_words, ["ab", "ab a", "ab a ba"])]
    assert [2**-word.surprisal for word in words] == pytest.approx(
        [b / a for a, b in itertools.pairwise(chances)], rel=1e-4
    )
    every = ["".join(letters) for size in range(1, 8) for letters in itertools.product("ab", repeat=size)]
    total = sum(2 ** -score.words[1].surprisal for score in model.score([f"a {word}" for word in every], per_word=True))
    no_word = sum(probability([3, token]) for token in (2, model.end_id)) / with_whole_words("a")
    assert total + no_word == pytest.approx(1, abs=1e-3)


@given(line=st.text("the s1 v\té中", max_size=25))
def test_words_have_their_places_and_leave_the_score_alone(pieces, line):
    for end_token in (True, False):
        (score,), (plain,) = (pieces.score([line], per_word=on, end_token=end_token) for on in (True, False))
        assert [word.word for word in score.words] == [line[w.start : w.end] for w in score.words] == line.split()
        assert score.token_logprobs == pytest.approx(plain.token_logprobs, abs=1e-4)
        assert all(word.surprisal > -1e-4 for word in score.words)


def test_whole_word_tokens_need_no_correction(run):
    (score,) = gcnn_lm.load(run).score("<s> the  s1 nonsense </s>", per_word=True)
    assert [word[:3] for word in score.words] == [("the", 4, 7), ("s1", 9, 11), ("nonsense", 12, 20)]
    assert [word.surprisal for word in score.words] == pytest.approx(
        [-v / math.log(2) for v in score.token_logprobs[:3]], abs=1e-5
    )


@pytest.mark.parametrize(("prefix", "rest"), [("the s1", " v1 o2"), ("the s1 ", "v1 o2"), ("", "the")])
def test_a_prefix_obeys_the_chain_rule(pieces, run, prefix, rest):
    for model in (pieces, gcnn_lm.load(run)):
        (whole,), (start,) = (
            model.score([prefix + rest], per_word=True),
            model.score([prefix.rstrip()], end_token=False),
        )
        (continuation,) = model.score([rest], prefix=prefix, per_word=True)
        assert start.logprob + continuation.logprob == pytest.approx(whole.logprob, abs=1e-4)
        expected = [word.surprisal for word in whole.words[len(prefix.split()) :]]
        assert [word.surprisal for word in continuation.words] == pytest.approx(expected, abs=1e-4)


def test_a_prefix_that_runs_into_its_line(pieces, run, caplog):
    words = gcnn_lm.load(run)
    assert words.score("v1", prefix="the s1") == words.score(" v1", prefix="the s1") and not caplog.text
    assert pieces.decode(pieces.score("ry", prefix="the ve", end_token=False)[0].token_ids).endswith("ry")
    assert "run together as 'very'" in caplog.text


def test_each_line_can_have_its_own_prefix_and_context(pieces):
    lines, prefixes, contexts = [" v1", "the", " o2"], ["the s1", "", "o3\nthe"], ["the s2\no1", "", "very"]
    alone = [
        pieces.score([a], prefix=b, context=c)[0].logprob for a, b, c in zip(lines, prefixes, contexts, strict=True)
    ]
    assert [s.logprob for s in pieces.score(lines, prefix=prefixes, context=contexts)] == pytest.approx(alone, abs=1e-4)
    with pytest.raises(gcnn_lm.UserError, match="2 for 3"):
        pieces.score(lines, prefix=prefixes[:2])


@pytest.mark.parametrize("kind", ["plain", "long-memory", "adaptive", "lstm-sentences", "pool", "attention", "ngrams"])
@given(
    rows=st.lists(
        st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(0, 2)), min_size=1, max_size=12
    ),
    stride=st.sampled_from([1, 2, 3, 16]),
    context=st.integers(0, 3),
)
def test_a_tree_of_prefixes_gives_each_line_its_own_score(kind, rows, stride, context):
    model, lines = random_model(**KINDS[kind]), [Line(ids, min(given, len(ids) - 1)) for ids, given in sorted(rows)]
    scorer = LineScorer(model, state_after(model, np.arange(context)))
    for found, line in zip(prefix_tree._Tree(lines, 0).log_probs(scorer, stride), lines, strict=True):
        np.testing.assert_allclose(found, scorer.log_probs([line])[0], atol=1e-5)


def test_hypotheses_that_begin_alike_are_read_once(run):
    model, tokens = gcnn_lm.load(run), []
    lines = [f"{'the s1 v1 very ' * 5}s{a} o{b}" for a in range(8) for b in range(12)]
    alone = [model.score([line])[0].logprob for line in lines]
    model.model.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))
    assert [score.logprob for score in model.score(lines)] == pytest.approx(alone, abs=1e-4)
    assert sum(tokens) < 23 * len(lines) / 2


DOCUMENTS = ["the s1 v1 o2\nthe s2", "", "\n".join(sentences(900)), "nonsense"]


@pytest.mark.parametrize("cache", [None, 40])
def test_each_document_has_the_figures_that_evaluate_gives_it(command, run, tmp_path, cache):
    folder, table = (
        write_corpus(tmp_path / "texts", **{f"{n}": [d] for n, d in enumerate(DOCUMENTS)}),
        tmp_path / "a.jsonl",
    )
    table.write_text("".join(json.dumps({"ID": n, "text": d}) + "\n" for n, d in enumerate(DOCUMENTS)))
    more = ["--cache", cache] if cache else []
    files, rows = (
        [*map(json.loads, command("score", run, path, "--documents", *more)[1].splitlines())]
        for path in (folder, table)
    )
    assert [(row["row"], row["id"], row["unknown"]) for row in rows] == [(1, 0, 0), (2, 1, 0), (3, 2, 0), (4, 3, 1)]
    for number in (0, 2, 3):
        expected = json.loads(command("evaluate", run, "--text", folder / f"{number}.txt", "--json", *more)[1])
        for name, found in itertools.product(("tokens", "perplexity", "bits_per_byte"), (files, rows)):
            assert found[number][name] == pytest.approx(expected.get("cached", expected)[name], rel=1e-5)
    assert files[3]["file"] == str(folder / "3.txt")


def test_documents_stream(run):
    model = gcnn_lm.load(run)
    assert next(model.score_documents(itertools.repeat("the s1"))).tokens == 3

    def peak(chunks):
        tracemalloc.start()
        (score,) = model.score_documents([itertools.repeat("the s1 v1 " * 2000, chunks)])
        assert score.tokens == 6000 * chunks
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(20)[0] < 1.5 * peak(4)[0]


def test_the_table_is_tidy_and_holds_no_formula(command, run, tmp_path):
    (text := tmp_path / "lines.txt").write_text('a the "s1\nb\nc =1+1\n')

    def table(*options):
        return list(
            csv.DictReader(command("score", run, text, "--format", "tsv", *options)[1].splitlines(), delimiter="\t")
        )

    rows, objects = table("--per_word", "--ids"), command("score", run, text, "--per_word", "--ids")[1].splitlines()
    assert [[*row.values()][:4] for row in rows] == [
        ["1", "a", "1", "the"],
        ["1", "a", "2", '"s1'],
        ["3", "c", "1", "'=1+1"],
    ]
    assert [float(row["surprisal"]) for row in rows] == [
        w["surprisal"] for o in objects for w in json.loads(o)["words"]
    ]
    assert [row["tokens"] for row in table()] == ["4", "2", "3"] and len(table("--per_token")) == 9
    assert [row["tokens"] for row in table("--documents")] == ["9"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--documents", "--per_word"], "--per_word is for lines"),
        (["--id_column", "id"], "needs --documents"),
        (["--documents", "--id_column", "url"], "no column 'url'"),
        (["--per_word", "--per_token", "--format", "tsv"], "Drop --per_word or --per_token"),
    ],
)
def test_options_that_conflict_are_refused(refused, run, tmp_path, options, message):
    (tmp_path / "a.csv").write_text("id,text\n1,the\n")
    assert message in refused("score", run, tmp_path / "a.csv", *options)
