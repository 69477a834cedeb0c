from dataclasses import replace

from jsonargparse.typing import PositiveInt

from gcnn_lm.cli.arguments import Parser, open_model
from gcnn_lm.inference.sampling import Sampling


def run(arguments: list[str]) -> None:
    parser = Parser("generate", "RUN")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--prompt", default="", help="the text to continue")
    parser.add_argument("--samples", type=PositiveInt, default=1, help="each takes the seed after the one before")
    for name, field, default in Sampling().leaves():
        parser.add_argument(f"--{name}", type=field.type, default=default, help=field.metadata["help"])
    parser.add_model_options()
    options, _ = parser.read(arguments)
    sampling = Sampling(**{name: options[name] for name in Sampling().flat()})

    model = open_model(options.run, options)
    for index in range(options.samples):
        seeded = replace(sampling, seed=None if sampling.seed is None else sampling.seed + index)
        pieces = model.stream(options.prompt, **seeded.flat())
        print(("---\n" if index else "") + options.prompt, end="")
        for text in pieces:
            print(text, end="", flush=True)
        print()
