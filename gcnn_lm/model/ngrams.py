"""Hashed n-gram embeddings: a model's cheapest weights, since a token reads one row and multiplies nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcnn_lm.model.lines import within_line

MULTIPLIER, MODULUS = 1_000_003, 2**31 - 1  # primes; their product fits int64


class NgramEmbedding(nn.Module):
    """The sum of a row for the last two tokens, a row for the last three, and so on. All rows start at zero."""

    def __init__(self, rows: list[int], width: int, end_id: int) -> None:
        super().__init__()
        self.rows, self.end_id = rows, end_id
        self.table = nn.Parameter(torch.zeros(sum(rows), width))
        self.sparse = False  # whether the gradient holds only the rows that were read

    def forward(self, tokens: Tensor, past: Tensor | None, line_position: Tensor | None) -> tuple[Tensor, Tensor]:
        """`past` holds the tokens before these. End tokens stand for those before a text, or a line, began."""
        reach, time = len(self.rows), tokens.shape[1]
        padded = torch.cat(
            [tokens.new_full((tokens.shape[0], reach), self.end_id) if past is None else past, tokens], 1
        )
        hashed, places = tokens, []
        for lag, rows in enumerate(self.rows, start=1):
            earlier = padded[:, reach - lag : reach - lag + time]
            if line_position is not None:
                earlier = torch.where(within_line(lag, line_position)[..., 0], earlier, self.end_id)
            hashed = (hashed * MULTIPLIER + earlier) % MODULUS
            places.append(hashed * MULTIPLIER % MODULUS % rows + sum(self.rows[: lag - 1]))
        return F.embedding(torch.stack(places), self.table, sparse=self.sparse).sum(0), padded[:, time:]
