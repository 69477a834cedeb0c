"""ONNX, SentencePiece and the evaluation harness, each through its real library."""

import json
import random
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import KINDS, flags, random_model, sentences
from hypothesis import given
from hypothesis import strategies as st

import gcnn_lm
from gcnn_lm.corpus.imported import import_codec
from gcnn_lm.inference.scoring import Line, LineScorer

onnxruntime, sentencepiece = pytest.importorskip("onnxruntime"), pytest.importorskip("sentencepiece")

EXPORTED = {
    "paper": KINDS["paper"] | {"cutoffs": [5, 12], "sentence_level": True},
    "no state": {"kernel": 1, "residual": "gated", "gate": "geglu"},
    "lstm": KINDS["lstm-sentences"],
    "pool": KINDS["pool"] | {"ngrams": [50, 31], "long_kernel": 5, "sentence_level": True},
    "long-tied": KINDS["long-tied"],
    "attention": KINDS["attention"],
}


@pytest.mark.parametrize("kind", EXPORTED)
def test_both_files_agree_with_the_model_at_other_sizes(run, tmp_path, kind):
    from gcnn_lm.inference.export import export

    trained = gcnn_lm.load(run)
    trained.model = model = random_model(**EXPORTED[kind]).float()
    export(trained, tmp_path)
    score, step = (onnxruntime.InferenceSession(tmp_path / name) for name in ("score.onnx", "step.onnx"))
    assert [(x.name, x.type) for x in score.get_inputs()] == [("x", "tensor(int64)"), ("x_lens", "tensor(int64)")]
    for lengths in ([0], [21], [5, 0, 1, 19, 7]):
        x = np.random.default_rng(0).integers(23, size=(len(lengths), max(lengths)))
        expected = LineScorer(model).log_probs(
            [Line([*ids[:n], 0]) for ids, n in zip(x.tolist(), lengths, strict=True)]
        )
        (nll,) = score.run(["nll"], {"x": x, "x_lens": np.array(lengths)})
        np.testing.assert_allclose(nll, [-values.sum() for values in expected], atol=1e-4)
    fills, inputs = json.loads(step.get_modelmeta().custom_metadata_map["initial_state"]), step.get_inputs()
    state = [
        np.full([5, *i.shape[1:]], v, "i8" if "int" in i.type else "f4") for i, v in zip(inputs[1:], fills, strict=True)
    ]
    with torch.no_grad():
        hidden, _ = model(torch.from_numpy(x))
        for time in range(x.shape[1]):
            log_probs, *state = step.run(None, {i.name: v for i, v in zip(inputs, [x[:, time], *state], strict=True)})
            np.testing.assert_allclose(log_probs, model.head.log_probs(hidden[:, time]), atol=1e-4)


def test_int8_is_smaller_and_reports_its_cost(train, command, corpus, tmp_path):
    run = train({"model.width": 128, "model.kind": "pool", "model.ngrams": [999], "model.depth": 1})
    assert command("export", run, "--out", tmp_path / "onnx")[0] == 0
    size = (tmp_path / "onnx" / "score.onnx").stat().st_size
    out = command("export", run, "--out", tmp_path / "onnx", "--int8")[1]
    full, rounded = map(float, re.search(r"61 lines, each alone: ([\d.]+) in fp32 and ([\d.]+) in int8", out).groups())
    scores = gcnn_lm.load(run).score((corpus / "valid.txt").read_text())
    assert full == pytest.approx(np.exp(-sum(s.logprob for s in scores) / sum(s.tokens for s in scores)), abs=0.006)
    assert rounded == pytest.approx(full, rel=0.03) and (tmp_path / "onnx" / "score.onnx").stat().st_size < 0.35 * size


def test_what_cannot_be_exported_is_named(train, refused, run, tmp_path, monkeypatch):
    assert "token_memory" in refused(
        "export", train({"model.token_memory": True, "model.memory_period": 4}), "--out", tmp_path
    )
    assert "would be lost" in refused("export", run, "--out", run / "model")
    monkeypatch.delattr("gcnn_lm.model.mixers.convolution.GatedConvolution.initial_state")
    assert "no initial_state" in refused("export", run, "--out", tmp_path)


