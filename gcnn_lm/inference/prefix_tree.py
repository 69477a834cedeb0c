"""Scores lines that begin alike, as a recogniser's hypotheses do, and reads each distinct beginning only once."""

import itertools

import numpy as np
import torch

from gcnn_lm.inference.perplexity import advance, chunk_tokens
from gcnn_lm.inference.scoring import Line, LineScorer, shared_length
from gcnn_lm.model.hardware import upload

STRIDES = (1, 2, 4, 8, 16, 32)  # tokens that all branches advance at once
# A CPU's rough costs, in tokens through the stack: of a call, of copying a branch's state, and of the head.
CALL_COST, BRANCH_COST, HEAD_COST = 100, 0.5, 1.0
MOST_LINES = 1024  # in one tree


def shared_log_probs(scorer: LineScorer, lines: list[Line]) -> list[np.ndarray]:
    """What `scorer.log_probs` gives. Lines that share too little are left to it."""
    if scorer.cache or scorer.figures > 1 or scorer.model.device.type != "cpu":
        return scorer.log_probs(lines)
    short = [index for index, line in enumerate(lines) if line.given < len(line.ids) <= chunk_tokens(scorer.model)]
    short.sort(key=lambda index: lines[index].ids)
    results: dict[int, np.ndarray] = {}
    size = max(1, MOST_LINES // (1 + scorer.row_cost))
    for group in (short[start : start + size] for start in range(0, len(short), size)):
        tree = _Tree([lines[index] for index in group], scorer.model.end_id)
        cost, stride = min((tree.cost(stride, BRANCH_COST + scorer.row_cost), stride) for stride in STRIDES)
        if cost - HEAD_COST * tree.shared.sum() < tree.lengths.sum() + scorer.row_cost * len(group):
            results |= zip(group, tree.log_probs(scorer, stride), strict=True)
    rest = [index for index in range(len(lines)) if index not in results]
    results |= zip(rest, scorer.log_probs([lines[index] for index in rest]), strict=True)
    return [results[index] for index in range(len(lines))]


class _Tree:
    """Of sorted lines. A line shares its first `shared` tokens with the line above it."""

    def __init__(self, lines: list[Line], end_id: int) -> None:
        self.lines, self.end_id = lines, end_id
        self.lengths = np.array([len(line.ids) for line in lines])
        pairs = itertools.pairwise(line.ids for line in lines)
        self.shared = np.array([0, *itertools.starmap(shared_length, pairs)])

    def cost(self, stride: int, branch_cost: float) -> float:
        strides = -(-self.lengths // stride)
        return CALL_COST * strides.max() + (stride + branch_cost) * (strides - self.shared // stride).sum()

    @torch.no_grad()
    def log_probs(self, scorer: LineScorer, stride: int) -> list[np.ndarray]:
        model, count, longest = scorer.model, len(self.lines), -(-self.lengths.max() // stride) * stride
        tokens = np.full((count, longest + 1), self.end_id)
        for row, line in enumerate(self.lines):
            tokens[row, 1 : len(line.ids) + 1] = line.ids
        times = np.arange(longest)
        is_real = times < self.lengths[:, None]
        is_own = is_real & (times >= self.shared[:, None])
        owner = np.maximum.accumulate(np.where(is_own, np.arange(count)[:, None], 0))  # the line that scores a token
        is_wanted = np.zeros_like(is_real)
        rows, columns = np.nonzero(is_real & (times >= np.array([line.given for line in self.lines])[:, None]))
        is_wanted[owner[rows, columns], columns] = True

        found, state, branches = np.zeros(is_real.shape, dtype=np.float32), scorer.context, np.zeros(1, dtype=np.int64)
        waiting: list[tuple[torch.Tensor, np.ndarray]] = []  # hidden vectors and their places, for one call of the head
        for start in range(0, longest, stride):
            span, parents = slice(start, start + stride), branches
            branches = np.flatnonzero(is_own[:, span].any(1))
            if state is not None:
                state = state.select(
                    upload(parents.searchsorted(owner[branches, start - 1] * (start > 0)), model.device)
                )
            hidden, state = advance(model, tokens[branches, span], state, None)
            wanted = is_wanted[branches, span]
            waiting.append((hidden[torch.from_numpy(wanted)], (branches[:, None] * longest + times[span])[wanted]))
            if span.stop == longest or sum(len(places) for _, places in waiting) >= chunk_tokens(model):
                vectors, places = torch.cat([part for part, _ in waiting]), np.concatenate([p for _, p in waiting])
                found.flat[places] = model.head.target_log_probs(vectors, tokens[:, 1:].flat[places]).cpu().numpy()
                waiting = []
        found = found[owner, times]
        return [found[None, row, line.given : len(line.ids)] for row, line in enumerate(self.lines)]
