"""From hidden vectors (rows, width) to probabilities of the next token.

A head first routes the targets on the host, in numpy, so that the device never waits and can be given fixed shapes.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gcnn_lm.model.hardware import upload
from gcnn_lm.model.kernels.loss import PADDING, Choice, cross_entropy, label_log_probs
from gcnn_lm.model.kernels.padding import Pad, no_padding
from gcnn_lm.model.kernels.products import linear

ALL_ROWS = slice(None)

Route = list[Tensor]  # the targets in the form that one head needs, on its device


class Candidates(NamedTuple):
    """A sample of the vocabulary that holds every target."""

    tokens: np.ndarray  # ascending
    log_chance: np.ndarray  # of each token's being in the sample


class Head(nn.Module, ABC):
    @abstractmethod
    def route_on_host(self, targets: np.ndarray, sample: Candidates | None, pad: Pad) -> list[np.ndarray]: ...

    @abstractmethod
    def choices(self, hidden: Tensor, route: Route) -> Iterator[tuple[Tensor | slice, Choice]]:
        """The softmaxes whose product is each target's probability, and the rows that each one concerns."""

    @abstractmethod
    def log_probs(self, hidden: Tensor) -> Tensor:
        """(rows, vocabulary)"""

    @abstractmethod
    def start_from_unigrams(self, counts: Tensor) -> None:
        """Makes the untrained head predict these token frequencies."""

    def route(self, targets: np.ndarray, sample: Candidates | None = None, pad: Pad = no_padding) -> Route:
        device = next(self.parameters()).device
        return [upload(part, device) for part in self.route_on_host(targets.reshape(-1), sample, pad)]

    def loss(self, hidden: Tensor, route: Route) -> Tensor:
        """Summed over the rows, in nats."""
        return torch.stack([cross_entropy(choice) for _, choice in self.choices(hidden, route)]).sum()

    def target_log_probs(self, hidden: Tensor, targets: np.ndarray) -> Tensor:
        """(rows,)"""
        total = hidden.new_zeros(len(hidden))
        for rows, choice in self.choices(hidden, self.route(targets)):
            total[rows] += label_log_probs(choice)
        return total


class FullSoftmax(Head):
    def __init__(self, width: int, vocab_size: int, deviation: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width).normal_(std=deviation))
        self.bias = nn.Parameter(torch.zeros(vocab_size))

    def route_on_host(self, targets: np.ndarray, sample: Candidates | None, pad: Pad) -> list[np.ndarray]:
        if sample is None:
            return [targets]
        labels = sample.tokens.searchsorted(targets)
        return [labels, pad("sample", sample.tokens, 0), pad("sample", sample.log_chance, np.inf)]

    def choices(self, hidden: Tensor, route: Route) -> Iterator[tuple[Tensor | slice, Choice]]:
        labels, *sample = route
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if sample:  # weighting each candidate by one over its chance makes the normaliser an unbiased estimate
            tokens, log_chance = sample
            weight, bias = weight.index_select(0, tokens), bias.index_select(0, tokens) - log_chance.to(bias.dtype)
        yield ALL_ROWS, Choice(hidden, weight, bias, labels)

    def log_probs(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight, self.bias).log_softmax(-1, dtype=self.weight.dtype)

    def start_from_unigrams(self, counts: Tensor) -> None:
        self.bias.data.copy_(_log_shares(counts + 1))


class AdaptiveSoftmax(Head):
    """Grave et al. 2017. The first softmax chooses a frequent token or a cluster; each cluster of rarer tokens has a
    softmax of its own, a quarter as wide as the one before."""

    def __init__(self, width: int, vocab_size: int, cutoffs: list[int]) -> None:
        super().__init__()
        self.shortlist = cutoffs[0]
        self.clusters = list(itertools.pairwise([*cutoffs, vocab_size]))
        self.first = nn.Linear(width, self.shortlist + len(self.clusters))
        widths = [max(min(width, 8), width // 4 ** (index + 1)) for index in range(len(self.clusters))]
        self.narrow = nn.ModuleList(nn.Linear(width, inner, bias=False) for inner in widths)
        self.tails = nn.ModuleList(nn.Linear(w, b - a) for w, (a, b) in zip(widths, self.clusters, strict=True))
        self.rank = np.arange(vocab_size)  # of each token, by frequency

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.rank)

    def set_extra_state(self, state: Tensor) -> None:
        self.rank = state.cpu().numpy().copy()

    def route_on_host(self, targets: np.ndarray, sample: Candidates | None, pad: Pad) -> list[np.ndarray]:
        """The first softmax's labels, then the rows and labels of each cluster."""
        ranks = self.rank[targets]
        route = [first_labels := ranks.copy()]
        for index, (start, stop) in enumerate(self.clusters):
            rows = np.flatnonzero((ranks >= start) & (ranks < stop))
            first_labels[rows] = self.shortlist + index
            route += [pad(index, rows, 0), pad(index, ranks[rows] - start, PADDING)]
        return route

    def choices(self, hidden: Tensor, route: Route) -> Iterator[tuple[Tensor | slice, Choice]]:
        # Even a cluster with no rows takes part: DDP expects its gradient.
        for narrow, tail, rows, labels in zip(self.narrow, self.tails, route[1::2], route[2::2], strict=True):
            weight, bias = tail.parameters()
            yield rows, Choice(narrow(hidden.index_select(0, rows)), weight, bias, labels)
        yield ALL_ROWS, Choice(hidden, self.first.weight, self.first.bias, route[0])

    def log_probs(self, hidden: Tensor) -> Tensor:
        dtype = self.first.weight.dtype
        first = self.first(hidden).log_softmax(-1, dtype=dtype)
        tails = [
            first[:, self.shortlist + index, None] + tail(narrow(hidden)).log_softmax(-1, dtype=dtype)
            for index, (narrow, tail) in enumerate(zip(self.narrow, self.tails, strict=True))
        ]
        return torch.cat([first[:, : self.shortlist], *tails], dim=-1)[:, upload(self.rank, hidden.device)]

    def start_from_unigrams(self, counts: Tensor) -> None:
        ordered, tokens = (counts + 1).sort(descending=True, stable=True)
        self.rank = tokens.argsort().numpy()
        totals = torch.stack([ordered[start:stop].sum() for start, stop in self.clusters])
        self.first.bias.data.copy_(_log_shares(torch.cat([ordered[: self.shortlist], totals])))
        for tail, (start, stop) in zip(self.tails, self.clusters, strict=True):
            tail.get_parameter("bias").data.copy_(_log_shares(ordered[start:stop]))


def _log_shares(counts: Tensor) -> Tensor:
    return (counts / counts.sum()).log()
