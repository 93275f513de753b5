"""A compiled model's card: its error, and what each direction and layer is for."""

import collections
from collections.abc import Iterable

from ppd_icl.stock import accuracy
from ppd_icl.stock.compiled import EXAMPLE, QUERY_RADIUS, RADIUS, Compiled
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


def _error(compiled: Compiled, errors: accuracy.Errors) -> list[str]:
    worst = accuracy.worst_kind(errors)
    crowded = (
        ", and rows so crowded that Σ κ over the rows, averaged over them, exceeds "
        f"{compiled.crowding:.3g}"
    )
    return [
        f"The mean TV to the exact GP is at worst {errors[worst][0]:.2g}, on rows with "
        f"{worst}.",
        "",
        f"It was measured at compilation, in JAX and float32, on tables of "
        f"{compiled.rows} rows with labels from the GP, and {accuracy.QUERIES} queries "
        "each. The features are normal. A spread of 1 is the paper's prior, an sd of "
        "1.25/√d lengthscales; at 0 all rows are one point.",
        "",
        "| rows with | tables | mean TV to the exact GP | to the compiled weights, in "
        "float64 |",
        "|---|---|---|---|",
        *(
            "| {} | {} | {:.2g} | {:.2g} |".format(kind, kind.tables, *errors[kind])
            for kind in sorted(errors, key=lambda kind: (kind.offset, kind.spread))
        ),
        "",
        f"`inputs` refuses a row over {RADIUS} lengthscales from the origin, a query "
        f"over {QUERY_RADIUS}{crowded * (compiled.crowding < compiled.rows)}.",
    ]


def _precision(compiled: Compiled) -> str:
    limit = max(0.01, 8 * compiled.error["tv_to_weights"])  # A sum is twice the TV.
    return f"""\
Run the network in full float32. Half precision ruins its answers, and so can TF32 \
matmuls, which many training scripts turn on: keep \
`torch.set_float32_matmul_precision("highest")`. `{EXAMPLE}` holds one input with its \
answer, so you can check your own setup:

```py
given = {{k: torch.tensor(v).to(llama.device) for k, v in np.load("{EXAMPLE}").items()}}
expected = given.pop("probabilities")
assert (llama(**given).logits[:, -1].softmax(-1) - expected).abs().sum() < {limit:.2g}
```"""


def write(
    compiled: Compiled,
    errors: accuracy.Errors,
    program: Program,
    places: dict[str, int],
) -> str:
    module, gp = compiled.module, compiled.gp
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
        "opens them. Each word is one bin of a label's predictive "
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
        *_error(compiled, errors),
        "",
        "## Precision",
        "",
        _precision(compiled),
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
