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
        flags = [flag for action in self._actions for flag in action.option_strings]
        for flag in (argument.partition("=")[0] for argument in arguments):
            if flag.startswith("--") and " " not in flag and flag not in flags:
                raise unknown_name("option", flag, flags)
        try:
            return self.parse_args(arguments), given_settings(self.parse_args(arguments, defaults=False))
        except ArgumentError as error:
            self.error(str(error))

    def error(self, message: str, *_: Any, **__: Any) -> NoReturn:
        raise UserError(one_line(message))
