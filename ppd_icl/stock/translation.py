"""From our layers to a program for the stock block, one head at a time.

Softmax is all that the block has. With a sink token of logit log(c/u), and no value,

    softmax(log κ) · V z = Σ κ V z / (Σ κ + c/u),    and the sink's weight is c / D.

So a normalised head is one softmax head. The others are sums of them:

- with no denominator, the sink is so heavy that it is all of the denominator;
- 1/√D is a sum of terms a/(D + t), each of which is a head with a heavier sink;
- a linear score s is the slope at ε = 0 of exp(εs), from heads at ±ε, ±2ε and ±3ε.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import special

from ppd_icl import kernels
from ppd_icl.errors import require
from ppd_icl.stock.program import (
    ANCHOR,
    FLAGS,
    ONE,
    QUERY,
    ROW,
    SINK,
    Attention,
    Program,
    Slot,
    Sum,
    Term,
    Value,
    combined,
)
from ppd_icl.transformer.weights import Head, Layer, Row, Transformer

# A heavy sink has e¹¹ times the weight of all keys. A heavier one would cost the
# logits a digit when softmax subtracts it.
_HEAVY = 11.0

# The logit of a key outside a head's group.
_OUTSIDE = -200.0

# The multiples k of ε in a linear score's heads, and the largest εs.
_MULTIPLES, _REACH = (1, 2, 3, -1, -2, -3), 0.4

_GROUPS = {"all": {ROW, QUERY}, "context": {ROW}, "query": {QUERY}}

# What a head reads as its values, and the slot that each sum goes to.
Outputs = list[tuple[Sum, str]]


def _refuse_unless(condition: object, what: str, cure: str) -> None:
    require(condition, f"the stock block cannot hold {what}; {cure}")


def check(weights: Transformer) -> None:
    """Refuses, by name, each part that has no translation."""
    other = "use newton_schulz, richardson or momentum"
    heads, blocks = list(weights.heads()), weights.blocks
    used = {h.kernel or weights.kernel for h in heads if h.uses_kernel}
    names = ", ".join(sorted(getattr(k, "__name__", "formula") for k in used))
    lacking = {
        "per-feature channels, as in empirical_bayes, whose scores read what earlier "
        "layers wrote": bool(weights.per_feature),
        "a sublayer that is a formula": any(b.sublayers for b in blocks),
        "a guard": any(head.guard for head in heads),
        "a block that stops by itself": any(block.until for block in blocks),
        "a change to the channel one or is_query": any(
            block.written & {"one", QUERY} for block in blocks
        ),
        "a denominator that depends on a channel or on a linear score": any(
            {*h.sink, *h.mass} - {"one"} or (h.score and h.mass) for h in heads
        ),
        "a query that attends to the cached rows and to itself at once": any(
            h.keys == "all" and weights.is_cached for h in heads
        ),
    }
    for what, lacks in lacking.items():
        _refuse_unless(not lacks, what, other)
    _refuse_unless(used <= {kernels.rbf}, f"the kernel {names}", "use rbf")
    _refuse_unless(not weights.span, "spans", "build the weights without span")
    _refuse_unless(
        not weights.finish or weights.finish.is_formula,
        "an MLP head",
        "train with head=formula or bounded",
    )
    require(
        {"mean", "variance"} <= weights.readout.keys(),
        "the readout lacks the mean or the variance; give it both",
    )


def layers_of(weights: Transformer) -> Iterator[tuple[Layer, str]]:
    """Each in its turn, with the tokens that it updates."""
    for block in weights.blocks:
        for step in range(block.steps):
            for layer in block.layers:
                yield jax.tree.map(lambda a, step=step: a[step], layer), block.on


def inverse_root(low: float, high: float) -> list[tuple[float, float]]:
    """Pairs (a, t) with 1/√D ≈ Σ a/(D + t) from low to high, at Zolotarev's poles."""
    m, count = 1 - low / (1.001 * high), len(_MULTIPLES)
    places = (np.arange(count) + 0.5) / count * special.ellipk(m)
    sn, cn, dn, _ = special.ellipj(places, m)
    a = 2 * special.ellipk(m) * low**0.5 / (np.pi * count) * dn / cn**2
    return list(zip(a, low * (sn / cn) ** 2, strict=True))


def slope() -> dict[int, float]:
    """Weights w with Σ w_k exp(kt) ≈ t, to one part in 10⁶, for |t| up to the reach.

    They are fitted at Chebyshev nodes, which errs far less than a Taylor series.
    """
    t, k = _REACH * np.cos(np.arange(32) * np.pi / 64)[:, None], np.arange(1, 4)
    w = np.linalg.lstsq(2 * np.sinh(t * k) / t, np.ones(len(t)), rcond=None)[0]
    return dict(zip(_MULTIPLES, [*w, *-w], strict=True))


