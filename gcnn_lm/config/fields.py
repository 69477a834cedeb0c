"""How a setting is declared: its default, help, range and whether it belongs to a run's identity."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from gcnn_lm.errors import UserError


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    most: float | None = None,
    identity: bool = False,
) -> Any:
    """`identity` marks a setting that changes what is learnt, so that runs which differ in it are different runs."""
    bounds = {"at least": least, "above": above, "below": below, "at most": most}
    bounds = {words: bound for words, bound in bounds.items() if bound is not None}
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds, "identity": identity})


identity = partial(setting, identity=True)


@dataclasses.dataclass(frozen=True)
class Section:
    """A group of settings, whose ranges are checked when it is made."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, bounds = getattr(self, field.name), field.metadata.get("bounds", {})
            for number in value if isinstance(value, list | tuple) else [value]:
                if number is not None and not all(_within(number, *bound) for bound in bounds.items()):
                    wanted = " and ".join(f"{words} {bound}" for words, bound in bounds.items())
                    raise UserError(f"{self.prefix}{field.name} must be {wanted}, not {number}.")
        self.check()

    def check(self) -> None:
        """Refuses combinations that cannot work."""

    def leaves(self) -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
        """Each setting's dotted name, declaration and value."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Section):
                yield from value.leaves()
            else:
                yield self.prefix + field.name, field, value

    def flat(self) -> dict[str, Any]:
        """The settings as plain data, by dotted name."""
        return {name: plain(value) for name, _, value in self.leaves()}


def plain(value: Any) -> Any:
    if isinstance(value, Section):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _within(number: float, words: str, bound: float) -> bool:
    holds = {"at least": number >= bound, "above": number > bound, "below": number < bound, "at most": number <= bound}
    return math.isfinite(number) and holds[words]
