"""The parser that the commands share."""

from typing import Any, Literal, NoReturn

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from gcnn_lm.cli import COMMANDS
from gcnn_lm.config.layers import add_settings, given_settings, one_line
from gcnn_lm.config.settings import Precision
from gcnn_lm.errors import UserError, unknown_name


class Parser(ArgumentParser):
    def __init__(self, command: str, operands: str = "") -> None:
        super().__init__(prog=f"gcnn-lm {command}", description=COMMANDS[command], allow_abbrev=False)
        self.usage = " ".join(filter(None, ["%(prog)s", operands, "[options]"]))

    def add_config(self, prefix: str = "") -> None:
        self.add_argument("--config", action="append", help="a YAML path or a preset's name; may be repeated")
        add_settings(self, prefix)

    def add_model_options(self) -> None:
        self.add_argument("--device", type=Literal["auto", "cpu", "cuda"], default="auto", help="where to run")
        self.add_argument("--precision", type=Precision, default="fp32", help="bf16 is faster where it is native")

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