def _softmax(
    query: list[Sum],
    key: list[Sum],
    keys: str,
    outputs: Outputs,
    sink: float,
    weight: float,
    own: Sum | None = None,
) -> Attention:
    """The head `weight` times Σ exp(logit) V z / (Σ exp(logit) + sink · exp(own))."""
    logit = combined((np.log(sink), {ANCHOR: 1.0}), (1, own or {}))
    return Attention(
        [*query, logit, {ANCHOR: _OUTSIDE}],
        [*key, {SINK: 1.0}, dict.fromkeys(ONE.keys() - _GROUPS[keys], 1.0)],
        [(v, to, weight / (sink if SINK in v else 1)) for v, to in outputs],
    )


class Translation:
    """A program for these weights.

    Args:
      rows: the most that it is to read.
      sizes: for each channel, its largest norm on a token before each layer, and after
        the last. They set ε, and the units of wide slots.
    """

    def __init__(
        self, weights: Transformer, d: int, rows: int, sizes: dict[str, NDArray]
    ) -> None:
        self.weights, self.rows, self.sizes, self.index = weights, rows, sizes, 0
        self.program, self.d = Program(), d
        self.products: dict[tuple[int, int], Sum] = {}
        real = frozenset(ONE)
        given = {ANCHOR: Slot("a constant that pins the norm", tokens=FLAGS)}
        for flag, token in ((SINK, "the sink"), (ROW, "a row"), (QUERY, "a query")):
            given[flag] = Slot(f"1 on {token}", tokens=frozenset([flag]))
        given["label"] = Slot("`label`: a row's y, and 1 on a query", tokens=real)
        for k in range(d):
            given[f"x[{k}]"] = Slot(f"feature {k}", tokens=real)
        if "position" in weights.wide:
            meaning = "`position`: a row's place, one-hot"
            given["position"] = Slot(meaning, rows, frozenset([ROW]))
        for slot in given.values():
            slot.first = -1
        own = {
            name: Slot(f"`{name}`", *self._shape(name)[:1], unit=self._shape(name)[1])
            for name in weights.channels
            if name != "one" and name not in given
        }
        self.program.slots = given | own
        for layer, on in layers_of(weights):
            self._layer(layer, on)
            self.index += 1

    def _shape(self, channel: str) -> tuple[int, float]:
        """Wide slots take turns in the stream, so they need like sizes."""
        if channel not in self.weights.wide:
            return 1, 1.0
        return self.rows, 256.0 ** round(np.log2(self.sizes[channel].max() or 1) / 8)

    def sum_of(self, row: Row) -> Sum:
        """Without the channels that are still 0."""
        slots = self.program.slots
        parts = (
            (weight, ONE if name == "one" else {name: 1.0})
            for name, weight in row.items()
            if name == "one" or slots[name].tokens
        )
        return combined(*parts)

    def _layer(self, layer: Layer, on: str) -> None:
        program = self.program
        written = [
            *layer.residual,
            *(to for h in layer.heads for to in h.value | h.skip),
        ]
        kinds = {"kernel" if h.score is None else "linear" for h in layer.heads}
        whose = {"all": "every token", "context": "the rows", "query": "the queries"}
        how = f"{' and '.join(sorted(kinds))} attention" if kinds else "a linear map"
        names = ", ".join(f"`{name}`" for name in dict.fromkeys(written))
        program.note = f"{how} updates {names} on {whose[on]}"
        change: dict[str, Value] = {name: [] for name in written}
        for to, row in layer.residual.items():
            change[to] += [
                Term(combined((1, self.sum_of(row)), (-1, self.sum_of({to: 1}))))
            ]
        for head in layer.heads:
            for to, value in self._head(head, on).items():
                if to in head.gate:
                    gate = [Term(self.sum_of(head.gate[to]))]
                    value = program.times(gate, value, f"`{to}`")
                change[to] += value
        flag = [Term(dict.fromkeys(sorted(_GROUPS[on]), 1.0))]
        program.commit({k: program.times(flag, v, f"`{k}`") for k, v in change.items()})

    def _head(self, head: Head, on: str) -> dict[str, Value]:
        """Before its gate."""
        program, times = self.program, self.program.times
        c, u = (float(row.get("one", 0)) for row in (head.sink, head.mass))
        c = c if head.sink or head.mass else 1.0
        _refuse_unless(min(c, u) >= 0 < c + u, "a denominator ≤ 0", "make it positive")
        values = {to: self.sum_of(row) for to, row in head.value.items()}
        is_alone = head.keys == "self" or (head.keys, on) == ("query", "query")
        inverse = [Term(combined(((c + u) ** (-0.5 if head.root else -1), ONE)))]
        if is_alone:
            score = [Term(ONE)]
            if head.score:
                a, b = ([Term(self.sum_of({name: 1}))] for name in head.pair)
                score = times(a, b, "a token's own score", is_summed=True)
            else:
                maps = head.maps(self.weights.scales)
                is_tied = np.array_equal(*maps)
                _refuse_unless(is_tied, "K ≠ Q on a token alone", "give them one value")
            score = times(inverse, score, "a token's own score")
            found = {to: times(score, [Term(v)], f"`{to}`") for to, v in values.items()}
        else:
            values = {to: value for to, value in values.items() if value}
            slots = {
                to: program.scratch(f"attention's sum for `{to}`", *self._shape(to))
                for to in values
            }
            outputs = [(values[to], slots[to]) for to in values]
            found = {to: [Term({slot: 1.0})] for to, slot in slots.items()}
            if u and head.skip:
                share = program.scratch("1/√D" if head.root else "1/D")
                outputs, inverse = (
                    [*outputs, ({SINK: 1.0}, share)],
                    [Term({share: 1.0})],
                )
            if outputs and head.score:
                self._linear_attention(head, c ** (-0.5 if head.root else -1), outputs)
            elif outputs:
                self._kernel_attention(head, on, c, u, outputs)
        for to, row in head.skip.items():
            own = times(inverse, [Term(self.sum_of(row))], f"`{to}`")
            found[to] = found.get(to, []) + own
        return found

    def _count(self, keys: str) -> int:
        """The most tokens that a head can attend to."""
        return 1 if keys == "query" else self.rows + 1

    def _linear_attention(self, head: Head, factor: float, outputs: Outputs) -> None:
        """Writes `factor` times Σ_i ⟨a_j, b_i⟩ v_i.

        If a, b and v are all wide, row c first gathers g_c = Σ_i b_i[c] v_i, by its
        place. Token j then takes Σ_c a_j[c] g_c. In one step, the rounding of each
        score would be multiplied by A's condition number; in two, by only its root.
        """
        program, wide, keys = self.program, self.weights.wide, head.keys
        a, b = (self.sum_of({name: 1}) for name in head.pair)
        size_a, size_b = (self.sizes[name][self.index] for name in head.pair)
        if head.pair[1] not in wide:
            size_b *= 4  # Narrow channels follow the labels, and vary between tasks.
        elif "position" in wide and any(program.size(v) > 1 for v, _ in outputs):
            slots = [program.slots[to] for _, to in outputs]
            held = [program.scratch("a sum by place", s.size, s.unit) for s in slots]
            first = [(v, g) for (v, _), g in zip(outputs, held, strict=True)]
            self._slope({"position": 1.0}, b, size_b, keys, 1.0, first)
            outputs = [({g: 1.0}, to) for (_, to), g in zip(outputs, held, strict=True)]
            b, size_b, keys = {"position": 1.0}, 1.0, "context"
        self._slope(a, b, size_a * size_b, keys, factor, outputs)

    def _slope(
        self, a: Sum, b: Sum, most: float, keys: str, factor: float, outputs: Outputs
    ) -> None:
        """One sublayer of linear attention, whose scores ⟨a, b⟩ are at most `most`."""
        epsilon, heavy = _REACH / (most or 1), self._count(keys) * np.exp(_HEAVY)
        scale = heavy * factor / epsilon
        heads = [
            _softmax([combined((k * epsilon, a))], [b], keys, outputs, heavy, scale * w)
            for k, w in slope().items()
        ]
        self.program.attend(heads)

    def _kernel_attention(
        self, head: Head, on: str, c: float, u: float, outputs: Outputs
    ) -> None:
        """Writes Σ κ V z over the denominator c + u Σ κ, or over its root."""
        # −½‖Qx_j − Kx_i‖², with the attending token's own part moved to the sink.
        (key, theirs), (query, own) = map(self._mapped, head.maps(self.weights.scales))
        query, key = [*query, {ANCHOR: -1.0}], [*key, theirs]
        count = self._count(head.keys)
        if not u:
            heavy = count * np.exp(_HEAVY)
            sinks = [(heavy, heavy * c ** (-0.5 if head.root else -1))]
        else:
            parts = [(1.0, 0.0)]
            if head.root:
                sees_itself = head.keys in (on, "all") and head.K is head.Q is None
                parts = inverse_root(max(c + u * sees_itself, u / 1e3), c + u * count)
            sinks = [(max((c + t) / u, 1e-9), a / u) for a, t in parts]
        self.program.attend(
            [_softmax(query, key, head.keys, outputs, *sink, own) for sink in sinks]
        )

    def _mapped(self, matrix: Any) -> tuple[list[Sum], Sum]:
        """Mx, and ½‖Mx‖²."""
        matrix = np.asarray(matrix, float)
        matrix = matrix if matrix.ndim == 2 else np.diag(matrix * np.ones(self.d))
        gram = np.triu(matrix.T @ matrix) * (1 - np.eye(self.d) / 2)
        square = [
            (gram[pair], self._product(*pair))
            for pair in zip(*np.nonzero(gram), strict=True)
        ]
        rows = [
            combined(*((w, {f"x[{k}]": 1.0}) for k, w in enumerate(r))) for r in matrix
        ]
        return rows, combined(*square)

    def _product(self, i: int, j: int) -> Sum:
        """Of two features. The first sublayer works out all that are ever needed."""
        if (i, j) not in self.products:
            program, note = self.program, self.program.note
            program.note = "multiplies features, for the kernel's distances"
            term = Term({f"x[{i}]": 1.0}, {f"x[{j}]": 1.0})
            meaning = f"feature {i} × feature {j}"
            self.products[i, j] = program.linear([term], meaning, is_early=True)
            program.note = note
        return self.products[i, j]
