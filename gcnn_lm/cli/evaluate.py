import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from jsonargparse.typing import PositiveInt

from gcnn_lm.cli.arguments import Parser, open_model
from gcnn_lm.cli.tables import number, print_table
from gcnn_lm.files import to_json
from gcnn_lm.inference.caveats import caveats

log = logging.getLogger(__name__)

FIGURES = {
    "run": "s",
    "status": "s",
    "step": ",",
    "split": "s",
    "tokens": ",",
    "perplexity": ",.2f",
    "word_perplexity": ",.2f",
    "bits_per_byte": ".4f",
    "unknown_rate": ".2%",
}
LAYER_FIGURES = {
    "weight_grad_norm": ("weights", ".3g"),
    "weight_grad_rms": ("weight RMS", ".2e"),
    "input_grad_norm": ("input", ".3g"),
    "value_path_norm": ("value path", ".3g"),
    "gate_path_norm": ("gate path", ".3g"),
    "gate_opening": ("opening", ".3f"),
    "saturated": ("saturated", ".1%"),
    "dead": ("dead", ".1%"),
    "memory_length": ("memory", ".1f"),
    "residual_gate": ("residual gate", ".3f"),
}


def run(arguments: list[str]) -> None:
    parser = Parser("evaluate", "RUN [RUN ...]")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders")
    parser.add_argument("--split", type=Literal["train", "valid", "test"], default="valid", help="of each run's corpus")
    parser.add_argument("--text", type=str, help="score this file instead of a split")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each run")
    parser.add_argument("--chunk", type=PositiveInt, help="tokens at a time; it does not change the result")
    parser.add_model_options()
    parser.add_sections("data")
    options, data_settings = parser.read(arguments)

    from gcnn_lm.inference.evaluation import evaluate

    text = options.text and Path(options.text).expanduser()
    results = []
    for run in options.runs:
        result = evaluate(open_model(run, options), options.split, text, data_settings, options.chunk)
        results.append(result)
        if options.json:
            print(to_json(result), flush=True)
    if not options.json:
        print_table(["", *(result["gate"] for result in results)], _rows(results))
        for result in results:
            _print_layers(result)
    for note in caveats(results):
        (log.warning if options.json else print)(note)


def _rows(results: list[dict[str, Any]]) -> Iterator[list[str]]:
    for name, style in (FIGURES | {"memory_gate": ".3f"}).items():
        if name in FIGURES or any(result[name] is not None for result in results):
            yield [name.replace("_", " "), *(number(result[name], style) for result in results)]
    for name in ("perplexity", "word_perplexity", "bits_per_byte") if "cached" in results[0] else ():
        yield [
            f"cached {name.replace('_', ' ')}",
            *(number(result["cached"][name], FIGURES[name]) for result in results),
        ]


def _print_layers(result: dict[str, Any]) -> None:
    layers = result["gradients"]
    shown = {name: shape for name, shape in LAYER_FIGURES.items() if any(layer[name] is not None for layer in layers)}
    print(f"\nGradient norms and gates of {result['run']}")
    rows = (
        [str(layer["layer"]), *(number(layer[name], style) for name, (_, style) in shown.items())] for layer in layers
    )
    print_table(["layer", *(title for title, _ in shown.values())], rows)
