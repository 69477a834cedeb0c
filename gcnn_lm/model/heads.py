"""From hidden vectors (rows, width) to probabilities of the next token.

Targets stay on the host, so that choosing rows by their target never waits for the device.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gcnn_lm.model.hardware import upload
from gcnn_lm.model.layers import linear
from gcnn_lm.model.loss import Choice, SoftmaxKernel, cross_entropy, label_log_probs, softmax_gradient

ALL_ROWS = slice(None)


class Head(nn.Module, ABC):
    @abstractmethod
    def choices(self, hidden: Tensor, targets: Tensor) -> Iterator[tuple[Tensor | slice, Choice]]:
        """The softmaxes whose product is each target's probability, and the rows that each one concerns."""

    @abstractmethod
    def log_probs(self, hidden: Tensor) -> Tensor:
        """(rows, vocabulary)"""

    @abstractmethod
    def start_from_unigrams(self, counts: Tensor) -> None:
        """Makes the untrained head predict these token frequencies."""

    def loss(self, hidden: Tensor, targets: Tensor, kernel: SoftmaxKernel = softmax_gradient) -> Tensor:
        """Summed over the rows, in nats."""
        return torch.stack([cross_entropy(choice, kernel) for _, choice in self.choices(hidden, targets)]).sum()

    def target_log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """(rows,)"""
        total = hidden.new_zeros(len(hidden))
        for rows, choice in self.choices(hidden, targets):
            total[rows] += label_log_probs(choice)
        return total


class Candidates(NamedTuple):
    """A sample of the vocabulary that holds every target."""

    tokens: Tensor  # ascending
    log_chance: Tensor  # of each token's being in the sample


class FullSoftmax(Head):
    def __init__(self, width: int, vocab_size: int, deviation: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width).normal_(std=deviation))
        self.bias = nn.Parameter(torch.zeros(vocab_size))

    def choices(self, hidden: Tensor, targets: Tensor) -> Iterator[tuple[Tensor | slice, Choice]]:
        yield ALL_ROWS, Choice(hidden, self.weight, self.bias, upload(targets, hidden.device))

    def sampled_loss(self, hidden: Tensor, targets: Tensor, sample: Candidates, kernel: SoftmaxKernel) -> Tensor:
        """Weighting each candidate by one over its chance makes the normaliser an unbiased estimate."""
        labels = torch.searchsorted(sample.tokens, targets)
        tokens, log_chance, labels = (upload(tensor, hidden.device) for tensor in (*sample, labels))
        weight, bias = self.weight.index_select(0, tokens), self.bias.index_select(0, tokens) - log_chance
        return cross_entropy(Choice(hidden, weight, bias, labels), kernel)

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
        self.rank = torch.arange(vocab_size, device="cpu")  # of each token, by frequency; a buffer would leave the host

    def get_extra_state(self) -> Tensor:
        return self.rank

    def set_extra_state(self, state: Tensor) -> None:
        self.rank = state.cpu()

    def choices(self, hidden: Tensor, targets: Tensor) -> Iterator[tuple[Tensor | slice, Choice]]:
        ranks = self.rank[targets]
        first_labels = ranks.clone()
        for index, (start, stop) in enumerate(self.clusters):  # even an empty one: DDP expects its gradient
            members = ((ranks >= start) & (ranks < stop)).nonzero()[:, 0]
            first_labels[members] = self.shortlist + index
            rows, labels = upload(members, hidden.device), upload(ranks[members] - start, hidden.device)
            weight, bias = self.tails[index].parameters()
            yield rows, Choice(self.narrow[index](hidden.index_select(0, rows)), weight, bias, labels)
        yield ALL_ROWS, Choice(hidden, self.first.weight, self.first.bias, upload(first_labels, hidden.device))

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
        self.rank = tokens.argsort()
        totals = torch.stack([ordered[start:stop].sum() for start, stop in self.clusters])
        self.first.bias.data.copy_(_log_shares(torch.cat([ordered[: self.shortlist], totals])))
        for tail, (start, stop) in zip(self.tails, self.clusters, strict=True):
            tail.get_parameter("bias").data.copy_(_log_shares(ordered[start:stop]))


def _log_shares(counts: Tensor) -> Tensor:
    return (counts / counts.sum()).log()
