"""From trainable numbers to a transformer's weights.

Parameters are offsets from a start, which is stored beside them. `theory` moves
the construction's arguments. `learnable` also moves each weight that it returns.
Under the fast start offsets are relative, so that one learning rate suits steps
of 0.01 and of 100 alike.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import constructions
from ppd_icl.kernels import GP
from ppd_icl.models.architecture import Architecture
from ppd_icl.transformer.weights import Block, Head, Layer, Transformer

Arrays = dict[str, Any]

_FIXED_PARTS = {"mass", "sink", "gate"}

# Single weights move more slowly than the arguments that move them together: the
# entries of V nearly cancel, and Adam would otherwise drown that in noise.
LEAF_RATE = 0.1


def _construct(architecture: Architecture, gp: GP, values: Arrays) -> Transformer:
    build = constructions.get(architecture.construction)
    if not architecture.has_steps:
        return build(gp, architecture.depth)
    options: Arrays = {
        "normalize": architecture.normalize,
        "softmax": architecture.softmax,
    }
    scales = values["feature_scales"]
    if "layer_scales" in values:
        options["scales"] = jnp.outer(values["layer_scales"], scales)
    if architecture.construction == "momentum":
        options["beta"] = values["beta"]
    else:
        gp = dataclasses.replace(gp, lengthscale=1 / scales, noise=values["noise"])
        options |= {
            "skip_step": values["skip_step"],
            "sink": architecture.sink,
            "normalize_first": architecture.normalize_first,
        }
    return build(gp, architecture.depth, values["step"], **options)


def _trained_arguments(architecture: Architecture, start: Arrays) -> list[str]:
    kind = architecture.parameterization
    if kind == "theory":
        # Momentum's tied scales are the readout's too, and must stay the GP's.
        frozen = {"feature_scales"} if architecture.construction == "momentum" else ()
        return [name for name in start if name not in frozen]
    if kind == "learnable" and architecture.start == "fast":
        return [name for name in start if name != "feature_scales"]
    return []


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":")


def is_calibrated(weights: Transformer) -> bool:
    return weights.blocks[-1].frozen


def _free_weights(weights: Transformer) -> Arrays:
    """The weights that training may move, by path. Denominators and gates stay."""

    def is_free(path: tuple[Any, ...]) -> bool:
        if path[0].name != "blocks":
            return not is_calibrated(weights)
        kinds = {getattr(key, "name", None) for key in path}
        return not (weights.blocks[path[1].idx].frozen or kinds & _FIXED_PARTS)

    leaves = jax.tree.leaves_with_path(weights)
    return {_name(path): leaf for path, leaf in leaves if is_free(path)}


def _filled(weights: Transformer) -> Transformer:
    """The same layers, with every entry of V, S and the readout present, at 0."""
    unread, unwritten = set(), {"one", "is_query"}
    if is_calibrated(weights):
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

        layers = (Layer(tuple(map(head, x.heads)), x.residual) for x in block.layers)
        return dataclasses.replace(block, layers=tuple(layers))

    readout = weights.readout if is_calibrated(weights) else full(weights.readout, ())
    return dataclasses.replace(
        weights, blocks=tuple(map(fill, weights.blocks)), readout=readout
    )


def init(architecture: Architecture, gp: GP, start: Arrays, key: Array) -> Arrays:
    """Zero offsets; for `dense`, small random ones from zero weights."""
    names = _trained_arguments(architecture, start)
    params: Arrays = {"arguments": {k: jnp.zeros_like(start[k]) for k in names}}
    weights = _construct(architecture, gp, start)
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


def build(
    architecture: Architecture, gp: GP, start: Arrays, params: Arrays
) -> Transformer:
    """The weights that these parameters stand for."""
    relative = architecture.start == "fast"
    offsets = dict(params.get("arguments", {}))
    if relative and "skip_step" in offsets:  # V and S move together by default.
        offsets["skip_step"] = offsets["skip_step"] + offsets["step"]
    values = start | {
        name: start[name] * jnp.exp(offset) if relative else start[name] + offset
        for name, offset in offsets.items()
    }
    weights = _construct(architecture, gp, values)
    if architecture.parameterization == "dense":
        weights, relative = _filled(weights), False

    rate = LEAF_RATE if offsets else 1.0

    def move(path: tuple[Any, ...], weight: Array) -> Array:
        offset = params.get("weights", {}).get(_name(path))
        if offset is None:
            return weight
        return weight * jnp.exp(rate * offset) if relative else weight + offset

    return jax.tree.map_with_path(move, weights)
