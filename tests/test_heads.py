from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import random_tokens, randomise
from torch import nn
from torch.testing import assert_close

from gcnn_lm.config import ModelConfig
from gcnn_lm.model.heads import AdaptiveSoftmax, FullSoftmax
from gcnn_lm.model.kernels import loss as kernel
from gcnn_lm.model.kernels.padding import FixedSizes
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.training.batches import sample_candidates


def loss_of(head, hidden, targets, *routing):
    return head.loss(hidden, head.route(targets.numpy(), *routing))


def hidden_rows(rows, width, dtype=torch.float64):
    return torch.randn(rows, width, dtype=dtype, generator=torch.Generator().manual_seed(1), requires_grad=True)


@pytest.mark.parametrize(("rows", "classes"), [(1, 5), (40, 23), (1100, 9000)])
def test_fused_loss_equals_cross_entropy(rows, classes):
    head, hidden = randomise(FullSoftmax(6, classes, 1)).double(), hidden_rows(rows, 6)
    targets, inputs = random_tokens(rows, vocabulary=classes), [hidden, *head.parameters()]
    expected = F.cross_entropy(F.linear(hidden, head.weight, head.bias), targets, reduction="none")
    loss = loss_of(head, hidden, targets)
    assert_close(loss, expected.sum())
    assert_close(head.target_log_probs(hidden, targets.numpy()), -expected)
    assert_close(torch.autograd.grad(0.3 * loss, inputs), torch.autograd.grad(0.3 * expected.sum(), inputs))


def test_the_loss_never_holds_a_batch_of_logits(monkeypatch):
    monkeypatch.setattr(kernel, "softmax_gradient", spy := Mock(wraps=kernel.softmax_gradient))
    loss_of(FullSoftmax(4, 10_000, 1), hidden_rows(2048, 4, torch.float32), random_tokens(2048))
    assert [len(call.args[0]) for call in spy.call_args_list] == [512] * 4


def adaptive_head(width=128):
    head, counts = AdaptiveSoftmax(width, 50, [10, 30]), torch.randperm(50, generator=torch.Generator().manual_seed(0))
    head.start_from_unigrams(counts)
    return randomise(head), 49 - counts  # each token's rank by frequency


@pytest.mark.parametrize("most_rank", [50, 10])
def test_adaptive_softmax_equals_torchs(most_rank):
    head, ranks = adaptive_head()
    oracle = nn.AdaptiveLogSoftmaxWithLoss(128, 50, [10, 30], head_bias=True).double()
    oracle.head = head.double().first
    for tail, narrow, output in zip(oracle.tail, head.narrow, head.tails, strict=True):
        assert tail[0].weight.shape == narrow.weight.shape
        tail[0], tail[1] = narrow, output
    hidden, targets = hidden_rows(60, 128), ranks.argsort()[random_tokens(60, vocabulary=most_rank)]
    expected, inputs = oracle(hidden, ranks[targets]).output, [hidden, *head.parameters()]
    assert_close(head.target_log_probs(hidden, targets.numpy()), expected)
    assert_close(head.log_probs(hidden), oracle.log_prob(hidden)[:, ranks])
    assert_close(head.log_probs(hidden).exp().sum(-1), torch.ones(60, dtype=torch.float64))
    loss = loss_of(head, hidden, targets)
    assert_close(loss, -expected.sum())
    # Without allow_unused, this also shows that a cluster with no target still gets a gradient.
    assert_close(
        torch.autograd.grad(loss, inputs), torch.autograd.grad(-expected.sum(), inputs, materialize_grads=True)
    )


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("mode", ["bf16", "padded", "compiled"])
def test_fast_modes_keep_the_loss_and_gradients(adaptive, mode):
    head = adaptive_head(16)[0] if adaptive else randomise(FullSoftmax(16, 50, 1))
    hidden, targets = hidden_rows(200, 16, torch.float32), random_tokens(200, vocabulary=20)
    sample = sample_candidates(targets.numpy(), np.ones(50), 30, np.random.default_rng(0))
    route = head.route(targets.numpy(), sample, *[FixedSizes()] * (mode != "bf16"))
    assert mode == "bf16" or all(len(part) % 64 == 0 for part in route[1:])
    with torch.autocast("cpu", enabled=mode == "bf16"):
        run = torch.compile(head.loss, fullgraph=True, backend="aot_eager") if mode == "compiled" else head.loss
        loss = run(hidden, route)
    expected, inputs = loss_of(head, hidden, targets, sample), [hidden, *head.parameters()]
    assert_close(loss, expected, rtol=2e-3 if mode == "bf16" else 1e-6, atol=0)
    for found, wanted in zip(torch.autograd.grad(loss, inputs), torch.autograd.grad(expected, inputs), strict=True):
        assert found.dtype == torch.float32
        assert (found - wanted).norm() < (0.02 if mode == "bf16" else 1e-5) * wanted.norm()


