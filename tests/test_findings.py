"""What a report says about results whose truth is known."""

import itertools
import json

import numpy as np
import pytest
from helpers import summary
from scipy import stats

from gcnn_lm.ablation.factors import Design
from gcnn_lm.ablation.findings import effects_in_words, findings, verdict
from gcnn_lm.ablation.notes import notes
from gcnn_lm.ablation.results import MOST_DRAWN, read_runs
from gcnn_lm.ablation.statistics import compare
from gcnn_lm.ablation.tables import tables


def simulated(random, gate_effect, interaction, seeds=3, share_seeds=True):
    """Seeds shift every arm alike, and the deep arms are five times as noisy."""
    shift, cells = random.normal(0, 0.1, seeds) * share_seeds, []
    for (is_b, gate), (is_deep, depth) in itertools.product(enumerate("ab"), enumerate(["shallow", "deep"])):
        mean = 4 + gate_effect * is_b - 0.3 * is_deep + interaction * is_b * is_deep
        losses = random.normal(mean + shift, 0.01 + 0.04 * is_deep)
        cells.append(
            ({"gate": gate, "depth": depth}, dict(enumerate(losses, 0 if share_seeds else seeds * len(cells))))
        )
    return Design(cells, cells[0][0])


@pytest.mark.parametrize("share_seeds", [True, False])
def test_intervals_cover_a_known_interaction_and_its_main_and_simple_effects(share_seeds):
    random, covered = np.random.default_rng(0), []
    for design in (simulated(random, 0.05, 0.2, 3 if share_seeds else 5, share_seeds) for _ in range(1000)):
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
    design = simulated(np.random.default_rng(0), 0, 0.6, seeds=8)
    change = design.effects("gate", "depth")[0].comparison.ratio.mean
    assert change == pytest.approx(np.exp(0.6), rel=0.05)
    assert list(effects_in_words(design)) == [
        "b is worse than a at deep. It is not distinguishable from a at shallow.",
        "deep is better than shallow at a. It is worse than shallow at b.",
        "The effect of gate depends on depth. The largest change is in the ratio of b to a, "
        f"which is {change:.3f} times as large at deep as at shallow.",
    ]


@pytest.mark.parametrize("theirs", [{7: 4.5, 8: 4.8}, {3: 4.0, 4: 3.9, 5: 4.9, 6: 4.8}], ids=["none", "half"])
def test_runs_that_share_few_seeds_are_compared_as_independent(theirs):
    ours = {1: 4.0, 2: 4.2, 3: 4.1, 4: 4.15}
    expected = stats.ttest_ind([*ours.values()], [*theirs.values()], equal_var=False).confidence_interval()
    assert np.log(compare(ours, theirs, 1).ratio[1:]) == pytest.approx(expected)


@pytest.fixture
def stored(run, tmp_path):
    """Makes a run's folder with the given settings and figures."""
    numbers = itertools.count()

    def store(settings, **figures):
        (folder := tmp_path / f"run-{next(numbers)}").mkdir()
        content = summary(run) | {"identity": summary(run)["identity"] | settings} | figures
        (folder / "summary.json").write_text(json.dumps(content))
        (folder / "metrics.jsonl").write_text("")
        return folder

    return store


def grid(stored, figures, **factors):
    """`figures` gives a run's from its seed and its level of each factor."""
    paths, keys = [], ["seed", *(f"model.{name}" for name in factors)]
    for *levels, seed in itertools.product(*factors.values(), range(4)):
        paths.append(stored(dict(zip(keys, [seed, *levels], strict=True)), **figures(seed, *levels)))
    return read_runs(paths)


