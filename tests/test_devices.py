"""What a GPU, a cluster or another system needs of the code, checked on a CPU."""

import logging
import os
import sys

import numpy as np
import pytest
import torch
from helpers import KINDS, VOCABULARY, finish, flags, metrics, start, summary, write_corpus
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

import gcnn_lm
from gcnn_lm.config import ModelConfig
from gcnn_lm.model import hardware
from gcnn_lm.model.kernels.padding import FixedSizes
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.training import compiling
from gcnn_lm.training.batches import sample_candidates
from gcnn_lm.training.ranks import Ranks


def step_without_values(settings, sampled=False, spoil=lambda model: None):
    """On the meta device, which stands for a GPU: a tensor left on the host, or a read of a value, raises."""
    random = np.random.default_rng(0)
    windows = random.integers(5, size=(2, 21))
    sample = sample_candidates(windows[:, 1:], np.ones(VOCABULARY), 8, random) if sampled else None
    with FakeTensorMode():
        with torch.device("meta"):
            model = LanguageModel(ModelConfig(**{"width": 8, "depth": 2} | settings), VOCABULARY, 0, window=20)
        spoil(model)
        tokens = hardware.upload(windows[:, :-1], model.device)
        model.loss(tokens, model.head.route(windows[:, 1:], sample, FixedSizes())).backward()
    return model


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"lstm-sentences"}))  # which reads the lines' lengths
def test_a_step_keeps_to_its_device_and_reads_no_value(kind, sampled):
    assert all(weight.grad.device.type == "meta" for weight in step_without_values(KINDS[kind], sampled).parameters())


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda y: y + torch.ones(8), RuntimeError), (lambda y: y * bool(y.sum()), Exception)]
)
def test_that_check_sees_a_fault(fault, error):
    with pytest.raises((error, DataDependentOutputException), match=r"(?i)device|scalar|data-dependent"):
        step_without_values({}, spoil=lambda model: model.input_norm.register_forward_hook(lambda *a: fault(a[2])))


@pytest.fixture
def compiler(monkeypatch):
    """Counts graphs, and runs them without generating code. A graph break is an error."""
    counter, compile_for_real = CompileCounterWithBackend("aot_eager"), torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(compiling, "compiler_fault", lambda device: None)
    monkeypatch.setattr(torch, "compile", lambda f, **o: compile_for_real(f, backend=counter, fullgraph=True, **o))
    return counter


@pytest.fixture
def many_words(tmp_path):
    words = [f"w{number}" for number in np.random.default_rng(0).zipf(1.3, 9000) % 900]
    return {"data.path": write_corpus(tmp_path / "text", train=[" ".join(words)], valid=words[:50])}


@pytest.mark.parametrize(
    "changes",
    [
        {"train.softmax_samples": 64, "model.long_kernel": 8, "model.sentence_level": True},
        {"model.cutoffs": [10, 100], "model.weight_norm": True},
        {
            "model.kind": "pool",
            "model.feed_forward": 2,
            "model.gate": "swiglu",
            "model.ngrams": [99],
            "optim.name": "muon",
        },
        {"model.kind": "attention", "train.precision": "bf16"},
    ],
)
def test_fifty_steps_compile_once(train, compiler, many_words, changes):
    changes = many_words | changes | {"train.max_steps": 50, "model.depth": 1}
    run = train(changes | {"train.compile": True})
    assert compiler.frame_count == 1
    found = summary(run)
    assert found["tokens_per_second"] == pytest.approx(49 * 128 / (found["train_seconds"] - found["compile_seconds"]))
    assert found["valid_loss"] == pytest.approx(summary(train(changes, "eager"))["valid_loss"], rel=0.02)


def test_cells_of_one_shape_share_their_compiled_step(train, compiler, many_words):
    shared = many_words | {"train.compile": True, "train.softmax_samples": 64, "train.max_steps": 4, "model.depth": 1}
    counts = []
    for index, changes in enumerate([{}, {"seed": 1}, {"optim.lr": 0.02}, {"model.gate": "gtu"}, {"seed": 2}]):
        train(shared | changes, f"cell-{index}")
        counts.append(compiler.frame_count)
    assert counts == [1, 1, 1, 2, 2]


