"""From trainable numbers to a transformer's weights.

Parameters are offsets from a start, which is stored beside them. `theory` moves
the construction's arguments. `learnable` also moves each weight that it returns.
Except under the paper's start, offsets are relative, so that one learning rate suits
steps of 0.01 and of 100 alike. No factor moves a 0, so there the offset is added.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.constructions.record import Construction
from ppd_icl.errors import require
from ppd_icl.models.settings import Settings, Variables
from ppd_icl.transformer.weights import Block, Head, Transformer

Arrays = dict[str, Any]

_FIXED_PARTS = {"mass", "sink", "gate"}

# Single weights move more slowly than the arguments that move them together: the
# entries of V nearly cancel, and Adam would otherwise drown that in noise.
LEAF_RATE = 0.1


def _with_matrices(weights: Transformer, d: int) -> Transformer:
    """The same layers, with K and Q written out in each head that may train."""

    def fill(block: Block) -> Block:
        def matrix(diagonal: Array) -> Array:
            rows = jnp.broadcast_to(diagonal, (block.steps, d))
            return jax.vmap(jnp.diag)(rows)

        def head(old: Head) -> Head:
            if block.frozen or not old.uses_kernel:
                return old
            K, Q = (
                M if jnp.ndim(M) == 3 else matrix(M) for M in old.maps(weights.scales)
            )
            return dataclasses.replace(old, scales=None, K=K, Q=Q)

        return _with_heads(block, head)

    return dataclasses.replace(weights, blocks=tuple(map(fill, weights.blocks)))


def _with_heads(block: Block, change: Callable[[Head], Head]) -> Block:
    layers = (
        dataclasses.replace(x, heads=tuple(map(change, x.heads))) for x in block.layers
    )
    return dataclasses.replace(block, layers=tuple(layers))


def _construct(
    construction: Construction, model: Variables, values: Arrays
) -> Transformer:
    # Only a changed setting is passed, so a function keeps its own defaults.
    settings, defaults = vars(model.architecture), type(model.architecture)
    options = {
        name: settings[name]
        for name in ("step", "normalize", "softmax", "sink", "normalize_first")
        if construction.takes(name) and settings[name] != getattr(defaults, name)
    }
    build = construction.tuned if values and construction.tuned else construction.build
    weights = build(model.gp, model.architecture.depth, **options | values)
    if model.architecture.attention == "full":
        weights = _with_matrices(weights, model.architecture.tasks.d)
    return weights


def _trained_arguments(construction: Construction, model: Variables) -> list[str]:
    kind, start = model.architecture.parameterization, model.constants["start"]
    if kind == "theory" and not construction.calibrated:
        return list(start)
    # Tied scales are a calibrated readout's too; `learnable` moves each layer's own.
    held = {"feature_scales"}
    if model.architecture.start == "robust":
        # σ² is also the sink. Trained, it grows twentyfold and tunes every step to the
        # density of the training inputs, so the steps overshoot on denser ones.
        held.add("noise")
    if kind == "theory" or (
        kind == "learnable" and model.architecture.start != "paper"
    ):
        return [name for name in start if name not in held]
    return []


def _leaf_rate(architecture: Settings) -> float:
    """Few layers have little to cancel, and need all the freedom that they have."""
    if architecture.start == "robust":
        return min(max(2 / architecture.depth, LEAF_RATE), 0.5)
    return LEAF_RATE


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":")


def _free_weights(weights: Transformer) -> Arrays:
    """The weights that training may move, by path. Denominators and gates stay."""

    def is_free(path: tuple[Any, ...]) -> bool:
        if path[0].name != "blocks":
            return not weights.is_readout_frozen
        kinds = {getattr(key, "name", None) for key in path}
        return not (weights.blocks[path[1].idx].frozen or kinds & _FIXED_PARTS)

    leaves = jax.tree.leaves_with_path(weights)
    return {_name(path): leaf for path, leaf in leaves if is_free(path)}


def _filled(weights: Transformer) -> Transformer:
    """The same layers, with every entry of V, S and the readout present, at 0."""
    require(
        not weights.is_cached,
        "dense cannot train cached weights; use parameterization=theory or learnable",
    )
    unread, unwritten = set(), {"one", "is_query"}
    if weights.is_readout_frozen:
        # The solver must never read y, and the readout takes k and y on trust.
        unread = {"label"}
        unwritten |= {"kernel", "label", "mean", "variance"}

    def full(rows: Any, shape: tuple[int, ...]) -> Arrays:
        columns = [name for name in weights.channels if name not in unread]
        return {to: dict.fromkeys(columns, jnp.zeros(shape)) for to in rows}

    def fill(block: Block) -> Block:
        if block.frozen:
            return block
        matrix = full(sorted(set(weights.channels) - unwritten), (block.steps,))

        def head(old: Head) -> Head:
            return dataclasses.replace(old, value=matrix, skip=matrix)

        return _with_heads(block, head)

    readout = (
        weights.readout if weights.is_readout_frozen else full(weights.readout, ())
    )
    return dataclasses.replace(
        weights, blocks=tuple(map(fill, weights.blocks)), readout=readout
    )


def init(construction: Construction, model: Variables, key: Array) -> Arrays:
    """Zero offsets; for `dense`, small random ones from zero weights."""
    architecture, start = model.architecture, model.constants["start"]
    names = _trained_arguments(construction, model)
    params: Arrays = {"arguments": {k: jnp.zeros_like(start[k]) for k in names}}
    weights = _construct(construction, model, start)
    if architecture.parameterization == "learnable":
        params["weights"] = jax.tree.map(jnp.zeros_like, _free_weights(weights))
    elif architecture.parameterization == "dense":
        free = _free_weights(_filled(weights))
        keys = dict(zip(free, jax.random.split(key, len(free)), strict=True))
        params["weights"] = {
            name: 0.1 * jax.random.normal(keys[name], jnp.shape(leaf))
            for name, leaf in free.items()
        }
    return params


def build(construction: Construction, model: Variables) -> Transformer:
    """The weights that the model's parameters stand for."""
    architecture, params = model.architecture, model.params
    start = model.constants.get("start", {})
    relative = architecture.start != "paper"
    offsets = dict(params.get("arguments", {}))
    if relative and "skip_step" in offsets:  # V and S move together by default.
        offsets["skip_step"] = offsets["skip_step"] + offsets["step"]

    def moved(value: Array, first: Array, offset: Array) -> Array:
        if not relative:
            return value + offset
        return jnp.where(first == 0, value + offset, value * jnp.exp(offset))

    values = start | {k: moved(start[k], start[k], o) for k, o in offsets.items()}
    weights = first = _construct(construction, model, values)
    if architecture.parameterization == "dense":
        weights = first = _filled(weights)
        relative = False
    elif offsets and relative and "weights" in params:
        first = _construct(construction, model, start)

    rate = _leaf_rate(architecture) if offsets and relative else 1.0

    def move(path: tuple[Any, ...], weight: Array, first: Array) -> Array:
        offset = params.get("weights", {}).get(_name(path))
        return weight if offset is None else moved(weight, first, rate * offset)

    return jax.tree.map_with_path(move, weights, first)
