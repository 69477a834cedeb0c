"""A trained model as a model of lm-evaluation-harness."""

from pathlib import Path
from typing import Any

import gcnn_lm
from gcnn_lm.errors import needing_extra

with needing_extra("harness"):
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model

MOST_GENERATED_TOKENS = 256  # unless the task says otherwise


@register_model("gcnn-lm")
class GcnnLM(LM):
    def __init__(self, path: str | Path, batch_size: Any = None, max_batch_size: Any = None, **options: Any) -> None:
        """The options are those of `gcnn_lm.load`. The harness passes batch sizes, which the model chooses itself."""
        super().__init__()
        self.model = gcnn_lm.load(path, **options)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        """Of each continuation after its context, and whether greedy decoding would give it."""
        return self.model.continuations([request.args for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Of each text as it stands, with all of its context. No end token is added."""
        return [logprob for logprob, _ in self.model.continuations([("", request.args[0]) for request in requests])]

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _generate(self, prompt: str, options: dict[str, Any]) -> str:
        stops = options.get("until") or []
        stops = [stops] if isinstance(stops, str) else [stop for stop in stops if stop]
        temperature = options.get("temperature", 1.0) if options.get("do_sample") else 0.0
        sampling = {name: options[name] for name in ("top_k", "top_p") if options.get(name)}
        most, text = options.get("max_gen_toks", MOST_GENERATED_TOKENS), ""
        for piece in self.model.stream(prompt, max_tokens=most, temperature=temperature, **sampling):
            text += piece
            if found := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(found)]
        return text
