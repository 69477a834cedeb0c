"""A SentencePiece model as a `tokenizers` Tokenizer with the same ids, so that a model needs no other library."""

import re
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gcnn_lm.corpus.codec import END
from gcnn_lm.errors import UserError, needing_extra
from gcnn_lm.files import reading

SPACE = "\u2581"
RECOGNISERS_END = "<sos/eos>"  # icefall's and ESPnet's, for which SentencePiece's own is turned off


def convert_sentencepiece(path: Path) -> Tokenizer:
    with needing_extra("sentencepiece"):
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    with reading(path):
        library = SentencePieceProcessor(model_proto=(content := path.read_bytes()))
        spec = sentencepiece_model_pb2.ModelProto.FromString(content)
    trainer = spec.trainer_spec
    if trainer.model_type == trainer.WORD or trainer.treat_whitespace_as_suffix:
        raise UserError(f"{path} is a word model or puts spaces last. Use one of type unigram, bpe or char.")

    # Text never yields a control piece. Real spaces are all replaced, so no text matches a name that ends in one.
    names = [p.piece + " " * (p.type in (p.CONTROL, p.UNKNOWN, p.UNUSED)) for p in spec.pieces]
    end = (
        library.eos_id()
        if library.eos_id() >= 0
        else names.index(RECOGNISERS_END)
        if RECOGNISERS_END in names
        else None
    )
    if end is not None:
        names[end] = END
    symbols = [name for name, p in zip(names, spec.pieces, strict=True) if p.type == p.USER_DEFINED and name != END]

    tokenizer = Tokenizer(_model(spec, names, library.unk_id(), bool(symbols)))
    tokenizer.normalizer = _normalizer(spec.normalizer_spec)
    cuts = [re.escape(symbol) for symbol in sorted(symbols, key=len, reverse=True)]
    steps = [pre_tokenizers.Split(Regex("|".join(cuts)), "isolated")] if cuts else []
    if not any(SPACE in name[1:] for name in names):  # then words can be cut apart first, which is faster
        steps.append(pre_tokenizers.Split(SPACE, "merged_with_next"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    stripped = decoders.Strip(" ", int(spec.normalizer_spec.add_dummy_prefix))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), stripped]
    )
    return tokenizer


def _model(spec: Any, names: list[str], unknown: int, has_symbols: bool) -> Any:
    trainer, scores = spec.trainer_spec, [piece.score for piece in spec.pieces]
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram(list(zip(names, scores, strict=True)), unknown, trainer.byte_fallback)
    ids = {name: index for index, name in enumerate(names)}
    ranked = sorted(ids, key=lambda name: -scores[ids[name]])  # SentencePiece joins the pair whose piece scores highest
    merges = [(n[:cut], n[cut:]) for n in ranked for cut in range(1, len(n)) if n[:cut] in ids and n[cut:] in ids]
    options = {"fuse_unk": True, "byte_fallback": trainer.byte_fallback, "ignore_merges": has_symbols}
    return models.BPE(ids, merges, unk_token=names[unknown], **options)


def _normalizer(spec: Any) -> Any:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex("  +"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
