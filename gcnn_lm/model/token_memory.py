"""The token memory that Wang et al. 2020 made residual gating for."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gcnn_lm.model.mixers import Past
from gcnn_lm.model.residual_gate import ResidualGate
from gcnn_lm.model.state import State

Stack = Callable[[Tensor, Tensor, State], tuple[Tensor, State]]


class TokenMemory(nn.Module):
    """Blends a token's embedding with the stack's output at its latest occurrence in an earlier period.

    Its past is the tokens (batch, seen) and outputs (batch, seen, width) since it was cleared, once in each window.
    """

    def __init__(self, width: int, period: int, window: int) -> None:
        super().__init__()
        self.period, self.window = period, window
        self.gate = ResidualGate(width)

    def run(self, stack: Stack, tokens: Tensor, embedded: Tensor, state: State) -> tuple[Tensor, State]:
        """A period's inputs need the outputs of the periods before it, so the stack runs once for each."""
        outputs, start = [], 0
        while start < tokens.shape[1]:
            past_tokens, past_outputs = state.memory or (tokens[:, :0], embedded[:, :0])
            seen = past_tokens.shape[1]
            stop = start + min(self.period - seen % self.period, self.window - seen)
            period = tokens[:, start:stop]
            inputs, _, _ = self(period, embedded[:, start:stop], (past_tokens, past_outputs))
            hidden, state = stack(period, inputs, state)
            memory = torch.cat([past_tokens, period], dim=1), torch.cat([past_outputs, hidden], dim=1)
            state, start = state._replace(memory=memory if memory[0].shape[1] < self.window else None), stop
            outputs.append(hidden)
        return torch.cat(outputs, dim=1), state

    def forward(self, tokens: Tensor, embedded: Tensor, past: Past) -> tuple[Tensor, Tensor, Tensor]:
        """For tokens of one period: the inputs, what was recalled, and whether anything was (batch, time, 1)."""
        past_tokens, past_outputs = past
        if earlier := past_tokens.shape[1] // self.period * self.period:
            same = tokens[:, :, None] == past_tokens[:, None, :earlier]  # (batch, time, earlier)
            latest = (same * torch.arange(earlier, device=tokens.device)).amax(-1, keepdim=True)
            recalled, found = past_outputs.take_along_dim(latest, dim=1), same.any(-1, keepdim=True)
        else:
            recalled, found = embedded, torch.zeros_like(tokens, dtype=torch.bool)[..., None]
        # The gate runs even where nothing is found, since DDP expects a gradient for every weight.
        return torch.where(found, self.gate(recalled, embedded), embedded), recalled, found
