"""The parser that the commands share."""

import argparse
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from gcnn_lm.cli import COMMANDS
from gcnn_lm.config.layers import SETTINGS, add_settings, given_settings, one_line
from gcnn_lm.config.settings import Device, Precision
from gcnn_lm.errors import UserError, unknown_name

if TYPE_CHECKING:
    from gcnn_lm.inference.trained import TrainedModel


SECTIONS = {
    "data": "The corpus and the tokenizer",
    "model": "The model",
    "optim": "The optimiser",
    "train": "Training",
    "log": "Logging",
    "": "The run",
}


class _Formatter(argparse.HelpFormatter):
    """A line for each flag. jsonargparse's own would add its type and repeat its name."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32, width=max(100, shutil.get_terminal_size().columns - 2))

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return ", ".join(
            flag for flag in action.option_strings if flag[-1] != "+"
        ) or super()._format_action_invocation(action)

    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.nargs != 0 and action.default not in (None, "", argparse.SUPPRESS)
        return (
            f"{action.help} [{action.default}]".replace("%", "%%")
            if has_default
            else (action.help or "").replace("%", "%%")
        )


class Parser(ArgumentParser):
    def __init__(self, command: str, operands: str = "") -> None:
        super().__init__(
            prog=f"gcnn-lm {command}", description=COMMANDS[command], allow_abbrev=False, formatter_class=_Formatter
        )
        self.usage = " ".join(filter(None, ["%(prog)s", operands, "[options]"]))

    def add_config(self, prefix: str = "", main: Sequence[str] = ()) -> None:
        """The `main` settings lead, and the others follow by section."""
        first = self.add_argument_group("Main settings") if main else self
        first.add_argument("--config", action="append", help="a YAML path or a preset's name; may be repeated")
        add_settings(first, main)
        self.add_sections(prefix, main)

    def add_sections(self, prefix: str, without: Sequence[str] = ()) -> None:
        for section, title in SECTIONS.items():
            names = [name for name in SETTINGS if name.rpartition(".")[0] == section and name not in without]
            if section.startswith(prefix) and names:
                add_settings(self.add_argument_group(title), names)

    def add_trust_code(self) -> None:
        self.add_argument("--trust_code", action="store_true", help="import the plug-ins that a stored model names")

    def add_model_options(self) -> None:
        self.add_argument("--device", type=Device, default="auto", help="auto, cpu, cuda or mps")
        self.add_argument("--precision", type=Precision, default="fp32", help="fp32; bf16 or fp16 may be faster")
        self.add_argument("--cache", type=int, help="blend in a continuous cache of so many tokens, such as 2000")
        self.add_trust_code()

    def read(self, arguments: list[str]) -> tuple[Namespace, dict[str, Any]]:
        """All options, and the settings that flags gave: those that were left out must not undo a config file."""
        arguments = self._operands_first(arguments)
        try:
            return self.parse_args(arguments), given_settings(self.parse_args(arguments, defaults=False))
        except ArgumentError as error:
            self.error(str(error))

    def _operands_first(self, arguments: list[str]) -> list[str]:
        """argparse takes no operand after an option that follows another operand, and no value that starts with -."""
        takes_value = {flag: action.nargs != 0 for action in self._actions for flag in action.option_strings}
        operands, options, remaining = [], [], iter(arguments)
        for argument in remaining:
            if argument == "-" or not argument.startswith("-"):
                operands.append(argument)
            elif (flag := argument.partition("=")[0]) not in takes_value:
                raise unknown_name("option", flag, takes_value)
            elif takes_value.get(argument):
                if (value := next(remaining, None)) is None or value in takes_value:
                    raise UserError(f"{flag} needs a value; an on/off setting takes true or false.")
                options.append(f"{flag}={value}")
            else:
                options.append(argument)
        return operands + options

    def error(self, message: str, *_: Any, **__: Any) -> NoReturn:
        raise UserError(one_line(message))


def open_model(path: str, options: Namespace) -> "TrainedModel":
    """With the options that `add_model_options` declares."""
    from gcnn_lm.inference.trained import TrainedModel
    from gcnn_lm.model.hardware import tune_process

    tune_process()
    return TrainedModel(path, options.device, options.precision, options.trust_code, options.cache)
