from gcnn_lm import configure
from gcnn_lm.cli.arguments import Parser
from gcnn_lm.config.layers import dump_config

MAIN_SETTINGS = [
    *("data.path", "data.tokenizer", "out"),
    *("model.gate", "model.width", "model.depth"),
    *("train.max_epochs", "train.max_seconds", "train.devices"),
]


def run(arguments: list[str]) -> None:
    parser = Parser("train")
    parser.add_config(main=MAIN_SETTINGS)
    parser.add_argument("--print_config", action="store_true", help="print the resolved settings and stop")
    parser.add_trust_code()
    options, settings = parser.read(arguments)
    config = configure(*options.config or [], settings, trust_code=options.trust_code)
    if options.print_config:
        print(dump_config(config), end="")
        return

    from gcnn_lm.model.hardware import tune_process
    from gcnn_lm.training.launch import launch
    from gcnn_lm.training.ranks import Ranks

    tune_process()
    summary = launch(config)
    if (Ranks.from_launcher() or Ranks()).rank == 0:
        speed = f" at {summary['tokens_per_second']:,.0f} tokens/s" if summary["tokens_per_second"] else ""
        compiling = f", of which {summary['compile_seconds']:.0f} s compiling" if summary.get("compile_seconds") else ""
        print(
            f"{summary['out']}: validation perplexity {summary['valid_perplexity']:.2f} for the model of step "
            f"{summary['best_step']:,}, which is kept; trained for {summary['train_seconds']:.0f} s{speed}{compiling}"
        )
