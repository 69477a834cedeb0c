"""A user's own gate and mixer: those of the manual, and faulty ones."""

import json
import sys

import pytest
import torch
from helpers import assert_identical, best_weights, examples, flags, metrics, summary

import gcnn_lm
from gcnn_lm.gates import GATES
from gcnn_lm.model.gated_unit import find_gate

GATE, MIXER = {"model.gate": "mine:softsign_glu"}, {"model.kind": "mine:RunningMean"}
FAULTY = """
import torch
from mine import RunningMean

def glu(a, g): return a * g.sigmoid()
def relu(a): return a.relu()
def three(a, b, c): return a
def narrows(a, g): return (a * g)[..., 1:]
def peeks(a, g): return a * g.mean(1, keepdim=True)

def changed(change):
    return type("Changed", (RunningMean,), {"forward": lambda m, x, past: change(RunningMean.forward, m, x, past)})

Leaks = changed(lambda forward, self, x, past: forward(self, x + x.roll(-1, 1), past))
Forgets = changed(lambda forward, self, x, past: forward(self, x, None))
MixesRows = changed(lambda forward, self, x, past: forward(self, x + x.mean(0), past))
Narrow = changed(lambda forward, self, x, past: (x[..., 1:], ()))
Bare = changed(lambda forward, self, x, past: x)
Raises = changed(lambda forward, self, x, past: 1 / 0)

class ZeroLeak(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(inputs))
    def forward(self, x, past): return x + self.weight * x.flip(1), ()

class NoPast(RunningMean):
    def forward(self, x): return x
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(examples("library.md", "python")[-1])
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("mine", "faulty"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("plugin", [GATE, MIXER])
def test_a_plugin_trains_extends_scores_and_generates(train, command, corpus, plugin, precision):
    train(plugin | {"train.precision": precision, "train.max_steps": 20})
    run = train(plugin | {"train.precision": precision, "train.max_steps": 60})
    assert summary(run)["valid_perplexity"] < 7 and metrics(run)[-1]["gradients"][0]["weight_grad_norm"] > 0
    result = json.loads(command("evaluate", run, "--json", "--chunk", 7, "--trust_code")[1])
    assert result["nll"] == pytest.approx(summary(run)["valid_loss"], rel=1e-5)
    assert command("score", run, corpus / "valid.txt", "--trust_code")[1].count("logprob") == 61
    assert len(command("generate", run, "--max_tokens", 9, "--seed", 0, "--trust_code")[1].split()) > 3


def test_plugins_are_matched_swept_and_reported(command, settings, tmp_path):
    sweep = {"arms": {"glu": {}, "gate": GATE, "mixer": MIXER}, "seeds": [1], "rate_factors": [1]}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    code, out, err = command("sweep", "--config", "sweep.yaml", *flags(settings | {"model.width": 32}), "--workers", 1)
    assert code == 0 and "Equal stack parameters" in out, err
    (tmp_path / "mine.py").unlink(), sys.modules.pop("mine")
    assert command("report", settings["out"])[:2] == (0, out)
    assert "mine:softsign_glu" in json.loads((settings["out"] / "probe.json").read_text())


@pytest.mark.parametrize("name", ["glu", "relu"])
def test_a_gates_gain_and_slope_are_found_as_the_table_has_them(name):
    found, known = find_gate(f"faulty:{name}"), GATES[name]
    assert found.gain == pytest.approx(known.gain, abs=0.015) and found.halves == known.halves
    assert (found.gate or found.value).full_slope == pytest.approx((known.gate or known.value).full_slope)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.gate": "nowhere:f"}, "cannot be imported: ModuleNotFoundError"),
        ({"model.gate": "mine:missing"}, "cannot be imported: AttributeError"),
        ({"model.gate": "faulty:three"}, "wrong signature"),
        ({"model.gate": "mine:RunningMean"}, "wrong signature"),
        ({"model.gate": "faulty:narrows"}, "must keep its input's shape"),
        ({"model.gate": "faulty:peeks"}, "sees the future"),
        ({"model.kind": "faulty:glu"}, "subclass of torch.nn.Module"),
        ({"model.kind": "faulty:NoPast"}, "wrong signature"),
        ({"model.kind": "faulty:Leaks"}, "sees the future"),
        ({"model.kind": "faulty:ZeroLeak"}, "sees the future"),
        ({"model.kind": "faulty:Forgets"}, "other outputs in chunks"),
        ({"model.kind": "faulty:MixesRows"}, "mixes the rows"),
        ({"model.kind": "faulty:Narrow"}, "wrong output shape"),
        ({"model.kind": "faulty:Bare"}, "must return (y, past)"),
        ({"model.kind": "faulty:Raises"}, "ZeroDivisionError"),
        (MIXER | {"model.sentence_level": True}, "needs a line_position"),
        (MIXER | {"model.kernel": 3}, "model.kernel has no effect"),
    ],
)
def test_a_faulty_plugin_is_refused_with_its_fault(refused, settings, changes, message):
    assert message in refused("train", *flags(settings | changes))
    assert not settings["out"].exists()


def test_nothing_imports_a_stored_plugin_without_trust(train, refused, corpus):
    run = train(GATE)
    checkpoint, load_module = run / "checkpoints" / "last.ckpt", gcnn_lm.LanguageModelModule.load_from_checkpoint
    del sys.modules["mine"]
    for arguments in (
        ["evaluate", run],
        ["score", run, corpus / "valid.txt"],
        ["generate", run / "model"],
        ["train", "--init_from", run, "--data.path", corpus],
        ["train", "--config", run / "config.yaml"],
    ):
        assert "would import and run mine:softsign_glu" in refused(*arguments)
    for action in (lambda: gcnn_lm.load(run), lambda: load_module(checkpoint)):
        with pytest.raises(gcnn_lm.UserError, match="trust_code"):
            action()
    assert "mine" not in sys.modules
    assert_identical(dict(load_module(checkpoint, trust_code=True).model.state_dict()), best_weights(run))
    assert torch.is_tensor(gcnn_lm.load(run, trust_code=True).step([0])[0])
