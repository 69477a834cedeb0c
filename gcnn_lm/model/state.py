"""What a model keeps of the tokens so far."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gcnn_lm.model.mixers import Past


class State(NamedTuple):
    """Each tensor has the batch first. None is changed in place, so a state can be used more than once."""

    pasts: list[list[Past]] | None = None  # for each block, for each mixer
    line_position: Tensor | None = None
    memory: Past | None = None
    long_past: Tensor | None = None
    ngram_past: Tensor | None = None
    cache: Past | None = None  # the continuous cache's, which the model itself does not read

    def select(self, rows: Tensor | list[int]) -> "State":
        """The state of these rows of the batch, in this order. A row may be taken several times."""
        return State(*map_tensors(lambda tensor: tensor[rows], list(self)))

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        map_tensors(found.append, list(self))
        return found

    def size(self) -> int:
        """How many numbers it holds."""
        return sum(tensor.numel() for tensor in self.tensors())


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    if isinstance(nested, list | tuple):
        return tuple(map_tensors(function, part) for part in nested)
    return None if nested is None else function(nested)
