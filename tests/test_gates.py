import math

import pytest
import torch
import torch.nn.functional as F

from gcnn_lm.gates import GATES


def formulas(a, g):
    """Each gate's output, and its derivatives by the value and by the gate, written out."""
    s, t, one = 1 / (1 + torch.exp(-g)), torch.tanh(a), torch.ones_like(a)
    cdf, pdf = torch.special.ndtr(g), torch.exp(-g * g / 2) / math.sqrt(2 * math.pi)
    return {
        "glu": (a * s, s, s * (1 - s) * a),
        "gtu": (t * s, (1 - t * t) * s, s * (1 - s) * t),
        "tanh": (t, 1 - t * t),
        "relu": (a.clamp_min(0), one * (a > 0)),
        "bilinear": (a * g, g, a),
        "linear": (a, one),
        "reglu": (a * F.relu(g), F.relu(g), a * (g > 0)),
        "geglu": (a * F.gelu(g), g * cdf, a * (cdf + g * pdf)),
        "swiglu": (a * F.silu(g), g * s, a * (s + g * s * (1 - s))),
    }


@pytest.mark.parametrize("name", GATES)
def test_output_and_gradient_follow_the_formula(name):
    a, g = 2 * torch.randn(2, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    output, *derivatives = formulas(a, g)[name]
    x = torch.cat([a, g][: len(derivatives)]).requires_grad_()
    y = GATES[name](x)
    torch.testing.assert_close(y, output)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.cat(derivatives))


@pytest.mark.parametrize("name", sorted(GATES.keys() - {"tanh", "gtu"}))
def test_gain_keeps_the_scale(name):
    x = torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))
    assert GATES[name](GATES[name].gain * x).square().mean().sqrt() == pytest.approx(1, abs=0.02)
