from gcnn_lm.cli.arguments import Parser
from gcnn_lm.config.layers import dump_config, load_config


def run(arguments: list[str]) -> None:
    parser = Parser("train")
    parser.add_argument("--print_config", action="store_true", help="print the resolved settings and stop")
    parser.add_config()
    options, settings = parser.read(arguments)
    config = load_config(*options.config or [], settings)
    if options.print_config:
        print(dump_config(config), end="")
        return

    from gcnn_lm.training.launch import launch
    from gcnn_lm.training.ranks import Ranks

    summary = launch(config)
    if (Ranks.from_launcher() or Ranks()).leads:
        print(
            f"{summary['out']}: validation perplexity {summary['valid_perplexity']:.2f} after {summary['steps']:,} "
            f"steps, {summary['train_seconds']:.0f} s at {summary['tokens_per_second']:,.0f} tokens/s"
        )
