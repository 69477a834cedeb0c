"""Fixed shapes for a compiled step, whose sample and clusters would otherwise change size with each batch."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from gcnn_lm.model.kernels.loss import ALIGNMENT

Pad = Callable[[Hashable, np.ndarray, float], np.ndarray]  # a name for the size, the values, and the filler

HEADROOM = 1.15


def no_padding(name: Hashable, values: np.ndarray, filler: float) -> np.ndarray:
    return values


class FixedSizes:
    """Pads to an aligned size. One that proves too small grows with room to spare, at the price of a recompilation."""

    def __init__(self) -> None:
        self.sizes: dict[Hashable, int] = {}
        self._lengths: dict[Hashable, int] = {}

    def __call__(self, name: Hashable, values: np.ndarray, filler: float) -> np.ndarray:
        has_varied = self._lengths.setdefault(name, len(values)) != len(values)
        wanted = max(1, len(values))
        if wanted > self.sizes.get(name, 0):
            self.sizes[name] = ALIGNMENT * math.ceil(wanted * (HEADROOM if has_varied else 1) / ALIGNMENT)
        return np.pad(values, (0, self.sizes[name] - len(values)), constant_values=filler)
