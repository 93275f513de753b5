"""What the library raises and warns with."""

import warnings
from collections.abc import Collection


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


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(
        value in list(choices), f"unknown {name} {value!r}; use {', '.join(choices)}"
    )


def warn(message: str) -> None:
    warnings.warn(message, PPDWarning, stacklevel=3)
