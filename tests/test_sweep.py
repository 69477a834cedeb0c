import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
import yaml
from helpers import TINY, assert_identical, best_weights, finish, start, summary, wait_until
from scipy import stats

import gcnn_lm
from gcnn_lm.ablation.cell import run_cell
from gcnn_lm.ablation.findings import verdict
from gcnn_lm.ablation.matching import make_comparable, stack_parameters
from gcnn_lm.ablation.notes import notes
from gcnn_lm.ablation.results import read_sweep
from gcnn_lm.ablation.runner import search_rate
from gcnn_lm.ablation.statistics import compare, estimate
from gcnn_lm.ablation.sweep_file import load_sweep
from gcnn_lm.ablation.workers import find_slots
from gcnn_lm.config import TrainConfig
from gcnn_lm.gates import GATES
from gcnn_lm.model.hardware import using_threads
from gcnn_lm.runs.sweep_folder import SweepFolder

HOSTILE = "=1+1 <script>$x^$|/.."
ARMS = {"glu": {}, "again": {}, HOSTILE: {"model.gate": "relu"}, "wild": {"optim.lr": 1e5}}

pytestmark = pytest.mark.xdist_group("sweep")  # these share one finished sweep


def write_sweep(folder, corpus, **content):
    settings = TINY | {"data.path": str(corpus), "model.width": 32, "train.valid_every": 10}
    (folder / "sweep.yaml").write_text(
        yaml.safe_dump({"settings": settings, "seeds": [1, 2]} | content, sort_keys=False)
    )
    return ["sweep", "--config", folder / "sweep.yaml", "--out", folder / "out"]


