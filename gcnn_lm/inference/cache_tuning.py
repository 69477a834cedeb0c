"""Chooses the cache's two numbers for a model, on validation text."""

import numpy as np
import torch

from gcnn_lm.inference.cache import Cache
from gcnn_lm.inference.perplexity import advance
from gcnn_lm.model.hardware import evaluating_in, upload
from gcnn_lm.model.language_model import LanguageModel

TUNED_SIZE = 2000
STRETCH, MOST_STRETCHES = 4096, 4
SHARPNESSES = (5.0, 10.0, 15.0, 20.0, 30.0)
SHARES = (0.01, 0.02, 0.05, 0.08, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)


@torch.no_grad()
def tune_cache(model: LanguageModel, stream: np.ndarray, most_tokens: int) -> dict[str, float]:
    """On stretches spread over the stream. The first half of each only fills the cache."""
    length, count = min(STRETCH, len(stream) - 1), max(1, min(most_tokens, len(stream)) // STRETCH)
    starts = np.linspace(0, len(stream) - 1 - length, min(count, MOST_STRETCHES) + 2, dtype=np.int64)[1:-1]
    shares, totals = torch.tensor(SHARES)[:, None], torch.zeros(len(SHARPNESSES), len(SHARES))
    with model.without_dropout(), evaluating_in("fp32", model.device):
        for ids in (stream[start : start + length + 1] for start in starts):
            hidden, state = advance(model, ids[None, :-1], None, Cache(TUNED_SIZE))
            targets = ids[1 + length // 2 :]
            own = model.head.target_log_probs(hidden[0, length // 2 :], targets)
            labels = upload(targets[None], model.device)
            for row, sharpness in zip(totals, SHARPNESSES, strict=True):
                cached = Cache(TUNED_SIZE, sharpness, share=1.0).mix_targets(own[None], state, labels)
                row += ((1 - shares) * own.exp().cpu() + shares * cached.exp().cpu()).clamp_min(1e-37).log().sum(1)
    best_sharpness, best_share = divmod(int(totals.argmax()), len(SHARES))
    return {"sharpness": SHARPNESSES[best_sharpness], "share": SHARES[best_share]}
