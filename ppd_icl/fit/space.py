"""A kernel's hyperparameters for one table: their names, bounds and starts, and θ."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.kernels.formula import Factor, Formula, Level, Terms, Values, Weight
from ppd_icl.support import limits

# The least noise, as a share of the amplitude, which keeps A solvable in float64.
FLOOR = 1e-4

# By role, in units of the data's spread. The noise's are shares of the amplitude.
ENDS = {
    "lengthscale": (1e-3, 1e3),
    "amplitude": (1e-3, 1e3),
    "noise": (FLOOR, 1e3),
    "smoothness": (0.05, 100.0),
    "period": (1e-7, 100.0),
    "angle": (-2 * np.pi, 2 * np.pi),
    "correlation": (0.01, 0.9999),
    "prior_mean": (-100.0, 100.0),
}

# Roles that are searched as they are.
_SIGNED = "angle", "prior_mean"

# The name of the prior sd of an unknown mean.
CONSTANT = "constant"


def role_of(name: str) -> str:
    """A value is named `owner.role`, with a number if the owner has several."""
    return name.rstrip("0123456789").rpartition(".")[2]


def _coordinate(name: str, value: Any, xp: Any) -> Any:
    """Most values are searched in their logarithm. 1 − ρ is like 1/ℓ²."""
    if (role := role_of(name)) in _SIGNED:
        return value
    return -xp.log1p(-value) / 2 if role == "correlation" else xp.log(value)


def _value(name: str, coordinate: Any, xp: Any) -> Any:
    if (role := role_of(name)) in _SIGNED:
        return coordinate
    return -xp.expm1(-2 * coordinate) if role == "correlation" else xp.exp(coordinate)


class Range(NamedTuple):
    """Of a free vector.

    Attributes:
      unit: its usual size, with its shape. `ends` and `starts` are in this unit.
      starts: one for each variant of a start.
      stretch: multiplies its θ, so that a step of 1 means as much for each.
    """

    unit: Any
    ends: tuple[Any, Any]
    starts: tuple[Any, ...] = (1.0,)
    stretch: Any = 1.0


@struct.dataclass
class Space:
    """Maps the optimiser's vector θ to a GP, in NumPy or in JAX as θ is.

    Attributes:
      given, free: by name: the kernel's values, the `noise`, and any `prior_mean`.
      is_share: the noise in them is a share of the amplitude.
    """

    terms: Terms = struct.field(pytree_node=False)
    given: Values
    free: dict[str, Range]
    is_share: bool = struct.field(pytree_node=False)

    @property
    def names(self) -> list[tuple[str, int]]:
        """Of θ's entries."""
        return [
            (k, i) for k in sorted(self.free) for i in range(len(self.free[k].unit))
        ]

    def values(self, theta: Any) -> Values:
        xp, values, start = theta.__array_namespace__(), dict(self.given), 0
        for name, free in sorted(self.free.items()):
            own = theta[start : (start := start + len(free.unit))]
            values[name] = free.unit * _value(name, own / free.stretch, xp)
        if self.is_share:
            values["noise"] = values["noise"] * Formula(self.terms, values).amplitude
        return values

    def at(self, theta: Any) -> tuple[GP, Any]:
        """The GP, and what is added to the prior mean."""
        values = self.values(theta)
        noise, mean = values.pop("noise")[0], values.pop("prior_mean", [0.0])[0]
        return Formula(self.terms, values).gp(noise), mean

    def _joined(self, relative: Values, xp: Any) -> Any:
        parts = (
            free.stretch * _coordinate(name, relative[name] + 0 * free.unit, xp)
            for name, free in sorted(self.free.items())
        )
        return xp.hstack([xp.zeros(0), *parts])

    def ends(self, xp: Any = np) -> tuple[Any, Any]:
        low, high = ({k: f.ends[i] for k, f in self.free.items()} for i in (0, 1))
        return self._joined(low, xp), self._joined(high, xp)

    def start(
        self,
        lengthscale: float,
        noise: float,
        variant: int = 0,
        known: Values | None = None,
        xp: Any = np,
    ) -> Any:
        """θ with these factors on the usual starts, or else at the `known` values."""
        factors, known = {"lengthscale": lengthscale, "noise": noise}, known or {}
        values = {}
        for name, free in self.free.items():
            usual = free.starts[variant % len(free.starts)]
            values[name] = known.get(
                name, free.unit * usual * factors.get(role_of(name), 1)
            )
        if "noise" in known and "noise" in values:
            amplitude = Formula(self.terms, self.given | values).amplitude
            values["noise"] = known["noise"] / amplitude
        relative = {
            k: xp.clip(values[k] / f.unit, *f.ends) for k, f in self.free.items()
        }
        return self._joined(relative, xp)


class Layout(NamedTuple):
    """What a kernel needs to know of the features.

    Attributes:
      columns: each feature's. Longitude and latitude share three.
      groups: for each column, the place of its spread in `spreads`.
      categories, times: the places of such features.
      fold: makes two spellings of a name the same.
    """

    names: Sequence[str]
    columns: Sequence[tuple[int, ...]]
    groups: Sequence[int]
    spreads: Any
    categories: Sequence[int] = ()
    times: Sequence[int] = ()
    fold: Callable[[str], str] = str

    @property
    def numeric(self) -> list[int]:
        return [i for i in range(len(self.names)) if i not in self.categories]

    def read_by(self, factor: Factor) -> tuple[int, ...]:
        """The columns of a factor, as it was parsed."""
        numeric, found = {i: self.names[i] for i in self.numeric}, []
        for name in factor.columns:
            alike = [
                i for i, own in numeric.items() if self.fold(own) == self.fold(name)
            ]
            alike = [i for i in alike if numeric[i] == name] or alike
            require(
                len(alike) == 1,
                f"the kernel names {name!r}; use one of the features that are no "
                f"categories: {', '.join(numeric.values())}",
            )
            found += alike
        found = found or list(self.times if factor.period else ()) or self.numeric
        require(
            not factor.period or (len(found) == 1 == len(self.columns[found[0]])),
            "periodic takes one feature, and no longitude or latitude; name it, as in "
            "periodic(time)",
        )
        return tuple(dict.fromkeys(c for i in found for c in self.columns[i]))


