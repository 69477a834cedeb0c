"""Whether a training step is compiled, and how."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from gcnn_lm.errors import UserError
from gcnn_lm.model.hardware import compiler_fault
from gcnn_lm.model.heads import Route
from gcnn_lm.model.language_model import LanguageModel

log = logging.getLogger(__name__)

Loss = Callable[[LanguageModel, Tensor, Route], Tensor]

MOST_GRAPHED_PARAMETERS = 100_000_000  # a larger model keeps a GPU busy anyway, and a graph holds more memory


def compiled_loss(model: LanguageModel, wanted: bool | None, batches_per_step: int) -> Loss | None:
    """None for an eager step. A function is compiled, not the model, so that the weights keep their names,
    evaluation stays eager, and the next model of this shape finds the compiled code."""
    device = model.device
    suits = device.type == "cuda" and all(getattr(mixer, "compiles", True) for mixer in model.mixers)
    if not (suits if wanted is None else wanted):
        return None
    if fault := compiler_fault(device):
        if wanted:
            raise UserError(
                f"train.compile is true, but torch.compile does not work here: {fault} Mend that or unset it."
            )
        log.warning("training without torch.compile, which does not work here: %s", fault)
        return None
    # A CUDA graph writes its gradients to the same memory each time, so they cannot be added up over batches.
    is_small = model.sizes()["parameters"] <= MOST_GRAPHED_PARAMETERS
    graphed = device.type == "cuda" and is_small and batches_per_step == 1
    return torch.compile(LanguageModel.loss, dynamic=False, mode="reduce-overhead" if graphed else None)
