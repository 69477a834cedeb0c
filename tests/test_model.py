import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import KINDS, SHAPES, random_model, random_tokens, randomise
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gcnn_lm.config import ModelConfig
from gcnn_lm.gates import GATES
from gcnn_lm.model.block import make_norm
from gcnn_lm.model.kernels import winograd
from gcnn_lm.model.kernels.dropout import Dropout
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.long_kernel import LongKernel
from gcnn_lm.model.mixers.convolution import CausalConvolution
from gcnn_lm.model.residual_gate import ResidualGate


def is_causal(model):
    tokens = random_tokens(2, 14, vocabulary=4)  # repeats exercise the token memory and the line ends
    hidden, _ = model(tokens)
    for position in range(tokens.shape[1]):
        changed = tokens.clone()
        changed[:, position] = (changed[:, position] + 1) % 4
        moved = ((model(changed)[0] - hidden).abs() > 1e-13).any(dim=-1).any(dim=0)
        assert moved[position]
        if moved[:position].any():
            return False
    return True


@pytest.mark.parametrize(("gate", "shape"), list(itertools.product(GATES, SHAPES)))
def test_every_gate_and_shape_is_causal(gate, shape):
    assert is_causal(random_model(gate=gate, **SHAPES[shape]))


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - SHAPES.keys() - GATES.keys()))
def test_every_other_kind_is_causal(kind):
    assert is_causal(random_model(**KINDS[kind]))


def test_the_causality_check_sees_a_leak():
    model = random_model()
    model.blocks[1].layers[0].convolution.register_forward_pre_hook(lambda _, a: (a[0] + a[0].roll(-1, 1), *a[1:]))
    assert not is_causal(model)


def conv1d(convolution, x, kernel, dilation=1):
    weight = convolution.weight.view(len(convolution.weight), kernel, -1).mT
    return F.conv1d(F.pad(x.mT, ((kernel - 1) * dilation, 0)), weight, convolution.bias, dilation=dilation).mT


def from_zeros(convolution, x):
    return convolution(F.pad(x, (0, 0, convolution.reach, 0)))


def assert_same_function(actual, expected, inputs, **tolerance):
    assert_close(actual, expected, **tolerance)
    weights = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, inputs, weights, retain_graph=True) for y in (actual, expected)), **tolerance)


@given(kernel=st.integers(1, 7), dilation=st.integers(1, 3), time=st.integers(1, 20), weight_norm=st.booleans())
def test_convolution_equals_conv1d(kernel, dilation, time, weight_norm):
    convolution = randomise(CausalConvolution(3, 5, kernel, dilation, 1.0, weight_norm)).double()
    x = torch.randn(2, time, 3, dtype=torch.float64, requires_grad=True)
    assert_same_function(
        from_zeros(convolution, x), conv1d(convolution, x, kernel, dilation), [x, *convolution.parameters()]
    )


@pytest.mark.parametrize("kernel", [3, 4, 5, 6])
@pytest.mark.parametrize(("time", "dilation", "outputs"), [(128, 1, 520), (131, 1, 10), (144, 2, 10), (131, 3, 10)])
def test_winograd_training_path_equals_conv1d(kernel, time, dilation, outputs):
    convolution = randomise(CausalConvolution(64, outputs, kernel, dilation, 1.0, weight_norm=time > 128)).double()
    x = torch.randn(4, time, 64, dtype=torch.float64, requires_grad=True)
    assert winograd.pays(x, kernel, dilation)
    expected = conv1d(convolution, x, kernel, dilation)
    assert_same_function(from_zeros(convolution, x), expected, [x, *convolution.parameters()], rtol=0, atol=1e-10)
    assert_close(from_zeros(convolution.float(), x.float()), expected.float(), rtol=0, atol=5e-5)


