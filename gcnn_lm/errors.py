"""The ways a command ends early, each with its exit code."""

import difflib
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class GcnnError(BaseException):
    """Shown as one message, without a traceback."""

    exit_code = 1


class UserError(GcnnError, Exception):
    """A mistake that the user can mend. The message names the cause and the mend."""

    exit_code = 2


class TemporaryFailure(GcnnError, Exception):
    """A fault that may pass, such as a busy server. It exits 1, so that a scheduler tries again."""


class Diverged(GcnnError, Exception):
    exit_code = 3


class Stopped(GcnnError):
    """A signal ended the job. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signal_number).name}"


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a misspelt name, with the nearest known one."""
    known = list(known)
    same_ending = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = same_ending or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
    choices = f" Choose from: {', '.join(known)}." if len(known) <= 20 else ""
    return UserError(f"unknown {kind} '{name}'. Did you mean '{nearest[0]}'?{choices}")


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around the imports of an optional feature."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"this needs the package {error.name}. In gcnn-lm's source folder, run: pip install '.[{extra}]'"
        ) from error


@contextmanager
def out_of_memory(mend: str) -> Iterator[None]:
    """torch reports a full GPU by its own exception, and a full host by a plain RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        said = f"{type(error).__name__} {error}"
        if not any(words in said for words in ("MemoryError", "out of memory", "allocate memory", "enough memory")):
            raise
        raise UserError(f"there is not enough memory. {mend}") from error
