import json
import math
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    KINDS,
    ROOT,
    assert_identical,
    best_weights,
    finish,
    flags,
    last_weights,
    metrics,
    random_model,
    sentences,
    start,
    summary,
    write_corpus,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gcnn_lm
from gcnn_lm.config import DataConfig, OptimConfig
from gcnn_lm.config.layers import load_config
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.inference.perplexity import total_nats
from gcnn_lm.model.kernels import winograd
from gcnn_lm.model.kernels.norm import RmsNorm
from gcnn_lm.processes import usable_cores
from gcnn_lm.training.batches import Windows
from gcnn_lm.training.optimiser import make_optimiser
from gcnn_lm.training.validation import HeldOutPieces, MeanLoss

NO_DROPOUT = {"model.dropout": 0, "model.embedding_dropout": 0}


def test_the_scripts_train_and_evaluate(settings):
    code, out, err = finish(start(ROOT / "train.py", *flags(settings), command=[sys.executable]))
    assert code == 0 and "validation perplexity" in out, err
    assert all(
        word in err
        for word in ("fp32", "training tokens", "vocabulary", "parameters", "30 steps", "epochs", "run folder", "cache")
    )
    assert "\r" not in err and "Warning" not in err
    code, out, _ = finish(start(ROOT / "evaluate.py", settings["out"], "--json", command=[sys.executable]))
    assert json.loads(out)["perplexity"] == pytest.approx(summary(settings["out"])["valid_perplexity"], rel=1e-5)
    assert [row["step"] for row in metrics(settings["out"])] == [3, 5, 10, 15, 20, 25, 30]


def test_it_learns_down_to_the_entropy_of_the_source_and_no_further(run):
    best_possible = (8 * 3 * 12) ** (1 / 6)  # choices in a line, over its mean number of tokens
    assert 0.97 * best_possible < summary(run)["valid_perplexity"] < 1.1 * best_possible


def test_nothing_is_learnt_from_uniform_noise(train, tmp_path):
    rng = random.Random(0)
    splits = {name: [" ".join(rng.choices("abcdefghij", k=n))] for name, n in (("train", 120_000), ("valid", 4000))}
    wide = {"model.width": 64, "train.window": 64, "train.max_steps": 150}  # large enough for the Winograd path
    run = train({"data.path": write_corpus(tmp_path / "noise", **splits)} | wide)
    assert min(row["perplexity"] for row in metrics(run)) > 9.9
    assert 9.95 < summary(run)["valid_perplexity"] < 10.3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_kind_trains(train, kind, precision):
    run = train({f"model.{name}": value for name, value in KINDS[kind].items()} | {"train.precision": precision})
    assert metrics(run)[-1]["loss"] < 0.9 * metrics(run)[0]["loss"]
    assert all(w.dtype == torch.float32 for w in best_weights(run).values() if w.is_floating_point())


