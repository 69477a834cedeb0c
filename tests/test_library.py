"""The module, the data module and the callbacks under a user's own Trainer."""

import csv
import json
import math
import os
import signal
import sys

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import TINY, assert_identical, finish, last_weights, random_tokens, sentences, start
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.testing import assert_close

import gcnn_lm
from gcnn_lm.training.batches import TrainingBatches

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
NO_DROPOUT = {"model.dropout": 0, "model.embedding_dropout": 0}


@pytest.fixture
def fit(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fit(changes=None, ckpt_path=None, **options):
        settings = gcnn_lm.configure(TINY, {"data.path": corpus}, changes or {})
        data = gcnn_lm.CorpusDataModule(settings)
        module = gcnn_lm.LanguageModelModule(settings, data.tokenizer)
        trainer = pl.Trainer(**QUIET | {"max_steps": 30, "logger": False} | options)
        trainer.fit(module, data, ckpt_path=ckpt_path)
        return trainer, module, data

    return fit


def test_the_command_and_a_plain_trainer_take_the_same_steps(fit, train):
    trainer, module, _ = fit()
    assert trainer.global_step == 30
    assert_identical(dict(module.model.state_dict()), last_weights(train()))


def test_validate_and_test_are_exact_and_a_saved_model_agrees(fit, corpus):
    trainer, module, data = fit({"train.valid_tokens": 64})
    module.save("model")
    for split, found in (("valid", trainer.validate(module, data)), ("test", trainer.test(module, data))):
        stream = torch.from_numpy(data.corpus.split(split).stream.astype(np.int64))
        plain = torch.nn.functional.nll_loss(module.eval()(stream[None, :-1])[0], stream[1:]).item()
        assert found[0][f"{split}_loss"] == pytest.approx(plain, rel=1e-5)
        stored = gcnn_lm.load("model").perplexity((corpus / f"{split}.txt").read_text())
        assert found[0][f"{split}_perplexity"] == pytest.approx(stored, rel=1e-5)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("step", [7, 16, 41])
def test_resuming_in_the_middle_of_an_epoch_repeats_no_data(fit, step, accumulation):
    options = {"max_steps": 60, "accumulate_grad_batches": accumulation}
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=step, save_top_k=-1)
    _, whole, _ = fit(callbacks=[saver], **options)
    _, resumed, _ = fit(ckpt_path=f"saved/step={step}.ckpt", **options)
    assert_identical(resumed.state_dict(), whole.state_dict())


def test_a_checkpoint_needs_nothing_else(fit):
    trainer, module, _ = fit({"model.cutoffs": [5, 12]})
    trainer.save_checkpoint("a.ckpt")
    tokens = random_tokens(2, 9)
    assert_identical(gcnn_lm.LanguageModelModule.load_from_checkpoint("a.ckpt").eval()(tokens), module.eval()(tokens))
    assert_close(module(tokens).exp().sum(-1), torch.ones(2, 9))


def test_stock_callbacks_and_loggers_see_the_figures_and_the_rate_that_was_used(fit):
    used, logger = [], CSVLogger(".")
    spy = LambdaCallback(on_before_optimizer_step=lambda _, __, optimiser: used.append(optimiser.param_groups[0]["lr"]))
    stopper, saver = EarlyStopping("valid_loss", min_delta=9, patience=2), ModelCheckpoint(monitor="valid_loss")
    callbacks = [spy, stopper, saver, LearningRateMonitor("step"), gcnn_lm.GradientDiagnostics()]
    trainer, *_ = fit(callbacks=callbacks, logger=logger, log_every_n_steps=1, val_check_interval=5)
    assert trainer.global_step == 15 and saver.best_model_path.endswith("step=15.ckpt")
    with open(logger.experiment.metrics_file_path) as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    assert {"loss", "grad_norm", "valid_loss", "valid_perplexity", "saturated/layer_1"} <= rows[0].keys()
    assert [float(row["lr-AdamW/pg1"]) for row in rows if row["lr-AdamW/pg1"]] == pytest.approx(used)
    assert used[:3] + used[-1:] == pytest.approx([0.025 / 3, 0.05 / 3, 0.025, 0.025 * (1 - 14 / 30) / 0.7])


def test_epochs_are_sized_and_set_the_schedule(fit):
    trainer, module, data = fit(max_steps=-1, max_epochs=2)
    assert trainer.global_step == 2 * math.ceil(data.corpus.split("train").tokens / 128) == module.budget_steps


