import codecs
import itertools
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from gcnn_lm.cli.arguments import Parser, open_model
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.documents import DocumentReader, announce
from gcnn_lm.corpus.tables import TABLE_READERS
from gcnn_lm.corpus.text import decoding, format_suffix, open_bytes, require_text, without_mark
from gcnn_lm.errors import UserError
from gcnn_lm.files import to_json

ROWS_AT_ONCE = 4096


def run(arguments: list[str]) -> None:
    parser = Parser("score", "RUN [FILE]")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="lines, or a table; - is standard input")
    parser.add_argument("--per_token", action="store_true", help="add each token and its log-probability")
    parser.add_argument("--context", default="", help="text that precedes every line")
    parser.add_argument("--no_end_token", action="store_true", help="do not score the end of each line")
    parser.add_argument("--unknown_penalty", type=float, default=0.0, help="nats taken off for each unknown word")
    parser.add_argument("--ids", action="store_true", help="the first field of a line is an id to pass through")
    parser.add_argument("--encoding", "--data.encoding", default="utf-8", help="of the input")
    parser.add_argument("--column", "--data.column", type=str, help="the column of a table that holds the text")
    parser.add_model_options()
    options, _ = parser.read(arguments)
    reading = DataConfig(encoding=options.encoding, column=options.column, keep_empty_rows=True)
    suffix = format_suffix(Path(options.file))
    is_table = suffix in TABLE_READERS and not (options.ids and suffix in (".tsv", ".tab"))  # an id, a tab, the text
    if options.ids and is_table:
        raise UserError(f"--ids takes the first word of a line, and {options.file} is a table. Drop --ids.")

    model = open_model(options.run, options)
    rules = {"end_token": not options.no_end_token, "unknown_penalty": options.unknown_penalty}
    context = model.read_context(options.context)
    for lines in _rows(Path(options.file), reading) if is_table else _waiting_lines(options.file, reading.encoding):
        fields = [[*line.split(maxsplit=1), "", ""] if options.ids else ["", line] for line in lines]
        scores = model.score([text for _, text, *_ in fields], context=context, **rules)
        for (name, *_), score in zip(fields, scores, strict=True):
            result: dict[str, Any] = {"id": name} if options.ids else {}
            result |= {key: getattr(score, key) for key in ("logprob", "tokens", "unknown", "perplexity")}
            if options.per_token:
                result["pieces"] = [model.codec.tokenizer.id_to_token(token) for token in score.token_ids]
                result["token_logprobs"] = score.token_logprobs
            print(to_json(result))
        sys.stdout.flush()


def _rows(path: Path, reading: DataConfig) -> Iterator[list[str]]:
    reader = DocumentReader(reading)
    cells = itertools.chain.from_iterable(reader.files([path]))
    while group := list(itertools.islice(cells, ROWS_AT_ONCE)):
        lines = [cell[:-1] for cell in group if isinstance(cell, str) and "\n" not in cell[:-1]]
        if len(lines) < len(group):
            raise UserError(f"{path} has a row that is not one line of text. Score such a file with `evaluate --text`.")
        yield lines
    announce(reader.notes)


def _waiting_lines(file: str, encoding: str) -> Iterator[list[str]]:
    """The whole lines that have arrived: many at once from a file, and without delay from a pipe."""
    name, decoder = "standard input" if file == "-" else file, codecs.getincrementaldecoder(without_mark(encoding))()
    unfinished: list[str] = []
    with nullcontext(sys.stdin.buffer) if file == "-" else open_bytes(Path(file)) as source:
        read = getattr(source, "read1", source.read)
        with decoding(name, encoding, flag="--encoding"):
            while data := read(1 << 19):
                if not unfinished:
                    require_text(data, name, encoding, flag="--encoding")
                *lines, rest = decoder.decode(data).split("\n")
                if lines:
                    yield [line.removesuffix("\r") for line in ("".join([*unfinished, lines[0]]), *lines[1:])]
                    unfinished = []
                unfinished.append(rest)
            if last := "".join(unfinished) + decoder.decode(b"", final=True):
                yield [last]
