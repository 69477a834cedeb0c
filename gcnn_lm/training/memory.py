"""Refuses a run that cannot fit in memory. The system would grant the memory, and kill the job once it is used."""

import numpy as np
import torch
from torch import Tensor

from gcnn_lm.config import Config
from gcnn_lm.errors import UserError
from gcnn_lm.model.hardware import evaluating_in, upload
from gcnn_lm.model.language_model import LanguageModel, outline
from gcnn_lm.processes import usable_memory

MEND = (
    "Lower --train.micro_batch_size, which leaves the result the same; "
    "or else --train.window, --model.width or --model.depth."
)
PROBED_TOKENS = 64


def require_room_for_weights(config: Config, vocab_size: int, device: torch.device, ranks: int) -> int:
    """Returns the bytes that the host's ranks need for weights, and for gradients and the optimiser on a CPU."""
    parameters = outline(config.model, vocab_size).sizes()["parameters"]
    copies = 1 if device.type == "cuda" else 4 if config.optim.name == "adamw" else 3
    needed = 4 * copies * parameters * ranks
    _require(needed, f"a model of {parameters:,} parameters", "Lower --model.width or --model.depth.")
    return needed


def require_room_for_batch(model: LanguageModel, tokens: int, precision: str, taken: int) -> None:
    """For the `tokens` that the host's ranks hold at once. A GPU reports a lack of memory by itself."""
    if tokens > 16_384:  # a smaller batch is not worth the probe
        per_token = (_saved_bytes(model, 2, precision) - _saved_bytes(model, 1, precision)) / PROBED_TOKENS
        _require(taken + per_token * tokens, f"a batch of {tokens:,} tokens", MEND)


def _saved_bytes(model: LanguageModel, windows: int, precision: str) -> int:
    """What a forward pass keeps for the backward one."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    noting = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with noting, evaluating_in(precision, model.device), model.without_dropout():
        model(upload(np.ones((windows, PROBED_TOKENS), dtype=np.int64), model.device))
    return sum(sizes.values())


def _require(needed: float, what: str, mend: str) -> None:
    if needed > (available := usable_memory()):
        raise UserError(
            f"{what} needs about {needed / 1e9:,.0f} GB of memory, and there are {available / 1e9:.0f}. {mend}"
        )
