"""How the gradient flows through each layer, on a fixed sample. It leaves weights, gradients and random state alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gcnn_lm.gates import Activation, Gate
from gcnn_lm.inference.perplexity import as_tokens
from gcnn_lm.model.block import Block
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.layers import GatedConvolution, Recurrence

SAMPLE_TOKENS = 1024
FLAT_SLOPE = 0.1  # of an activation's full slope; below it the activation is saturated
GATE_FIGURES = ("value_path_norm", "gate_path_norm", "gate_opening", "saturated", "dead")


class Call(NamedTuple):
    inputs: tuple[Any, ...]
    output: Any


Calls = dict[nn.Module, list[Call]]  # the token memory calls each module once for each period


def fixed_sample(stream: np.ndarray, window: int) -> Tensor:
    """Windows spread evenly over a stream, each with its last target: (windows, window + 1)."""
    window = min(window, len(stream) - 1, SAMPLE_TOKENS)
    starts = np.linspace(0, len(stream) - 1 - window, SAMPLE_TOKENS // window, dtype=np.int64)
    return as_tokens(stream[starts[:, None] + np.arange(window + 1)])


def diagnose(model: LanguageModel, sample: Tensor) -> dict[str, Any]:
    """`gradients` has an object for each layer. Gradients are those of the mean loss, without dropout."""
    blocks = [block for block in model.blocks if isinstance(block, Block)]
    # cuDNN has no backward pass for an LSTM outside training mode. Caching gives weight norm's effective weights.
    with torch.enable_grad(), model.without_dropout(), parametrize.cached(), _without_cudnn():
        with _recording(model.modules()) as calls:
            hidden, _ = model(sample[:, :-1].to(model.device))
        targets = sample[:, 1:].flatten()
        loss = model.head.loss(hidden.flatten(0, 1), targets) / len(targets)
        watched = [_watch(block, layer, calls) for block in blocks for layer in block.layers]
        tensors = [tensor for groups in watched for group in groups.values() for tensor in group]
        with ExitStack() as hooks:
            for matrix in (matrix for groups in watched for matrix in groups["weights"]):
                hooks.enter_context(matrix.register_hook(_only_its_norm))
            gradients = iter(torch.autograd.grad(loss, tensors))

    layers = []
    places = [(number, block, layer) for number, block in enumerate(blocks) for layer in block.layers]
    for index, ((number, block, layer), groups) in enumerate(zip(places, watched, strict=True)):
        grads = {name: [next(gradients) for _ in group] for name, group in groups.items()}
        weight_norm = _norm(grads["weights"])
        figures = {
            "layer": index,
            "block": number,
            "weight_grad_norm": weight_norm,
            "weight_grad_rms": weight_norm / math.sqrt(sum(grad.numel() for grad in grads["weights"])),
            "input_grad_norm": _norm(grads["inputs"]),
            **dict.fromkeys(GATE_FIGURES),
            "residual_gate": _residual_share(block, calls) if layer is block.layers[-1] else None,
        }
        if isinstance(layer, GatedConvolution):
            figures |= _gate_figures(layer.gate, torch.cat(groups["outputs"], 1), torch.cat(grads["outputs"], 1))
        layers.append(figures)
    return {"gradients": layers, "memory_gate": _memory_share(model, calls)}


@contextmanager
def _without_cudnn() -> Iterator[None]:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def _recording(modules: Iterable[nn.Module]) -> Iterator[Calls]:
    calls: Calls = defaultdict(list)
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda module, *call: calls[module].append(Call(*call))))
        yield calls


def _watch(block: Block, layer: nn.Module, calls: Calls) -> dict[str, list[Tensor]]:
    """The tensors whose gradients are wanted. A first layer's input is its block's, so that it includes the skip."""
    assert isinstance(layer, GatedConvolution | Recurrence)
    return {
        "weights": layer.matrices(),
        "inputs": [call.inputs[0] for call in calls[block if layer is block.layers[0] else layer]],
        "outputs": [call.output[0] for call in calls[layer.convolution]] if isinstance(layer, GatedConvolution) else [],
    }


def _norm(tensors: Iterable[Tensor]) -> float:
    """In float64, since the squares of a vanishing gradient underflow in float32."""
    parts = (part for tensor in tensors for part in tensor.flatten().split(1 << 20))  # each is copied to be widened
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))


def _only_its_norm(grad: Tensor) -> Tensor:
    """A stand-in of the same shape and norm that takes no memory, so that the layers' gradients do not pile up."""
    return grad.new_tensor(_norm([grad]) / grad.numel() ** 0.5).expand_as(grad)


def _gate_figures(gate: Gate, outputs: Tensor, grads: Tensor) -> dict[str, float | None]:
    halves, half_grads = outputs.detach().flatten(0, 1).chunk(gate.halves, -1), grads.chunk(gate.halves, -1)
    flat = _is_flat(gate.value, halves[0])  # (tokens, units)
    figures: dict[str, float | None] = {"value_path_norm": _norm(half_grads[:1])}
    if gate.gate is not None:
        flat |= _is_flat(gate.gate, halves[1])
        figures |= {"gate_path_norm": _norm(half_grads[1:]), "gate_opening": float(gate.gate.apply(halves[1]).mean())}
    return figures | {"saturated": float(flat.float().mean()), "dead": float(flat.all(0).float().mean())}


@torch.enable_grad()
def _is_flat(activation: Activation, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(activation.apply(x).sum(), x)
    return slope.abs() < FLAT_SLOPE * activation.full_slope


@torch.no_grad()
def _residual_share(block: Block, calls: Calls) -> float | None:
    if (gate := block.residual_gate) is None:
        return None
    return float(torch.cat([gate.share(*call.inputs) for call in calls[gate]], dim=1).mean())


@torch.no_grad()
def _memory_share(model: LanguageModel, calls: Calls) -> float | None:
    """The mean of g over the tokens that had an earlier occurrence."""
    if (memory := model.token_memory) is None:
        return None
    shares = [memory.gate.share(call.output[1], call.inputs[1])[call.output[2]] for call in calls[memory]]
    return float(torch.cat(shares).mean())
