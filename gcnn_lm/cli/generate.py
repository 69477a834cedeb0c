from dataclasses import replace

from jsonargparse.typing import PositiveInt

import gcnn_lm
from gcnn_lm.cli.arguments import Parser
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

    from gcnn_lm.model.hardware import tune_process

    tune_process()
    model = gcnn_lm.load(options.run, device=options.device, precision=options.precision)
    for index in range(options.samples):
        seeded = replace(sampling, seed=None if sampling.seed is None else sampling.seed + index)
        print(("---\n" if index else "") + options.prompt, end="")
        for text in model.stream(options.prompt, **seeded.flat()):
            print(text, end="", flush=True)
        print()
