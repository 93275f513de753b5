"""A mesh with one axis, over which tasks or queries are split."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ppd_icl.errors import require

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


def on_each_device(function: Callable[[Any, Any], Any], over: Mesh) -> Callable:
    """Inside `jit`: each device runs `function(common, its rows)`, at its own pace."""
    rows = PartitionSpec(AXIS)
    return jax.shard_map(
        function,
        mesh=over,
        in_specs=(PartitionSpec(), rows),
        out_specs=rows,
        check_vma=False,
    )


def scatter(array: Any, over: Mesh) -> Any:
    """Outside `jit`: splits the leading axis over the devices."""
    return jax.device_put(array, NamedSharding(over, PartitionSpec(AXIS)))


def join_hosts(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Makes several processes one program. Call it before any other use of JAX."""
    if coordinator in (None, "auto"):
        require(
            processes is None and process_id is None,
            "--processes and --process_id need --coordinator=HOST:PORT; give it",
        )
        if coordinator:
            jax.distributed.initialize()
        return
    require(
        re.fullmatch(r".+:\d+", str(coordinator))
        and process_id in range(processes or 0),
        "several hosts need --coordinator=HOST:PORT, --processes=N and a --process_id "
        "from 0 to N − 1",
    )
    # Left alone, the coordinator would listen on every interface.
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )
