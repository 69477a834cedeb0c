import re
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from jsonargparse.typing import PositiveInt

from gcnn_lm.ablation.sweep_file import Arm, Sweep, load_sweep
from gcnn_lm.ablation.workers import Slots, find_slots
from gcnn_lm.cli.arguments import Parser
from gcnn_lm.cli.report import show_report
from gcnn_lm.cli.tables import print_table
from gcnn_lm.errors import UserError
from gcnn_lm.runs.sweep_folder import RESULT, SweepFolder


def run(arguments: list[str]) -> None:
    parser = Parser("sweep", "--config SWEEP [--config CONFIG ...]")
    parser.add_argument("--dry_run", action="store_true", help="print the cells and their cost, and stop")
    parser.add_argument("--seeds", type=list[int], help="in place of the file's, such as [1,2,3]")
    parser.add_argument("--match", type=Literal["parameters", "width"], help="what the arms have in common")
    parser.add_argument(
        "--workers", type=PositiveInt, help="cells at once; unset: one for each core, or up to 4 for each GPU"
    )
    parser.add_argument(
        "--shard", type=str, default="0/1", help="i/n runs every n-th arm, from the i-th; i starts at 0"
    )
    parser.add_config()
    options, settings = parser.read(arguments)
    if not options.config:
        raise UserError("name a sweep file or preset, as in --config gates-quick.")
    shard = re.fullmatch(r"(\d+)/(\d+)", options.shard)
    if not shard or int(shard[1]) >= int(shard[2]):
        raise UserError(f"--shard must be i/n, with i from 0 to n - 1, not {options.shard}.")
    sweep = load_sweep(options.config[0], options.config[1:], settings, seeds=options.seeds, match=options.match)
    folder = SweepFolder(Path(sweep.arms[0].config.out or sweep.default_out).expanduser())

    from gcnn_lm.ablation.plan import make_plan, save_plan
    from gcnn_lm.ablation.runner import run_arms

    sweep, plan = make_plan(sweep, folder)
    largest = max(plan["arms"][arm.name]["parameters"] * arm.config.train.tokens_per_step for arm in sweep.arms)
    slots = find_slots(sweep.arms[0].config.train, options.workers, largest)
    arms = sweep.arms[int(shard[1]) :: int(shard[2])]
    if options.dry_run:
        _print_cost(sweep, arms, plan, folder, slots)
        return
    save_plan(plan, folder)
    run_arms(sweep, arms, folder, slots)

    from gcnn_lm.ablation.report import report_on_sweep

    named = {plugin for arm in sweep.arms for plugin in arm.config.model.plugins}
    show_report(report_on_sweep(folder, named.__contains__), folder.path)


def _print_cost(sweep: Sweep, arms: list[Arm], plan: dict[str, Any], folder: SweepFolder, slots: Slots) -> None:
    from gcnn_lm.ablation.estimate import seconds_per_cell
    from gcnn_lm.ablation.runner import expected_cells, starting_rates
    from gcnn_lm.corpus.prepare import prepare
    from gcnn_lm.model.hardware import tune_process

    tune_process()
    corpora = {data: prepare(data) for data in {arm.config.data for arm in arms}}
    rows, cells, seconds, weights = [], 0, 0.0, [0]
    for arm in arms:
        entry, each = plan["arms"][arm.name], seconds_per_cell(arm.config, corpora[arm.config.data], slots.threads)
        rates = starting_rates(arm, sweep) if len(sweep.rate_factors) > 1 else []
        left = sum(not (cell / RESULT).exists() for cell in expected_cells(arm, sweep, folder))
        cells, seconds = cells + left, seconds + left * each
        weights += [4 * entry["parameters"]] * len(sweep.seeds)
        sizes = [f"{entry[key] or 0:,}" for key in ("inner_width", "stack_parameters", "parameters", "steps")]
        lists = [" ".join(f"{value:g}" for value in values) or "-" for values in (rates, sweep.seeds)]
        rows.append([arm.name, *sizes, *lists, str(left), f"{each:,.0f} s"])
    print_table(
        ["arm", "inner width", "stack size", "parameters", "steps", "rates", "seeds", "cells left", "each"], rows
    )
    # A running cell also holds a checkpoint of three times its weights, and a second one while it saves.
    disk = sum(weights) + 7 * max(weights) * len(slots.gpus)
    duration = timedelta(seconds=round(seconds / len(slots.gpus)))
    print(
        f"\n{cells} cells on {len(slots.gpus)} workers: about {duration} and "
        f"{disk / 1e6:,.0f} MB in {folder.path}. Widening a rate search adds up to 2 cells an arm."
    )