def _is_linear(term: tuple[Factor, ...]) -> bool:
    return any(factor.is_linear for factor in term)


def _is_smooth(term: tuple[Factor, ...]) -> bool:
    return not (_is_linear(term) or any(factor.period for factor in term))


def _owner(parsed: Terms, index: int) -> str:
    """A term of a sum is named as it was written."""
    term = parsed[index]
    name = "*".join(f.name + f"({','.join(f.columns)})" * bool(f.columns) for f in term)
    name += f"#{parsed[:index].count(term) + 1}" * (parsed.count(term) > 1)
    return name * (len(parsed) > 1)


def bind(
    parsed: Terms,
    layout: Layout,
    spread: Any,
    is_rotated: bool = False,
    has_amplitude: bool = False,
) -> tuple[Terms, dict[str, Range]]:
    """A formula's terms on these features, and the range of each of its values.

    Args:
      spread: of the labels.
      has_amplitude: even a linear term has one, though only α/ℓ matters there.
    """
    ranges: dict[str, Range] = {}

    def add(owner: str, role: str, unit: Any, *starts: float) -> str:
        name = first = f"{owner}.{role}" if owner else role
        while name in ranges:
            name = f"{first}{sum(k.startswith(first) for k in ranges) + 1}"
        # The noise's floor rises with the amplitude, and would hide a weak term.
        ends = (1e-3, 100.0) if role == "amplitude" and owner else ENDS[role]
        ranges[name] = Range(unit * np.ones(np.size(unit)), ends, starts)
        return name

    def bound(owner: str, factor: Factor, start: float) -> Factor:
        columns = layout.read_by(factor)
        own = [layout.groups[c] for c in columns]
        distinct, d = list(dict.fromkeys(own)), len(columns)
        factor = dataclasses.replace(
            factor, columns=columns, groups=tuple(map(distinct.index, own))
        )
        unit = layout.spreads[np.array(distinct)]
        if factor.period:
            period = add(owner, "period", unit, 1.0)
            return dataclasses.replace(
                factor, period=period, scale=add(owner, "smoothness", 1, 1.0)
            )
        if is_rotated and d > 1:
            require(
                d <= limits.MAX_ROTATED,
                f"anisotropy=rotated takes at most {limits.MAX_ROTATED} features; name "
                "them, as in rbf(x,y)*rbf(z), or use anisotropy=axes",
            )
            turns = np.ones(d * (d - 1) // 2)
            angle = add(owner, "angle", turns, 0.0, np.pi / 4, np.pi / 8)
            factor = dataclasses.replace(factor, groups=tuple(range(d)), angle=angle)
            unit = unit * np.ones(d)
        start *= len(layout.groups) ** 0.5
        return dataclasses.replace(factor, scale=add(owner, "lengthscale", unit, start))

    terms, offsets, levels = [], [], []
    for index, term in enumerate(parsed):
        # A season changes slowly, and each further smooth term starts finer and weaker.
        rank = sum(map(_is_smooth, parsed[:index])) * _is_smooth(term)
        start = 0.1**rank if _is_smooth(term) else 5.0
        owner, amplitude = _owner(parsed, index), ""
        if has_amplitude or not (_is_linear(term) and layout.numeric):
            amplitude = add(owner, "amplitude", spread, 0.3 ** min(index, 1 + rank))
        parts = (f for f in term if layout.numeric or f.period or f.columns)
        first = Weight(scale=amplitude)
        terms.append((first, *(bound(owner, f, start) for f in parts)))
    for i in layout.categories:
        name, same = layout.names[i], Level(columns=layout.columns[i])
        offsets.append((Weight(scale=add(name, "amplitude", spread, 0.3)), same))
        levels.append(dataclasses.replace(same, scale=add(name, "correlation", 1, 0.8)))
    return (*((*term, *levels) for term in terms), *offsets), ranges


def with_constant(terms: Terms) -> Terms:
    """And a last term for an unknown mean, whose sd is the value `CONSTANT`."""
    return (*terms, (Weight(name=CONSTANT, scale=CONSTANT),))


def space_of(
    terms: Terms, ranges: dict[str, Range], given: Values, floor: float | None = None
) -> Space:
    """All that is not given is free, the noise too.

    Args:
      floor: holds the noise at this share of the amplitude.
    """
    given = given | ({"noise": np.array([floor])} if floor else {})
    ranges = {"noise": Range(np.ones(1), ENDS["noise"])} | ranges
    free = {name: each for name, each in ranges.items() if name not in given}
    return Space(terms, given, free, bool(floor) or "noise" in free)


def at_bounds(space: Space, theta: NDArray) -> list[tuple[str, int, str]]:
    """(name, index, "lower" or "upper") for each value that is at a bound."""
    return [
        (*name, side)
        for side, ends in zip(("lower", "upper"), space.ends(), strict=True)
        for name, gap in zip(space.names, abs(theta - ends), strict=True)
        if gap < 0.05
    ]
