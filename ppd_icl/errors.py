"""What the library raises and warns with."""

import contextlib
import warnings
from collections.abc import Collection, Iterator


class InputError(ValueError):
    """Bad input. The message is one line, with the cause and the cure."""


class DivergenceError(ArithmeticError):
    """A solver or a training run left the finite numbers."""


class PPDWarning(UserWarning):
    """An answer was given, with a reason to doubt it."""


def require(condition: object, message: str) -> None:
    """Raises `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def expect(condition: object) -> None:
    """What holds for every file that we write. `damage_reported` finds the words."""
    if not condition:
        raise ValueError


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(
        value in list(choices), f"unknown {name} {value!r}; use {', '.join(choices)}"
    )


@contextlib.contextmanager
def one_line_for(code: str, cure: str) -> Iterator[None]:
    """A user's own code fails by name. In Python, its traceback is the cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"{code} fails ({cause}); {cure}") from error


def warn(message: str) -> None:
    warnings.warn(message, PPDWarning, stacklevel=3)