def test_the_trainers_accumulation_multiplies_the_batch(fit):
    gentle = NO_DROPOUT | {"optim.name": "nesterov"}
    _, doubled, _ = fit(gentle | {"train.batch_size": 4}, accumulate_grad_batches=2)
    assert_close(doubled.state_dict(), fit(gentle)[1].state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_trainers_clipping_wins_and_its_precision_is_obeyed(fit, precision):
    _, clipped, _ = fit({"optim.clip": 50}, gradient_clip_val=0.01, precision=precision)
    assert_identical(clipped.state_dict(), fit({"optim.clip": 0.01}, precision=precision)[1].state_dict())
    difference = clipped.model.head.weight - fit({"optim.clip": 0.01})[1].model.head.weight
    assert difference.any() == (precision != "32-true")


@pytest.mark.parametrize("form", ["list", "generator", "dataset", "iterable dataset"])
def test_texts_in_memory_give_the_corpus_that_files_give(corpus, form):
    def given(name):
        lines = (corpus / f"{name}.txt").read_text().splitlines()
        if "dataset" not in form:
            return lines if form == "list" else iter(lines)
        rows = pytest.importorskip("datasets").Dataset.from_dict({"id": range(len(lines)), "text": lines})
        return rows if form == "dataset" else rows.to_iterable_dataset()

    settings = gcnn_lm.configure(TINY, {"data.path": corpus})
    found = gcnn_lm.CorpusDataModule(settings, **{name: given(name) for name in ("train", "valid", "test")})
    assert found.corpus.hashes == gcnn_lm.CorpusDataModule(settings).corpus.hashes


def test_one_string_is_not_taken_for_texts():
    with pytest.raises(gcnn_lm.UserError, match="list of strings"):
        gcnn_lm.CorpusDataModule(gcnn_lm.configure(TINY), train="\n".join(sentences(9)))


def test_keep_best_model_alone(fit):
    losses = []
    spy = LambdaCallback(on_validation_end=lambda _, module: losses.append(module.valid_loss))
    fit(callbacks=[gcnn_lm.KeepBestModel("best"), spy], val_check_interval=5, num_sanity_val_steps=0)
    assert gcnn_lm.load("best").record["valid_loss"] == min(losses)


def test_stop_on_divergence_alone(fit):
    with pytest.raises(gcnn_lm.Diverged, match="by step 3"):
        fit({"optim.lr": 1e9}, callbacks=[gcnn_lm.StopOnDivergence()])


def test_save_on_signal_alone(fit):
    before = signal.getsignal(signal.SIGTERM)
    stop = LambdaCallback(on_train_batch_start=lambda t, *_: t.global_step == 8 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(gcnn_lm.Stopped):
        fit(callbacks=[stop, gcnn_lm.SaveOnSignal("stopped.ckpt")])
    assert torch.load("stopped.ckpt")["global_step"] == 9
    assert_identical(fit(ckpt_path="stopped.ckpt")[1].state_dict(), fit()[1].state_dict())
    signal.signal(signal.SIGTERM, before)  # Lightning leaves its own handler after an exception


def test_ranks_take_different_windows_that_make_up_the_batch(corpus):
    data = gcnn_lm.CorpusDataModule(gcnn_lm.configure(TINY, {"data.path": corpus}))
    shares = [TrainingBatches(data.corpus, data.settings.train, 0, place=(rank, 2)).of_step(3)[0] for rank in (0, 1)]
    assert (np.concatenate([share.windows for share in shares]) == data.train_dataloader().of_step(3)[0].windows).all()


TWO_PROCESSES = """
import json, sys
import pytorch_lightning as pl
import gcnn_lm

settings = gcnn_lm.configure(json.loads(sys.argv[1]))
data = gcnn_lm.CorpusDataModule(settings)
module = gcnn_lm.LanguageModelModule(settings, data.tokenizer)
callbacks = [pl.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=7, save_top_k=-1)]
callbacks += [pl.callbacks.EarlyStopping("valid_loss"), gcnn_lm.GradientDiagnostics(), gcnn_lm.KeepBestModel("best")]
trainer = pl.Trainer(accelerator="cpu", devices=2, max_steps=30, val_check_interval=10, callbacks=callbacks)
trainer.fit(module, data)
(result,) = trainer.test(module, data)
module.save("model", **result)
"""


def test_two_processes_learn_and_score_as_one_does(fit, corpus, tmp_path):
    changes = NO_DROPOUT | {"optim.name": "nesterov"}
    (tmp_path / "script.py").write_text(TWO_PROCESSES)
    settings = json.dumps(TINY | changes | {"data.path": str(corpus)})
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    code, _, err = finish(start("script.py", settings, command=[sys.executable], env=loopback))
    assert code == 0, err
    trainer, alone, data = fit(changes)
    model = gcnn_lm.load("model")
    assert_close(model.model.state_dict(), alone.model.state_dict(), rtol=0, atol=1e-5)
    assert model.record["test_loss"] == pytest.approx(trainer.test(alone, data)[0]["test_loss"], rel=1e-5)
    assert_close(fit(changes, ckpt_path="saved/step=14.ckpt")[1].state_dict(), alone.state_dict(), rtol=0, atol=1e-5)


UNTOUCHED = """
import ctypes, json, os, signal, sys, warnings
import pytorch_lightning, tokenizers, torch, torch._dynamo

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return torch.get_num_threads(), handlers, list(warnings.filters), torch.backends.cudnn.allow_tf32

torch.set_num_threads(3)
before, open_library = state(), ctypes.CDLL
ctypes.CDLL = lambda name, *a, **k: open_library(name, *a, **k) if name else sys.exit("it reached for the allocator")
import gcnn_lm
model = gcnn_lm.load(gcnn_lm.train(json.loads(sys.argv[1]))["out"])
model.score("the s1"), model.generate(max_tokens=2), gcnn_lm.LanguageModelModule, gcnn_lm.SaveOnSignal
assert state() == before, (state(), before)
"""


def test_the_callers_process_is_left_as_it_was(settings):
    code, _, err = finish(start("-c", UNTOUCHED, json.dumps(settings, default=str), command=[sys.executable]))
    assert code == 0, err
