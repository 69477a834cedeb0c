"""Draws the next token."""

from dataclasses import dataclass

import numpy as np

from gcnn_lm.config.fields import Section, setting


@dataclass(frozen=True)
class Sampling(Section):
    max_tokens: int = setting(100, "tokens to generate", least=0)
    temperature: float = setting(1.0, "divides the log-probabilities; 0 takes the likeliest token", least=0)
    top_k: int | None = setting(None, "draw from the k likeliest tokens", least=1)
    top_p: float | None = setting(None, "draw from the fewest tokens that hold this probability", above=0, most=1)
    seed: int | None = setting(None, "unset: other text each time", least=0)

    def draw(self, log_probs: np.ndarray, random: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(log_probs.argmax())
        tokens = np.arange(len(log_probs))
        if self.top_k and self.top_k < len(tokens):
            tokens = np.argpartition(-log_probs, self.top_k - 1)[: self.top_k]
        if self.top_p:
            tokens = tokens[np.argsort(-log_probs[tokens])]
        mass = np.exp((log_probs[tokens].astype(np.float64) - log_probs.max()) / self.temperature).cumsum()
        if self.top_p:
            mass = mass[: mass.searchsorted(self.top_p * mass[-1]) + 1]
        return int(tokens[mass.searchsorted(random.random() * mass[-1], side="right")])
