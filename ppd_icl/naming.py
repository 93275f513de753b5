"""Names for functions, so that flags and stored files can refer to a user's own."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from ppd_icl.errors import InputError, require

Function = Callable[..., Any]


def resolve(name: str | Function, known: Mapping[str, Any], kind: str) -> Any:
    """The function itself, the built-in of that name, or `module:function`."""
    if callable(name):
        return name
    require(
        isinstance(name, str) and (name in known or ":" in name),
        f"unknown {kind} {name!r}; use {', '.join(known)} or module:function",
    )
    if name in known:
        return known[name]
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot import the {kind} {name!r} ({error}); put its module on PYTHONPATH"
        ) from None


def name_of(function: str | Function) -> str:
    """What `resolve` takes to find a module-level function again."""
    if isinstance(function, str):
        return function
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{function.__module__}:{name}"


def stored_name(function: Function, kind: str) -> str:
    """`name_of`, or a refusal if that name would not lead back to the function."""
    name = name_of(function)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        found = None
    require(
        found is function,
        f"the {kind} cannot be saved, since no module has it by name; define it with "
        "`def` at the top level of a module",
    )
    return name
