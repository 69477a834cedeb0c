import logging
from pathlib import Path

from gcnn_lm.cli.arguments import Parser
from gcnn_lm.config.layers import load_config
from gcnn_lm.errors import UserError

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> None:
    parser = Parser("prepare")
    parser.add_argument("--out", type=str, help="also copy the result to this folder, which --data.path accepts")
    parser.add_config(prefix="data")
    options, settings = parser.read(arguments)
    config = load_config(*options.config or [], settings)
    if options.out and Path(options.out).resolve() == Path(config.data.path or config.data.train or "").resolve():
        raise UserError("--out is the corpus itself, whose text would be ignored from then on. Choose another folder.")

    from gcnn_lm.corpus.prepare import prepare

    corpus = prepare(config.data)
    if options.out:
        corpus = corpus.copy_to(Path(options.out).expanduser())
    sizes = ", ".join(f"{name} {facts['tokens']:,}" for name, facts in corpus.manifest["splits"].items())
    log.info("vocabulary %s; tokens: %s", f"{corpus.manifest['vocab_size']:,}", sizes)
    print(corpus.folder)
