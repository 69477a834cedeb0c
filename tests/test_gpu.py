"""Run with `make gpu`. Without a CUDA device these are skipped."""

import json

import pytest
import torch
from helpers import KINDS, metrics, summary

import gcnn_lm
from gcnn_lm.training.module import LanguageModelModule

pytestmark = pytest.mark.gpu

BEST = {"model.kind": "pool", "model.feed_forward": 2, "model.ngrams": [99], "optim.name": "muon"}
SHOWN = ("plain", "paper", "adaptive", "long-sentences", "token-memory", "lstm-sentences", "attention")
MODELS = {kind: {f"model.{name}": value for name, value in KINDS[kind].items()} for kind in SHOWN}
MODELS |= {"best": BEST, "fp16": {"train.precision": "fp16"}}


@pytest.fixture
def device(request):
    torch.compiler.reset()
    return request.config.getoption("device")


@pytest.mark.parametrize("kind", MODELS)
def test_the_default_gpu_path_learns_like_the_cpu(train, command, device, kind):
    model = MODELS[kind] | {"model.dropout": 0, "model.embedding_dropout": 0}
    gpu = train({"train.devices": device, "train.precision": "auto"} | model, "gpu")
    cpu = train(model | {"train.precision": "fp32"})
    assert summary(gpu)["hardware"]["device"] == device
    assert metrics(gpu)[-1]["loss"] == pytest.approx(metrics(cpu)[-1]["loss"], rel=0.05)
    results = [
        json.loads(command("evaluate", gpu, "--json", "--cache", 9, "--device", on)[1]) for on in (device, "cpu")
    ]
    assert results[0]["cached"]["nll"] == pytest.approx(results[1]["cached"]["nll"], rel=1e-3)
    assert gcnn_lm.load(gpu).generate("the", max_tokens=3, seed=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("changes", [BEST, {"model.cutoffs": [5, 12]}, {"train.softmax_samples": 2, "train.window": 2}])
def test_an_ordinary_step_never_waits_for_the_gpu(train, monkeypatch, device, changes):
    step = LanguageModelModule.optimizer_step  # it runs the forward and backward passes too

    def strict_step(self, *arguments):
        torch.cuda.set_sync_debug_mode("error" if self.steps_taken > 10 else "default")  # compiling may wait
        try:
            step(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(LanguageModelModule, "optimizer_step", strict_step)
    assert summary(train(changes | {"train.devices": device, "train.precision": "auto"}))["steps"] == 30
