"""A compiled model's card: its error, and what each direction and layer is for."""

import collections
import math
from collections.abc import Iterable

from ppd_icl.stock.compiled import Compiled
from ppd_icl.stock.program import Program


def _span(numbers: Iterable[int]) -> str:
    first, *rest = numbers = sorted(numbers)
    if not rest:
        return str(first)
    step = rest[0] - first
    if numbers != list(range(first, rest[-1] + 1, step)):
        return ", ".join(map(str, numbers))
    return f"{first} to {rest[-1]}" + f", in steps of {step}" * (step > 1)


def _directions(program: Program, places: dict[str, int]) -> list[str]:
    """Where slots take turns, with the layers that each is there for."""
    held: dict[tuple[int, int], dict[str, list[int]]] = collections.defaultdict(dict)
    for name, place in places.items():
        slot = program.slots[name]
        meaning = slot.meaning + f" ÷ {slot.unit:g}" * (slot.unit != 1)
        layers = range(max(slot.first or 0, 0) // 2, max(slot.last, 0) // 2 + 1)
        held[place, slot.size].setdefault(meaning, []).extend(layers)
    return [
        f"| {_span(range(place, place + size))} | "
        + "; then ".join(
            meaning + f" (layers {_span(set(layers))})" * (len(own) > 1)
            for meaning, layers in own.items()
        )
        + " |"
        for (place, size), own in sorted(held.items())
    ]


def write(
    compiled: Compiled,
    program: Program,
    places: dict[str, int],
    tasks: int,
    queries: int,
) -> str:
    module, gp, error = compiled.module, compiled.gp, compiled.error
    jobs = collections.defaultdict(list)
    for layer, notes in sorted(program.notes.items()):
        jobs["; ".join(notes)].append(layer)
    lengthscale = ", ".join(f"{ell:g}" for ell in gp["lengthscale"])
    sequence = (
        "all the queries. The rows and the queries attend to the sink and the rows"
        if module.is_shared
        else "one query. The rows and the query attend to every token"
    )
    lines = [
        "# A Gaussian process in a Llama",
        "",
        "`ppd-icl` compiled these weights, and `LlamaForCausalLM.from_pretrained` "
        "opens them. Run them in float32. Each word is one bin of a label's predictive "
        "distribution, and `config.json` has the `edges`, under `ppd_icl`.",
        "",
        "The GP has the mean 0 and the RBF kernel, with the lengthscales "
        f"{lengthscale}, the amplitude {gp['amplitude']:g} and the noise "
        f"{gp['noise']:g}. The network reads up to {compiled.rows} rows. It has "
        f"{module.layers} layers of width {module.width}, each with {module.heads} "
        f"head{'s' * (module.heads > 1)}, and {compiled.parameters:,} parameters.",
        "",
        "## Error",
        "",
        f"Measured at compilation, in JAX and float32, on {tasks} tables of "
        f"{compiled.rows} rows from the GP, with {queries} queries each. The features "
        "are normal, with an sd of 1.25/√d lengthscales.",
        "",
        "| distance to | mean TV | its log |",
        "|---|---|---|",
        *(
            f"| {name} | {error[key]:.2g} | {math.log(error[key] or 1e-300):.1f} |"
            for name, key in (
                ("the exact GP", "tv_to_exact_gp"),
                ("the weights that were compiled, in float64", "tv_to_weights"),
            )
        ),
        "",
        "## Inputs",
        "",
        f"A sequence is a sink, the rows, and then {sequence}. The sink attends only "
        f"to itself. Every position is 0, and the anchor is {module.anchor:.0f}. "
        "`ppd_icl.stock.load(folder).inputs(x, y, queries)` builds all this.",
        "",
        "## The residual stream",
        "",
        "Names in backquotes are the construction's channels, and D is a head's "
        "denominator. Layers count from 0.",
        "",
        "| directions | hold |",
        "|---|---|",
        *_directions(program, places),
        "",
        "## The layers",
        "",
        "| layers | job |",
        "|---|---|",
        *(f"| {_span(layers)} | {job} |" for job, layers in jobs.items()),
    ]
    return "\n".join(lines) + "\n"
