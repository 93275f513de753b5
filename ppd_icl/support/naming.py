"""Names for functions, so that flags and stored files can refer to a user's own."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ppd_icl.errors import InputError, require

Function = Callable[..., Any]

# The names of outside code that a stored file may load.
Allowed = Collection[str]

_BUILT_IN = (
    "kernels",
    "constructions",
    "likelihoods",
    "gp.priors",
    "models.pfn",
    "stock.llama",
)

# While a stored file is read: what it is called, its `allow`, and its content.
_reading: contextvars.ContextVar[tuple[object, Allowed, Any] | None]
_reading = contextvars.ContextVar("reading", default=None)


class NotAllowed(InputError):
    """A stored file names code that `allow` does not list."""


@dataclasses.dataclass(frozen=True, eq=False)
class StandIn:
    """Takes the place of a function that a stored file names, and can do without."""

    name: str


def is_name(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def is_foreign(name: Any) -> bool:
    """Whether it names code that is not one of this package's own functions."""
    if not is_name(name):
        return False
    module, _, function = name.partition(":")
    parts = tuple(f"ppd_icl.{part}." for part in _BUILT_IN)
    return not (f"{module}.".startswith(parts) and function.isidentifier())


def refuse_standard(name: str, module: str | None) -> None:
    require(
        (module or "builtins").partition(".")[0] not in sys.stdlib_module_names,
        f"{name!r} leads into Python's standard library, which is never loaded by "
        "name; name a function of your own",
    )


@contextlib.contextmanager
def loading(source: object, allow: Allowed, stored: Any) -> Iterator[None]:
    """Inside, every name comes from this file, whose JSON is `stored`.

    Resolve them all there, so that none is imported unless `allow` lists it.
    """
    listed = [allow] if isinstance(allow, str) else allow or ()
    outer = _reading.get()  # An estimator's file can hold a model.
    token = _reading.set(outer or (source, listed, stored))
    try:
        yield
    finally:
        _reading.reset(token)


def _admit(name: str) -> None:
    if not ((reading := _reading.get()) and is_foreign(name)):
        return
    source, allow, stored = reading
    if name not in allow:
        others = [k for k in names_in(stored) if re.fullmatch(r"[\w.]+:[\w.]+", k)]
        needed = sorted({name, *allow, *filter(is_foreign, others)})
        raise NotAllowed(
            f"{source} needs the code {name}, which is not allowed; if you trust the "
            f"file, load it with allow={needed}, or --allow={','.join(needed)}"
        )


def _find(name: str) -> Any:
    """The one place that imports by name.

    Each step is checked, since any module may hold `os` as an attribute.
    """
    module, _, path = name.partition(":")
    refuse_standard(name, module)
    _admit(name)
    token = _reading.set(None)  # What an admitted module imports is its own affair.
    try:
        found: Any = importlib.import_module(module)
    finally:
        _reading.reset(token)
    for part in path.split("."):
        found = inner = getattr(found, part)
        while isinstance(inner, functools.partial):
            inner = inner.func
        is_module = inspect.ismodule(inner)
        refuse_standard(
            name, getattr(inner, "__name__" if is_module else "__module__", None)
        )
    return found


def resolve(name: str | Function, known: Mapping[str, Any], kind: str) -> Any:
    """The function itself, the built-in of that name, or `module:function`."""
    if callable(name):
        return name
    require(
        isinstance(name, str) and (name in known or is_name(name)),
        f"unknown {kind} {name!r}; use {', '.join(known)} or module:function",
    )
    if name in known:
        return known[name]
    try:
        return _find(name)
    except InputError:
        raise
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot import the {kind} {name!r} ({error}); put its module on PYTHONPATH"
        ) from None


def name_of(function: str | Function) -> str:
    """What `resolve` takes to find a module-level function again."""
    if isinstance(function, str):
        return function
    if isinstance(function, StandIn):
        return function.name
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{function.__module__}:{name}"


def has_name(function: str | Function) -> bool:
    """Whether `name_of` leads back to it. It does not to a lambda, or to a partial."""
    if isinstance(function, str | StandIn):
        return True
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        return _find(name_of(function)) is function
    return False


def is_importable(name: str) -> bool:
    """Whether its code is there and allowed. The standard library is refused."""
    try:
        _find(name)
    except (ImportError, AttributeError, NotAllowed):
        return False
    return True


def stored_name(function: str | Function, kind: str) -> str:
    """`name_of`, or a refusal if that name would not lead back to the function."""
    require(
        has_name(function),
        f"the {kind} cannot be saved, since no module has it by name; define it at "
        "the top level of a module, and not as a lambda or a partial",
    )
    return name_of(function)


def names_in(stored: Any) -> Iterator[str]:
    """Every `module:function` in some JSON. What is only text stands under "text"."""
    if isinstance(stored, dict):
        stored = [None if k == "text" and is_name(v) else v for k, v in stored.items()]
    if isinstance(stored, list | tuple):
        for each in stored:
            yield from names_in(each)
    elif is_name(stored):
        yield stored
