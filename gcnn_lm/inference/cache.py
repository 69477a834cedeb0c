"""The continuous cache (Grave et al. 2017), which needs no training:

    p(w) = (1 − λ) p_model(w) + λ p_cache(w),    p_cache(w) ∝ Σ [token i + 1 is w] exp(θ cos(h, h[i]))

over the last N positions i. With an empty cache, p is the model's.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gcnn_lm.model.hardware import without_autocast
from gcnn_lm.model.state import State

MOST_TOKENS = 1 << 17
SIMILARITIES_AT_ONCE = 1 << 20


class Cache(NamedTuple):
    size: int  # N
    sharpness: float = 10.0  # θ
    share: float = 0.1  # λ

    def remember(self, hidden: Tensor, tokens: Tensor, before: State | None, after: State) -> State:
        """`after`, with the unit hidden vectors and the inputs of these positions and of the N before them."""
        recent = F.normalize(hidden, dim=-1), tokens
        if before is not None and before.cache is not None:
            keys, inputs = (part[:, -self.size :] for part in before.cache)
            recent = torch.cat([keys, recent[0]], dim=1), torch.cat([inputs, tokens], dim=1)
        return after._replace(cache=recent)

    def mix(self, log_probs: Tensor, state: State, back: int = 1) -> Tensor:
        """For the model's distributions (batch, time, vocabulary), from `back` positions before the state's end."""
        weights, followers = self._weights(state, back, log_probs.shape[1])
        cached = torch.zeros_like(log_probs).scatter_add_(2, followers.expand_as(weights), weights)
        return self._blend(log_probs, cached, weights.sum(2, keepdim=True))

    def mix_targets(self, log_probs: Tensor, state: State, targets: Tensor) -> Tensor:
        """For the model's log-probabilities (batch, time) of the targets at the state's latest positions."""
        time, parts = targets.shape[1], []
        at_once = max(16, min(256, SIMILARITIES_AT_ONCE // (len(targets) * self.size)))
        for start in range(0, time, at_once):
            times = slice(start, start + at_once)
            weights, followers = self._weights(state, time - start, at_once)
            total = weights.sum(2)
            parts.append(
                self._blend(log_probs[:, times], weights.mul_(followers == targets[:, times, None]).sum(2), total)
            )
        return torch.cat(parts, dim=1)

    def _blend(self, log_probs: Tensor, cached: Tensor, total: Tensor) -> Tensor:
        share = self.share * (total > 0).to(total.dtype)
        return torch.logaddexp(log_probs + (-share).log1p(), (share * cached / total.clamp_min(1e-37)).log())

    def _weights(self, state: State, back: int, count: int) -> tuple[Tensor, Tensor]:
        """exp(θ (cos − 1)), as (batch, count, cached), and the token after each cached position (batch, 1, cached)."""
        assert state.cache is not None
        keys, inputs = state.cache
        start = keys.shape[1] - back
        first, stop = max(0, start - self.size), start + min(count, back)
        with without_autocast(keys.device):
            weights = (keys[:, start:stop] @ keys[:, first : stop - 1].mT).sub_(1).mul_(self.sharpness).exp_()
        return weights.tril_(start - first - 1).triu_(start - first - self.size), inputs[:, None, first + 1 : stop]
