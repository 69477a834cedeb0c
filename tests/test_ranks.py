"""Real processes, joined by gloo on loopback."""

import json
import os
import signal
import socket
import sys

import pytest
from helpers import finish, flags, last_weights, logged_steps, metrics, start, summary, wait_until, write_corpus
from torch.testing import assert_close

from gcnn_lm.config.layers import load_config
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.training.batches import TrainingBatches

EXACT = {"model.dropout": 0, "model.embedding_dropout": 0, "train.valid_every": 10}
# Plain, gentle momentum, where rounding stays rounding: Adam magnifies it in gradients that are nearly zero.
LONG = EXACT | {"optim.name": "nesterov", "optim.embedding_lr_scale": 0.1, "train.max_steps": 150, "log.every": 1}


@pytest.fixture(autouse=True)
def cpu_ranks_on_loopback(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_same_to_rounding(run, alone):
    assert_close(last_weights(run), last_weights(alone), rtol=0, atol=2e-5)
    assert summary(run)["valid_tokens"] == summary(alone)["valid_tokens"]
    for row, expected in zip(metrics(run), metrics(alone), strict=True):
        for name in ("step", "loss", "grad_norm", "valid_loss", "valid_tokens"):
            assert row.get(name, 0) == pytest.approx(expected.get(name, 0), rel=1e-4)


def test_accumulation_gives_the_update_of_one_batch(train):
    assert_same_to_rounding(train(EXACT | {"train.micro_batch_size": 4}, "4x2"), train(EXACT))


def test_two_ranks_with_an_adaptive_head_where_one_sees_no_rare_word(settings, train, tmp_path):
    lines = ["a b a c"] * 40
    text = write_corpus(tmp_path / "text", train=[*lines, "x y", *lines, "y x"], valid=["a b x", "c"])
    changes = EXACT | {"data.path": text, "model.cutoffs": [4], "train.micro_batch_size": 2}
    config = load_config(settings, changes)
    ranks = [TrainingBatches(prepare(config.data), config.train, 0, place=(rank, 2), accumulation=2) for rank in (0, 1)]
    assert any(
        sum(max(part.windows.max() for part in data.of_step(step)) > 4 for data in ranks) == 1 for step in range(30)
    )
    code, _, err = finish(start("train", *flags(settings | changes | {"train.devices": 2})))
    assert code == 0 and err.count("run folder") == 1, err
    assert_same_to_rounding(settings["out"], train(changes | {"train.micro_batch_size": None}, "alone"))


def test_a_run_stopped_on_three_ranks_resumes_on_one(settings, train):
    changes, run = LONG | {"train.batch_size": 6}, settings["out"]
    job = start("train", *flags(settings | changes | {"train.devices": 3}), start_new_session=True)
    wait_until(lambda: logged_steps(run) > 25, job)
    os.killpg(job.pid, signal.SIGINT)  # as Ctrl-C does
    code, _, err = finish(job, timeout=10)
    assert (code, summary(run)["status"], summary(run)["hardware"]["ranks"]) == (130, "stopped", 3), err
    assert_same_to_rounding(train(changes), train(changes, "alone"))


def test_a_two_node_torchrun_job_is_stopped_and_resumes(settings, train):
    def launch():
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
        arguments = ["-m", "gcnn_lm", "train", *flags(settings | LONG)]
        return [start(f"--node-rank={node}", *arguments, command=torchrun) for node in (0, 1)]

    run, nodes = settings["out"], launch()
    wait_until(lambda: logged_steps(run) > 15, nodes[0])
    nodes[1].terminate()  # only the node that does not save is told
    for node in nodes:
        finish(node, timeout=10)
    assert summary(run)["status"] == "stopped"
    (code, out, err), (other_code, other_out, _) = map(finish, launch())
    assert (code, other_code, other_out) == (0, 0, "") and "resuming from step" in err and "perplexity" in out
    assert_same_to_rounding(run, train(LONG, "alone"))


def test_slurm_tasks_prepare_once_and_agree_on_a_time_budget(command, settings, tmp_path):
    """As `srun -n 2` starts them, which sets no SLURM_NTASKS_PER_NODE."""
    text = write_corpus(tmp_path / "text", train=["a b a c"] * 40, valid=["b"])
    timed = {name: value for name, value in settings.items() if name != "train.max_steps"}
    timed |= {"train.max_seconds": 0.5, "data.path": text, "data.cache": tmp_path / "cache"}
    job = os.environ | {"SLURM_JOB_ID": "1", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    tasks = [start("train", *flags(timed), env=job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    assert [finish(task)[0] for task in tasks] == [0, 0]
    found, result = summary(timed["out"]), json.loads(command("evaluate", timed["out"], "--json")[1])
    assert (found["hardware"]["ranks"], found["valid_tokens"]) == (2, 2)
    assert found["valid_loss"] == pytest.approx(result["nll"], rel=1e-5)
    assert len([path for path in (tmp_path / "cache").iterdir() if path.is_dir()]) == 1
