"""Builds a Config from layers: the defaults, then each file or preset in order, then flags."""

import copy
import dataclasses
import functools
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from gcnn_lm.config.fields import Section, plain
from gcnn_lm.config.settings import BUDGETS, Config
from gcnn_lm.errors import UserError, unknown_name

_PACKAGE = Path(__file__).parents[1]
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel; checkout
SETTINGS = {name: field for name, field, _ in Config().leaves()}

Layer = str | Path | Mapping[str, Any]


def load_config(*layers: Layer, base: Config | None = None) -> Config:
    """Each layer is a preset's name, a YAML path, or a mapping whose keys are nested or dotted."""
    return _build(Config(), (base or Config()).flat() | merge_layers(*layers))


def merge_layers(*layers: Layer) -> dict[str, Any]:
    """Only the settings that the layers give, by dotted name. A later budget replaces all earlier ones."""
    values: dict[str, Any] = {}
    for layer in layers:
        for given in _expand(layer):
            if given.keys() & BUDGETS:
                values |= dict.fromkeys(BUDGETS)
            values |= given
    return values


def dump_config(config: Config) -> str:
    return yaml.safe_dump(plain(config), sort_keys=False, allow_unicode=True)


def add_settings(parser: Any, names: Iterable[str] = SETTINGS) -> None:
    """To a parser, or to a group of its arguments."""
    for name in names:
        field = SETTINGS[name]
        kind: Any = list[Any] | None if name == "model.blocks" else field.type  # ModelConfig checks blocks
        parser.add_argument(f"--{name}", type=kind, default=field.default, help=field.metadata["help"])


def given_settings(parsed: Namespace) -> dict[str, Any]:
    return {name: parsed[name] for name in SETTINGS if name in parsed}


def find_file(name: str | Path, presets: Path = PRESETS, beside: Path = Path()) -> Path:
    """A path, or else the name of a preset."""
    for path in (beside / Path(name).expanduser(), presets / f"{name}.yaml", presets / name):
        if path.is_file():
            return path
    if Path(name).suffix.lower() in (".yaml", ".yml") or "/" in str(name):
        raise UserError(f"the config file {name} does not exist.")
    raise unknown_name("preset", str(name), sorted(path.stem for path in presets.glob("*.yaml")))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except (yaml.YAMLError, OSError) as error:
        raise UserError(f"{path} is not readable YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold 'name: value' lines.")
    return content


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by dotted name, each converted to its type."""
    values = flatten(settings)
    for name in ("data.path", "data.train", "data.valid", "data.test"):
        if isinstance(values.get(name), Iterable) and not isinstance(values[name], str):
            raise UserError(f"{name} takes one file or folder. Give texts in memory to gcnn_lm.CorpusDataModule.")
    try:
        return given_settings(_parser().parse_object(copy.deepcopy(values), defaults=False))
    except ArgumentError as error:
        raise UserError(one_line(str(error))) from error


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if name in SETTINGS:
            values[name] = str(value) if isinstance(value, Path) else value
        elif isinstance(value, Mapping):
            values |= flatten(value, f"{name}.")
        elif value is not None or not any(known.startswith(f"{name}.") for known in SETTINGS):  # else: empty section
            raise unknown_name("setting", name, SETTINGS)
    return values


def one_line(message: str) -> str:
    return textwrap.shorten(message.replace("Parser key", "setting"), 600)


def _expand(layer: Layer, within: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """A file's settings follow those of the file that its `base` names."""
    if isinstance(layer, Mapping):
        return [checked(layer)]
    path = find_file(layer, beside=within[-1].parent if within else Path()).resolve()
    if path in within:
        raise UserError(f"{path} is its own base.")
    content = read_yaml(path)
    earlier = _expand(str(base), (*within, path)) if (base := content.pop("base", None)) else []
    try:
        return [*earlier, checked(content)]
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _build(defaults: Any, values: dict[str, Any]) -> Any:
    arguments = {}
    for field in dataclasses.fields(defaults):
        default = getattr(defaults, field.name)
        nested = isinstance(default, Section)
        arguments[field.name] = _build(default, values) if nested else values[defaults.prefix + field.name]
    return type(defaults)(**arguments)


@functools.cache
def _parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    add_settings(parser)
    return parser
