"""Tokenizers that were made elsewhere."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from gcnn_lm.corpus.codec import END, FOREIGN_ENDS, Codec
from gcnn_lm.corpus.hub import asking_the_hub, is_hub_name
from gcnn_lm.corpus.sentencepiece_model import convert_sentencepiece
from gcnn_lm.files import reading


def import_codec(name: str) -> Codec:
    if is_hub_name(name):
        import huggingface_hub

        with asking_the_hub(f"data.tokenizer '{name}' is not word, bpe, byte or a file", "Check --data.tokenizer."):
            name = huggingface_hub.hf_hub_download(name, "tokenizer.json")
    path = Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if path.suffix.lower() == ".model":
        return Codec(convert_sentencepiece(path))
    with reading(path):
        text = path.read_text(encoding="utf-8-sig")
        codec = Codec(Tokenizer.from_str(text))
        ids = codec.tokenizer.get_vocab().values()
        if len(set(ids)) < len(ids):
            codec = Codec(Tokenizer.from_str(json.dumps(_with_ids_of_their_own(json.loads(text)))))
        return codec


def _with_ids_of_their_own(spec: dict[str, Any]) -> dict[str, Any]:
    """The library numbers added tokens from the vocabulary's count, which is a taken id if its ids have gaps.
    A token that is also in the vocabulary keeps the id that it has there."""
    vocabulary, added = spec["model"]["vocab"], {token["content"]: token["id"] for token in spec["added_tokens"]}
    if not any(token["special"] and token["content"] in FOREIGN_ENDS for token in spec["added_tokens"]):
        added.setdefault(END, None)
    taken = set(vocabulary.values())
    for token, wanted in added.items():
        if token not in vocabulary:
            vocabulary[token] = max(taken) + 1 if wanted is None or wanted in taken else wanted
            taken.add(vocabulary[token])
    return spec
