"""The hyperparameters of a table: those given, those fitted, and a mixture's grid."""

import dataclasses
import functools
import itertools
import logging
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl import likelihoods
from ppd_icl.errors import expect, require, warn
from ppd_icl.fit import constant, maximize, newton, periods
from ppd_icl.fit.objectives import ClosedForm, Shrunk
from ppd_icl.fit.prior import weak_prior
from ppd_icl.fit.space import (
    CONSTANT,
    ENDS,
    FLOOR,
    Layout,
    Range,
    Space,
    bind,
    role_of,
    space_of,
    with_constant,
)
from ppd_icl.kernels import GP
from ppd_icl.kernels.formula import Factor, Formula, Terms, Values, simplified
from ppd_icl.likelihoods.record import Likelihood, rows_of
from ppd_icl.predictor.diagnostics import warn_if_constant
from ppd_icl.predictor.model import Target
from ppd_icl.predictor.plain import diagnostics, standard
from ppd_icl.predictor.plain.spec import Given, MixtureGrid, PlainSpec
from ppd_icl.support import limits, sharding
from ppd_icl.tables.schema import TIMES
from ppd_icl.tables.source import fold
from ppd_icl.tables.table import Table
from ppd_icl.tables.units import Units, embedded_columns, is_constant
from ppd_icl.tasks import Context

logger = logging.getLogger("ppd_icl")

# An unknown mean has this prior sd during the fit, in spreads of the labels.
_WIDE = 10.0

# Nats that a dispersion gains on Poisson counts, on 0.2% of tables.
_DISPERSED = 4.0


class TableKernel(NamedTuple):
    """The user's kernel on one table, with a name and a range for each of its values.

    Attributes:
      units, spread: the table's standard units, and about how much f varies in them.
      scales: each value in the table's units is its standard value times this.
    """

    terms: Terms
    layout: Layout
    units: Units
    spread: float
    scales: Values
    ranges: dict[str, Range]

    @classmethod
    def of(cls, table: Table, spec: PlainSpec) -> "TableKernel":
        """Binds the kernel's terms to the table's features."""
        given, names, schema = spec.given, table.features.names, table.features.schema
        spec.method.check_width(len(names) + given.lonlat)
        units, spread = standard.units_of(table, given, spec.target)
        columns = embedded_columns(len(names), units.lonlat)
        order = list(range(len(names)))
        if not given.formula:  # The globe's lengthscale is then the first.
            order.sort(key=lambda i: columns[i][0])
        layout = Layout(
            [names[i] for i in order],
            [columns[i] for i in order],
            units.groups,
            units.x_scale,
            list(schema.levels),
            [i for i in order if schema.kind(i) in TIMES],
            fold,
        )
        has_amplitude = bool(given.amplitude) or not given.formula
        is_rotated = given.anisotropy == "rotated"
        terms, own = bind(given.terms, layout, units.y_scale, is_rotated, has_amplitude)
        scales = {
            k: v.unit * (180 / np.pi if role_of(k) == "angle" else 1)
            for k, v in own.items()
        }
        scales["noise"] = np.array([units.y_scale])
        ranges = {k: v._replace(unit=np.ones_like(v.unit)) for k, v in own.items()}
        terms = with_constant(terms) if given.estimates_mean else terms
        return cls(terms, layout, units, spread, scales, ranges)

    def standard(self, own: Values) -> Values:
        """Hyperparameters in the table's units, as vectors in standard ones."""
        return {k: np.ravel(own[k]) / v for k, v in self.scales.items() if k in own}

    def lengthscale_names(self, factor: Factor) -> list[str]:
        """What each of a factor's lengthscales belongs to."""
        group = dict(zip(factor.columns, factor.groups, strict=True))
        owners = [group.get(own[0]) for own in self.layout.columns]
        return [
            self.layout.names[owners.index(g)] if owners.count(g) == 1 else "distance"
            for g in range(max(factor.groups) + 1)
        ]

    def gps(self, known: Values, given: Given, n: int) -> tuple[Units, list[GP]]:
        """The GP with these hyperparameters, or a mixture's for n rows; and its units.

        Those units have any fitted prior mean, and for a sum or a product of kernels
        the map from the features to the columns that its terms read.
        """
        values = {k: np.ravel(known[k]) / self.scales[k] for k in self.ranges}
        noise, units = self.standard(known).get("noise", [np.float64(1)])[0], self.units
        amplitude = np.float64(Formula(self.terms, values).amplitude)
        if given.estimates_mean:
            values[CONSTANT] = np.hypot([amplitude], noise)
        if "prior_mean" in known:
            units = dataclasses.replace(units, y_centre=float(known["prior_mean"]))
        formula, width = Formula(self.terms, values), len(self.layout.groups)
        if not given.formula:
            gp = simplified(formula.gp(noise), width)
            return units, _grid(gp, n, units, given.grid) if given.grid else [gp]
        width = formula.features(np.zeros((1, width))).shape[1]
        units = dataclasses.replace(units, lift=Partial(Formula.features, formula))
        return units, [GP(np.ones(width), amplitude, noise, formula.lifted())]