@pytest.mark.parametrize(("package", "extra"), [("onnxscript", "onnx"), ("sentencepiece", "sentencepiece")])
def test_a_missing_extra_gives_its_install_line(refused, run, tmp_path, monkeypatch, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "gcnn_lm.inference.export", raising=False)
    arguments = (
        ["export", run, "--out", tmp_path] if extra == "onnx" else ["prepare", "--data.tokenizer", tmp_path / "a.model"]
    )
    assert f"pip install '.[{extra}]'" in refused(*arguments)


RECOGNISER = {"user_defined_symbols": ["<blk>", "<sos/eos>", "<noise>"], "unk_id": 3, "bos_id": -1, "eos_id": -1}
RAW = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
    "vocab_size": 350,
}
WORDS = "the theme other there naïve café 1984 hello, world. it's 中文 state union aaa".split()  # noqa: SIM905


@pytest.fixture(
    scope="module", params=[(t, o) for t in ("unigram", "bpe") for o in ({}, RECOGNISER, RAW)] + [("char", {})]
)
def spm(request, tmp_path_factory):
    (kind, options), rng, prefix = request.param, random.Random(0), tmp_path_factory.mktemp("spm") / "pieces"
    lines = iter([" ".join(rng.choices(WORDS, k=6)) for _ in range(300)] + sentences(99))
    options = {"vocab_size": 90, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=prefix, model_type=kind, **options)
    path = f"{prefix}.model"
    return SimpleNamespace(path=path, library=sentencepiece.SentencePieceProcessor(path), codec=import_codec(path))


@given(
    st.lists(
        st.sampled_from([*WORDS, " ", " ", "  ", "\t", "Z", "ﬁ", "\u00a0", "😀", "</s>", "<unk>", "<noise>"]),
        max_size=12,
    )
)
def test_a_sentencepiece_model_gives_the_librarys_ids(spm, parts):
    assert spm.codec.encode_lines(["".join(parts)]) == [spm.library.encode("".join(parts))]
    assert (spm.codec.size, spm.codec.unknown_id) == (len(spm.library), spm.library.unk_id())
    assert spm.codec.end_id == (1 if spm.library.eos_id() < 0 else spm.library.eos_id())


def test_a_sentencepiece_model_trains_scores_and_generates(spm, settings, command):
    assert command("train", *flags(settings | {"data.tokenizer": spm.path, "train.max_steps": 3}))[0] == 0
    model = gcnn_lm.load(settings["out"])
    (score,) = model.score("the other café", per_word=True)
    assert score.token_ids == [*spm.library.encode("the other café"), model.end_id] and len(score.words) == 3
    assert model.decode(score.token_ids) == "the other café\n" and "▁" not in model.generate(seed=0)


def test_the_harness_runs_each_type_of_request(run, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    from gcnn_lm.harness import GcnnLM

    rows = [
        {"start": f"the s{n}", "verb": f" v{n}", "good": f"the s{n} v{n}", "bad": f"the s{n} v{7 - n}"}
        for n in range(8)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)},
    }
    tasks = {
        "pairs": ("multiple_choice", "", 0, {"doc_to_choice": "{{[good, bad]}}"}),
        "last": ("loglikelihood", "{{start}}", "{{verb}}", {}),
        "rolling": ("loglikelihood_rolling", "", "{{good}}", {}),
        "written": ("generate_until", "{{start}}", "{{verb}}", {"generation_kwargs": {"until": [" very", " o"]}}),
    }
    for name, (kind, text, target, more) in tasks.items():
        task = {"task": name, "test_split": "train", "output_type": kind, "doc_to_text": text, "doc_to_target": target}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(source | task | more))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    found = lm_eval.simple_evaluate(GcnnLM(run), tasks=list(tasks), task_manager=manager, bootstrap_iters=0)["results"]
    model = gcnn_lm.load(run)
    verbs = [score.token_logprobs for score in model.score([row["good"] for row in rows], end_token=False)]
    assert found["pairs"]["acc,none"] == found["last"]["acc,none"] == found["written"]["exact_match,none"] == 1
    assert found["last"]["perplexity,none"] == pytest.approx(np.exp(-np.mean(verbs, 0)[2]), rel=1e-4)
    assert found["rolling"]["word_perplexity,none"] == pytest.approx(np.exp(-np.mean(verbs)), rel=1e-4)
    assert [greedy for _, greedy in model.continuations([("the s1", " v1"), ("the s1", " v2")])] == [True, False]
