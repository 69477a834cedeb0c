"""The depth probe: how much gradient reaches the first layer of an untrained stack with no skips and no norms."""

import numpy as np
import torch

from gcnn_lm.config import ModelConfig
from gcnn_lm.inference.diagnostics import diagnose
from gcnn_lm.model.gated_unit import find_gate
from gcnn_lm.model.language_model import LanguageModel

DEPTHS = (1, 2, 4, 8, 16, 32)
SEEDS = 3
WIDTH = VOCABULARY = 64


def probe(gate: str) -> dict[str, list[float]]:
    """For each depth, the norm of the gradient at the stack's input: the geometric mean over the seeds."""
    with np.errstate(all="ignore"):  # a bilinear stack leaves the range of floats
        return {
            "depths": list(DEPTHS),
            "shared": [_gradient(gate, depth, gain=1.0) for depth in DEPTHS],
            "own": [_gradient(gate, depth, gain=find_gate(gate).gain) for depth in DEPTHS],
        }


def _gradient(gate: str, depth: int, gain: float) -> float:
    config = ModelConfig(
        gate=gate, width=WIDTH, depth=depth, projection=False, norm="none", residual="none", tie_embeddings=False
    )
    norms = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        sample = torch.randint(VOCABULARY, (2, 129))  # an untrained stack cannot tell text from noise
        model = LanguageModel(config, VOCABULARY, end_id=0, window=128)
        model.get_parameter("embedding").data.normal_()  # the gains assume unit variance
        for mixer in model.mixers:
            mixer.get_parameter("convolution.weight").data *= gain / find_gate(gate).gain
        norms.append(diagnose(model, sample.numpy())["gradients"][0]["input_grad_norm"])
    return float(np.exp(np.log(norms).mean()))
