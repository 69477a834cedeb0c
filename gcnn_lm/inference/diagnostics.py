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
from gcnn_lm.model.block import Block
from gcnn_lm.model.gated_unit import GatedUnit
from gcnn_lm.model.hardware import evaluating_in, upload
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.mixers.pool import ForgetGate

SAMPLE_TOKENS = 1024
FLAT_SLOPE = 0.1  # of an activation's full slope; below it the activation is saturated
GATE_FIGURES = ("value_path_norm", "gate_path_norm", "gate_opening", "saturated", "dead")


class Call(NamedTuple):
    inputs: tuple[Any, ...]
    output: Any


Calls = dict[nn.Module, list[Call]]  # the token memory calls each module once for each period


def fixed_sample(stream: np.ndarray, window: int) -> np.ndarray:
    """Windows spread evenly over a stream, each with its last target: (windows, window + 1)."""
    window = min(window, len(stream) - 1, SAMPLE_TOKENS)
    starts = np.linspace(0, len(stream) - 1 - window, SAMPLE_TOKENS // window, dtype=np.int64)
    return np.asarray(stream[starts[:, None] + np.arange(window + 1)])


def diagnose(model: LanguageModel, sample: np.ndarray) -> dict[str, Any]:
    """`gradients` has an object for each layer. Gradients are those of the mean loss, without dropout."""
    blocks = [block for block in model.blocks if isinstance(block, Block)]
    places = [(number, block, layer) for number, block in enumerate(blocks) for layer in block.layers]
    # cuDNN has no backward pass for an LSTM outside training mode. Caching gives weight norm's effective weights.
    with torch.enable_grad(), model.without_dropout(), parametrize.cached(), _without_cudnn(), ExitStack() as hooks:
        hooks.enter_context(evaluating_in("fp32", model.device))
        with _recording(model.modules()) as calls:
            loss = model.loss(upload(sample[:, :-1], model.device), model.head.route(sample[:, 1:]))
        watched = [_watch(block, layer, calls) for _, block, layer in places]
        tensors = [tensor for groups in watched for group in groups.values() for tensor in group]
        for matrix in (matrix for groups in watched for matrix in groups["weights"]):
            hooks.enter_context(matrix.register_hook(_only_its_norm))
        gradients = iter(torch.autograd.grad(loss, tensors, materialize_grads=True))

    layers = []
    for index, ((number, block, layer), groups) in enumerate(zip(places, watched, strict=True)):
        grads = {name: [next(gradients) for _ in group] for name, group in groups.items()}
        weight_norm, weights = _norm(grads["weights"]), sum(grad.numel() for grad in grads["weights"])
        figures = {
            "layer": index,
            "block": number,
            "weight_grad_norm": weight_norm if weights else None,
            "weight_grad_rms": weight_norm / math.sqrt(weights) if weights else None,
            "input_grad_norm": _norm(grads["inputs"]),
            **dict.fromkeys(GATE_FIGURES),
            "memory_length": _memory_length(layer, calls),
            "residual_gate": _residual_share(block, calls) if layer is block.layers[-1] else None,
        }
        if unit := _gated_unit(layer, calls):
            parts = len(calls[unit][0].inputs)
            figures |= _gate_figures(unit.gate, _joined(groups["gated"], parts), _joined(grads["gated"], parts))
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
    unit = _gated_unit(layer, calls)
    return {
        "weights": [matrix for module in layer.modules() for matrix in _matrices(module)],
        "inputs": [call.inputs[0] for call in calls[block if layer is block.layers[0] else layer]],
        "gated": [half for call in calls[unit] for half in call.inputs] if unit else [],
    }


def _gated_unit(layer: nn.Module, calls: Calls) -> GatedUnit | None:
    return next((module for module in layer.modules() if isinstance(module, GatedUnit) and calls[module]), None)


def _matrices(module: nn.Module) -> list[Tensor]:
    """Its own, as they are after any weight normalisation."""
    if isinstance(module, parametrize.ParametrizationList):
        return []
    effective = [getattr(module, name) for name in getattr(module, "parametrizations", [])]
    return [weight for weight in [*module.parameters(False), *effective] if weight.ndim > 1 and weight.requires_grad]


def _norm(tensors: Iterable[Tensor]) -> float:
    """In float64, since the squares of a vanishing gradient underflow in float32. Apple's GPUs have none."""
    parts = (part for tensor in tensors for part in tensor.flatten().split(1 << 20))  # each is copied to be widened
    return math.hypot(
        *(float(torch.linalg.vector_norm(p.cpu() if p.is_mps else p, dtype=torch.float64)) for p in parts)
    )


def _only_its_norm(grad: Tensor) -> Tensor:
    """A stand-in of the same shape and norm that takes no memory, so that the layers' gradients do not pile up."""
    return grad.new_tensor(_norm([grad]) / grad.numel() ** 0.5).expand_as(grad)


def _joined(tensors: list[Tensor], parts: int) -> Tensor:
    """(batch, time, value and gate), from calls that each took them in so many parts."""
    return torch.cat([torch.cat(tensors[part::parts], dim=1) for part in range(parts)], dim=-1)


@torch.no_grad()
def _memory_length(layer: nn.Module, calls: Calls) -> float | None:
    """1 / (1 − f) at each head's mean f, in tokens: the geometric mean over the heads."""
    outputs = [call.output for gate in layer.modules() if isinstance(gate, ForgetGate) for call in calls[gate]]
    return float((-torch.cat(outputs, 1).expm1()).mean((0, 1)).log().mean().neg().exp()) if outputs else None


def _gate_figures(gate: Gate, outputs: Tensor, grads: Tensor) -> dict[str, float | None]:
    halves, half_grads = outputs.detach().chunk(gate.halves, -1), grads.chunk(gate.halves, -1)
    flat = _is_flat(gate.value, halves[0])  # (batch, time, units)
    figures: dict[str, float | None] = {"value_path_norm": _norm(half_grads[:1])}
    if gate.gate is not None:
        flat |= _is_flat(gate.gate, halves[1])
        figures |= {"gate_path_norm": _norm(half_grads[1:]), "gate_opening": float(gate.gate.apply(halves[1]).mean())}
    return figures | {"saturated": float(flat.float().mean()), "dead": float(flat.flatten(0, -2).all(0).float().mean())}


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
