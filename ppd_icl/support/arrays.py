"""Formulas that run in NumPy on the host, and in JAX under its transformations.

On the host they compile nothing, so a new shape of table costs them no program.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A NumPy array or a JAX one.
Array = Any


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf of these pytrees is a JAX array, and else `numpy`."""
    leaves = jax.tree.leaves(trees)
    return jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np


def beside(tree: Any, others: Any) -> Any:
    """A program's results, fetched to the host if the `others` are NumPy's."""
    return jax.device_get(tree) if namespace(others) is np else tree


def padded(array: Array, size: int, axis: int = 0, fill: float = 0) -> Array:
    """The array, lengthened to `size` along one axis."""
    more = [(0, 0)] * array.ndim
    more[axis] = 0, size - array.shape[axis]
    return namespace(array).pad(array, more, constant_values=fill)


def named(tree: object) -> dict[str, Array]:
    """A pytree's arrays under their paths, such as `members.round.values.noise`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
