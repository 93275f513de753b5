"""Weights that no evaluator can run are refused here, by what is wrong with them."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from ppd_icl.errors import require
from ppd_icl.transformer.weights import Block, Head, Transformer


def _flows(blocks: Iterable[Block], heads: Iterable[Head]) -> set[tuple[str, str]]:
    """(to, from) for each entry of these blocks' R, and of these heads' V and S."""
    matrices = [layer.residual for block in blocks for layer in block.layers]
    matrices += [matrix for head in heads for matrix in (head.value, head.skip)]
    return {(to, source) for m in matrices for to, row in m.items() for source in row}


def _fed_by(sources: set[str], flows: set[tuple[str, str]]) -> set[str]:
    reached = sources | {to for to, source in flows if source in sources}
    return sources if reached == sources else _fed_by(reached, flows)


def _scored(head: Head) -> tuple[str, ...]:
    """The channels that a head's scores read."""
    return (head.features,) if head.features else head.pair


def kept(weights: Transformer) -> set[str]:
    """The channels that are read on a row after its own span: what the cache holds."""
    names: set[str] = set()
    for block in weights.blocks:
        for head in block.heads:
            of_keys = head.pair[1:] or _scored(head)
            if head.keys == "earlier" or (block.on == "query" and not head.is_alone):
                names = names.union(*head.value.values(), head.mass, of_keys)
            if block.on == "earlier":
                names = names.union(head.value, _scored(head)[:1])
            if block.on == "query":
                names = names.union(head.guard or ())
    return names


def pooled(weights: Transformer) -> list[tuple[str, str]]:
    """The (key, value) of each sum over cached rows that linear attention needs."""
    heads = [h for b in weights.answering if b.on == "query" for h in b.heads]
    return sorted(
        {
            (head.pair[1], name)
            for head in heads
            if head.score and not (head.is_alone or head.absolute)
            for name in set().union(*head.value.values(), head.mass)
        }
    )


def fed_by_labels(weights: Transformer) -> set[str]:
    """At least the channels that depend on a label, once the rows are read."""
    flows = _flows(weights.reading, ())
    for block in weights.reading:
        links = [(sub.writes, sub.reads) for sub in block.sublayers]
        for h in block.heads:
            rows = *h.value.values(), *h.skip.values(), *h.gate.values(), h.sink, h.mass
            read = set().union(*rows, _scored(h), h.guard or ())
            links.append(((*h.value, *h.skip), tuple(read)))
        if block.until:
            links.append((tuple(block.written), ("label",)))
        flows |= {
            (to, source) for tos, froms in links for to in tos for source in froms
        }
    return _fed_by({"label"}, flows)


def _check_cached(weights: Transformer) -> None:
    reading, wide = weights.reading, set(weights.wide)
    own = [head for block in reading if block.on == "context" for head in block.heads]
    require(
        all(block.on == "query" for block in weights.answering)
        and all(head.keys in ("context", "earlier", "self") for head in own)
        and all(h.keys != "earlier" for b in weights.answering for h in b.heads),
        "cached weights must update the rows from the rows, and then the query from "
        "the context; check each block's `on` and each head's `keys`",
    )
    require(
        not any(
            b.until and (weights.span or b.on != "context") for b in weights.blocks
        ),
        "in cached weights only a block on the context can have an `until`, and only "
        "without spans; leave one of them out",
    )
    for block in (block for block in reading if block.on == "earlier"):
        require(
            block is reading[-1]
            and block.steps == len(block.layers) == 1
            and not (block.layers[0].residual or block.sublayers)
            and block.written <= wide
            and all(h.keys == "context" for h in block.heads)
            and not any(
                h.skip or h.gate or h.sink or h.mass or h.guard for h in block.heads
            ),
            "earlier rows may only add to wide channels by attending to the span, in "
            "one layer after all others that read it; remove the rest",
        )
    gates = set().union(*(row for head in own for row in head.gate.values()))
    require(
        not (weights.span and gates & wide),
        "a wide gate on the rows does not work with spans; leave one of them out",
    )
    # A wide channel holds the span's own places or earlier ones, which keeps the
    # cache triangular.
    flows = _flows(reading, (head for head in own if head.keys != "earlier"))
    looked_back = {to for h in own if h.keys == "earlier" for to in h.value} & wide
    held = _fed_by({"position"}, flows) | kept(weights)
    handed_back = _flows((), (h for b in reading if b.on == "earlier" for h in b.heads))
    held |= {source for _, source in handed_back}
    both = sorted(_fed_by(looked_back, flows) & held)
    require(
        not both, f"{both} mix earlier places with the span's own; use two channels"
    )


def _check_channels(weights: Transformer) -> None:
    """Each has a name that is listed, and meets only channels of its own width."""
    heads = list(weights.heads())
    width: dict[str, object] = dict.fromkeys(weights.wide, "n")
    width |= dict(weights.per_feature)
    flows = _flows(weights.blocks, heads)
    narrow: set[str] = set().union(*weights.readout.values())
    for sub in (each for block in weights.blocks for each in block.sublayers):
        narrow |= {*sub.reads, *sub.writes} - dict(weights.per_feature).keys()
    names = set(width).union(*flows, *(block.written for block in weights.blocks))
    for head in heads:
        narrow = narrow.union(head.sink, head.mass, head.guard or ())
        for to, row in head.gate.items():
            narrow |= {name for name in row if width.get(name) != width.get(to)}
            names.update(row)
        names = names.union(
            head.gate, [head.score] if isinstance(head.score, str) else head.pair
        )
    unknown = sorted((names | narrow) - set(weights.channels))
    require(not unknown, f"the weights use {unknown}; add them to `channels`")

    mixed = narrow & width.keys()
    for a, b in flows | {head.pair for head in heads if head.score}:
        if width.get(a) != width.get(b):
            mixed |= {a, b}
    require(
        not mixed,
        f"the weights mix wide and narrow channels among {sorted(mixed)}; pass between "
        "them by a score or a gate",
    )
    require(
        dict(weights.per_feature).get("feature", 0) == 0,
        "the channel `feature` holds x; give it no more places",
    )


def _check_maps(weights: Transformer) -> None:
    for head in weights.heads():
        shapes = [jnp.shape(M)[1:] for M in (head.K, head.Q) if M is not None]
        require(
            not head.features
            or (head.features in dict(weights.per_feature) and not head.score),
            f"a kernel is to read {head.features}; list that channel in `per_feature`, "
            "and give the head no `score`",
        )
        require(
            not shapes or not head.score,
            "K and Q belong to kernel attention; leave them out beside a `score`",
        )
        require(
            all(len(shape) == 2 for shape in shapes)
            and len(set(shapes)) <= 1
            and (len(shapes) != 1 or shapes[0][0] == shapes[0][1]),
            f"K and Q have the shapes {shapes}; give both as [r, d], or one as [d, d]",
        )


def checked(weights: Transformer, dtype: Any) -> Transformer:
    """The weights in the data's precision, once their structure is checked."""
    _check_channels(weights)
    _check_maps(weights)
    if weights.is_cached:
        _check_cached(weights)
    else:
        looks_back = any(head.keys == "earlier" for head in weights.heads())
        require(
            not (weights.vectors or weights.span or looks_back),
            "wide and per-feature channels, spans and keys='earlier' need cached "
            "weights; give each block an `on`",
        )
    return jax.tree.map(lambda weight: jnp.asarray(weight, dtype), weights)
