"""Factors, their statistics, and reports on sweeps and on runs that were made by hand."""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest
import yaml
from helpers import TINY, metrics, summary, write_corpus
from scipy import stats

from gcnn_lm.ablation.factors import Design
from gcnn_lm.ablation.findings import findings
from gcnn_lm.ablation.matching import make_comparable, stack_parameters
from gcnn_lm.ablation.statistics import compare
from gcnn_lm.ablation.sweep_file import load_sweep


def simulated(random, gate_effect, interaction, seeds=3):
    """Seeds shift every arm alike, and the deep arms are five times as noisy."""
    shift, cells = random.normal(0, 0.1, seeds), []
    for (is_b, gate), (is_deep, depth) in itertools.product(enumerate("ab"), enumerate(["shallow", "deep"])):
        mean = 4 + gate_effect * is_b - 0.3 * is_deep + interaction * is_b * is_deep
        cells.append(
            ({"gate": gate, "depth": depth}, dict(enumerate(random.normal(mean + shift, 0.01 + 0.04 * is_deep))))
        )
    return Design(cells, cells[0][0])


def test_intervals_cover_a_known_interaction_and_its_main_and_simple_effects():
    random, covered = np.random.default_rng(0), []
    for design in (simulated(random, 0.05, 0.2) for _ in range(1000)):
        effects = (
            design.effects("gate", "depth") + design.effects("gate") + design.effects("gate", within={"depth": "deep"})
        )
        ratios = [effect.comparison.ratio for effect in effects]
        covered.append([r.low <= np.exp(truth) <= r.high for r, truth in zip(ratios, (0.2, 0.15, 0.25), strict=True)])
    assert np.mean(covered, 0) == pytest.approx([0.95] * 3, abs=0.02)


def test_a_gate_compared_with_itself_wins_no_more_often_than_chance():
    random = np.random.default_rng(1)
    designs = [simulated(random, 0, 0) for _ in range(1000)]
    for within in ({}, {"depth": "deep"}):
        assert np.mean([d.effects("gate", within=within)[0].comparison.finding == "better" for d in designs]) < 0.04


def test_the_findings_say_what_was_found_and_what_was_not():
    assert list(findings(simulated(np.random.default_rng(0), 0, 0.6, seeds=8))) == [
        "b is worse than a at deep. It is not distinguishable from a at shallow.",
        "deep is better than shallow at a. It is worse than shallow at b.",
        "The effect of gate depends on depth, at b, deep.",
    ]


def test_runs_with_other_seeds_are_compared_as_independent():
    ours, theirs = {1: 4.0, 2: 4.2, 3: 4.1}, {7: 4.5, 8: 4.8}
    expected = stats.ttest_ind([*ours.values()], [*theirs.values()], equal_var=False).confidence_interval()
    assert np.log(compare(ours, theirs, 1).ratio[1:]) == pytest.approx(expected)


def write_sweep(folder, corpus, **content):
    settings = TINY | {"data.path": str(corpus), "model.width": 32, "train.max_steps": 6, "train.window": 32}
    (folder / "sweep.yaml").write_text(
        yaml.safe_dump({"settings": settings, "rate_factors": [1]} | content, sort_keys=False)
    )
    return str(folder / "sweep.yaml")


GRID = {"model.gate": ["glu", "relu"], "model.depth": [1, 3]}


@pytest.mark.parametrize(
    ("said", "sizes"), [({}, 2), ({"match_within": ["model.depth"]}, 2), ({"match": "parameters"}, 1)]
)
def test_a_grid_over_depth_is_matched_within_each_depth_unless_it_says_otherwise(tmp_path, corpus, said, sizes):
    arms = make_comparable(
        load_sweep(write_sweep(tmp_path, corpus, grid=GRID, **said, settings={"model.width": 128}))
    ).arms
    shallow, deep, other_shallow, other_deep = (stack_parameters(arm.config.model) for arm in arms)
    assert (other_shallow, other_deep) == pytest.approx((shallow, deep), rel=0.02)
    assert deep == pytest.approx(shallow * (3 if sizes == 2 else 1), rel=0.02)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_factorial_sweep_with_a_missing_cell_and_a_diverged_arm(command, corpus, tmp_path):
    arguments, out = ["sweep", "--config", write_sweep(tmp_path, corpus, grid=GRID, seeds=[1, 2])], tmp_path / "out"
    code, printed, err = command(*arguments, "--out", out, "--workers", 1)
    assert code == 0 and "[1 of 8 done, 1 running, 0:00:" in err and "[8 of 8 done, 0 running, 0:00:00 left]" in err
    nll = {(r["model.gate"], r["model.depth"], r["seed"]): float(r["nll"]) for r in rows(out / "results.csv")}
    ratio = np.exp(np.mean([nll["relu", "3", seed] - nll["glu", "3", seed] for seed in "12"]))
    assert (
        f"| depth=3 | {ratio:.3f} (" in (out / "results.md").read_text()
        and "within each level of model.depth" in printed
    )
    assert all(line in (out / "results.md").read_text() for line in printed.split("\n\n")[0].splitlines())
    assert all(
        (out / "figures" / f"{n}.pdf").exists()
        for n in ("perplexity-model-depth", "gradient-over-time", "paths-over-time")
    )

    gradients, cell = rows(out / "gradients.csv"), rows(out / "results.csv")[-1]["run"]
    assert len({(r["run"], r["step"], r["layer"]) for r in gradients}) == len(gradients) == 2 * 4 * (1 + 3)
    assert float(gradients[-1]["input_grad_norm"]) == metrics(out / cell)[-1]["gradients"][-1]["input_grad_norm"]
    assert [float(r["loss"]) for r in rows(out / "curves.csv") if r["run"] == cell] == [
        r["loss"] for r in metrics(out / cell)
    ]
    assert (out / "results.tex").read_text().count(r"\\") == 5 and r"(95\%)" in (out / "results.tex").read_text()

    shutil.rmtree(out / rows(out / "results.csv")[0]["run"])
    for result in (out / cell).parent.glob("seed-*/result.json"):
        result.write_text(json.dumps(json.loads(result.read_text()) | {"status": "diverged"}))
    code, printed, _ = command("report", out)
    assert code == 0 and all(w in printed for w in ("1 runs are not done", "2 of 2 runs diverged", "no runs to pair"))


