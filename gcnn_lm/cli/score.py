import codecs
import logging
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import gcnn_lm
from gcnn_lm.cli.arguments import Parser
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.text import decoding, open_bytes, without_mark
from gcnn_lm.files import to_json

log = logging.getLogger(__name__)

TOKENS_TO_JUDGE = 50  # before an unknown rate is believed


def run(arguments: list[str]) -> None:
    parser = Parser("score", "RUN [FILE]")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="lines of text; - is standard input")
    parser.add_argument("--per_token", action="store_true", help="add each token and its log-probability")
    parser.add_argument("--context", default="", help="text that precedes every line")
    parser.add_argument("--no_end_token", action="store_true", help="do not score the end of each line")
    parser.add_argument("--unknown_penalty", type=float, default=0.0, help="nats taken off for each unknown word")
    parser.add_argument("--ids", action="store_true", help="the first field of a line is an id to pass through")
    parser.add_argument("--encoding", default="utf-8", help="of the input")
    parser.add_model_options()
    options, _ = parser.read(arguments)
    encoding = DataConfig(encoding=options.encoding).encoding

    with nullcontext(sys.stdin.buffer) if options.file == "-" else open_bytes(Path(options.file)) as source:
        from gcnn_lm.model.hardware import tune_process

        tune_process()
        model = gcnn_lm.load(options.run, device=options.device, precision=options.precision)
        rules = {"end_token": not options.no_end_token, "unknown_penalty": options.unknown_penalty}
        context, usual = model.read_context(options.context), model.record["valid_unknown_rate"]
        tokens = unknown = 0
        warned = False
        for lines in _waiting_lines(source, "standard input" if options.file == "-" else options.file, encoding):
            fields = [[*line.split(maxsplit=1), "", ""] if options.ids else ["", line] for line in lines]
            scores = model.score([text for _, text, *_ in fields], context=context, **rules)
            for (name, *_), score in zip(fields, scores, strict=True):
                result: dict[str, Any] = {"id": name} if options.ids else {}
                result |= {key: getattr(score, key) for key in ("logprob", "tokens", "unknown", "perplexity")}
                if options.per_token:
                    result["pieces"] = [model.codec.tokenizer.id_to_token(token) for token in score.token_ids]
                    result["token_logprobs"] = score.token_logprobs
                print(to_json(result))
                tokens, unknown = tokens + score.tokens, unknown + score.unknown
            sys.stdout.flush()
            if not warned and (warned := tokens >= TOKENS_TO_JUDGE and unknown / tokens > 2 * usual + 0.1):
                log.warning(
                    "%.0f%% of the tokens are unknown, against %.0f%% in validation. "
                    "Match the letter case and spacing of the training text.",
                    100 * unknown / tokens,
                    100 * usual,
                )


def _waiting_lines(source: Any, name: str, encoding: str) -> Iterator[list[str]]:
    """The whole lines that have arrived: many at once from a file, and without delay from a pipe."""
    decoder = codecs.getincrementaldecoder(without_mark(encoding))()
    read = getattr(source, "read1", source.read)
    unfinished: list[str] = []
    with decoding(name, encoding, flag="--encoding"):
        while data := read(1 << 19):
            *lines, rest = decoder.decode(data).split("\n")
            if lines:
                yield [line.removesuffix("\r") for line in ("".join([*unfinished, lines[0]]), *lines[1:])]
                unfinished = []
            unfinished.append(rest)
        if last := "".join(unfinished) + decoder.decode(b"", final=True):
            yield [last]
