"""Runs that earlier versions wrote must open whole."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, assert_identical, best_weights, metrics, summary

import gcnn_lm


@pytest.mark.parametrize(("name", "logprob", "nll"), [("format-1", -11.9759, 2.3078), ("format-2", -13.6485, 2.6559)])
def test_a_stored_run_scores_evaluates_and_extends(command, tmp_path, monkeypatch, name, logprob, nll):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "data" / name, tmp_path / "copy"))
    assert gcnn_lm.load("run").score("the s1 v1 o2")[0].logprob == pytest.approx(logprob, abs=1e-3)
    assert json.loads(command("evaluate", "run", "--json")[1])["nll"] == pytest.approx(nll, abs=1e-3)
    before = metrics("run")
    assert gcnn_lm.train("run/config.yaml", {"train.max_steps": 15})["best_step"] == 15
    assert metrics("run")[:-1] == before


@pytest.fixture
def automatic_split(tmp_path, monkeypatch):
    """A run under its default name and a sweep, whose splits were made by the first rules. The figures that the tests
    expect are those that the version which made them gave."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "data" / "automatic-split", tmp_path / "copy"))
    return next(Path("runs").iterdir())


def test_a_run_on_an_automatic_split_keeps_its_figures_and_is_found_and_extended(command, automatic_split):
    def figures():
        results = (command("evaluate", automatic_split, "--split", name, "--json")[1] for name in ("valid", "test"))
        return [json.loads(result)["perplexity"] for result in results]

    assert figures() == pytest.approx([13.29907, 15.33776], abs=1e-4)
    assert "already finished" in command("train", "--config", "settings.yaml")[2]
    found = gcnn_lm.train("settings.yaml", {"train.max_steps": 15})
    assert (Path(found["out"]), found["valid_perplexity"]) == (automatic_split, pytest.approx(12.10, abs=0.005))
    assert found["reading"]["rules"]["blocks"] == 8 and figures()[0] == pytest.approx(found["valid_perplexity"])
    assert Path(gcnn_lm.train("settings.yaml", {"train.max_steps": 20})["out"]) == automatic_split
    assert gcnn_lm.train("settings.yaml", {"out": "new"})["corpus_hashes"] != found["corpus_hashes"]


def test_a_kept_model_is_scored_again_on_the_new_sample(automatic_split):
    """Its stored loss, of the split's opening, is lower than any that the model reaches on the new sample."""
    assert gcnn_lm.load(automatic_split).record["valid_loss"] < 2.5
    assert gcnn_lm.train("settings.yaml", {"train.max_steps": 11, "train.valid_tokens": 98})["best_step"] == 11
    assert metrics(automatic_split)[-1]["valid_loss"] > 2.5


def test_a_stored_sweep_takes_new_seeds_although_one_of_its_settings_is_now_refused(command, automatic_split):
    assert command("sweep", "--config", "sweep.yaml", "--out", "sweep", "--seeds", "[2]", "--workers", 1)[0] == 0
    old, new = (summary(f"sweep/arms/lstm/seed-{seed}") for seed in (1, 2))
    assert old["corpus_hashes"] == new["corpus_hashes"] and new["identity"]["model.kernel"] == 3
    again = gcnn_lm.train("sweep/arms/lstm/seed-1/config.yaml", {"out": "again"})
    assert again["valid_loss"] == pytest.approx(old["valid_loss"], rel=1e-4)


def test_a_misread_run_still_scores_and_says_why_it_cannot_be_evaluated(command, refused, automatic_split):
    """The version that made it would have read these rows' ids as its text."""
    lines = Path("text.txt").read_text().splitlines()
    Path("chats.jsonl").write_text("".join(json.dumps({"id": line, "messages": [line] * 2}) + "\n" for line in lines))
    for arguments in (["evaluate", automatic_split], ["train", "--config", "settings.yaml", "--out", automatic_split]):
        message = refused(*arguments, "--data.path", "chats.jsonl")
        assert all(words in message for words in ("misread", "--text", "--init_from"))
    assert command("evaluate", automatic_split, "--text", "text.txt")[0] == 0


def test_a_run_that_was_read_rightly_from_a_table_that_is_now_ambiguous_still_evaluates(command, automatic_split):
    lines = Path("text.txt").read_text().splitlines()
    Path("rows.jsonl").write_text("".join(json.dumps({"body": line, "tags": []}) + "\n" for line in lines))
    assert command("prepare", "--data.path", "rows.jsonl")[0] == 2
    assert command("prepare", "--data.path", "rows.jsonl", "--data.rules", 1)[0] == 0


def test_an_old_checkpoint_opens_as_a_module(automatic_split):
    module = gcnn_lm.LanguageModelModule.load_from_checkpoint(automatic_split / "checkpoints" / "last.ckpt")
    assert_identical(module.model.state_dict(), best_weights(automatic_split))