def check(kernel: TableKernel, known: Values, spec: PlainSpec) -> None:
    """Fails unless stored values have the names, sizes and signs that `find` gives."""
    sizes = {name: np.size(scale) for name, scale in kernel.scales.items()}
    sizes["noise"] = int(spec.target.likelihood.has_noise)
    if not spec.target.has_closed_form:
        sizes["prior_mean"] = 1
    for name, size in sizes.items():
        value, role = np.ravel(known.get(name, ())), role_of(name)
        expect(len(value) in (size, min(size, 1)))
        if role not in ("angle", "prior_mean"):
            expect(
                np.all(value > 0)
                or (role == "noise" and spec.given.noise == value == 0)
            )


def _fixed(kernel: TableKernel, given: Given, likelihood: Likelihood) -> Values:
    """The hyperparameters that the fit does not move, in standard units."""
    lengthscale, grid = given.lengthscale, given.grid
    fixed: Values = {"noise": given.noise}
    if grid and all(axis is not None for axis in grid) and given.amplitude:
        # The grid replaces both, and nothing is left to fit.
        lengthscale, fixed["noise"] = map(np.median, grid)  # type: ignore[arg-type]
    cycles = iter([] if given.period is None else given.period)
    fixed[kernel.terms[0][0].scale] = given.amplitude
    for factor in (f for f in Formula(kernel.terms).factors if f.groups):
        if factor.period:
            fixed[factor.period] = next(cycles, None)
        elif lengthscale is None and factor.is_linear and not given.formula:
            fixed["amplitude"] = kernel.scales["amplitude"]  # Only α/ℓ matters.
        # In a sum, a linear part's stands for a slope.
        elif lengthscale is not None and not (factor.is_linear and given.terms[1:]):
            count, size = np.size(lengthscale), len(kernel.scales[factor.scale])
            names = ", ".join(kernel.lengthscale_names(factor))
            require(
                count in (1, size),
                f"{count} lengthscales for {names}; give one, or one for each",
            )
            fixed[factor.scale] = lengthscale
    if not likelihood.has_noise:
        fixed["noise"] = kernel.scales["noise"]  # Nothing reads it.
    return kernel.standard({k: v for k, v in fixed.items() if v is not None})


def _space(kernel: TableKernel, rows: Context, given: Given, target: Target) -> Space:
    """The hyperparameters that the fit moves, with their bounds and their starts."""
    fixed, ranges = _fixed(kernel, given, target.likelihood), dict(kernel.ranges)
    factors, spread, floor = (
        Formula(kernel.terms).factors,
        np.array([kernel.spread]),
        None,
    )
    periodic = (f for f in factors if f.period and f.period not in fixed)
    for k, factor in enumerate(periodic):
        t = rows.x[:, factor.columns[0]]
        starts = np.roll(periods.likely(t, rows.y), -k)
        cycles = max(np.ptp(t) / starts[0], 1.0)
        ranges[factor.period] = Range(
            np.ones(1), ENDS["period"], tuple(starts), 2 * cycles
        )
    for name in (name for name in ranges if role_of(name) == "amplitude"):
        # By an amplitude of 100 the logistic curve is a step.
        ends = (1e-3, 100) if target.likelihood.labels.is_binary else ranges[name].ends
        ranges[name] = ranges[name]._replace(unit=spread, ends=ends)
    if given.estimates_mean:
        fixed[CONSTANT] = np.array([_WIDE])
    if given.prior_mean is None and not target.has_closed_form:
        ranges["prior_mean"] = Range(spread, ENDS["prior_mean"], (0.0,))
    if given.noise == 0 and not np.all(rows.extra.get("error_bar", 0) > 0):
        require(
            target.has_closed_form,
            "noise=0 needs normal noise and no censored label, or else an error bar "
            "above 0 on every row; use a positive number",
        )
        logger.info(f"noise=0 is held at its floor, {FLOOR:g} of the amplitude")
        floor = FLOOR
    return space_of(kernel.terms, ranges, fixed, floor)


