import pytest
import torch
import torch.nn.functional as F
from helpers import KINDS, assert_identical, random_model, random_tokens

from gcnn_lm.ablation.probe import probe
from gcnn_lm.inference.diagnostics import diagnose

SAMPLE = random_tokens(6, 9, vocabulary=6).numpy()


def test_figures_equal_plain_autograd():
    model = random_model(gate="gtu", depth=1)
    block, convolution = model.blocks[0], model.blocks[0].layers[0].convolution
    convolution.weight.data *= 2
    x = model.input_norm(model.head.weight[SAMPLE[:, :-1]])
    a, g = convolution(F.pad(block.norm(x), (0, 0, 3, 0))).chunk(2, -1)
    hidden = model.output_norm(x + block.projection(a.tanh() * g.sigmoid()))
    loss = F.cross_entropy(F.linear(hidden, model.head.weight, model.head.bias).mT, torch.tensor(SAMPLE[:, 1:]))
    weight, at_input, at_value, at_gate = torch.autograd.grad(loss, [convolution.weight, x, a, g])
    flat = (a.tanh().abs() > 0.9**0.5) | (g.sigmoid() * (1 - g.sigmoid()) < 0.025)
    expected = {
        "weight_grad_norm": weight.norm(),
        "weight_grad_rms": weight.square().mean().sqrt(),
        "input_grad_norm": at_input.norm(),
        "value_path_norm": at_value.norm(),
        "gate_path_norm": at_gate.norm(),
        "gate_opening": g.sigmoid().mean(),
        "saturated": flat.double().mean(),
    }
    (layer,) = diagnose(model, SAMPLE)["gradients"]
    assert 0.1 < layer["saturated"] < 0.9
    assert {name: layer[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()})


def test_dead_units_are_counted_and_an_ungated_unit_has_no_gate_path():
    model = random_model(gate="relu")
    model.blocks[0].layers[0].convolution.bias.data[:2] = -100
    layer = diagnose(model, SAMPLE)["gradients"][0]
    assert (layer["dead"], layer["gate_path_norm"], layer["gate_opening"]) == (2 / 8, None, None)


@pytest.mark.parametrize("kind", KINDS)
def test_diagnostics_cover_each_layer_and_disturb_nothing(kind):
    model, random_state = random_model(**KINDS[kind]).train(), torch.get_rng_state()
    found = diagnose(model, SAMPLE)
    assert len(found["gradients"]) == sum(map(len, model.config.stack)) * (2 if model.config.feed_forward else 1)
    assert all(layer["weight_grad_norm"] > 0 and layer["input_grad_norm"] > 0 for layer in found["gradients"])
    assert found == diagnose(model, SAMPLE)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    assert_identical(random_state, torch.get_rng_state())


def test_the_mean_of_g_is_reported():
    model = random_model(residual="gated", token_memory=True, memory_period=2)
    model.blocks[1].residual_gate.score[2].weight.data.zero_()
    found = diagnose(model, SAMPLE)
    assert found["gradients"][1]["residual_gate"] == 0.5 != found["gradients"][0]["residual_gate"]
    assert 0 < found["memory_gate"] < 1 and found["memory_gate"] != 0.5


def test_the_probe_follows_the_arithmetic_of_relu():
    """At gain 1 each ReLU layer halves the gradient's square; at its own gain it keeps it."""
    found = probe("relu")
    assert found["shared"][-1] / found["own"][-1] == pytest.approx(2**-16, rel=0.5)