def table(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def swept(tmp_path_factory, corpus):
    """A sweep that was killed, then stopped, and then finished by two shards at once."""
    folder = tmp_path_factory.mktemp("sweep")
    arguments, out = write_sweep(folder, corpus, arms=ARMS, rate_factors=[1, 2]), folder / "out"
    for cells, stop, code in ((2, "kill", -9), (6, "terminate", 143)):
        job = start(*arguments, "--workers", 1)
        wait_until(lambda: len(list(out.glob("arms/*/*/result.json"))) >= cells, job)  # noqa: B023
        getattr(job, stop)()
        ended = finish(job, timeout=10)
        assert ended[0] == code and "Traceback" not in ended[2], ended
    done = {path: path.stat().st_mtime_ns for path in out.glob("arms/*/*/result.json")}
    shards = [start(*arguments, "--shard", f"{index}/2", "--workers", 1) for index in (0, 1)]
    for code, _, err in map(finish, shards):
        assert code == 0, err
    assert done == {path: path.stat().st_mtime_ns for path in done}
    return out


def test_a_killed_and_sharded_sweep_has_every_run_once(swept):
    rows = table(swept)
    assert [(row["arm"].lstrip("'"), row["seed"]) for row in rows] == [(arm, seed) for arm in ARMS for seed in "12"]
    assert [row["status"] for row in rows] == ["finished"] * 6 + ["diverged"] * 2
    assert [row["model.gate"] for row in rows[3:5]] == ["glu", "relu"]
    assert all(row["optim.lr"] == row["lr"] for row in rows)
    assert not [*swept.glob("arms/*/*/checkpoints"), *swept.glob("arms/*/rate-*/model")]


def test_a_cell_equals_the_same_run_made_alone(swept, tmp_path, command):
    cell = swept / table(swept)[5]["run"]
    gcnn_lm.train(cell / "config.yaml", {"out": tmp_path})
    assert_identical(best_weights(tmp_path), best_weights(cell))
    alone = json.loads(command("evaluate", tmp_path, "--split", "test", "--json")[1])
    assert float(table(swept)[5]["perplexity"]) == pytest.approx(alone["perplexity"], rel=1e-6)
    trials = [summary(run) for run in cell.parent.glob("rate-*")]
    assert min(trials, key=lambda run: run["valid_loss"])["identity"]["optim.lr"] == float(table(swept)[5]["lr"])
    assert not {run["identity"]["seed"] for run in trials} & {1, 2}


def test_the_report_is_rebuilt_from_a_moved_folder(swept, tmp_path, command):
    moved = shutil.copytree(swept, tmp_path / "moved", ignore=shutil.ignore_patterns("report.html", "figures"))
    code, out, _ = command("report", moved)
    lines = {line.split()[0]: line for line in out.splitlines()[2:] if line}
    assert code == 0 and "not distinguishable" in lines["again"] and "2 of 2" in lines["wild"]
    assert "among the arms that never diverged" in out.splitlines()[0] and not out.startswith("wild")
    page = (moved / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "http" not in page.split("base64")[0]
    assert page.count("<img") == len(list(moved.glob("figures/*.pdf"))) > 12
    assert table(moved)[4]["arm"] == f"'{HOSTILE}"
    assert r"\<script\>\$x^\$\|" in (moved / "results.md").read_text()


def test_an_arm_that_diverged_once_never_wins_and_validation_chooses(swept, tmp_path):
    results = read_sweep(SweepFolder(swept))
    _, again, relu, _ = results.arms
    for run in again.runs.values():
        run.result["valid_loss"] = 0.2
        run.result["test"]["nll"] += 1
    relu.runs[1].result["valid_loss"], relu.runs[2].result["status"] = 0.1, "diverged"
    assert verdict(results).startswith("again is best on validation") and "worse than glu" in verdict(results)
    assert any("1 of 2 runs diverged" in note for note in notes(results))
    assert results.comparison(relu).finding == "diverged"


def test_seeds_and_arms_are_added_and_a_different_sweep_is_refused(swept, tmp_path, corpus, command, refused):
    shutil.copytree(swept, tmp_path / "out")
    arguments = write_sweep(tmp_path, corpus, arms={"glu": {}, "wide": {"model.kernel": 2}}, rate_factors=[1, 2])
    assert "model.dropout was 0.1" in refused(*arguments, "--model.dropout", 0.3)
    assert "train.max_steps was 30" in refused(*arguments, "--train.max_steps", 40)
    assert command(*arguments, "--seeds", "[3]", "--workers", 1)[0] == 0
    rows = table(tmp_path / "out")
    assert [row for row in rows if row["seed"] != "3"][0]["nll"] == table(swept)[0]["nll"]  # noqa: RUF015
    assert [row["arm"] for row in rows if row["seed"] == "3"] == ["glu", "wide"] and len(rows) == 10


def test_a_cell_keeps_to_its_threads_while_it_is_tested(settings, monkeypatch):
    monkeypatch.setattr("gcnn_lm.ablation.cell.evaluate", lambda *_: torch.get_num_threads())
    with using_threads(3):
        assert run_cell(gcnn_lm.configure(settings), is_final=True)["test"] == 1


def test_a_dry_run_prints_the_cost_and_writes_nothing(tmp_path, corpus, command):
    code, out, _ = command(*write_sweep(tmp_path, corpus, grid={"model.gate": ["glu", "tanh"]}), "--dry_run")
    assert code == 0 and "10 cells" in out and "MB" in out and "0.005 0.01 0.02" in out
    assert f"{2 * (4 * 32 * 64 + 64 + 32 * 32 + 32):,}" in out and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "grid is empty"),
        ({"grid": {"model.gate": []}}, "at least one value"),
        ({"grid": ["glu"]}, "'grid' must be"),
        ({"grid": {"model.gat": ["glu"]}}, "Did you mean 'model.gate'"),
        ({"grid": {"model.gate": ["glue"]}}, "Did you mean 'glu'"),
        ({"gird": {}}, "Did you mean 'grid'"),
        ({"grid": {"model.kind": ["conv", "lstm"], "model.kernel": [2, 3]}}, "model.kernel has no effect"),
        ({"grid": {"seed": [1, 2]}}, "under 'seeds'"),
        ({"grid": {"train.max_seconds": [1]}}, "time budget"),
        ({"arms": ARMS, "seeds": [1, 1]}, "twice"),
        ({"arms": ARMS, "baseline": "gtu"}, "unknown baseline"),
        ({"grid": {"model.depth": [1, 40]}, "match": "parameters"}, "cannot be matched"),
        ({"grid": {"model.depth": [1, 2]}, "match_within": ["depth"]}, "does not vary"),
        ({"grid": {"model.gate": ["glu", "relu"], "model.projection": [False]}}, "cannot be matched"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_training(tmp_path, corpus, refused, content, message):
    assert message in refused(*write_sweep(tmp_path, corpus, **content))
    assert not (tmp_path / "out").exists()


def test_sizes_match_for_every_gate_by_inner_width_alone(tmp_path, corpus):
    arms = {gate: {"model.gate": gate} for gate in GATES} | {"lstm": {"model.kind": "lstm"}, "far": {"model.kernel": 9}}
    path = write_sweep(tmp_path, corpus, arms=arms)[2]
    matched = make_comparable(load_sweep(path, flags={"model.width": 128})).arms
    sizes = [stack_parameters(arm.config.model) for arm in matched]
    assert max(sizes) / min(sizes) <= 1.02
    assert {(arm.config.model.width, arm.config.model.depth, arm.config.train.window) for arm in matched} == {
        (128, 2, 64)
    }
    assert all(arm.config.model.inner_width is None for arm in make_comparable(load_sweep(path, match="width")).arms)


@pytest.mark.parametrize(
    ("best", "chosen", "tried", "at_edge"),
    [(2, 2, 3, False), (4, 4, 4, False), (8, 8, 5, False), (100, 16, 5, True), (0.01, 0.25, 5, True)],
)
def test_the_rate_grid_widens_at_most_twice(best, chosen, tried, at_edge):
    found = search_rate([1, 2, 4], lambda rates: [abs(math.log(rate / best)) for rate in rates])
    assert (found["lr"], len(found["trials"]), found["at_edge"]) == (chosen, tried, at_edge)


def test_a_search_in_which_all_diverge_looks_lower():
    assert search_rate([1, 2, 4], lambda rates: [1 / rate if rate < 1 else math.inf for rate in rates])["lr"] == 0.5


def test_intervals_match_scipy_and_the_t_table():
    arm, baseline = [4.71, 4.69, 4.75, 4.70], [4.66, 4.65, 4.68, 4.67]
    assert estimate(arm)[1:] == pytest.approx(stats.t.interval(0.95, 3, np.mean(arm), stats.sem(arm)))
    assert estimate([1, 2, 3]) == pytest.approx((2, 2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)
    paired, seeds = stats.ttest_rel(arm, baseline), dict(enumerate(baseline))
    found = compare(dict(reversed(list(enumerate([*arm, 9.0])))), seeds, comparisons=2)
    assert found.ratio[1:] == pytest.approx(np.exp(paired.confidence_interval(0.975)))
    assert found.finding == "worse"
    assert compare(dict(enumerate(arm)), seeds, comparisons=8).finding == "not distinguishable"
    assert compare({0: 1.0}, seeds, 1).ratio.low is None and estimate([4.7]).low is None


def test_noise_is_rarely_called_a_difference():
    random = np.random.default_rng(0)
    alarms = 0
    for _ in range(200):
        baseline, *arms = (dict(enumerate(losses)) for losses in random.normal(4.7, 0.01, (4, 3)))
        alarms += any(compare(arm, baseline, 3).finding != "not distinguishable" for arm in arms)
    assert 0 < alarms <= 15


@pytest.mark.parametrize("workers", [None, 1])
def test_a_sweep_heeds_omp_num_threads(monkeypatch, workers):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert find_slots(TrainConfig(devices="cpu"), workers, largest_cell=1) == ([None], 1)
