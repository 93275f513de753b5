"""A mesh with one axis, over which tasks or queries are split."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "tasks"


def mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Over the given devices, or over those of every host."""
    return Mesh(
        np.array(devices or jax.devices()), (AXIS,), axis_types=(AxisType.Auto,)
    )


def whole(over: Mesh) -> NamedSharding:
    """A full copy on each device."""
    return NamedSharding(over, PartitionSpec())


def replicate(tree: Any, over: Mesh) -> Any:
    """Copies arrays that every host holds onto all the devices."""
    return jax.device_put(jax.device_get(tree), whole(over))


def split(tree: Any, over: Mesh) -> Any:
    """Inside `jit`: splits the leading axis over the devices."""
    return jax.lax.with_sharding_constraint(
        tree, NamedSharding(over, PartitionSpec(AXIS))
    )


def scatter(array: Any, over: Mesh) -> jax.Array:
    """Outside `jit`: splits the leading axis over the devices."""
    return jax.device_put(array, NamedSharding(over, PartitionSpec(AXIS)))
