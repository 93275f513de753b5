"""The names, signatures and flags of each release still work.

`stored/interface-*.json` were written from the releases by `signature` and `flags`
below. Never regenerate one: a new release adds a file.
"""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

RELEASES = [
    json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("stored/interface-*.json"))
]


# Defaults that have changed since, with the same answers within the tolerance.
NEW_DEFAULTS = {"construction": ("conjugate_gradient", "auto")}


def today(name, default):
    old, new = NEW_DEFAULTS.get(name, ("", ""))
    return default and default.replace(old, new)


def pinned(part):
    cases = {json.dumps(i): i for r in RELEASES for i in r[part].items()}
    return [pytest.param(*i, id=i[0]) for i in cases.values()]


def find(name):
    """The object of a dotted name; None for a field, which its class need not hold."""
    path, _, last = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    classes = owner.__mro__ if isinstance(owner, type) else ()
    if any(last in inspect.get_annotations(each) for each in classes):
        return None
    return getattr(owner, last)


def signature(thing):
    """[name, kind, default] for each parameter; None stands for no default."""

    def default(parameter):
        value = parameter.default
        if value is parameter.empty:
            return None
        return getattr(value, "__name__", None) or repr(value)

    is_exception = isinstance(thing, type) and issubclass(thing, Exception)
    if not callable(thing) or is_exception:
        return []
    parameters = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, default(p)] for p in parameters]


def flags(help_text):
    """Each flag as `--help` spells it, with the default that it shows."""
    entries = re.split(r"\n  --", help_text.partition("\nflags:")[2])[1:]
    words = [" ".join(entry.split()) for entry in entries]
    return {w.split()[0]: "".join(re.findall(r"\(default: (.*)\)$", w)) for w in words}


@pytest.mark.parametrize(("name", "released"), pinned("names"))
def test_a_released_name_takes_its_arguments(name, released):
    now = signature(find(name))
    released = [[p, kind, today(p, default)] for p, kind, default in released]
    positional = [p for p in released if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [p for p in released if p not in now] == []
    assert all(p[2] or p[1].startswith("VAR") for p in now if p not in released)


@pytest.mark.parametrize(("name", "released"), pinned("flags"))
def test_a_released_command_takes_its_flags(name, released, command):
    now = flags(command(f"{name} --help")[1])
    assert {flag: now.get(flag) for flag in released} == {
        flag: today(flag, default) for flag, default in released.items()
    }


@pytest.mark.parametrize(("name", "released"), pinned("flag_types"))
def test_a_released_flag_parses_as_its_type(name, released, refused):
    """The command is refused for its last argument, unless a flag fails before."""
    good = {"int": "1", "float": "0.5", "ints": "1,2", "floats": "0.5,1", "text": "a,b"}
    line = " ".join(f"--{flag}={good[kind]}" for flag, kind in released.items())
    assert "unexpected argument 'stop'" in refused(f"{name} {line} stop")
    for flag in (flag for flag, kind in released.items() if kind != "text"):
        assert flag in refused(f"{name} --{flag}=a stop")