def _under_normal_noise(
    rows: Context, space: Space, spec: PlainSpec, warm: NDArray | None
) -> maximize.Fit:
    n, head, varies = len(rows.y), spec.given.max_fit_rows, rows.y.any(0)
    warn_if_constant(~varies)
    if not varies.any():
        return maximize.unfitted(space)
    if not varies.all():
        rows = dataclasses.replace(rows, y=rows.y[:, varies])
    sd, mesh = _WIDE * spec.given.estimates_mean, sharding.precise(spec.dtype)
    if n <= head:
        flat = maximize.pure_noise(rows.y, sd)
        prior = weak_prior(space, n * rows.y[0].size)

        def objective(rows: Context) -> Shrunk:
            return Shrunk(ClosedForm(rows), *prior)

        return maximize.jointly(space, rows, objective, flat, mesh, warm)
    logger.info(f"fitting by Vecchia's approximation, on all {n:,} rows")
    # Queries that see only neighbours are best served by terms that do too.
    head *= not spec.neighbors
    return maximize.by_chain_rule(space, rows, head, sd, mesh, warm)


def _modest_odds(gp: GP) -> Array:
    """log α ~ N(log 2, 1), for f that is the log of the odds.

    On classes that nearly separate, the likelihood alone grows with α without end. The
    few mistakes that such a model then makes are made with near certainty.
    """
    return -(jnp.log(gp.amplitude / 2) ** 2) / 2


def _by_propagation(
    rows: Context, space: Space, spread: float, spec: PlainSpec, warm: NDArray | None
) -> maximize.Fit:
    n, most, likelihood = len(rows.y), spec.given.max_fit_rows, spec.target.likelihood
    if n > most:
        rows = rows.take(np.random.default_rng(0).choice(n, most, replace=False))
    each = rows_of(rows.y, rows.extra)
    is_flat = is_constant(each.label) and (
        likelihood.additive or likelihood.labels.is_binary or not each.label.any()
    )
    require(
        not (is_flat or abs(each.censored.mean()) == 1),
        "the labels are all alike (one class, one value, or all censored on one "
        "side), so nothing can be fitted; add other rows, or give every "
        "hyperparameter and the prior mean",
    )
    roles = set(map(role_of, space.free))
    prior = (
        _modest_odds if likelihood.labels.is_binary and "amplitude" in roles else None
    )
    objective = functools.partial(
        newton.objective_of, likelihood=likelihood, log_prior=prior
    )
    has_kernel = roles != {"prior_mean"}
    flat = constant.fit(likelihood, each, 0, spread).misfit if has_kernel else np.inf
    # With every column, all tables of one size class share a program.
    extra = {name: getattr(each, name) for name in each._fields[1:]}
    rows = dataclasses.replace(rows, extra=extra)
    mesh = sharding.precise(spec.dtype)
    return maximize.jointly(space, rows, objective, flat, mesh, warm, 2e-3)


def _warn_if_overdispersed(
    fit: maximize.Fit, kernel: TableKernel, rows: Context, spec: PlainSpec
) -> None:
    """Warns of counts that scatter too much. A rough rate can too, so a fit decides."""
    wider = likelihoods.traits(spec.target.likelihood).overdispersed
    if not (wider and diagnostics.counts_differ(rows)):
        return
    target = dataclasses.replace(spec.target, likelihood=wider)
    space = _space(kernel, rows, spec.given, target)
    spec = dataclasses.replace(spec, target=target)
    other = _by_propagation(rows, space, kernel.spread, spec, None)
    if (gain := fit.misfit - other.misfit) > _DISPERSED:
        warn(
            "the counts vary more than Poisson's, so the fit takes their scatter for "
            f"signal; use likelihood=negative_binomial, which gains {gain:,.0f} nats"
        )


def _warm(space: Space, kernel: TableKernel, earlier: Values) -> NDArray | None:
    """θ for an earlier fit's values, if it had all that are free now."""
    if any(np.size(earlier.get(k, ())) != len(v.unit) for k, v in space.free.items()):
        return None
    units = kernel.units
    known = kernel.standard({name: earlier[name] for name in space.free})
    if "prior_mean" in space.free:
        known["prior_mean"] = (earlier["prior_mean"] - units.y_centre) / units.y_scale
    return space.start(1, 1, known=known)


