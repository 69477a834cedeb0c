import logging
import os
from pathlib import Path

import pytest
import torch
from helpers import TINY, sentences, write_corpus
from hypothesis import settings as hypothesis_settings

import gcnn_lm
from gcnn_lm import cli

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="how often the kill test stops its run")
    parser.addoption("--device", default="cuda", help="cpu rehearses the GPU tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.getoption("device") == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(GCNN_LM_CACHE=str(home / "cache"), HF_HUB_OFFLINE="1", WANDB_CONFIG_DIR=str(home))
    os.environ.pop("WANDB_API_KEY", None)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    splits = {"train": [*sentences(600), "a rare line"], "valid": sentences(61, seed=1), "test": sentences(50, seed=2)}
    return write_corpus(tmp_path_factory.mktemp("corpus"), **splits)


@pytest.fixture
def settings(corpus, tmp_path):
    return TINY | {"data.path": corpus, "out": tmp_path / "run"}


@pytest.fixture
def train(settings, tmp_path):
    """Trains the tiny model in this process, and returns the run folder."""
    return lambda changes=None, name="run": Path(
        gcnn_lm.train(settings, {"out": tmp_path / name}, changes or {})["out"]
    )


@pytest.fixture(scope="session")
def run(corpus, tmp_path_factory):
    """A trained run that no test may change."""
    changes = {"data.path": corpus, "out": tmp_path_factory.mktemp("run"), "train.max_steps": 120}
    return Path(gcnn_lm.train(TINY, changes)["out"])


@pytest.fixture
def command(capsys):
    """Runs `gcnn-lm` in this process, and returns the exit code, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        return cli.run([str(argument) for argument in arguments]), *capsys.readouterr()

    yield run
    logging.getLogger("gcnn_lm").handlers.clear()
    logging.getLogger("gcnn_lm").propagate = True


@pytest.fixture
def refused(command):
    """Runs a command that must end as a user's mistake, and returns its message."""

    def run(*arguments):
        code, out, err = command(*arguments)
        assert (code, out) == (2, ""), err
        assert err.splitlines()[-1].startswith("gcnn-lm ")
        return err.splitlines()[-1]

    return run
