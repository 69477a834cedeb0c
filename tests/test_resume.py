import json
import os
import pickle
import random
import resource
import shutil
import signal
import time
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    assert_identical,
    best_weights,
    finish,
    flags,
    last_weights,
    logged_steps,
    metrics,
    start,
    summary,
    wait_until,
    write_corpus,
)

import gcnn_lm
from gcnn_lm.errors import UserError
from gcnn_lm.runs.run_folder import locked
from gcnn_lm.runs.weights import load_model, save_model
from gcnn_lm.training import memory, validation
from gcnn_lm.training.module import LanguageModelModule

CLOCKED = ("seconds", "tokens_per_second", "seconds_left")


def assert_same_run(first, second):
    assert_identical(last_weights(first), last_weights(second))
    assert_identical(best_weights(first), best_weights(second))
    rows = [[{k: v for k, v in row.items() if k not in CLOCKED} for row in metrics(run)] for run in (first, second)]
    assert rows[0] == rows[1]
    assert summary(first)["valid_perplexity"] == summary(second)["valid_perplexity"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def after_step(monkeypatch):
    """Maps a step to what happens, once, at its end."""
    actions, step = {}, LanguageModelModule.optimizer_step

    def optimizer_step(self, *arguments):
        step(self, *arguments)
        actions.pop(self.steps_taken, lambda _: None)(self)

    monkeypatch.setattr(LanguageModelModule, "optimizer_step", optimizer_step)
    return actions


def send(number):
    return lambda *_: signal.raise_signal(number)


def test_real_kills_end_with_the_uninterrupted_run(settings, train, request):
    kills, rng, run = request.config.getoption("kills"), random.Random(0), settings["out"]
    changes = {"train.max_steps": 60 * kills, "train.checkpoint_seconds": 0.05, "train.valid_every": 7, "log.every": 1}
    changes |= {"train.softmax_samples": 4}
    partial, during_save = run / "checkpoints" / ".last.ckpt.partial", 0
    for kill in range(kills):
        number, aims_at_save = [signal.SIGKILL, signal.SIGTERM][kill % 2], kill % 4 < 2
        target = logged_steps(run) + rng.randint(1, 20)
        job = start("train", *flags(settings | changes))
        wait_until(lambda: logged_steps(run) >= target, job)  # noqa: B023
        if aims_at_save:
            wait_until(partial.exists, job)
        else:
            time.sleep(rng.uniform(0, 0.03))
        job.send_signal(number)
        code, _, err = finish(job, timeout=10)
        assert code == (143 if number == signal.SIGTERM else -9) and "Traceback" not in err, err
        during_save += number == signal.SIGKILL and partial.exists()
    print(f"{kills} kills; {during_save} left half a checkpoint")
    assert_same_run(train(changes), train(changes, "uninterrupted"))


@pytest.mark.parametrize(
    "changes",
    [{}, {"train.micro_batch_size": 4}, {"model.kind": "lstm", "optim.name": "nesterov", "model.cutoffs": [9]}],
)
def test_a_run_stopped_after_every_step_is_the_same_run(command, settings, train, after_step, changes):
    changes = changes | {"train.max_steps": 11, "train.valid_every": 4}
    for step in range(1, 12):
        number = [signal.SIGTERM, signal.SIGINT][step % 2]
        after_step[step] = send(number)
        assert command("train", *flags(settings | changes))[0] == 128 + number
        assert (summary(settings["out"])["status"], summary(settings["out"])["steps"]) == ("stopped", step)
    assert_same_run(train(changes), train(changes, "uninterrupted"))


def test_a_stop_during_validation_saves_and_the_validation_is_redone(train, monkeypatch):
    whole, changes = validation.stream_log_probs, {"train.valid_every": 10}

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return whole(*arguments, **options, chunk=8)

    with monkeypatch.context() as patch, pytest.raises(gcnn_lm.Stopped):
        patch.setattr(validation, "stream_log_probs", interrupted)
        train(changes)
    assert_same_run(train(changes), train(changes, "uninterrupted"))


def test_a_crash_before_the_first_checkpoint_restarts_cleanly(train, after_step):
    after_step[12] = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train({"train.valid_every": 10})
    assert_same_run(train({"train.valid_every": 10}), train({"train.valid_every": 10}, "uninterrupted"))


def test_a_time_budget_counts_across_restarts(train, after_step):
    def spend(module):
        module.trainer.callbacks[0].seconds = 999.9
        signal.raise_signal(signal.SIGTERM)

    after_step[5] = spend
    with pytest.raises(gcnn_lm.Stopped):
        train({"train.max_seconds": 1000})
    assert summary(train({"train.max_seconds": 1000}))["train_seconds"] >= 1000


@pytest.mark.parametrize(("array", "job"), [("", "77"), ("77", "77_3")])
def test_slurms_warning_saves_and_requeues(command, settings, after_step, tmp_path, monkeypatch, array, job):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", array)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/asked"\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    after_step[7] = send(signal.SIGUSR1)
    assert command("train", *flags(settings))[0] == 128 + signal.SIGUSR1
    assert ((tmp_path / "asked").read_text(), summary(settings["out"])["steps"]) == (f"requeue {job}\n", 7)


def test_a_finished_run_says_so_and_a_larger_budget_extends_it(command, settings, train):
    before = contents(run := train())
    code, _, err = command("train", *flags(settings))
    assert code == 0 and "already finished" in err and contents(run) == before
    assert "extending" in command("train", *flags(settings | {"train.max_steps": 45, "log.every": 15}))[2]
    assert [row["step"] for row in metrics(run)][-3:] == [25, 30, 45]
    assert summary(run)["extended"] and summary(run)["best_step"] == 45


def test_an_extension_keeps_the_earlier_model_unless_it_beats_it(train, tmp_path):
    overfits = {"data.path": write_corpus(tmp_path / "text", train=["a b c d"] * 50, valid=["d c b a"] * 9)}
    before = best_weights(train(overfits | {"train.max_steps": 4}))
    assert_identical(best_weights(train(overfits | {"train.valid_tokens": 3})), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.gate": "gtu"}, "model.gate was glu and is now gtu"),
        ({"seed": 1, "optim.lr": 0.02}, "optim.lr was 0.01 and is now 0.02; seed was 0"),
        ({"data.tokenizer": "byte"}, "the tokenizer differs"),
        ({"train.max_steps": 10}, "not larger"),
    ],
)
def test_a_different_run_is_refused_by_name(refused, settings, train, changes, message):
    before = contents(run := train())
    assert message in refused("train", *flags(settings | changes))
    assert contents(run) == before


