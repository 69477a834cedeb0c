"""The continuous cache, against its formula written as a loop."""

import json
import math
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, random_model, random_tokens, write_corpus
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gcnn_lm
from gcnn_lm.inference.cache import Cache
from gcnn_lm.inference.perplexity import stream_log_probs


@given(size=st.sampled_from([1, 5, 300]), chunk=st.sampled_from([1, 7, 400]), length=st.sampled_from([2, 30, 290]))
@torch.no_grad()
def test_it_follows_its_formula_in_any_chunks(size, chunk, length):
    model, stream, expected = random_model(kind="pool"), random_tokens(length, vocabulary=6), []
    hidden = model(stream[None, :-1])[0][0]
    own = model.head.log_probs(hidden).exp()
    for t, target in enumerate(stream[1:]):
        first = max(0, t - size)
        weights = (7 * torch.cosine_similarity(hidden[t], hidden[first:t])).softmax(0)
        expected.append(
            0.7 * own[t, target] + 0.3 * weights[stream[first + 1 : t + 1] == target].sum() if t else own[0, target]
        )
    parts = stream_log_probs(model, stream.numpy(), chunk=max(chunk, length // 40), cache=Cache(size, 7, 0.3))
    assert_close(torch.cat([part.cached for part in parts]), torch.stack(expected).log())


def test_steps_scores_and_perplexity_agree_and_each_step_is_a_distribution(run):
    model, text = gcnn_lm.load(run, cache=6), "the s1 v1 o2\nthe s1 v1 very o2\n"
    state, stepped, ids = None, [], model.encode(text)
    for token, target in zip([model.end_id, *ids], ids, strict=False):
        log_probs, state = model.step([token], state)
        assert log_probs.exp().sum() == pytest.approx(1, abs=1e-5)
        stepped.append(log_probs[0, target].item())
    assert model.perplexity(text) == pytest.approx(math.exp(-np.mean(stepped)), rel=1e-5)
    first, second = text.splitlines()
    for options in ({"context": first}, {"context": [first, "o3"]}, {"context": first, "per_word": True}):
        assert model.score([second, "the"], **options)[0].token_logprobs == pytest.approx(stepped[5:], abs=1e-5)
    assert model.perplexity(text) != pytest.approx(gcnn_lm.load(run).perplexity(text), rel=1e-4)


def test_its_numbers_are_chosen_on_validation_and_its_figures_stand_apart(train, command, run, tmp_path):
    """Each stretch of this text keeps to three words, which only a cache can know."""
    rng = random.Random(0)
    bursts = [" ".join(rng.choices(rng.sample([f"w{n}" for n in range(200)], 3), k=150)) for _ in range(120)]
    bursty = train({"data.path": write_corpus(tmp_path / "text", train=bursts[:100], valid=bursts[100:])})
    plain, found = (json.loads(command("evaluate", bursty, "--json", *more)[1]) for more in ([], ["--cache", 2000]))
    cached = found.pop("cached")
    assert found == plain and cached["perplexity"] < 0.5 * plain["perplexity"]
    assert cached["perplexity"] == pytest.approx(math.exp(cached["nll"])) and cached["bits_per_byte"] > 0
    assert cached["share"] == 0.5 and cached["size"] == 2000
    assert "cached perplexity" in command("evaluate", bursty, run, "--cache", 50)[1]
    assert command("generate", bursty, "--cache", 50)[0] == 0


def test_a_model_without_chosen_numbers_takes_the_defaults(run, tmp_path, refused):
    assert gcnn_lm.load(ROOT / "tests" / "data" / "format-1" / "run", cache=9).cache == (9, 10, 0.1)
    folder = shutil.copytree(run / "model", tmp_path / "model")
    (folder / "cache.json").write_text('{"step": 1, "sharpness": 5, "share": 0.5}')  # of weights that were replaced
    assert gcnn_lm.load(folder, cache=9).cache == (9, 10, 0.1)
    assert all("cache must be" in refused("evaluate", run, "--cache", size) for size in (-1, 10**9))
