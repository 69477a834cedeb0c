from dataclasses import replace

import pytest
import torch
import yaml
from helpers import ROOT, metrics, random_tokens, randomise, summary, write_corpus

import gcnn_lm
from gcnn_lm.ablation.matching import make_comparable
from gcnn_lm.ablation.sweep_file import load_sweep
from gcnn_lm.config.layers import PRESETS, load_config
from gcnn_lm.model.language_model import LanguageModel, outline
from gcnn_lm.model.mixers.convolution import CausalConvolution

PAPER = {  # convolutions and receptive field, from Table 1 of Dauphin et al.
    "gcnn-8": (8, 25),
    "gcnn-9": (9, 28),
    "gcnn-13": (25, 76),
    "gcnn-14": (14, 47),
    "gcnn-8b": (22, 25),
    "gcnn-14b": (40, 57),
}


def narrowed(model):
    """The same blocks with a sixteenth of the channels, which changes neither count nor reach."""
    blocks = [
        replace(block, layers=[replace(layer, channels=layer.channels // 16) for layer in block.layers])
        for block in model.blocks or []
    ]
    return replace(model, blocks=blocks or None)


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_models_have_their_depth_and_reach(name):
    config = load_config(name).model
    model = randomise(LanguageModel(narrowed(config), 200, end_id=0, window=128)).double().eval()
    hidden, _ = model(1 + torch.randperm(100)[None])  # each position has an embedding of its own
    (gradient,) = torch.autograd.grad(hidden[0, -1].sum(), model.embedding)
    convolutions = sum(isinstance(module, CausalConvolution) for module in model.modules())
    assert (convolutions, gradient.any(dim=1).sum().item()) == PAPER[name]
    assert model.receptive_field == PAPER[name][1]


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_models_train_with_their_adaptive_heads(name, tmp_path):
    """The vocabulary passes each preset's first two cutoffs."""
    config = load_config(name)
    words = [f"w{number}" for number in range(config.model.cutoffs[1] + 50)]
    text = write_corpus(tmp_path / "text", train=[" ".join(words)], valid=[" ".join(words[::400])])
    changes = {
        "data.path": text,
        "data.min_count": 1,
        "train.max_steps": 2,
        "train.batch_size": 1,
        "out": tmp_path / "run",
    }
    found = gcnn_lm.train(replace(config, model=narrowed(config.model)), changes)
    model = gcnn_lm.load(tmp_path / "run")
    assert [start for start, _ in model.model.head.clusters] == config.model.cutoffs[:2]
    assert model.step([0])[0].exp().sum() == pytest.approx(1, abs=1e-4)
    assert model.perplexity(" ".join(words[::400])) == pytest.approx(found["valid_perplexity"], rel=1e-4)


def test_small_has_the_benchmarks_size():
    config = load_config("small")
    blocks = 4 * (4 * 256 * 512 + 512 + 256 * 256 + 256)
    assert outline(config.model, 10_000).sizes() == {
        "stack_parameters": blocks,
        "parameters": blocks + 10_000 * 257 + 256,
    }
    assert (config.train.batch_size * config.train.window, config.train.softmax_samples) == (2048, None)


@pytest.mark.parametrize("name", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_shipped_config_trains(name, corpus, tmp_path):
    config = load_config(name, {"data.path": corpus, "out": tmp_path, "train.max_steps": 3, "train.batch_size": 1})
    gcnn_lm.train(replace(config, model=narrowed(config.model)), {"train.compile": False})
    assert (summary(tmp_path)["status"], summary(tmp_path)["best_step"]) == ("finished", 3)
    assert all(layer["weight_grad_norm"] > 0 for layer in metrics(tmp_path)[-1]["gradients"])


@pytest.mark.parametrize("name", sorted(path.stem for path in PRESETS.glob("sweeps/*.yaml")))
def test_every_shipped_sweep_has_comparable_arms_that_run(name):
    for arm in make_comparable(load_sweep(name)).arms:
        model = LanguageModel(arm.config.model, 23, 0, arm.config.train.window)
        assert model(random_tokens(1, 40))[0].isfinite().all()


def test_the_wandb_agent_gets_flags_that_train_accepts(command):
    sweep = yaml.safe_load((ROOT / "configs" / "wandb" / "gates.yaml").read_text())
    chosen = [f"--{name}={values['values'][-1]}" for name, values in sweep["parameters"].items()]
    assert sweep["command"][:2] == ["${env}", "gcnn-lm"] and sweep["command"][-1] == "${args}"
    code, out, _ = command(*sweep["command"][2:-1], *chosen, "--print_config")
    assert code == 0 and yaml.safe_load(out)["log"]["wandb"] == "online"
