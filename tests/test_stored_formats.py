"""Runs that earlier versions wrote must open whole."""

import json
import shutil

import pytest
from helpers import ROOT, metrics

import gcnn_lm


@pytest.mark.parametrize(("name", "logprob", "nll"), [("format-1", -11.9759, 2.3078), ("format-2", -13.6485, 2.6559)])
def test_a_stored_run_scores_evaluates_and_extends(command, tmp_path, monkeypatch, name, logprob, nll):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "data" / name, tmp_path / "copy"))
    assert gcnn_lm.load("run").score("the s1 v1 o2")[0].logprob == pytest.approx(logprob, abs=1e-3)
    assert json.loads(command("evaluate", "run", "--json")[1])["nll"] == pytest.approx(nll, abs=1e-3)
    before = metrics("run")
    assert gcnn_lm.train("run/config.yaml", {"train.max_steps": 15})["best_step"] == 15
    assert metrics("run")[:-1] == before
