"""From a program to the stock block's matrices, with a place for each slot."""

import collections
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppd_icl.stock.program import ANCHOR, Neuron, Program, Sum, copy


class Allocation(NamedTuple):
    """Attributes:
    places: each slot's first direction.
    neurons: by stage, with those that clear a slot for the next one in its place.
    sizes: the fields of a `Llama` that holds it.
    """

    places: dict[str, int]
    neurons: dict[int, list[Neuron]]
    sizes: dict[str, int]


def plan(program: Program) -> Allocation:
    """Wide slots take turns. Narrow ones do only if they are scratch of one meaning."""
    slots = {k: slot for k, slot in program.slots.items() if slot.first is not None}
    neurons = collections.defaultdict(
        list, {k: list(v) for k, v in program.neurons.items()}
    )
    places: dict[str, int] = {}
    tenants: dict[int, str] = {}
    width = 0
    for name in sorted(slots, key=lambda name: slots[name].first or 0):
        slot = slots[name]
        for place, old in tenants.items():
            before, cleared = slots[old], max(slots[old].last, 0) | 1
            is_alike = slot.is_scratch and slot.meaning == before.meaning
            fits = slot.size == before.size and (slot.size > 1 or is_alike)
            if fits and cleared <= (slot.first or 0):
                neurons[cleared].append(copy({old: -1.0}, old))
                places[name] = place
                break
        else:
            places[name], width = width, width + slot.size
        tenants[places[name]] = name

    heads = [head for each in program.heads.values() for head in each]
    lengths = [sum(map(program.size, h.query, h.key)) for h in heads]
    lengths += [sum(slots[to].size for _, to, _ in h.values) for h in heads]
    count = max(map(len, program.heads.values()), default=1)
    sizes = {
        "layers": program.latest // 2 + 1,
        # Llama wants a whole number of directions for each head, and pairs to rotate.
        "width": width + -width % count,
        "heads": count,
        "head_width": 2 * -(-max(lengths, default=2) // 2),
        "hidden": max(
            sum(program.size(n.gate, n.up) for n in each) for each in neurons.values()
        ),
    }
    return Allocation(places, neurons, sizes)


def fill(
    program: Program, plan: Allocation, params: dict[str, NDArray], anchor: float
) -> dict[str, NDArray]:
    """Writes into `params`, which start as zeros, all but the language-model head."""
    slots, places, head_width = program.slots, plan.places, plan.sizes["head_width"]

    def directions(name: str, count: int) -> NDArray:
        """A narrow slot meets each of the `count` rows."""
        return places[name] + np.arange(count) % slots[name].size

    def read(matrix: NDArray, rows: NDArray, part: Sum, factor: float = 1.0) -> None:
        for name, weight in part.items():
            matrix[rows, directions(name, len(rows))] += (
                factor * weight * slots[name].unit
            )

    def write(matrix: NDArray, rows: NDArray, to: str, weight: float) -> None:
        matrix[directions(to, len(rows)), rows] += weight / slots[to].unit

    for stage, heads in program.heads.items():
        q, k, v, o = (params[name][stage // 2] for name in "qkvo")
        for index, head in enumerate(heads):
            start = index * head_width
            for query, key in zip(head.query, head.key, strict=True):
                rows = np.arange(start, start := start + program.size(query, key))
                read(q, rows, query, head_width**0.5)
                read(k, rows, key)
            start = index * head_width
            for part, to, weight in head.values:
                rows = np.arange(start, start := start + slots[to].size)
                read(v, rows, part)
                write(o, rows, to, weight)
    for stage, neurons in plan.neurons.items():
        gate, up, down = (params[name][stage // 2] for name in ("gate", "up", "down"))
        start = 0
        for neuron in neurons:
            rows = np.arange(
                start, start := start + program.size(neuron.gate, neuron.up)
            )
            read(gate, rows, neuron.gate)
            read(up, rows, neuron.up)
            write(down, rows, neuron.to, neuron.weight)
    # The anchor is all of the norm, which these gains undo. It is itself read as 1.
    for name in ("attention_norm", "mlp_norm", "norm"):
        params[name][...] = anchor / plan.sizes["width"] ** 0.5
        params[name][..., places[ANCHOR]] /= anchor
    return params
