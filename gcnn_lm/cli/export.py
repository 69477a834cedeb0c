from pathlib import Path

from gcnn_lm.cli.arguments import Parser
from gcnn_lm.errors import UserError


def run(arguments: list[str]) -> None:
    parser = Parser("export", "RUN --out DIR")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--out", type=str, help="the folder for score.onnx, step.onnx and tokenizer.json")
    parser.add_argument("--int8", action="store_true", help="store the weights in 8 bits, and report what that costs")
    parser.add_argument("--text", type=str, help="the file on which that is measured; unset: the validation split")
    parser.add_trust_code()
    options, _ = parser.read(arguments)
    if not options.out:
        raise UserError("name the folder to write to with --out.")
    if options.text and not options.int8:
        raise UserError("--text measures the cost of --int8. Add that, or drop --text.")

    from gcnn_lm.inference.evaluation import held_out_lines
    from gcnn_lm.inference.export import export, perplexities
    from gcnn_lm.inference.trained import TrainedModel

    model, out = TrainedModel(options.run, "cpu", trust_code=options.trust_code), Path(options.out).expanduser()
    lines = held_out_lines(model, options.text and Path(options.text).expanduser()) if options.int8 else []
    export(model, out, options.int8)
    print(f"{out}: score.onnx and step.onnx, each of {(out / 'score.onnx').stat().st_size / 1e6:,.1f} MB")
    if options.int8:
        full, rounded = perplexities(model, out, lines)
        print(
            f"perplexity of {len(lines):,} lines, each alone: {full:.2f} in fp32 and {rounded:.2f} in int8 "
            f"({rounded / full - 1:+.2%})"
        )
