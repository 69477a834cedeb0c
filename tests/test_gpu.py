"""Run with `make gpu`. Without a CUDA device these are skipped."""

import json

import pytest
import torch
from helpers import KINDS, metrics, summary

import gcnn_lm
from gcnn_lm.training.module import LanguageModelModule

pytestmark = pytest.mark.gpu

ON_GPU = {"train.devices": "auto", "train.precision": "auto"}


@pytest.mark.parametrize(
    "kind", ["plain", "paper", "adaptive", "long", "long-sentences", "token-memory", "lstm", "lstm-sentences"]
)
def test_the_default_gpu_path_learns_like_the_cpu(train, command, kind):
    torch.compiler.reset()
    model = {f"model.{name}": value for name, value in KINDS[kind].items()}
    model |= {"model.dropout": 0, "model.embedding_dropout": 0}
    gpu, cpu = train(model | ON_GPU, "gpu"), train(model)
    assert summary(gpu)["hardware"]["device"] == "cuda"
    assert metrics(gpu)[-1]["loss"] == pytest.approx(metrics(cpu)[-1]["loss"], rel=0.05)
    results = [json.loads(command("evaluate", gpu, "--json", "--device", device)[1]) for device in ("cuda", "cpu")]
    assert results[0]["nll"] == pytest.approx(results[1]["nll"], rel=1e-3)
    assert gcnn_lm.load(gpu).generate("the", max_tokens=3, seed=0)


@pytest.mark.parametrize("head", [{}, {"model.cutoffs": [5, 12]}, {"train.softmax_samples": 2, "train.window": 2}])
def test_an_ordinary_step_never_waits_for_the_gpu(train, monkeypatch, head):
    step = LanguageModelModule.optimizer_step  # it runs the forward and backward passes too

    def strict_step(self, *arguments):
        torch.cuda.set_sync_debug_mode("error" if self.steps_taken > 10 else "default")  # compiling may wait
        try:
            step(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(LanguageModelModule, "optimizer_step", strict_step)
    torch.compiler.reset()
    assert summary(train(head | ON_GPU))["steps"] == 30