@pytest.mark.parametrize("head", [FullSoftmax(4, 50, 1), AdaptiveSoftmax(4, 50, [10, 30])])
def test_a_fresh_head_predicts_the_unigrams(head):
    counts = random_tokens(50, vocabulary=1000)
    head.start_from_unigrams(counts)
    assert_close(head.log_probs(torch.zeros(1, 4))[0].exp(), (counts + 1) / (counts + 1).sum())


@pytest.mark.parametrize(
    ("vocabulary", "settings", "clusters"),
    [
        (60_000, {}, None),
        (60_001, {}, [(10_000, 40_000), (40_000, 60_001)]),
        (60_001, {"head": "full"}, None),
        (30, {"cutoffs": [10, 30, 200]}, [(10, 30)]),
        (30, {"head": "adaptive"}, None),
    ],
)
def test_the_head_follows_from_the_vocabulary(vocabulary, settings, clusters):
    model = LanguageModel(ModelConfig(width=4, depth=1, **settings), vocabulary, 0, 8)
    assert getattr(model.head, "clusters", None) == clusters


def test_sampled_softmax_estimates_the_normaliser_without_bias():
    head, hidden, targets = randomise(FullSoftmax(6, 200, 1)).double(), hidden_rows(1, 6), torch.tensor([150])
    weights, random = 1 / np.arange(1, 201) ** 0.75, np.random.default_rng(0)
    ratios = []
    for _ in range(1500):
        sample = sample_candidates(targets.numpy(), weights, 40, random)
        assert len(sample.tokens) == 40
        ratios.append((loss_of(head, hidden, targets, sample) - loss_of(head, hidden, targets)).exp())
    assert torch.stack(ratios).std() > 0.05
    assert torch.stack(ratios).mean().item() == pytest.approx(1, abs=0.025)
    assert sample_candidates(targets.numpy(), weights, 200, random) is None


def test_each_token_is_sampled_with_the_chance_that_is_claimed():
    """Then one over the chance, where it is taken, has the expectation 1."""
    weights, random, estimates = 1 / np.arange(1, 61) ** 0.75, np.random.default_rng(0), np.zeros(60)
    for _ in range(6000):
        tokens, log_chance = sample_candidates(np.array([3, 59]), weights, 20, random)
        estimates[tokens] += np.exp(-log_chance) / 6000
    assert estimates[[3, 59]] == pytest.approx(1, abs=1e-3) and estimates == pytest.approx(1, abs=0.1)


def test_the_sampled_gradient_has_the_full_one_as_its_expectation():
    """The logarithm of an unbiased normaliser leaves a bias of 3% here. Without the chances it is far off."""
    head, hidden = randomise(FullSoftmax(6, 300, 1)).double(), hidden_rows(8, 6)
    targets, weights, random = random_tokens(8, vocabulary=300), 1 / np.arange(1, 301) ** 0.75, np.random.default_rng(0)
    (full,) = torch.autograd.grad(loss_of(head, hidden, targets), head.bias)
    samples = [sample_candidates(targets.numpy(), weights, 100, random) for _ in range(1000)]

    def error(samples):
        mean = sum(loss_of(head, hidden, targets, sample) for sample in samples) / len(samples)
        return (torch.autograd.grad(mean, head.bias)[0] - full).norm() / full.norm()

    assert error(samples) < 0.045 and error([s._replace(log_chance=0 * s.log_chance) for s in samples]) > 0.08