def _own(kernel: TableKernel, fit: maximize.Fit, space: Space, x: NDArray) -> Values:
    """A fit's values in the table's units. A constant feature gets no effect."""
    found = {name: fit.values[name] * scale for name, scale in kernel.scales.items()}
    for factor in (f for f in Formula(kernel.terms).factors if f.groups):
        is_free, lengths = factor.scale in space.free, found[factor.scale]
        if factor.angle and len(lengths) == 2:  # The angle is that of the long axis.
            if is_free and lengths[0] < lengths[1]:
                found[factor.scale] = lengths[::-1]
                found[factor.angle] += 90
            found[factor.angle] %= 180
        elif is_free and not (factor.angle or factor.period):
            varies = np.bincount(factor.groups, ~is_constant(factor.of(x)))
            lengths[varies == 0] = 1e30
    return found | {"noise": found["noise"][0]}


def _refuse_half_a_place(layout: Layout, terms: Terms) -> None:
    """Refuses a term with longitude or latitude alone; they are one point."""
    pair = [n for n, own in zip(layout.names, layout.columns, strict=True) if own[1:]]
    for factor in itertools.chain(*terms):
        named = set(map(fold, factor.columns)) & set(map(fold, pair))
        require(
            len(named) != 1,
            f"with lonlat, {' and '.join(pair)} are one place, and the kernel names "
            "only one of them; name both, or leave lonlat out",
        )


def find(
    kernel: TableKernel, rows: Context, spec: PlainSpec, earlier: Values
) -> tuple[Values, list[str]]:
    """The hyperparameters by name, in the table's units; and any warnings about them.

    Without a closed form the prior mean is among them. For a method whose layers find
    them, they only hold their places.

    Args:
      rows: in the kernel's standard units.
      earlier: values to start from, or none.
    """
    given, target, n = spec.given, spec.target, len(rows.y)
    _refuse_half_a_place(kernel.layout, given.terms)
    space = _space(kernel, rows, given, target)
    require(
        n > 1 or not space.free.keys() - {"prior_mean"},
        "one row (1 sample) is too few to fit hyperparameters; add rows, or give "
        "the lengthscale, amplitude and noise",
    )
    warm = _warm(space, kernel, earlier)
    if not space.free or spec.method.fits:
        fit = maximize.unfitted(space)
    elif target.has_closed_form:
        fit = _under_normal_noise(rows, space, spec, warm)
    else:
        if n > (most := given.max_fit_rows):
            logger.info(f"fitting hyperparameters on a random {most:,} of {n:,} rows")
        fit = _by_propagation(rows, space, kernel.spread, spec, warm)
        _warn_if_overdispersed(fit, kernel, rows, spec)
    if target.log and not target.is_normal:
        logger.info(
            "the mean and the sd are of the central 99%, as y's own are infinite"
        )
    names = [] if given.formula else kernel.lengthscale_names(kernel.terms[0][-1])
    doubts = list(
        diagnostics.doubts_of_fit(fit, rows, kernel.terms, names, given, target)
    )
    if spec.method.fits:
        warn_if_constant(~rows.y.any(0))
        doubts += diagnostics.doubts_of_few_rows(n, len(space.names))
    diagnostics.warn_about_features(kernel.layout, space, rows.x)
    if "censored" in rows.extra and space.free.keys() - {"noise"}:
        diagnostics.warn_if_mostly_censored(rows.extra["censored"])
    found = _own(kernel, fit, space, rows.x)
    if not given.formula:  # The lengthscale comes first, and the amplitude is a number.
        found = {"lengthscale": None} | found | {"amplitude": found["amplitude"][0]}
    if not target.has_closed_form:
        mean = fit.values.get("prior_mean", [0.0])[0]
        found["prior_mean"] = kernel.units.y_centre + kernel.units.y_scale * mean
    if not target.likelihood.has_noise:
        del found["noise"]
    return found, doubts


def _grid(gp: GP, n: int, units: Units, grid: MixtureGrid) -> list[GP]:
    """A mixture's settings: each pair of a lengthscale and a noise.

    By default there are three of each, as far apart as n rows leave in doubt.
    """
    around = np.array([-1, 0, 1])
    lengthscales = np.outer(np.exp(around * min(0.7, 3 / n**0.5)), gp.lengthscale)
    noises = np.unique(gp.noise * np.exp(around * min(0.5, 1.5 / n**0.5)))
    if grid.lengthscales is not None:
        lengthscales = grid.lengthscales[:, None] / units.x_scale[list(units.groups)]
    if grid.noises is not None:
        noises = grid.noises / units.y_scale
    require(
        len(lengthscales) * len(noises) <= limits.MAX_SETTINGS,
        f"the mixture has more than {limits.MAX_SETTINGS} settings; use a coarser grid",
    )
    pairs = itertools.product(lengthscales, noises)
    return [GP(ell, gp.amplitude, noise, gp.kernel) for ell, noise in pairs]
