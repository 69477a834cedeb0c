"""Runs that earlier versions wrote must open whole."""

import json
import shutil

import pytest
from helpers import ROOT, metrics

import gcnn_lm


def test_a_run_of_format_1_scores_evaluates_and_extends(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "data" / "format-1", tmp_path / "copy"))
    assert gcnn_lm.load("run").score("the s1 v1 o2")[0].logprob == pytest.approx(-11.9759, abs=1e-3)
    assert json.loads(command("evaluate", "run", "--json")[1])["nll"] == pytest.approx(2.3078, abs=1e-3)
    before = metrics("run")
    assert gcnn_lm.train("run/config.yaml", {"train.max_steps": 15})["best_step"] == 15
    assert metrics("run")[:-1] == before