def test_the_refusal_names_a_config_that_continues_the_run(refused, settings, train):
    run = train()
    advice = refused("train", *flags(settings | {"model.gate": "gtu"}))
    config = advice.partition("continue that run with --config ")[2].strip().removesuffix(".")
    longer = settings["train.max_steps"] + 2
    gcnn_lm.train(config, {"train.max_steps": longer})
    assert summary(run)["steps"] == longer


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_someone_elses_files_are_not_overwritten(refused, settings, name):
    settings["out"].mkdir()
    (settings["out"] / name).write_text("{}")
    assert name in refused("train", *flags(settings))
    assert contents(settings["out"]) == {settings["out"] / name: b"{}"}


def test_two_jobs_cannot_share_a_folder(refused, settings):
    with locked(settings["out"]):
        assert "another job" in refused("train", *flags(settings))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("damage", ["cut", "flipped", "missing", "code"])
def test_a_damaged_checkpoint_is_named_and_the_run_is_left_alone(refused, settings, train, tmp_path, damage):
    path = train() / "checkpoints" / "last.ckpt"
    data = bytearray(path.read_bytes())
    data[data.index(last_weights(settings["out"])["head.weight"].numpy().tobytes()) + 9] ^= 1
    if damage == "missing":
        path.unlink()
    elif damage == "code":
        torch.save(Trap(tmp_path / "ran"), path, pickle_module=pickle)
    else:
        path.write_bytes(data[:1000] if damage == "cut" else data)
    before = contents(settings["out"])
    assert str(path) in refused("train", *flags(settings | {"train.max_steps": 40}))
    assert contents(settings["out"]) == before and not (tmp_path / "ran").exists()


def test_a_full_disk_is_loud_and_leaves_the_earlier_checkpoint(settings, train):
    path = train() / "checkpoints" / "last.ckpt"
    before = path.read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    code, _, err = finish(start("train", *flags(settings | {"train.max_steps": 40}), preexec_fn=limit_file_size))
    assert code == 2 and f"cannot write {path}" in err and "Traceback" not in err, err
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before
    assert summary(train({"train.max_steps": 40}))["steps"] == 40