def test_steps_equal_a_plain_torch_loop(settings, train):
    changes = NO_DROPOUT | {"train.max_steps": 10, "optim.weight_decay": 0, "optim.clip": 0.5, "log.every": 1}
    changes |= {"optim.embedding_lr_scale": 1, "optim.decay_share": 0.5}
    config = load_config(settings, changes)
    corpus = prepare(config.data)
    model = gcnn_lm.LanguageModelModule(config, corpus.codec).model
    windows = Windows(corpus.split("train").stream, 16, seed=0)
    optimiser, expected = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0), []
    for step, factor in enumerate([1 / 3, 2 / 3, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]):
        batch = torch.from_numpy(windows.batch(step, 8))
        loss = F.cross_entropy(F.linear(model(batch[:, :-1])[0], model.head.weight, model.head.bias).mT, batch[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        optimiser.param_groups[0]["lr"] = 0.01 * factor
        optimiser.step()
        expected.append(
            {"loss": loss.item(), "grad_norm": norm, "clipped_share": float(norm > 0.5), "lr": 0.01 * factor}
        )
    run = train(changes)
    assert_close(last_weights(run), model.state_dict(), rtol=0, atol=1e-4)
    assert {row["clipped_share"] for row in expected} == {0, 1}
    for row, wanted in zip(metrics(run), expected, strict=True):
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)


def test_logging_and_validation_do_not_disturb_training(train):
    often = {"log.every": 1, "log.diagnostics_every": 2, "train.valid_every": 3, "train.checkpoint_seconds": 0}
    assert_identical(last_weights(train(often, "often")), last_weights(train()))
    assert not torch.equal(*(last_weights(train({"seed": n}, f"seed{n}"))["head.weight"] for n in (1, 2)))


def test_a_sampled_softmax_learns_as_well(train, run):
    sampled = train({"train.softmax_samples": 4, "train.max_steps": 120, "train.batch_size": 8, "train.window": 16})
    assert metrics(sampled)[0]["loss"] != metrics(run)[0]["loss"]
    assert summary(sampled)["valid_perplexity"] == pytest.approx(summary(run)["valid_perplexity"], rel=0.03)


def test_the_best_model_is_kept_and_judged_on_the_whole_split(train, tmp_path, command):
    folder = write_corpus(tmp_path / "text", train=["a b c d"] * 50, valid=["d c b a"] * 9)
    run = train({"data.path": folder, "train.valid_every": 5, "train.valid_tokens": 7})
    assert min(metrics(run), key=lambda row: row.get("valid_loss", math.inf))["step"] == 5
    result = json.loads(command("evaluate", run, "--json")[1])
    assert (result["step"], result["tokens"], metrics(run)[-1]["valid_tokens"]) == (5, 45, 7)
    assert result["nll"] == pytest.approx(summary(run)["valid_loss"])


def test_the_last_line_names_the_step_that_is_kept(command, settings, tmp_path):
    folder = write_corpus(tmp_path / "text", train=["a b c d"] * 50, valid=["d c b a"] * 9)
    out = command("train", *flags(settings | {"data.path": folder, "train.valid_every": 5}))[1]
    assert f"{summary(settings['out'])['valid_perplexity']:.2f} for the model of step 5," in out


def test_the_validation_sample_stands_for_the_whole_split(train, tmp_path):
    valid = ["the o1 s2 very v5"] * 150 + sentences(1500, seed=5)  # it opens with pages that are unlike the rest
    text = write_corpus(tmp_path / "text", train=sentences(600), valid=valid)
    run = train({"data.path": text, "train.valid_tokens": 800})
    assert metrics(run)[-1]["valid_tokens"] == 800
    assert metrics(run)[-1]["valid_loss"] == pytest.approx(summary(run)["valid_loss"], rel=0.05)


@pytest.mark.parametrize("kind", ["plain", "long", "sentences", "token-memory", "lstm"])
@given(most=st.sampled_from([None, 1, 70, 200]), ranks=st.integers(2, 5))
def test_ranks_share_validation_without_changing_it(corpus, kind, most, ranks):
    prepared, model = (
        prepare(DataConfig(path=str(corpus), tokenizer="word", vocab_size=23)),
        random_model(**KINDS[kind]),
    )

    def totals(*place):
        loss = MeanLoss()
        for piece in HeldOutPieces(prepared, "valid", most, place):
            loss.add(model, piece)
        return np.array([loss.nats, loss.tokens])

    stream = prepared.split("valid").stream
    assert sum(totals(rank, ranks) for rank in range(ranks)) == pytest.approx(totals(0, 1))
    assert totals(0, 1)[1] == (most or len(stream) - 1)
    assert most or totals(0, 1)[0] == pytest.approx(total_nats(model, stream))


def test_the_optimisers_groups():
    model = random_model(weight_norm=True, long_kernel=4, embedding_width=6)
    groups = make_optimiser(model, OptimConfig(lr=1, embedding_lr_scale=3, weight_decay=0.25)).param_groups
    found = {
        name: (g["lr"], g["weight_decay"])
        for name, p in model.named_parameters()
        for g in groups
        if any(p is q for q in g["params"])
    }
    assert len(found) == sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    convolution = "blocks.0.layers.0.convolution."
    expected = {
        "head.weight": (3, 0.5),
        "head.bias": (3, 0),
        "output_norm.weight": (3, 0),
        f"{convolution}parametrizations.weight.original1": (1, 0.25),
        f"{convolution}parametrizations.weight.original0": (1, 0),
        f"{convolution}bias": (1, 0),
        "to_head.weight": (1, 0.25),
        "long.gain": (1, 0),
    }
    assert {name: found[name] for name in expected} == expected


def test_splits_shorter_than_a_window_work(train, tmp_path):
    run = train({"data.path": write_corpus(tmp_path / "text", train=["a a"], valid=["a"])})
    assert (summary(run)["status"], summary(run)["valid_tokens"]) == ("finished", 2)


def test_epoch_and_time_budgets(train, corpus):
    tokens = len((corpus / "train.txt").read_text().split()) + 601
    assert summary(train({"train.max_epochs": 0.5}))["steps"] == math.ceil(tokens / 2 / 128)
    timed = train({"train.max_seconds": 0.5}, "timed")
    assert summary(timed)["train_seconds"] >= 0.5
    assert all(row["seconds"] < 0.5 for row in metrics(timed)[:-1])


@given(tokens=st.integers(1, 200), window=st.integers(1, 20), seed=st.integers(0, 5))
def test_an_epoch_covers_the_stream_and_a_batch_depends_only_on_its_step(tokens, window, seed):
    stream = np.arange(tokens + 1) % tokens
    windows = Windows(stream, window, seed)
    epoch = windows.batch(1, windows.per_epoch)
    assert set(epoch[:, 1:].flat) == set(range(tokens)) and epoch[:, 1:].size < tokens + window
    assert (epoch[:, 1:] == (epoch[:, :-1] + 1) % tokens).all()
    assert (windows.batch(3, 7) == Windows(stream, window, seed).batch(0, 28)[21:]).all()


def test_the_fast_convolution_and_norm_give_the_plain_learning_curve(train, monkeypatch):
    wide = {"model.width": 64, "train.window": 64, "model.dilations": [1, 2], "train.max_steps": 60, "optim.lr": 0.003}
    fast = train(wide, "fast")
    monkeypatch.setattr(winograd, "pays", lambda *_: False)
    monkeypatch.setattr(RmsNorm, "forward", torch.nn.RMSNorm.forward)
    curves = [[row["loss"] for row in metrics(run)] for run in (fast, train(wide))]
    assert curves[0] != curves[1] and curves[0] == pytest.approx(curves[1], rel=1e-4)


def test_a_compiled_run_equals_an_eager_one(train):
    changes = NO_DROPOUT | {"model.cutoffs": [6, 20], "model.depth": 1, "model.long_kernel": 8, "train.max_steps": 5}
    compiled, eager = train(changes | {"train.compile": True}, "compiled"), train(changes)
    assert_close(best_weights(compiled), best_weights(eager), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.path": "./nowhere"}, "nowhere does not exist"),
        ({"data.path": "someone/nothing"}, "Hub did not give it"),
        ({"data.path": None}, "Pass --data.path"),
        ({"data.tokenizer": "wrod"}, "is not word, bpe, byte"),
        ({"train.micro_batch_size": 3}, "does not divide"),
        ({"train.devices": 3}, "does not divide"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(refused, settings, changes, message):
    assert message in refused("train", *flags(settings | changes))
    assert not settings["out"].exists()


def test_an_empty_corpus_is_refused(refused, settings, tmp_path):
    assert "empty" in refused("train", *flags(settings | {"data.path": write_corpus(tmp_path / "t", a=["", " "])}))


def test_cuda_is_refused_without_a_gpu(refused, settings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU" in refused("train", *flags(settings | {"train.devices": "cuda"}))


@pytest.mark.parametrize("wide", [{"model.kernel": 5}, {"model.kind": "lstm", "model.long_kernel": 9}])
def test_a_wide_receptive_field_draws_a_warning(command, settings, wide):
    assert "receptive field (9)" in command("train", *flags(settings | wide))[2]


def test_a_prepared_folder_trains_without_its_text(command, refused, corpus, train, tmp_path, monkeypatch):
    arguments = ["prepare", "--data.path", corpus, "--out", tmp_path / "ready"]
    assert command(*arguments, "--data.tokenizer", "word")[:2] == (0, f"{tmp_path / 'ready'}\n")
    assert "would be lost" in refused(*arguments, "--data.tokenizer", "byte")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert_identical(best_weights(train({"data.path": tmp_path / "ready"}, "a")), best_weights(train()))


def test_the_default_folder_follows_from_the_settings(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = [{}, {"log.every": 7, "train.max_steps": 35}, {"model.gate": "gtu"}]
    first, extended, other = (gcnn_lm.train(settings, {"out": None}, change)["out"] for change in changes)
    assert first == extended != other and "gtu" in other


@pytest.mark.parametrize(("quota", "limited"), [("50000 100000", True), ("max 100000", False)])
def test_threads_heed_a_cpu_quota(tmp_path, quota, limited):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(tmp_path) == (1 if limited else unlimited)
