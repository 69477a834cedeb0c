"""The pooled convolution and attention, in float64, against their formulas written as loops."""

import pytest
import torch
import torch.nn.functional as F
from helpers import random_model, random_tokens, randomise
from hypothesis import given
from hypothesis import strategies as st
from test_model import assert_same_function
from torch.testing import assert_close

from gcnn_lm.config.model import MixerSettings
from gcnn_lm.inference.diagnostics import diagnose
from gcnn_lm.model.kernels import pooling
from gcnn_lm.model.lines import line_positions
from gcnn_lm.model.mixers.attention import Attention
from gcnn_lm.model.mixers.pool import PooledConvolution


def inputs(time, by_line):
    x = torch.randn(2, time, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(time))
    return x.requires_grad_(), line_positions(random_tokens(2, time, vocabulary=9), 0, None) if by_line else None


def plain_pool(mixer, x, line_position):
    rows = []
    for row in range(len(x)):
        c, outputs = 0, []
        for t in range(x.shape[1]):
            since = t if line_position is None else line_position[row, t]
            u = sum(mixer.taps[-1 - lag] * x[row, t - lag] for lag in range(len(mixer.taps)) if lag <= since)
            a, g = F.linear(u, mixer.value_and_gate.weight, mixer.value_and_gate.bias).chunk(2)
            f = F.linear(u, mixer.forget.weight, mixer.forget.bias).clamp_min(-4).sigmoid()
            f = f.repeat_interleave(-(-len(a) // len(f)))[: len(a)]
            c = f * c * (since > 0) + (1 - f**2).sqrt() * a
            outputs.append(c * F.silu(g))
        rows.append(torch.stack(outputs))
    return torch.stack(rows)


@given(time=st.sampled_from([1, 2, 16, 17, 50]), outputs=st.sampled_from([3, 64, 70]), by_line=st.booleans())
def test_pooling_equals_the_plain_recurrence(time, outputs, by_line):
    mixer = randomise(PooledConvolution(6, outputs, MixerSettings(gate="swiglu"))).double()
    mixer.forget.bias.data += torch.tensor([3.0, -4.0, 0.0])[: mixer.heads]
    x, lines = inputs(time, by_line)
    assert_same_function(mixer(x, None, lines)[0], plain_pool(mixer, x, lines), [x, *mixer.parameters()])


@pytest.mark.parametrize("by_line", [False, True])
def test_pooling_carries_values_and_gradients_across_spans(monkeypatch, by_line):
    monkeypatch.setattr(pooling, "SPAN", 32)
    mixer, (x, lines) = randomise(PooledConvolution(6, 4, MixerSettings(gate="swiglu"))).double(), inputs(75, by_line)
    mixer.forget.bias.data += 4
    assert_same_function(mixer(x, None, lines)[0], plain_pool(mixer, x, lines), [x, *mixer.parameters()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("logit", [-100, 0, 100])
def test_pooling_in_half_precision_survives_any_forget_gate(dtype, logit):
    mixer, x = randomise(PooledConvolution(6, 8, MixerSettings())), inputs(70, False)[0].float()
    mixer.forget.bias.data += logit
    with torch.autocast("cpu", dtype):
        y = mixer(x, None)[0]
    expected = mixer(x, None)[0]
    found, wanted = (
        torch.cat([out.flatten(), *torch.autograd.grad(out.sum(), x)[0].flatten(0, 1)]) for out in (y, expected)
    )
    assert (found - wanted).norm() < 0.02 * wanted.norm()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(mixer(x, None)[0].sum(), [*mixer.parameters()]))


def test_the_memory_length_is_that_of_the_forget_gate():
    model = random_model(kind="pool", feed_forward=2, depth=1).float()
    model.mixers[0].forget.weight.data.zero_()
    model.mixers[0].forget.bias.data.fill_(torch.tensor(0.9).logit())
    layers = diagnose(model, random_tokens(2, 9).numpy())["gradients"]
    assert [layer["memory_length"] for layer in layers] == [pytest.approx(10, rel=1e-4), None]
    assert all(layer["gate_path_norm"] > 0 for layer in layers)


def plain_attention(mixer, x, line_position):
    """With complex numbers: a query meets a key that is turned back by their distance."""
    queries, keys = F.rms_norm(mixer.query_and_key(x).unflatten(-1, (-1, 36)), [36], eps=1e-6).chunk(2, dim=2)
    queries, keys = (torch.complex(*part.chunk(2, dim=-1)) for part in (queries, keys))
    values, rates = mixer.value(x).unflatten(-1, (2, 36)), 1e4 ** -(torch.arange(18, dtype=torch.float64) / 18)
    outputs = []
    for row in range(len(x)):
        for t in range(x.shape[1]):
            lags = torch.arange(min(mixer.span, 1 + (t if line_position is None else line_position[row, t])))
            turned = keys[row, t - lags] * torch.exp(-1j * lags[:, None, None] * rates)
            weights = ((queries[row, t] * turned.conj()).real.sum(-1) / 6).softmax(0)
            outputs.append((weights[..., None] * values[row, t - lags]).sum(0).flatten())
    return torch.stack(outputs).unflatten(0, x.shape[:2])


@pytest.mark.parametrize("by_line", [False, True])
@pytest.mark.parametrize(("time", "window"), [(1, 4), (9, 9), (9, 4), (270, 20)])
def test_attention_equals_its_formula(time, window, by_line):
    mixer, (x, lines) = randomise(Attention(6, 72, MixerSettings(window=window))).double(), inputs(time, by_line)
    assert_same_function(mixer(x, None, lines)[0], plain_attention(mixer, x, lines), [x, *mixer.parameters()])


@pytest.mark.parametrize("kind", ["conv", "lstm", "pool", "attention"])
def test_the_state_does_not_grow_with_the_text(kind):
    model = random_model(kind=kind, feed_forward=2, long_kernel=5)
    assert model(random_tokens(1, 20))[1].size() == model(random_tokens(1, 300))[1].size() > 0


def test_a_feed_forward_layer_is_a_residual_block_with_the_models_gate():
    block, x = random_model(kind="lstm", gate="reglu", feed_forward=2).blocks[1], torch.randn(1, 5, 8).double()
    layer = block.layers[0].convolution
    a, g = F.linear(F.rms_norm(x, [8], eps=1e-6), layer.weight, layer.bias).split(16, dim=-1)
    assert_close(block(x, None, None)[0], x + block.projection(a * g.relu()))
