"""Reports on sweeps and on runs that were made by hand."""

import csv
import json
import shutil

import numpy as np
import pytest
import yaml
from helpers import TINY, metrics, summary, write_corpus

from gcnn_lm.ablation.drawing import Line, lines
from gcnn_lm.ablation.matching import make_comparable, stack_parameters
from gcnn_lm.ablation.sweep_file import load_sweep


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
    assert code == 0 and all(w in printed for w in ("yet: glu, depth=1, seed 1", "(2 of 2 runs)", "not compared"))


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


@pytest.mark.parametrize("words", [["a", "b"], ["c", "d"]], ids=["one tokenizer", "two tokenizers"])
def test_a_sweep_over_corpora_compares_gates_within_each_and_not_the_corpora(command, tmp_path, words):
    paths = [
        str(write_corpus(tmp_path / name, train=[" ".join(pair)] * 99, valid=pair, test=pair * repeats))
        for name, pair, repeats in (("x", ["a", "b"], 1), ("y", words, 3))
    ]
    sweep = write_sweep(tmp_path, paths[0], grid={"data.path": paths, "model.gate": ["glu", "gtu"]}, seeds=[1])
    code, printed, err = command("sweep", "--config", sweep, "--out", tmp_path / "out", "--workers", 1)
    assert code == 0 and "do not compare" in printed.splitlines()[0], err
    assert "Ratio of perplexity to glu" in printed and "Ratio of perplexity to path" not in printed


def test_runs_with_time_budgets_keep_their_seconds_and_curves_and_no_figure_is_left_over(train, command, tmp_path):
    runs = [
        train({"train.max_seconds": seconds, "train.max_steps": None, "seed": seed}, f"run-{seed}")
        for seed, seconds in enumerate([0.2, 0.2, 0.3])
    ]
    out = tmp_path / "report"
    assert command("report", *runs, "--out", out)[0] == 0
    logged = [row for row in rows(out / "curves.csv") if row["run"] == str(runs[2])]
    assert [float(row["seconds"]) for row in logged] == [row["seconds"] for row in metrics(runs[2])]
    assert {row["budget.seconds"] for row in logged} == {"0.3"} and (out / "figures" / "perplexity.pdf").exists()

    (out / "figures" / "mine.svg").write_text("<svg/>")
    assert command("report", *runs[:2], "--out", out)[0] == 0
    left = {path.name for path in (out / "figures").iterdir()}
    assert {"mine.svg", "learning-tokens.svg"} <= left and not left & {"perplexity.svg", "perplexity.pdf"}


def test_a_plot_shows_its_intervals_unless_they_would_flatten_its_lines():
    for low, high, expected in ((50, 58, (50, 58)), (1, 5000, (54 / 1.25, 55 * 1.25))):
        line = Line("glu", {"color": "blue"}, [1024, 2048], [54, 55], [low] * 2, [high] * 2)
        (axes,) = lines({"": [line]}, "width", "perplexity", ticked=True).axes
        assert axes.get_ylim() == pytest.approx(expected, abs=0.5)
        assert [label.get_text() for label in axes.get_xticklabels()] == ["1,024", "2,048"]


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
    assert all(
        words in printed for words in ("do not compare", "unequal budgets", "tokenizers differ", "corpora differ")
    )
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
