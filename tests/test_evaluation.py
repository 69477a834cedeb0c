import json
import math
import shutil

import pytest
import torch
from helpers import KINDS, random_model, random_tokens, sentences, write_corpus
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gcnn_lm
from gcnn_lm.inference.perplexity import perplexity, stream_log_probs


@pytest.mark.parametrize(
    "kind", ["plain", "dilated", "adaptive", "sentences", "token-memory", "lstm", "pool", "attention"]
)
@given(chunk=st.integers(1, 45))
def test_chunked_evaluation_equals_the_whole(kind, chunk):
    model, stream = random_model(**KINDS[kind]), random_tokens(41, vocabulary=14)
    whole = model.head.log_probs(model(stream[None, :-1])[0][0])[range(40), stream[1:]]
    assert_close(torch.cat([part.own for part in stream_log_probs(model, stream.numpy(), chunk=chunk)]), whole)


def test_an_overflow_or_no_tokens_has_no_perplexity():
    assert [perplexity(1e4, 2), perplexity(0, 0), perplexity(math.nan), perplexity(0, 3)] == [None, None, None, 1]


def test_figures_follow_from_one_sum(command, train, corpus):
    run, text = train({"data.tokenizer": "bpe", "data.vocab_size": 262}), (corpus / "test.txt").read_text()
    result = json.loads(command("evaluate", run, "--split", "test", "--json")[1])
    nats, words = result["nll"] * result["tokens"], len(text.split()) + 50
    assert words < result["tokens"] < len(text)
    assert result["word_perplexity"] == pytest.approx(math.exp(nats / words))
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text))
    assert result["perplexity"] == pytest.approx(gcnn_lm.load(run).perplexity(text), rel=1e-5)
    for options, tolerance in ((["--chunk", 7], 1e-5), (["--precision", "bf16"], 5e-3)):
        again = json.loads(command("evaluate", run, "--text", corpus / "test.txt", "--json", *options)[1])
        assert again["nll"] == pytest.approx(result["nll"], rel=tolerance)


def test_the_table_has_a_column_for_each_run_and_says_what_does_not_compare(command, train, run):
    other = train({"model.gate": "tanh", "data.tokenizer": "byte"}, "[bold]x")
    code, out, _ = command("evaluate", run, other)
    assert (code, out.splitlines()[0].split()) == (0, ["glu", "tanh"])
    assert "[bold]x" in out and "not comparable" in out
    glu, tanh = (table.splitlines() for table in out.split("Gradient norms and gates of ")[1:])
    assert "gate path" in glu[1] and "gate path" not in tanh[1] and [row.split()[0] for row in glu[3:5]] == ["0", "1"]
    assert "not comparable" not in command("evaluate", run, run)[1]


def test_the_corpus_is_checked_and_may_move(command, refused, train, tmp_path):
    text = write_corpus(tmp_path / "text", train=sentences(50), valid=sentences(9))
    run = train({"data.path": text})
    before = command("evaluate", run, "--json")[1]
    assert "no test split" in refused("evaluate", run, "--split", "test")
    shutil.move(text, moved := tmp_path / "moved")
    assert "--data.path" in refused("evaluate", run)
    assert command("evaluate", run, "--json", "--data.path", moved)[1] == before
    write_corpus(moved, valid=sentences(10))
    assert "hashes differ" in refused("evaluate", run, "--data.path", moved)