def test_a_full_disk_while_saving_the_model_is_loud_and_leaves_nothing_behind(train):
    folder = train() / "model"
    before = contents(folder)
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model, codec, _ = load_model(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write .*model\.safetensors: .*too large"):
            save_model(folder, model, codec, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


def test_an_unwritable_folder_is_refused(refused, settings, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in refused("train", *flags(settings | {"out": tmp_path / "file" / "run"}))


def test_divergence_stops_with_the_last_good_model(command, settings, after_step):
    run, arguments = settings["out"], flags(settings | {"train.valid_every": 10, "train.checkpoint_seconds": 0})
    after_step[12] = lambda module: module.model.head.weight.data.fill_(torch.nan)
    assert command("train", *arguments)[0] == 3
    assert json.loads((run / "summary.json").read_text(), parse_constant=pytest.fail)["status"] == "diverged"
    result = json.loads(command("evaluate", run, "--json")[1])
    assert (result["status"], result["step"]) == ("diverged", 10) and result["perplexity"] < 30
    assert all(weight.isfinite().all() for weight in last_weights(run).values())
    before = contents(run)
    assert command("train", *arguments)[0] == 3 and contents(run) == before


def test_a_run_that_diverges_at_once_claims_no_model(command, refused, settings):
    code, _, err = command("train", *flags(settings | {"optim.lr": 1000}))
    assert code == 3 and "no trained model" in err
    assert "holds no model" in refused("evaluate", settings["out"])


def test_a_run_stopped_before_its_first_validation_has_its_latest_weights(command, settings, after_step):
    after_step[7] = send(signal.SIGTERM)
    command("train", *flags(settings))
    assert_identical(best_weights(settings["out"]), last_weights(settings["out"]))
    assert gcnn_lm.load(settings["out"]).record["step"] == 7


@pytest.mark.parametrize("allocate", [lambda _: torch.empty(1 << 50), Mock(side_effect=torch.OutOfMemoryError)])
def test_running_out_of_memory_names_the_settings_and_a_retry_may_change_them(
    refused, settings, train, after_step, allocate
):
    after_step[1] = allocate
    assert "--train.micro_batch_size" in refused("train", *flags(settings))
    assert summary(train({"train.batch_size": 4}))["identity"]["train.batch_size"] == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model.width": 8192}, "Lower --model.width"), ({"train.batch_size": 200_000}, "Lower --train.micro_batch_size")],
)
def test_a_run_that_cannot_fit_is_refused_before_it_takes_the_memory(refused, settings, monkeypatch, changes, message):
    monkeypatch.setattr(memory, "usable_memory", lambda: 10**9)
    assert message in refused("train", *flags(settings | changes))


def test_a_deleted_model_is_made_again_and_a_damaged_one_is_named(command, refused, settings, train):
    before = best_weights(run := train())
    shutil.rmtree(run / "model")
    code, _, err = command("train", *flags(settings))
    assert code == 0 and "model is missing" in err and "already finished" not in err
    assert_identical(best_weights(run), before)
    weights = run / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-900] + bytes(500) + weights.read_bytes()[-400:])
    assert "checksum" in refused("train", *flags(settings)) and "checksum" in refused("score", run, "-")


@pytest.mark.parametrize("steps", [30, 40])
def test_a_cut_metrics_file_is_made_valid(train, steps):
    whole = metrics(run := train())
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-50])
    assert [row for row in metrics(train({"train.max_steps": steps})) if row["step"] <= 30] == whole[:-1]


def test_an_empty_summary_is_named(refused, train):
    ((run := train()) / "summary.json").write_text("{}")
    assert "summary.json is damaged" in refused("evaluate", run)


def test_fine_tuning_keeps_what_is_stored_and_refuses_to_change_it(refused, settings, train):
    source = train({"model.gate": "gtu", "model.dropout": 0.3}, "source")
    tuned = {name: value for name, value in settings.items() if not name.startswith("model.")} | {"init_from": source}
    assert "model.gate is gtu" in refused("train", *flags(tuned | {"model.gate": "glu"}))
    assert gcnn_lm.configure(tuned).model == gcnn_lm.load(source).model.config
    assert gcnn_lm.configure(gcnn_lm.configure(tuned, {"model.dropout": 0.1})).model.dropout == 0.1


@pytest.mark.parametrize("out", ["tuned", None])
def test_a_fine_tuned_run_outlives_its_source(command, settings, train, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    tuned = settings | {"init_from": train({"model.dropout": 0.3}, "source"), "out": out}
    folder = gcnn_lm.train(tuned)["out"]
    shutil.rmtree(tmp_path / "source")
    assert "already finished" in command("train", *flags(tuned))[2]
    extended = gcnn_lm.train(tuned, {"train.max_steps": 35})
    assert (extended["out"], extended["steps"], extended["extended"]) == (folder, 35, True)
    assert command("evaluate", folder)[0] == 0


def test_fine_tuning_starts_from_the_weights_and_the_tokenizer(command, refused, run, tmp_path):
    text = write_corpus(tmp_path / "text", train=["the s1 v1 new"] * 30, valid=["the s1 v1 new"])
    arguments = ["train", "--init_from", run, "--data.path", text, "--train.max_steps", 1, "--optim.lr", 1e-9]
    assert command(*arguments, "--out", tmp_path / "tuned", "--train.devices", "cpu")[0] == 0
    torch.testing.assert_close(best_weights(tmp_path / "tuned"), best_weights(run))
    assert summary(tmp_path / "tuned")["tokenizer_hash"] == summary(run)["tokenizer_hash"]
    assert json.loads(command("evaluate", tmp_path / "tuned", "--json")[1])["unknown_rate"] == 1 / 5
    assert "model.width is 16" in refused(*arguments, "--model.width", 32)
