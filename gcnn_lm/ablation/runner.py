"""Runs each arm: a search for its learning rate on validation, then fresh seeds at that rate."""

import math
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from gcnn_lm.ablation.progress import Progress
from gcnn_lm.ablation.sweep_file import SEARCH_SEED, Arm, Sweep
from gcnn_lm.ablation.workers import Slots, Submit, start_workers
from gcnn_lm.config.layers import load_config
from gcnn_lm.files import read_json, write_json
from gcnn_lm.runs.sweep_folder import RESULT, SweepFolder

MOST_WIDENINGS = 2


def starting_rates(arm: Arm, sweep: Sweep) -> list[float]:
    return [_rounded(arm.config.optim.lr * factor) for factor in sweep.rate_factors]


def expected_cells(arm: Arm, sweep: Sweep, folder: SweepFolder) -> list[Path]:
    """Unless its rate search widens."""
    rates = starting_rates(arm, sweep) if len(sweep.rate_factors) > 1 else []
    return [*(folder.search_cell(arm.name, r) for r in rates), *(folder.final_cell(arm.name, s) for s in sweep.seeds)]


def search_rate(rates: list[float], measure: Callable[[list[float]], list[float]]) -> dict[str, Any]:
    """`measure` gives each rate's validation loss, infinite where it diverged. A single rate is not searched."""
    if len(rates) == 1:
        return {"lr": rates[0], "at_edge": False, "trials": []}
    losses: dict[float, float] = {}
    for _ in range(1 + MOST_WIDENINGS):
        losses |= zip(rates, measure(rates), strict=True)
        tried = sorted(losses)
        best = min(tried, key=losses.__getitem__)  # the lowest rate, if all diverged
        if not (at_edge := best in (tried[0], tried[-1])):
            break
        neighbour = tried[1] if best == tried[0] else tried[-2]
        rates = [_rounded(best * best / neighbour)]
    return {"lr": best, "at_edge": at_edge, "trials": [{"lr": rate, "valid_loss": losses[rate]} for rate in tried]}


def run_arms(sweep: Sweep, arms: list[Arm], folder: SweepFolder, slots: Slots) -> None:
    cells = {arm.name: [(cell / RESULT).exists() for cell in expected_cells(arm, sweep, folder)] for arm in arms}
    left = {name: done.count(False) for name, done in cells.items()}
    progress = Progress(left, sum(map(sum, cells.values())), len(slots.gpus))
    # A thread for each arm only waits for its cells, so that one arm's search never leaves a worker idle.
    with ThreadPoolExecutor(max(1, len(arms))) as threads, start_workers(slots) as submit:
        runs = [threads.submit(_ArmRun(sweep, arm, folder, submit, slots.threads, progress).run) for arm in arms]
        for finished in as_completed(runs):
            finished.result()


class _ArmRun:
    def __init__(
        self, sweep: Sweep, arm: Arm, folder: SweepFolder, submit: Submit, threads: int, progress: Progress
    ) -> None:
        self.sweep, self.arm, self.folder, self.submit, self.progress = sweep, arm, folder, submit, progress
        group = arm.config.log.wandb_group or folder.path.absolute().name
        self.config = load_config({"train.threads": threads, "log.wandb_group": group}, base=arm.config)

    def run(self) -> None:
        name, path = self.arm.name, self.folder.search(self.arm.name)
        if not path.exists():
            write_json(path, search_rate(starting_rates(self.arm, self.sweep), self._validation_losses))
        rate = read_json(path)["lr"]
        self._results([(self.folder.final_cell(name, seed), rate, seed) for seed in self.sweep.seeds])

    def _validation_losses(self, rates: list[float]) -> list[float]:
        cells = [(self.folder.search_cell(self.arm.name, rate), rate, SEARCH_SEED) for rate in rates]
        return [result.get("valid_loss", math.inf) for result in self._results(cells)]

    def _results(self, cells: list[tuple[Path, float, int]]) -> list[dict[str, Any]]:
        pending = {}
        for out, rate, seed in cells:
            if not (out / RESULT).exists():
                config = load_config({"out": out, "optim.lr": rate, "seed": seed}, base=self.config)
                self.progress.queue(self.arm.name, out in expected_cells(self.arm, self.sweep, self.folder))
                pending[out] = self.submit(config, seed != SEARCH_SEED)
        for out, _, seed in cells:  # in order: as_completed never wakes for a future that the pool cancels
            if out in pending:
                self._announce(pending[out].result())
            for unwanted in ["checkpoints", "model"] if seed == SEARCH_SEED else ["checkpoints"]:
                shutil.rmtree(out / unwanted, ignore_errors=True)
        return [read_json(out / RESULT) for out, _, _ in cells]

    def _announce(self, result: dict[str, Any]) -> None:
        cell = "rate search" if result["seed"] == SEARCH_SEED else f"seed {result['seed']}"
        outcome = f"valid {math.exp(result['valid_loss']):.2f}" if "valid_loss" in result else result["status"]
        name = self.arm.name
        self.progress.finish(name, result["wall_seconds"], f"{name}, {cell}, rate {result['lr']:g}: {outcome}")


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")
