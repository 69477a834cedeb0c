"""Completes a run's settings from what is stored: the model that it starts from, and the run that it continues."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gcnn_lm.config import Config
from gcnn_lm.config.layers import Layer, load_config, merge_layers
from gcnn_lm.config.settings import BUDGETS, BUILTIN_CORPUS, TRAINED_TOKENIZERS
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.errors import UserError
from gcnn_lm.runs.model_folder import WEIGHTS, find_model, read_description, require_same_model, require_trust
from gcnn_lm.runs.run_folder import RunFolder, corpus_name, differences, run_identity

log = logging.getLogger(__name__)


def configure(*layers: Config | Layer, trust_code: bool = False) -> Config:
    given = merge_layers(*(_as_layer(layer, trust_code) for layer in layers))
    if given.get("out"):
        if (run := RunFolder(Path(given["out"]).expanduser())).holds_a_run():
            return _complete(given, run, trust_code)
    else:
        for run in _renamed_runs(given):
            with suppress(UserError):
                if _is_the_same(config := _complete(given, run, trust_code), run):
                    return replace(config, out=str(run.path))

    from gcnn_lm.model.checks import refuse_idle_settings

    config = _complete(given, None, trust_code)
    if not config.init_from and config.data.rules != 1:  # a stored model is as it is, and so is a stored run's repeat
        refuse_idle_settings(config.model)
    return config


def _as_layer(layer: Config | Layer, trust_code: bool) -> Layer:
    if isinstance(layer, Config):
        values = layer.flat()
        if not layer.init_from or layer.data.tokenizer.endswith("tokenizer.json"):
            return values
        defaults = Config().flat()  # built by hand: what is at its default was not asked for
        return {name: value for name, value in values.items() if value != defaults[name] or name in BUDGETS}
    if isinstance(layer, Mapping):
        return layer
    if not isinstance(layer, str | Path):
        raise UserError(f"settings are a preset's name, a YAML path or a mapping, not {type(layer)}.")
    run = RunFolder(Path(layer).expanduser().parent)
    if Path(layer).expanduser() == run.config_file and run.config_file.exists() and run.summary_file.exists():
        require_trust(run.config().model.plugins, run.config_file, trust_code)
        return run.config().flat()
    return layer


def _renamed_runs(given: dict[str, Any]) -> Iterator[RunFolder]:
    """Runs that these settings may have made, under a default name that they no longer give: the name follows from
    the splits, whose rules have changed, and from the starting weights, which may be gone."""
    name = corpus_name(given.get("data.train"), given.get("data.path", BUILTIN_CORPUS))
    for run in map(RunFolder, sorted(Path("runs").glob(f"{name}-*-*"))):
        with suppress(UserError):
            if run.holds_a_run() and (run.config().data.rules == 1 or _source_is_gone(given)):
                yield run


def _is_the_same(config: Config, run: RunFolder) -> bool:
    stored = run.summary()["identity"]
    return not differences(stored, config.identity()) and not differences(
        stored, run_identity(config, prepare(config.data))
    )


def _source_is_gone(given: dict[str, Any]) -> bool:
    source = Path(given.get("init_from") or "").expanduser()
    return bool(given.get("init_from")) and not any((path / WEIGHTS).exists() for path in (source, source / "model"))


def _complete(given: dict[str, Any], run: RunFolder | None, trust_code: bool) -> Config:
    """`run` is the stored run that the settings continue."""
    stored = run.config() if run and run.config_file.exists() else None
    given = given | ({"data.rules": stored.data.rules} if stored else {})
    if not given.get("init_from"):
        return load_config(given)
    named = Path(given["init_from"]).expanduser().absolute()
    is_its_source = stored and stored.init_from in (str(named), str(named / "model"))
    if run and stored and is_its_source and _source_is_gone(given) and run.checkpoint.exists():
        source, like = Path(stored.init_from or ""), run.model
    else:
        source = like = find_model(named)
    # Under the first rules a run did not take its source's dropout, and it goes on as it began.
    inherited = stored.model if stored and is_its_source and stored.data.rules == 1 else read_description(like)[0]
    require_trust(inherited.plugins, like, trust_code)
    own_tokenizers = [str(folder / "tokenizer.json") for folder in (source, like, run.model if run else like)]
    if (tokenizer := given.get("data.tokenizer", "bpe")) not in (*TRAINED_TOKENIZERS, *own_tokenizers):
        log.warning("--init_from brings its own tokenizer, in place of %s", tokenizer)
    start = {"init_from": str(source), "data.tokenizer": str(like / "tokenizer.json"), "data.vocab": None}
    config = load_config(inherited.flat(), given, start)
    require_same_model(config.model, like)
    return config
