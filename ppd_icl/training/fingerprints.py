"""Digests of what a user's functions compute, so that a run resumes only with the same.

A name says nothing of a function's body, its globals or a partial's arguments. Its
traced program does, and it ignores comments and the names of variables.
"""

import enum
import functools
import hashlib
import importlib.metadata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ppd_icl.support import naming
from ppd_icl.training import config as configs
from ppd_icl.training import step
from ppd_icl.training.losses import LOSSES

PACKAGE = Path(__file__).parents[1]


@functools.cache
def _code(package: Path) -> str:
    source = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    libraries = "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "scikit-learn"
    return digest(source, *map(importlib.metadata.version, libraries))


def environment() -> str:
    """A digest of the package's source, and of the versions that it computes with."""
    return _code(PACKAGE)


def _pieces(value: Any) -> Iterator[Any]:
    """All of a program but its names and its places in the source."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):  # One class from jax 0.11.
        yield from _pieces(getattr(value, "consts", ()))
        value = getattr(value, "jaxpr", value)
        made = [v for eqn in value.eqns for v in eqn.outvars]
        index = {v: i for i, v in enumerate([*value.constvars, *value.invars, *made])}

        def read(variables: Any) -> list[Any]:
            return [
                v.val if isinstance(v, core.Literal) else index[v] for v in variables
            ]

        for eqn in value.eqns:
            params = [v for k, v in sorted(eqn.params.items()) if k != "name"]
            shapes = [str(v.aval) for v in eqn.outvars]
            yield from _pieces((eqn.primitive.name, read(eqn.invars), params, shapes))
        yield from _pieces(read(value.outvars))
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _pieces(each)
    elif isinstance(value, str | int | float | bytes | np.dtype | enum.Enum):
        yield value
    elif hasattr(value, "__array__"):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def digest(*values: Any) -> str:
    total = hashlib.sha256()
    for piece in _pieces(values):
        total.update(piece if isinstance(piece, bytes) else f"{piece},".encode())
    return total.hexdigest()[:16]


def of(config: configs.Config, state: step.TrainState) -> dict[str, str]:
    """One for each part that is the user's own code. Each covers those before it."""
    settings = configs.flatten(config)
    model = state.model
    tasks = config.architecture.tasks

    def is_own(*names: str) -> bool:
        found = naming.names_in([settings[name] for name in names])
        return any(map(naming.is_foreign, found))

    def draw() -> Any:
        return tasks.sample(jax.random.key(0), config.n_max, 2)

    def answer(model: Any) -> Any:
        task = draw()
        return model.architecture.family.apply(model, task.context, task.queries, False)

    def score(model: Any) -> Any:
        return step.task_loss(model, draw(), config.loss)

    def update(state: Any) -> Any:
        return step.descend(config.optimizer, state, 0.0, state.model.params, 0.0)

    parts: list[tuple[str, Any, Callable, tuple]] = [
        ("prior", is_own("prior", "kernel", "likelihood"), draw, ()),
        ("model", is_own("construction", "module"), answer, (model,)),
        ("loss", config.loss not in LOSSES, score, (model,)),
        ("optimizer", config.optimizer, update, (state,)),
    ]
    return {
        name: digest(jax.make_jaxpr(function)(*arguments))
        for name, is_used, function, arguments in parts
        if is_used
    }
