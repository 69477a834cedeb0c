import csv
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jsonargparse import Namespace

from gcnn_lm.cli.arguments import Parser, open_model
from gcnn_lm.cli.score_input import documents, table_lines, waiting_lines
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.tables import TABLE_READERS
from gcnn_lm.corpus.text import format_suffix
from gcnn_lm.errors import UserError
from gcnn_lm.files import as_cell, to_json

if TYPE_CHECKING:
    from gcnn_lm.inference.trained import TrainedModel

Result = dict[str, Any]

FIGURES = ["logprob", "tokens", "unknown", "perplexity"]
FOR_LINES_ONLY = ("per_token", "per_word", "context", "prefix", "no_end_token", "unknown_penalty", "ids")


def run(arguments: list[str]) -> None:
    parser = Parser("score", "RUN [FILE]")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="lines, or a table; - is standard input")
    parser.add_argument("--per_token", action="store_true", help="add each token and its log-probability")
    parser.add_argument("--per_word", action="store_true", help="add each word, its place and its surprisal in bits")
    parser.add_argument(
        "--documents", action="store_true", help="score each file of a folder, or row of a table, whole"
    )
    parser.add_argument("--format", type=Literal["json", "tsv"], default="json", help="JSON lines, or a tidy table")
    parser.add_argument("--context", default="", help="the lines before every line")
    parser.add_argument("--prefix", default="", help="text before every line, on the same line")
    parser.add_argument("--no_end_token", action="store_true", help="do not score the end of each line")
    parser.add_argument("--unknown_penalty", type=float, default=0.0, help="nats taken off for each unknown word")
    parser.add_argument("--ids", action="store_true", help="the first field of a line is an id to pass through")
    parser.add_argument("--id_column", type=str, help="with --documents, the column to pass through; unset: id")
    parser.add_argument("--encoding", "--data.encoding", default="utf-8", help="of the input")
    parser.add_argument("--column", "--data.column", type=str, help="the column of a table that holds the text")
    parser.add_model_options()
    options, _ = parser.read(arguments)
    _refuse_conflicts(options)
    reading = DataConfig(encoding=options.encoding, column=options.column)

    model = open_model(options.run, options)
    groups = _score_documents(model, options, reading) if options.documents else _score_lines(model, options, reading)
    table, numbers = _table(options) if options.format == "tsv" else None, itertools.count(1)
    for results in groups:
        for result in results:
            if table:
                table.writerows({k: as_cell(v) for k, v in row.items()} for row in _tidy(result, next(numbers)))
            else:
                print(to_json(result))
        sys.stdout.flush()


def _is_table(options: Namespace) -> bool:
    suffix = format_suffix(Path(options.file))
    return suffix in TABLE_READERS and not (options.ids and suffix in (".tsv", ".tab"))  # an id, a tab, the text


def _refuse_conflicts(options: Namespace) -> None:
    if options.documents and (flag := next((name for name in FOR_LINES_ONLY if options[name]), None)):
        raise UserError(f"--{flag} is for lines, and cannot go with --documents.")
    if options.documents and options.file == "-":
        raise UserError("--documents reads a file or a folder, not standard input. Name one.")
    if options.id_column and not options.documents:
        raise UserError("--id_column needs --documents. For lines that start with an id, use --ids.")
    if options.ids and _is_table(options):
        raise UserError(f"--ids takes the first word of a line, and {options.file} is a table. Drop --ids.")
    if options.format == "tsv" and options.per_word and options.per_token:
        raise UserError("a table has a row for each word or for each token. Drop --per_word or --per_token.")


def _score_lines(model: "TrainedModel", options: Namespace, reading: DataConfig) -> Iterator[list[Result]]:
    rules = {name: options[name] for name in ("prefix", "unknown_penalty", "per_word")}
    rules |= {"end_token": not options.no_end_token, "context": model.read_context(options.context)}
    is_table = _is_table(options)
    for lines in (
        table_lines(Path(options.file), reading) if is_table else waiting_lines(options.file, reading.encoding)
    ):
        fields = [[*line.split(maxsplit=1), "", ""] if options.ids else ["", line] for line in lines]
        results = []
        for (name, *_), score in zip(fields, model.score([text for _, text, *_ in fields], **rules), strict=True):
            result: Result = ({"id": name} if options.ids else {}) | {key: getattr(score, key) for key in FIGURES}
            if options.per_token:
                result["pieces"] = [model.codec.tokenizer.id_to_token(token) for token in score.token_ids]
                result["token_logprobs"] = score.token_logprobs
            if score.words is not None:
                result["words"] = [word._asdict() for word in score.words]
            results.append(result)
        yield results


def _score_documents(model: "TrainedModel", options: Namespace, reading: DataConfig) -> Iterator[list[Result]]:
    labels: deque[Result] = deque()  # of the documents that have been read and not yet scored

    def texts() -> Iterator[Any]:
        for label, document in documents(Path(options.file).expanduser(), reading, options.id_column):
            labels.append(label)
            yield document

    for score in model.score_documents(texts()):
        yield [labels.popleft() | {key: getattr(score, key) for key in [*FIGURES, "bits_per_byte"]}]


def _table(options: Namespace) -> csv.DictWriter:
    if options.documents:
        columns = ["file", "row", "id", *FIGURES, "bits_per_byte"]
    else:
        parts = (
            ["position", "word", "start", "end", "surprisal"] if options.per_word else ["position", "piece", "logprob"]
        )
        columns = ["line", *["id"] * options.ids, *(parts if options.per_word or options.per_token else FIGURES)]
    table = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", delimiter="\t", lineterminator="\n")
    table.writeheader()
    return table


def _tidy(result: Result, number: int) -> list[Result]:
    """A row for each word, for each token, or else for the line."""
    line, parts = {"line": number} | result, result.get("words")
    if "pieces" in result:
        parts = [{"piece": p, "logprob": v} for p, v in zip(result["pieces"], result["token_logprobs"], strict=True)]
    return [line] if parts is None else [line | {"position": n} | part for n, part in enumerate(parts, start=1)]
