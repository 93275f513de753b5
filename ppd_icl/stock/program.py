"""A program for the stock block: softmax heads and products, on named directions.

A *slot* is a named part of the residual stream, one number or n wide. A *stage* is one
sublayer: attention at even stages, and SwiGLU at odd ones. Each piece of work takes
the first stage at which its inputs are ready. A neuron adds silu(a)·b, which gives

    any product      ab = silu(a)·b − silu(−a)·b
    any linear map    b = silu(32)·b / 32,   and with 32 times a flag, b on some tokens
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The first is the same on every token. Each of the others is 1 on its kind of token.
ANCHOR, SINK, ROW, QUERY = "anchor", "is_sink", "is_row", "is_query"
FLAGS = frozenset((SINK, ROW, QUERY))

# In float32, silu(32) is 32.
_OPEN = 32.0

# A weight for each slot.
Sum = dict[str, float]

ONE: Sum = {ROW: 1.0, QUERY: 1.0}


class Term(NamedTuple):
    """b, or the product ab. `is_summed` adds up the products of two wide sums."""

    b: Sum
    a: Sum | None = None
    is_summed: bool = False


# Its terms are added.
Value = list[Term]


class Neuron(NamedTuple):
    """`to` += weight · silu(gate) · up. On wide slots, one neuron for each place."""

    gate: Sum
    up: Sum
    to: str
    weight: float


class Attention(NamedTuple):
    """One softmax head. Each of `values` is what it reads, where to, and a weight."""

    query: Sequence[Sum]
    key: Sequence[Sum]
    values: Sequence[tuple[Sum, str, float]]


@dataclasses.dataclass
class Slot:
    """Attributes:
    tokens: the flags of those on which it may be other than 0.
    unit: the stream holds its value over this.
    first, ready, last: the stages of its first and latest write, and its latest read.
    """

    meaning: str
    size: int = 1
    tokens: frozenset[str] = frozenset()
    unit: float = 1.0
    is_scratch: bool = False
    first: int | None = None
    ready: int = -1
    last: int = -1


def combined(*parts: tuple[float, Sum]) -> Sum:
    total: Sum = collections.defaultdict(float)
    for factor, part in parts:
        for name, weight in part.items():
            total[name] += float(factor) * weight
    return {name: weight for name, weight in total.items() if weight}


def scaled(factor: float, value: Value) -> Value:
    return [term._replace(b=combined((factor, term.b))) for term in value]


def copy(part: Sum, to: str) -> Neuron:
    return Neuron({ANCHOR: _OPEN}, part, to, 1 / _OPEN)


def _is_flag(part: Sum) -> bool:
    return part.keys() <= FLAGS and len(set(part.values())) == 1


class Program:
    """Attributes:
    notes: what each stock layer does, by its number.
    note: that of the work which is now being added.
    """

    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.heads: dict[int, list[Attention]] = collections.defaultdict(list)
        self.neurons: dict[int, list[Neuron]] = collections.defaultdict(list)
        self.notes: dict[int, dict[str, None]] = collections.defaultdict(dict)
        self.note, self.floor, self.latest = "", 0, 0

    def tokens(self, part: Sum) -> frozenset[str]:
        return frozenset().union(*(self.slots[name].tokens for name in part))

    def size(self, *parts: Sum) -> int:
        return max((self.slots[n].size for part in parts for n in part), default=1)

    def _where(self, term: Term) -> frozenset[str]:
        return self.tokens(term.b) & (FLAGS if term.a is None else self.tokens(term.a))

    def _take(self, parts: Iterable[Sum], parity: int, least: int) -> int:
        """The first stage of that kind which can read these."""
        slots = [self.slots[name] for part in parts for name in part]
        stage = max([least, *(slot.ready + 1 for slot in slots)])
        stage += (stage - parity) % 2
        for slot in slots:
            slot.last = max(slot.last, stage)
        self.latest = max(self.latest, stage)
        self.notes[stage // 2][self.note] = None
        return stage

    def _written(self, name: str, stage: int, tokens: frozenset[str]) -> None:
        slot = self.slots[name]
        slot.first = stage if slot.first is None else slot.first
        slot.ready, slot.last = stage, max(slot.last, stage)
        slot.tokens |= tokens

    def scratch(self, meaning: str, size: int = 1, unit: float = 1.0) -> str:
        name = f"#{len(self.slots)}"
        self.slots[name] = Slot(meaning, size, unit=unit, is_scratch=True)
        return name

    def attend(self, heads: Sequence[Attention]) -> None:
        """The sink attends only to itself, and has no value but its flag."""
        values = [value for head in heads for value in head.values]
        read = [part for head in heads for part in (*head.query, *head.key)]
        stage = self._take([*read, *(value[0] for value in values)], 0, self.floor)
        self.heads[stage] += heads
        for part, to, _ in values:
            self._written(to, stage, FLAGS if SINK in part else FLAGS - {SINK})

    def _neurons(self, term: Term, to: str) -> list[Neuron]:
        if term.a is None:
            return [copy(term.b, to)]
        if _is_flag(term.a):
            weight = next(iter(term.a.values())) / _OPEN
            return [Neuron(dict.fromkeys(term.a, _OPEN), term.b, to, weight)]
        return [Neuron(combined((s, term.a)), term.b, to, s) for s in (1.0, -1.0)]

    def fire(self, neurons: Sequence[Neuron], least: int) -> int:
        stage = self._take([p for n in neurons for p in (n.gate, n.up)], 1, least)
        self.neurons[stage] += neurons
        where = [self._where(Term(n.up, n.gate)) for n in neurons]
        for neuron, tokens in zip(neurons, where, strict=True):
            self._written(neuron.to, stage, tokens)
        return stage

    def _add(self, additions: dict[str, Value], least: int) -> int:
        neurons = []
        for to, value in additions.items():
            linear = combined(*((1, term.b) for term in value if term.a is None))
            for term in (Term(linear), *(t for t in value if t.a is not None)):
                neurons += self._neurons(term, to) if self._where(term) else []
        return self.fire(neurons, least)

    def commit(self, additions: dict[str, Value]) -> None:
        """Adds to channels, once all that reads their old values has done so."""
        self.floor = self._add(additions, max(self.floor, self.latest)) + 1

    def linear(self, value: Value, meaning: str, is_early: bool = False) -> Sum:
        """The value as a sum of slots. Any products are first stored in a new one."""
        value = [term for term in value if self._where(term)]
        if all(term.a is None for term in value):
            return combined(*((1, term.b) for term in value))
        size = max(1 if t.is_summed else self.size(t.b, t.a or {}) for t in value)
        name = self.scratch(meaning, size)
        self._add({name: value}, 0 if is_early else self.floor)
        return {name: 1.0}

    def times(self, a: Value, b: Value, meaning: str, is_summed: bool = False) -> Value:
        for flag, other in ((a, b), (b, a)):
            if len(flag) == 1 and flag[0].a is None and _is_flag(flag[0].b):
                return self._within(flag[0].b, other, meaning)
        left, right = (self.linear(each, f"a factor of {meaning}") for each in (a, b))
        return [Term(right, left, is_summed)]

    def _within(self, flag: Sum, value: Value, meaning: str) -> Value:
        """What is 0 on all other tokens needs no product."""
        inside = [term for term in value if self._where(term) <= flag.keys()]
        rest = [term for term in value if term not in inside]
        gated = Term(self.linear(rest, f"a change of {meaning}"), flag)
        return scaled(next(iter(flag.values())), inside) + [gated] * bool(gated.b)
