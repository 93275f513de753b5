"""A kernel's terms, bound to a table's features, with their parameters in its units."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels, limits
from ppd_icl.errors import require, warn
from ppd_icl.gp import formula_search
from ppd_icl.gp.fit import Fit
from ppd_icl.gp.formula import Category, Formula, Part, Term
from ppd_icl.gp.formula_search import ENDS, FormulaSpace, Parameter
from ppd_icl.gp.terms import Named
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.tables.schema import CATEGORY, TIMES, Schema
from ppd_icl.tables.source import fold
from ppd_icl.tasks import Context
from ppd_icl.units import Units, embedded_columns, is_constant

_DEGREES = 180 / np.pi

# What it means that a parameter of this role ended at this bound. The rest is harmless.
_MEANINGS = {
    ("amplitude", "lower"): "that term has almost no effect, and can be left out",
    ("lengthscale", "lower"): "nearby rows tell nothing about each other",
    ("smoothness", "lower"): "no cycle of that period shows; give the period",
}


class Bound:
    """A `Formula` for one table. Its parameters are named for the user to read.

    Attributes:
      parameters: all of them, given or not.
      scales: a parameter in the table's units is its standard value times this.
      given: those that the user gave, in the table's units.
    """

    def __init__(
        self, names: Sequence[str], schema: Schema, units: Units, options: Options
    ) -> None:
        self.names = names
        self.schema = schema
        self.units = units
        self.options = options
        self.columns = embedded_columns(len(names), units.lonlat)
        self.numeric = [i for i in range(len(names)) if schema.kind(i) != CATEGORY]
        self.parameters: list[Parameter] = []
        self.scales: dict[str, NDArray] = {}
        self.given: dict[str, Any] = {}
        self.periods: list[Any] = [] if options.period is None else list(options.period)
        self.formula = Formula(
            tuple(map(self._term, options.terms)),
            tuple(map(self._category, schema.levels)),
        )

    def _add(
        self,
        owner: str,
        role: str,
        scale: Any,
        starts: tuple = (1.0,),
        given: Any = None,
    ) -> str:
        name = first = f"{owner}.{role}" if owner else role
        while name in self.scales:
            name = f"{first}{sum(k.startswith(first) for k in self.scales) + 1}"
        self.scales[name] = np.atleast_1d(np.asarray(scale, float))
        self.parameters.append(Parameter(name, role, np.size(scale), starts))
        if given is not None:
            self.given[name] = given * np.ones(np.size(scale))
        return name

    def _features(self, named: Named) -> list[int]:
        found = []
        for name in named.features:
            alike = [i for i in self.numeric if self.names[i] == name]
            alike = alike or [
                i for i in self.numeric if fold(self.names[i]) == fold(name)
            ]
            require(
                len(alike) == 1,
                f"the kernel names {name!r}; use one of the features that are no "
                f"categories: {', '.join(self.names[i] for i in self.numeric)}",
            )
            found += alike
        if not named.is_periodic:
            return found or self.numeric
        times = [i for i in self.numeric if self.schema.kind(i) in TIMES]
        found = found or times or self.numeric
        require(
            len(found) == 1 and len(self.columns[found[0]]) == 1,
            "periodic takes one feature, and no longitude or latitude; name it, as in "
            "periodic(time)",
        )
        return found

    def _part(self, owner: str, named: Named, start: float) -> Part:
        columns = tuple(
            dict.fromkeys(c for i in self._features(named) for c in self.columns[i])
        )
        own = [self.units.groups[c] for c in columns]
        distinct, options = list(dict.fromkeys(own)), self.options
        groups, scale = tuple(map(distinct.index, own)), self.units.x_scale[distinct]
        if named.is_periodic:
            period = self._add(
                owner,
                "period",
                scale,
                given=self.periods.pop(0) if self.periods else None,
            )
            return Part(
                named.kernel,
                columns,
                groups,
                self._add(owner, "smoothness", 1),
                None,
                period,
            )
        angle, d = None, len(columns)
        if options.anisotropy == "rotated" and d > 1:
            require(
                d <= limits.MAX_ROTATED,
                f"anisotropy=rotated takes at most {limits.MAX_ROTATED} features; name "
                "them, as in rbf(x,y)*rbf(z), or use anisotropy=axes",
            )
            groups, scale = tuple(range(d)), np.repeat(scale, d)
            turns = np.full(d * (d - 1) // 2, _DEGREES)
            angle = self._add(owner, "angle", turns, (0.0, np.pi / 4, np.pi / 8))
        given = options.lengthscale
        if named.kernel is kernels.linear and len(options.terms) > 1:
            given = None  # It stands for a slope there.
        require(
            given is None or len(given) in (1, len(scale)),
            f"{named.label} has {len(scale)} lengthscales; give one, or one for each",
        )
        lengthscale = self._add(owner, "lengthscale", scale, (start,), given)
        return Part(named.kernel, columns, groups, lengthscale, angle)

    def _term(self, term: tuple[Named, ...]) -> Term:
        terms, options = self.options.terms, self.options
        index = next(i for i, each in enumerate(terms) if each is term)
        owner = "*".join(named.label for named in term) if len(terms) > 1 else ""
        owner += f"#{terms[:index].count(term) + 1}" * (terms.count(term) > 1)
        # A season changes slowly, and each further smooth term starts finer and weaker.
        rank = sum(map(_is_smooth, terms[:index])) * _is_smooth(term)
        start = 0.1**rank if _is_smooth(term) else 5.0
        amplitude = None
        is_linear = any(named.kernel is kernels.linear for named in term)
        if options.amplitude or not (is_linear and self.numeric):
            starts = (0.3 ** min(index, 1 + rank),)
            amplitude = self._add(
                owner, "amplitude", self.units.y_scale, starts, options.amplitude
            )
        has_features = (n for n in term if self.numeric or n.is_periodic or n.features)
        return Term(amplitude, tuple(self._part(owner, n, start) for n in has_features))

    def _category(self, i: int) -> Category:
        amplitude = self._add(self.names[i], "amplitude", self.units.y_scale, (0.3,))
        correlation = self._add(self.names[i], "correlation", 1, (0.8,))
        return Category(self.columns[i][0], amplitude, correlation)

    def _parts(self) -> list[Part]:
        return [part for term in self.formula.terms for part in term.parts]

    def space(self, rows: Context, noise: dict[str, Any]) -> FormulaSpace:
        """`noise` holds it, in standard units, if it is given."""
        used = {column for part in self._parts() for column in part.columns}
        if idle := [
            self.names[i] for i in self.numeric if self.columns[i][0] not in used
        ]:
            warn(
                f"no term of the kernel reads {', '.join(idle)}; name it in one, or "
                "leave it out"
            )
        free = {p.name: p for p in self.parameters if p.name not in self.given}
        cyclic = [part for part in self._parts() if part.period in free]
        for k, part in enumerate(cyclic):
            t, name = rows.x[:, part.columns[0]], str(part.period)
            starts = np.roll(formula_search.likely_periods(t, rows.y), -k)
            cycles = max(np.ptp(t) / starts[0], 1.0)
            free[name] = free[name]._replace(starts=tuple(starts), stretch=2 * cycles)
        roles = [p.role for p in free.values()] + ["noise"] * (not noise)
        return FormulaSpace(
            self.options.kernel,
            self.units.groups,
            {name: v / self.scales[name] for name, v in self.given.items()} | noise,
            {role: ENDS[role] for role in roles},
            constant=formula_search.WIDE * self.options.estimates_mean,
            formula=self.formula,
            parameters=tuple(free.values()),
        )

    def own(self, fit: Fit, x: NDArray) -> dict[str, Any]:
        """What was found, in the table's units."""
        roles = {p.name: p.role for p in self.parameters}
        offsets = [category.amplitude for category in self.formula.categories]
        for name, _, side in fit.at_bound:
            meaning = _MEANINGS.get((roles.get(name, ""), side))
            if meaning and name not in offsets:
                warn(f"{name} ended at its {side} bound: {meaning}")
        found = {
            name: fit.gp.values[name] * scale for name, scale in self.scales.items()
        }
        for part in self._parts():
            is_free = part.lengthscale not in self.given
            lengths = found[part.lengthscale]
            if part.angle and len(lengths) == 2:  # The angle is that of the long axis.
                if is_free and lengths[0] < lengths[1]:
                    found[part.lengthscale] = lengths[::-1]
                    found[part.angle] += 90
                found[part.angle] %= 180
            elif is_free and not (part.angle or part.period):
                varies = np.bincount(part.groups, ~is_constant(x[:, part.columns]))
                lengths[varies == 0] = 1e30
        return found | {"noise": fit.gp.noise * self.units.y_scale}

    def lifted(
        self, known: dict[str, Any], units: Units, x: NDArray
    ) -> tuple[Units, GP]:
        """Units whose features the GP's kernel reads. x is a row in standard units."""
        values = {k: np.ravel(known[k]) / scale for k, scale in self.scales.items()}
        amplitude = float(self.formula.amplitude(values))
        noise = float(known.get("noise", units.y_scale)) / units.y_scale
        constant = float(np.hypot(amplitude, noise)) * self.options.estimates_mean
        kernel, row = self.formula.lift(values, x, constant, amplitude)
        lift = functools.partial(self.formula.features, values, constant, amplitude)
        numbers = np.ones(row.shape[1]), np.float64(amplitude), np.float64(noise)
        return dataclasses.replace(units, lift=lift), GP(*numbers, kernel)


def _is_smooth(term: tuple[Named, ...]) -> bool:
    return not any(n.is_periodic or n.kernel is kernels.linear for n in term)