def test_without_a_compiler_the_default_is_eager_and_a_request_is_refused(settings, caplog, monkeypatch):
    no_compiler = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(settings["out"].parent / "c")}
    code, _, err = finish(start("train", *flags(settings | {"train.compile": True}), env=no_compiler))
    assert code == 2 and "torch.compile does not work here" in err and "compiler" in err.splitlines()[-1]
    monkeypatch.setattr(compiling, "compiler_fault", lambda device: "no Triton")
    monkeypatch.setattr(LanguageModel, "device", torch.device("cuda"))
    with caplog.at_level(logging.WARNING):
        assert compiling.compiled_loss(LanguageModel(ModelConfig(width=8), 9, 0, 8), None, 1) is None
    assert caplog.text.count("training without torch.compile") == 1


@pytest.mark.parametrize("changes", [{}, {"model.kind": "pool", "model.ngrams": [99], "optim.name": "muon"}])
def test_fp16_follows_fp32_and_logs_unscaled_gradients(train, changes):
    changes = changes | {"model.dropout": 0, "model.embedding_dropout": 0, "train.max_steps": 10}
    half, full = train(changes | {"train.precision": "fp16"}, "half"), train(changes)
    assert summary(half)["hardware"]["precision"] == "fp16" and metrics(half)[0]["loss"] != metrics(full)[0]["loss"]
    for row, expected in zip(metrics(half), metrics(full), strict=True):
        assert (row["loss"], row["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=0.02)


def test_a_step_that_the_scaler_skips_is_no_divergence(train, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda device: scaler(device, init_scale=2.0**24))
    run = train({"train.precision": "fp16", "train.max_steps": 60})
    assert metrics(run)[0]["skipped_share"] > 0.5 and "skipped_share" not in metrics(run)[-1]
    assert summary(run)["status"] == "finished" and summary(run)["valid_perplexity"] < 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_torch_cannot_use_stops_training_but_not_scoring(refused, command, settings, run, monkeypatch):
    monkeypatch.setattr(hardware, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    message = refused("train", *flags(settings | {"train.devices": "auto"}))
    assert "pip install" in message and "cu126" in message and "--train.devices cpu" in message
    code, _, err = command("generate", run)
    assert code == 0 and err.count("running on the CPU") == 1
    assert command("train", *flags(settings))[0] == 0


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp16")])
def test_a_gpu_without_bf16_takes_fp16(monkeypatch, native, precision):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation)
    assert hardware.choose_precision("auto", torch.device("cuda")) == precision


def test_tf32_is_for_training_alone():
    gpu, matmul = torch.device("cuda"), torch.backends.cuda.matmul
    with hardware.tf32(True, gpu):
        with hardware.evaluating_in("fp32", gpu):
            assert not matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        assert matmul.allow_tf32
    assert not matmul.allow_tf32


@pytest.mark.parametrize(("fault", "chosen"), [(None, "mps"), ("it is too old", "cpu")])
def test_apples_gpu_is_chosen_where_it_works(monkeypatch, fault, chosen):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "_has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(hardware, "_fault_of", lambda device: fault)
    assert hardware.choose_device("auto", training=True).type == chosen


TASK = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        (TASK, 2, Ranks(3, 4, 1, 2)),
        (TASK, 1, Ranks(3, 4, 0, 2)),  # --gpus-per-task=1
        (TASK | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}, 2, None),  # srun --pty bash
        (TASK | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}, 2, Ranks(3, 4, 1, 2)),  # srun inside it
        ({}, 2, None),  # a batch script's own shell
    ],
)
def test_each_way_of_starting_under_slurm(monkeypatch, variables, gpus, expected):
    job = {"SLURM_JOB_ID": "12", "SLURM_NTASKS": "4", "SLURM_NODELIST": "node[3-4]"}
    monkeypatch.setattr(os, "environ", job | variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert Ranks.from_launcher() == expected
    assert os.environ.get("MASTER_ADDR") == (expected and "node3")


LIKE_WINDOWS = """
import enum, os, platform, signal, sys
import filelock, psutil, pytorch_lightning, torch._dynamo
from pytorch_lightning.trainer.connectors import signal_connector

signal_connector._IS_WINDOWS = True
signal.Signals = enum.IntEnum("Signals", {name: int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM")})
signal.valid_signals = lambda: set(signal.Signals)
for module, names in [(signal, "SIGUSR1 SIGKILL SIGPIPE"), (os, "sched_getaffinity killpg")]:
    for name in names.split():
        vars(module).pop(name, None)
sys.modules["fcntl"], platform.libc_ver = None, lambda: ("", "")
from gcnn_lm.cli import main
main()
"""


def test_it_trains_without_what_windows_lacks(settings):
    code, _, err = finish(start("-c", LIKE_WINDOWS, "train", *flags(settings), command=[sys.executable]))
    assert code == 0 and gcnn_lm.load(settings["out"]).record["step"] == 30, err
