"""Turns a sweep into a plan, and joins it to the plan that its folder already holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gcnn_lm.ablation.matching import make_comparable, require_equal_sizes, size_group
from gcnn_lm.ablation.sweep_file import Arm, Sweep
from gcnn_lm.config import DataConfig
from gcnn_lm.config.budget import Budget
from gcnn_lm.corpus.prepare import prepare, with_absolute_paths
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.errors import UserError
from gcnn_lm.files import write_json
from gcnn_lm.model.checks import probe_plugins, refuse_idle_settings
from gcnn_lm.model.language_model import outline
from gcnn_lm.runs.run_folder import MISREAD, differences, run_identity
from gcnn_lm.runs.sweep_folder import FORMAT_VERSION, REPORT_FILES, SweepFolder


def make_plan(sweep: Sweep, folder: SweepFolder) -> tuple[Sweep, dict[str, Any]]:
    """The sweep with its arms made comparable, and its plan. Nothing is written to the folder."""
    earlier = folder.plan() if folder.plan_path.exists() else {}
    for arm in sweep.arms:
        try:
            probe_plugins(arm.config.model)
            if arm.name not in earlier.get("arms", {}):
                refuse_idle_settings(arm.config.model)
        except UserError as error:
            raise UserError(f"in the arm '{arm.name}', {error}") from error
    if earlier and not sweep.says_how_to_match:  # a stored sweep keeps its arms
        sweep = replace(sweep, match_within=earlier["match_within"])
    sweep = make_comparable(sweep, _targets(earlier))
    corpora: dict[DataConfig, Corpus] = {}
    arms, entries = [], {}
    for arm in sweep.arms:
        data = replace(with_absolute_paths(arm.config.data), rules=earlier.get("rules", arm.config.data.rules))
        corpus = corpora[data] = corpora.get(data) or prepare(data)
        if corpus.folder == Path(data.path or "") and any(
            k.startswith("data.") for k in arm.swept.keys() - {"data.path"}
        ):
            raise UserError(
                f"{data.path} is already prepared, so the swept data settings would do nothing. Pass its text."
            )
        if "test" not in corpus.manifest["splits"]:
            raise UserError("a sweep's verdict needs a test split, and the corpus has none. Add --data.test.")
        arms.append(arm._replace(config=replace(arm.config, data=data)))
        entries[arm.name] = _entry(arm, corpus)
    plan = {
        "format_version": FORMAT_VERSION,
        "name": sweep.name,
        "corpus": sweep.arms[0].config.data.train or sweep.arms[0].config.data.path,
        "rules": arms[0].config.data.rules,
        "baseline": sweep.baseline,
        "match": sweep.match,
        "match_within": sweep.match_within,
        "targets": _sizes(sweep, entries),
        "rate_factors": sweep.rate_factors,
        "seeds": sweep.seeds,
        "arms": entries,
    }
    return replace(sweep, arms=arms), _joined(plan, folder)


def _sizes(sweep: Sweep, entries: dict[str, Any]) -> dict[str, int]:
    """Of each group's arm that set its size."""
    arms = sorted(sweep.arms, key=sweep.distance_from_baseline)[::-1]
    return {size_group(arm.swept, sweep.match_within): entries[arm.name]["stack_parameters"] for arm in arms}


def _targets(plan: dict[str, Any]) -> dict[str, int]:
    return {size_group({}, []): plan["target_parameters"]} if "target_parameters" in plan else plan.get("targets", {})


def save_plan(plan: dict[str, Any], folder: SweepFolder) -> None:
    with folder.lock():
        write_json(folder.plan_path, _joined(plan, folder))  # again, since another shard may have been first


def _entry(arm: Arm, corpus: Corpus) -> dict[str, Any]:
    config, model = arm.config, outline(arm.config.model, corpus.manifest["vocab_size"])
    identity = run_identity(config, corpus) | config.budget()
    del identity["seed"]
    steps = Budget.plan(config.train, corpus.split("train").tokens).steps or 0
    return {
        "swept": arm.swept,
        "levels": arm.levels,
        "gate": config.model.unit_name,
        "inner_width": None if config.model.blocks else config.model.inner_width or config.model.width,
        **model.sizes(),
        "receptive_field": model.receptive_field,
        "steps": steps,
        "tokens": steps * config.train.tokens_per_step,
        "tokens_per_word": {name: corpus.split(name).tokens / corpus.split(name).words for name in ("valid", "test")},
        "test_size": {"words": corpus.split("test").words, "bytes": corpus.split("test").bytes},
        "identity": identity,
    }


def _joined(plan: dict[str, Any], folder: SweepFolder) -> dict[str, Any]:
    """Runs are pooled only if their identities and budgets match, apart from what the sweep varies and derives."""
    if not folder.plan_path.exists():
        if taken := [name for name in (*REPORT_FILES, "probe.json", "arms") if (folder.path / name).exists()]:
            raise UserError(f"{folder.path} already holds {taken[0]}, which would be lost. Choose another --out.")
        return plan
    earlier = folder.plan()
    changed = [
        f"{key} was {earlier[key]}" for key in ("match", "match_within", "rate_factors") if earlier[key] != plan[key]
    ]
    for name, arm in plan["arms"].items():
        peer = earlier["arms"].get(name) or earlier["arms"][earlier["baseline"]]
        varied = set() if name in earlier["arms"] else {*arm["swept"], *peer["swept"]}
        if varied and plan["match"] == "parameters":
            varied.add("model.inner_width")
        if any(key.startswith("data.") for key in varied):
            varied |= {"corpus_hashes", "tokenizer_hash"}
        wanted = {key: value for key, value in arm["identity"].items() if key not in varied}
        changed += differences(peer["identity"], wanted)
    if changed:
        misread = f" {MISREAD}" if earlier["rules"] == 1 and "the corpus differs" in changed else ""
        listed = "; ".join(dict.fromkeys(changed))
        raise UserError(f"{folder.path} holds a different sweep: {listed}. Choose another --out.{misread}")
    arms = earlier["arms"] | plan["arms"]
    if plan["match"] == "parameters":
        require_equal_sizes(arms, plan["match_within"])
    seeds = sorted({*earlier["seeds"], *plan["seeds"]})
    return plan | {"arms": arms, "seeds": seeds, "targets": plan["targets"] | _targets(earlier)}