def test_a_stored_sweep_over_depth_keeps_its_arms(command, refused, corpus, tmp_path):
    grid, out = {"model.depth": [1, 2]}, ["--out", tmp_path / "out", "--workers", 1]
    assert (
        command("sweep", "--config", write_sweep(tmp_path, corpus, grid=grid, seeds=[1], match="parameters"), *out)[0]
        == 0
    )
    plan = json.loads((path := tmp_path / "out" / "sweep.json").read_text())
    plan["target_parameters"], _ = plan.pop("targets")["[]"], plan.pop("match_within")  # as format 1 has it
    path.write_text(json.dumps(plan))
    assert command("sweep", "--config", write_sweep(tmp_path, corpus, grid=grid, seeds=[2]), *out)[0] == 0
    assert [row["inner_width"] for row in rows(tmp_path / "out" / "results.csv")] == ["32", "32", "16", "16"]
    assert "match_within was []" in refused(
        "sweep", "--config", write_sweep(tmp_path, corpus, grid=grid, match_within=[*grid]), *out
    )


def test_runs_made_by_hand_are_grouped_pooled_and_judged(train, command, refused, tmp_path):
    short = {"train.max_steps": 6}
    runs = [train(short | {"model.gate": g, "seed": s}, f"{g}{s}") for g in ("glu", "relu") for s in (1, 2)]
    code, printed, _ = command("report", *runs, runs[0], "--out", tmp_path / "report")
    losses = np.reshape([summary(run)["valid_loss"] for run in runs], (2, 2)).mean(1)
    assert code == 0 and f"{np.exp(losses[1] - losses[0]):.3f} (" in printed
    assert "The sizes differ" in printed and "is left out" in printed
    assert [row["arm"] for row in rows(tmp_path / "report" / "results.csv")] == ["glu", "glu", "relu", "relu"]

    other = {"train.max_steps": 9, "data.path": write_corpus(tmp_path / "text", train=["a b"] * 99, valid=["a"])}
    printed = command("report", runs[0], train(other, "other"), "--out", tmp_path / "report")[1]
    assert all(words in printed for words in ("do not compare", "unequal budgets", "tokenizers differ"))
    assert "--out" in refused("report", *runs) and "holds no run" in refused(
        "report", tmp_path, "--out", tmp_path / "x"
    )
    (tmp_path / "results.csv").write_text("mine")
    assert "would be lost" in refused("report", *runs, "--out", tmp_path)


def test_one_run_has_its_own_page_and_thirty_arms_of_one_seed_fit(command, run, tmp_path):
    code, printed, err = command("report", run, "--out", tmp_path / "one")
    assert code == 0 and f"{summary(run)['valid_perplexity']:.1f}" in printed and err.endswith("report.html\n")
    assert {"training.svg", "gradient-over-time.svg"} <= {
        path.name for path in (tmp_path / "one" / "figures").iterdir()
    }
    for number in range(30):
        stored = summary(
            copy := shutil.copytree(run, tmp_path / f"run-{number}", ignore=shutil.ignore_patterns("*.ckpt"))
        )
        stored["identity"]["model.gate"] = f"mine:gate_{number}"
        (copy / "summary.json").write_text(json.dumps(stored))
    code, printed, _ = command("report", *tmp_path.glob("run-*"), "--out", tmp_path / "many")
    assert code == 0 and "Each arm has one seed" in printed and len(rows(tmp_path / "many" / "results.csv")) == 30