def test_an_arm_that_diverged_is_named_first_and_its_survivors_do_not_win(stored):
    random = np.random.default_rng(0)

    def figures(seed, gate, depth):
        if (gate, depth) == ("gtu", 18):
            return {"status": "diverged"} if seed == 0 else {"valid_loss": random.normal(3, 0.001)}
        return {"valid_loss": random.normal(4 + 0.1 * (gate == "gtu"), 0.001)}

    first, second, *_ = findings(grid(stored, figures, gate=["glu", "gtu"], depth=[2, 18]))
    assert first == "These arms diverged, and are left out of every comparison: gtu, depth=18 (1 of 4 runs)."
    assert second == "gtu is worse than glu at depth=2. It is not tested against glu at depth=18."


def test_opposite_interactions_under_a_third_factor_do_not_cancel(stored):
    random = np.random.default_rng(0)

    def figures(seed, gate, depth, residual):
        change = {"add": -0.3, "none": 0.3, "gated": 0}[residual] * (gate == "gtu" and depth == 18)
        return {"valid_loss": random.normal(4 + change, 0.0001)}

    results = grid(stored, figures, gate=["glu", "gtu"], depth=[2, 18], residual=["add", "none", "gated"])
    sentence = next(line for line in findings(results) if "model.gate depends on model.depth" in line)
    assert sentence.startswith("The effect of model.gate depends on model.depth at residual=add and residual=none.")
    assert sentence.endswith("cannot show a change at residual=gated.")
    table = next(table for table in tables(results) if table.title == "How the ratio to glu changes with model.depth")
    assert [float(row[-1].split()[0]) for row in table.rows] == pytest.approx(np.exp([-0.3, 0.3, 0, 0]), abs=0.002)
    # Each factor at every setting of the others and over them all, then each pair likewise.
    assert any(f"each of {7 + 7 + 5 + 4 + 3 + 3} families" in note for note in notes(results))


def test_settings_that_share_a_level_are_named_by_it(stored):
    def figures(seed, gate, depth, residual):
        return {"valid_loss": 4 + seed / 10 + (0.1 if residual == "none" else -0.1) * (gate == "gtu")}

    first, *_ = findings(grid(stored, figures, gate=["glu", "gtu"], depth=[2, 18], residual=["add", "none"]))
    assert first == (
        "gtu is better than glu in every setting with residual=add. "
        "It is worse than glu in every setting with residual=none."
    )


def test_single_runs_with_other_seeds_have_a_ratio_and_no_test(stored):
    results = read_runs([stored({"seed": 1}, valid_loss=4), stored({"seed": 2, "model.gate": "gtu"}, valid_loss=3)])
    assert "one seed cannot show" in verdict(results)
    assert results.comparison(results.arms[1]).ratio == (pytest.approx(np.exp(-1)), None, None)


@pytest.mark.parametrize(
    ("settings", "figures", "note"),
    [
        ({"model.ngrams": [65536]}, {"parameters": 10**7}, "With the embeddings and the head"),
        ({"init_from": "abcdef"}, {}, "start from different weights"),
        ({}, {"extended": True}, "another schedule"),
    ],
)
def test_what_makes_a_comparison_unfair_is_said(stored, settings, figures, note):
    assert any(note in line for line in notes(read_runs([stored({}), stored(settings, **figures)])))
    assert not any(note in line for line in notes(read_runs([stored({}), stored({"model.gate": "gtu"})])))


def test_a_run_that_finished_without_learning_is_named(train):
    rates = {"learning": 0.01, "stuck": 1e-9}
    results = read_runs([train({"optim.lr": lr, "train.batch_size": 64}, name) for name, lr in rates.items()])
    stuck = results.arms[1].name
    assert f"The training loss fell by under 2%, so little was learnt, in {stuck} (1 of 1 runs)." in notes(results)


def test_of_very_many_arms_the_baseline_and_the_best_are_drawn(stored):
    results = read_runs([stored({"optim.lr": n + 1}, valid_loss=5 - n / 100) for n in range(MOST_DRAWN + 5)])
    assert results.drawn == [results.baseline, *results.arms[6:]]
    assert any("did best on validation" in note for note in notes(results))