@given(kernel=st.sampled_from([2, 9, 300]), time=st.sampled_from([1, 20, 256, 530]))
def test_long_convolution_equals_a_depthwise_conv1d(kernel, time):
    long = randomise(LongKernel(3, 3, kernel)).double()
    e, h = (torch.randn(2, time, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    taps = (4 / kernel) ** 0.5 * torch.exp(-4 / kernel * torch.arange(kernel, dtype=torch.float64))
    gated = F.pad((e * long.input_gate(e).sigmoid()).mT, (kernel - 1, 0))
    expected = F.conv1d(gated, taps.flip(0).expand(3, 1, -1), groups=3).mT * long.gain * long.output_gate(h).sigmoid()
    assert_same_function(long(e, h, None, None)[0], expected, [e, h, *long.parameters()])


def test_the_long_kernel_sets_the_receptive_field():
    model = random_model(long_kernel=11, tie_embeddings=False)
    (gradient,) = torch.autograd.grad(model(torch.arange(20)[None])[0][0, -1].sum(), model.embedding)
    assert gradient.any(dim=1).sum() == model.receptive_field == 11


@pytest.mark.parametrize("head", [{}, {"cutoffs": [5, 12]}])
def test_a_tied_long_kernel_reads_the_embeddings_of_a_full_softmax(head):
    model = random_model(**KINDS["long-tied"] | head)
    hidden = model(torch.arange(20)[None])[0][0, -1].sum()
    tables = [model.embedding] if head else [model.embedding, model.head.weight]
    rows_read = [gradient.any(dim=1).sum() for gradient in torch.autograd.grad(hidden, tables)]
    assert rows_read == ([11] if head else [1 + sum(mixer.reach for mixer in model.mixers), 11])


@given(gain=st.sampled_from([None, 0.5]), scale=st.sampled_from([0, 1e-3, 1, 1e3]))
def test_training_norm_equals_torchs(gain, scale):
    norm = randomise(make_norm(ModelConfig(), 8, gain)).double()
    x = (scale * torch.randn(2, 5, 8, dtype=torch.float64)).requires_grad_()
    assert_same_function(norm(x), F.rms_norm(x, [8], norm.weight, eps=1e-6), [x, *norm.parameters()])


@pytest.mark.parametrize("kind", KINDS)
@given(cuts=st.sets(st.integers(1, 24), max_size=6))
def test_any_chunking_gives_the_whole_pass(kind, cuts):
    model, tokens = random_model(**KINDS[kind]), random_tokens(2, 25, vocabulary=5)
    parts, state = [], None
    for chunk in tokens.tensor_split(sorted(cuts), dim=1):
        hidden, state = model(chunk, state)
        parts.append(hidden)
    assert_close(torch.cat(parts, dim=1), model(tokens)[0])


@pytest.mark.parametrize(
    "kind",
    ["sentences", "long-sentences", "lstm-sentences", "ngram-sentences", "pool-sentences", "attention-sentences"],
)
def test_sentence_level_equals_each_line_alone(kind):
    model, alone = random_model(**KINDS[kind]), random_model(**KINDS[kind] | {"sentence_level": False})
    lines = [[0, 3, 4, 5, 6, 7], [0], [0, 9], [0, 8, 7, 3]]
    expected = torch.cat([alone(torch.tensor([line]))[0] for line in lines], dim=1)
    assert_close(model(torch.tensor([list(itertools.chain(*lines))]))[0], expected)


def blend(gate, h, e):
    w, z = gate.score[0].weight, gate.score[2].weight[0]
    dynamic, static = (torch.exp(z @ torch.tanh(w @ v)) for v in (h, e))
    g = dynamic / (dynamic + static)
    return g * h + (1 - g) * e


def test_residual_gate_follows_its_formula():
    gate = randomise(ResidualGate(8)).double()
    h, e = torch.randn(2, 5, 8, dtype=torch.float64)
    assert_close(gate(h, e), torch.stack([blend(gate, *pair) for pair in zip(h, e, strict=True)]))


@pytest.mark.parametrize("residual", ["add", "gated", "none"])
def test_a_block_joins_its_branch_and_its_input(residual):
    block, x = random_model(residual=residual).blocks[0], torch.randn(1, 6, 8, dtype=torch.float64)
    branch = block.projection(F.glu(conv1d(block.layers[0].convolution, F.rms_norm(x, [8], eps=1e-6), kernel=4)))
    if residual == "gated":
        expected = torch.stack([blend(block.residual_gate, h, e) for h, e in zip(branch[0], x[0], strict=True)])[None]
    else:
        expected = x + branch if residual == "add" else branch
    assert_close(block(x, None, None)[0], expected)


def test_token_memory_equals_a_naive_loop():
    period, window = 3, 10
    model, tokens = random_model(window, token_memory=True, memory_period=period), random_tokens(27, vocabulary=4)
    inputs, outputs, recalls = [], [], 0
    for t, token in enumerate(tokens):
        x = model.input_norm(model.head.weight[token])
        cleared = t - t % window
        period_start = t - (t - cleared) % period
        if earlier := [u for u in range(cleared, period_start) if tokens[u] == token]:
            x, recalls = blend(model.token_memory.gate, outputs[earlier[-1]], x), recalls + 1
        inputs.append(x)
        stack = torch.stack(inputs)[None]
        for block in model.blocks:
            stack, _ = block(stack, None, None)
        outputs.append(model.output_norm(stack[0, -1]))
    assert recalls > 5
    assert_close(model(tokens[None])[0][0], torch.stack(outputs))


@pytest.mark.parametrize(
    ("settings", "zero"),
    [({}, True), ({"weight_norm": True}, False), ({"residual": "gated"}, False), ({"residual": "none"}, False)],
)
def test_effective_initial_weights(settings, zero):
    torch.manual_seed(0)
    block = LanguageModel(ModelConfig(width=64, depth=1, gate="relu", **settings), 10, 0, 8).blocks[0]
    assert block.layers[0].convolution.weight.std().item() == pytest.approx((2 / (4 * 64)) ** 0.5, rel=0.03)
    assert block.projection.weight.std().item() == pytest.approx(0 if zero else 64**-0.5, rel=0.05)


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    y = Dropout(rate)(torch.ones(1001, 999))
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    for lane in y.flatten()[:999_996].view(-1, 4).T:  # four elements share a draw
        assert (lane == 0).float().mean() == pytest.approx(rate, abs=0.005)
