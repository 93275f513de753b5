"""A mesh with one axis, over which tasks or queries are split."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ppd_icl.errors import InputError, require

AXIS = "tasks"
_T = TypeVar("_T")

_turn = threading.RLock()


@functools.cache
def _first_process() -> int:
    """The process that first computed. A forked child inherits this answer."""
    return os.getpid()


def _refuse_forks() -> None:
    require(
        _first_process() == os.getpid(),
        "this process was forked from one that had used JAX, whose threads do not "
        'survive a fork; start workers with multiprocessing.get_context("spawn")',
    )


def alone(function: Callable[..., _T], *arguments: Any) -> _T:
    """Runs a program that factorises a batch of matrices, and no other such meanwhile.

    On a CPU each waits for threads of one pool, so two at once can wait for ever.
    """
    with _turn:
        result = function(*arguments)
        arrays = (a for a in jax.tree.leaves(result) if isinstance(a, jax.Array))
        jax.block_until_ready([a for a in arrays if _is_on_cpu(a)])
        return result


def _is_on_cpu(array: jax.Array) -> bool:
    return next(iter(array.devices())).platform == "cpu"


def mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Over the given devices, or over those of every host."""
    _refuse_forks()
    return Mesh(
        np.array(devices or jax.devices()), (AXIS,), axis_types=(AxisType.Auto,)
    )


def accelerators() -> list[Any]:
    """This process's devices. Without an accelerator they are CPUs."""
    return jax.local_devices()


def host() -> Mesh:
    """Over one CPU device, which has float64 whatever the accelerator has."""
    try:
        return mesh(jax.local_devices(backend="cpu")[:1])
    except RuntimeError:
        raise InputError(
            "JAX has no CPU device for the work in float64; add cpu to JAX_PLATFORMS"
        ) from None


def local(dtype: Any = np.float32) -> Mesh:
    """Over this process's devices, or over its host if they lack that precision."""
    devices = accelerators()
    is_lacking = dtype == np.float64 and devices[0].platform == "tpu"
    return host() if is_lacking else mesh(devices)


def precise(asked: Any) -> Mesh:
    """For work in float64. If float32 was asked for, the host does it."""
    return host() if asked == np.float32 else local(np.float64)


def _is_cpu(over: Mesh) -> bool:
    return over.devices.flat[0].platform == "cpu"


def span(over: Mesh) -> int:
    """Rows that are read together.

    A CPU's work should stay in its cache, and an accelerator waits on each small step.
    """
    return 128 if _is_cpu(over) else 1024


def chunk(over: Mesh, rows: int) -> int:
    """Queries that are answered together, if each holds a few numbers for each row."""
    if not _is_cpu(over):
        return 4096
    return 2048 if rows <= 128 else 1024 if rows <= 1024 else 512


@contextlib.contextmanager
def working(dtype: Any, over: Mesh) -> Iterator[None]:
    """For this thread: the precision, and where arrays go that have no device yet."""
    _refuse_forks()
    with jax.enable_x64(dtype == np.float64), jax.default_device(over.devices.flat[0]):
        yield


@functools.cache
def _quick_options() -> dict[str, Any] | None:
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # This XLA has only the newer one.
        return None
    return options


@functools.cache
def quickly_compiled(function: Callable, *static: str) -> Callable:
    """`jit`, for a program of many small steps.

    XLA's older code generator for CPUs compiles those in under half the time. Only an
    outermost program can choose it, so traced arguments get the ordinary `jit`.
    """

    @functools.cache
    def program(is_outermost: bool) -> Callable:
        options = _quick_options() if is_outermost else None
        return jax.jit(function, static_argnames=static, compiler_options=options)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        return program(not is_traced)(*arguments)

    return call


def float64_on_host() -> contextlib.AbstractContextManager[None]:
    return working(np.float64, host())


def cache_by_precision(
    maxsize: int | None,
) -> Callable[[Callable[[Any], _T]], Callable[[Any], _T]]:
    """`lru_cache` for numbers from JAX, which depend on the precision in force."""

    def decorate(f: Callable[[Any], _T]) -> Callable[[Any], _T]:
        cached = functools.lru_cache(maxsize)(lambda dtype, x: f(x))
        return functools.wraps(f)(lambda x: cached(jnp.result_type(float), x))

    return decorate


def whole(over: Mesh) -> NamedSharding:
    """A full copy on each device."""
    return NamedSharding(over, PartitionSpec())


def cast(tree: Any, dtype: Any) -> Any:
    """On the host: all real numbers in this precision."""

    def one(leaf: Any) -> Any:
        leaf = np.asarray(leaf)
        return leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(one, tree)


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


def repeated(rows: Any, over: Mesh) -> Any:
    """The leading axis, filled from its own start until the devices divide it."""
    count = len(jax.tree.leaves(rows)[0])
    if count % over.size == 0:
        return rows
    index = np.arange(count + -count % over.size) % count
    return jax.tree.map(lambda a: jnp.asarray(a)[index], rows)


def map_rows(
    function: Callable[[Any, Any], Any], common: Any, rows: Any, over: Mesh
) -> Any:
    """Inside `jit`: `function(common, row)`, with one row on each device at a time."""

    def in_turn(common: Any, rows: Any) -> Any:
        return jax.lax.map(lambda row: function(common, row), rows)

    if over.size == 1:
        return in_turn(common, rows)
    found = on_each_device(in_turn, over)(common, repeated(rows, over))
    return jax.tree.map(lambda a: a[: len(jax.tree.leaves(rows)[0])], found)


def scatter(array: Any, over: Mesh) -> Any:
    """Outside `jit`: splits the leading axis over the devices."""
    return jax.device_put(array, NamedSharding(over, PartitionSpec(AXIS)))
