"""The hyperparameters of a table: those given, those fitted, and a mixture's grid."""

import dataclasses
import functools
import itertools
import logging
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl import kernels, likelihoods
from ppd_icl.errors import expect, require, warn
from ppd_icl.estimators import diagnostics
from ppd_icl.estimators.options import Options
from ppd_icl.fit import constant, maximize, newton, periods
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
from ppd_icl.likelihoods.record import rows_of
from ppd_icl.support import limits, sharding
from ppd_icl.tables.schema import TIMES, Features
from ppd_icl.tables.source import fold
from ppd_icl.tables.units import Units, embedded_columns, is_constant
from ppd_icl.tasks import Context

logger = logging.getLogger("ppd_icl")

# An unknown mean has this prior sd during the fit, in spreads of the labels.
_WIDE = 10.0

# Nats that a dispersion gains on Poisson counts, on 0.2% of tables.
_DISPERSED = 4.0


class Kernel(NamedTuple):
    """The options' kernel on one table.

    Attributes:
      scales: each value in the table's units is its standard value times this.
    """

    terms: Terms
    layout: Layout
    scales: Values
    ranges: dict[str, Range]

    @classmethod
    def of(cls, features: Features, units: Units, options: Options) -> "Kernel":
        names, schema = features.names, features.schema
        columns = embedded_columns(len(names), units.lonlat)
        order = list(range(len(names)))
        if not options.has_formula:  # The globe's lengthscale is then the first.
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
        has_amplitude = bool(options.amplitude) or not options.has_formula
        is_rotated = options.anisotropy == "rotated"
        terms, own = bind(
            options.terms, layout, units.y_scale, is_rotated, has_amplitude
        )
        scales = {
            k: v.unit * (180 / np.pi if role_of(k) == "angle" else 1)
            for k, v in own.items()
        }
        scales["noise"] = np.array([units.y_scale])
        ranges = {k: v._replace(unit=np.ones_like(v.unit)) for k, v in own.items()}
        terms = with_constant(terms) if options.estimates_mean else terms
        return cls(terms, layout, scales, ranges)

    def standard(self, own: dict[str, Any]) -> Values:
        return {k: np.ravel(own[k]) / v for k, v in self.scales.items() if k in own}

    def lengthscale_names(self, factor: Factor) -> list[str]:
        """What each of a factor's lengthscales belongs to."""
        group = dict(zip(factor.columns, factor.groups, strict=True))
        owners = [group.get(own[0]) for own in self.layout.columns]
        return [
            self.layout.names[owners.index(g)] if owners.count(g) == 1 else "distance"
            for g in range(max(factor.groups) + 1)
        ]

    def gp(self, known: dict[str, Any], options: Options) -> tuple[GP, Any]:
        """In standard units; and any map to the features that its kernel reads."""
        values = {k: np.ravel(known[k]) / self.scales[k] for k in self.ranges}
        noise = self.standard(known).get("noise", [np.float64(1)])[0]
        amplitude = np.float64(Formula(self.terms, values).amplitude)
        if options.estimates_mean:
            values[CONSTANT] = np.hypot([amplitude], noise)
        formula = Formula(self.terms, values)
        if not options.has_formula:
            return simplified(formula.gp(noise), len(self.layout.groups)), None
        width = formula.features(np.zeros((1, len(self.layout.groups)))).shape[1]
        gp = GP(np.ones(width), amplitude, noise, formula.lifted())
        return gp, Partial(Formula.features, formula)


def check(kernel: Kernel, known: dict[str, Any], options: Options) -> None:
    """Stored values must be those that `find` gives, each with its size and sign."""
    sizes = {name: np.size(scale) for name, scale in kernel.scales.items()}
    sizes["noise"] = int(options.likelihood.has_noise)
    if not options.has_closed_form:
        sizes["prior_mean"] = 1
    for name, size in sizes.items():
        value, role = np.ravel(known.get(name, ())), role_of(name)
        expect(len(value) in (size, min(size, 1)))
        if role not in ("angle", "prior_mean"):
            expect(
                np.all(value > 0) or (role == "noise" and options.noise == value == 0)
            )


def _given(kernel: Kernel, options: Options) -> Values:
    """In standard units."""
    lengthscale = options.lengthscale
    given: dict[str, Any] = {"noise": options.noise}
    grid = options.mixture_lengthscales, options.mixture_noises
    if grid[0] is not None and grid[1] is not None and options.amplitude:
        # The grid replaces both, and nothing is left to fit.
        lengthscale, given["noise"] = np.median(grid[0]), np.median(grid[1])
    cycles = iter([] if options.period is None else options.period)
    given[kernel.terms[0][0].scale] = options.amplitude
    for factor in (f for f in Formula(kernel.terms).factors if f.groups):
        is_linear = factor.kernel is kernels.linear
        if factor.period:
            given[factor.period] = next(cycles, None)
        elif lengthscale is None and is_linear and not options.has_formula:
            given["amplitude"] = kernel.scales["amplitude"]  # Only α/ℓ matters.
        # In a sum, a linear part's stands for a slope.
        elif lengthscale is not None and not (is_linear and len(options.terms) > 1):
            count, size = np.size(lengthscale), len(kernel.scales[factor.scale])
            names = ", ".join(kernel.lengthscale_names(factor))
            require(
                count in (1, size),
                f"{count} lengthscales for {names}; give one, or one for each",
            )
            given[factor.scale] = lengthscale
    if not options.likelihood.has_noise:
        given["noise"] = kernel.scales["noise"]  # Nothing reads it.
    return kernel.standard({k: v for k, v in given.items() if v is not None})


def _space(kernel: Kernel, rows: Context, spread: float, options: Options) -> Space:
    given, ranges, floor = _given(kernel, options), dict(kernel.ranges), None
    factors = Formula(kernel.terms).factors
    for k, factor in enumerate(
        f for f in factors if f.period and f.period not in given
    ):
        t = rows.x[:, factor.columns[0]]
        starts = np.roll(periods.likely(t, rows.y), -k)
        cycles = max(np.ptp(t) / starts[0], 1.0)
        ranges[factor.period] = Range(
            np.ones(1), ENDS["period"], tuple(starts), 2 * cycles
        )
    for name in (name for name in ranges if role_of(name) == "amplitude"):
        # By an amplitude of 100 the logistic curve is a step.
        ends = (1e-3, 100) if options.likelihood.labels.is_binary else ranges[name].ends
        ranges[name] = ranges[name]._replace(unit=np.array([spread]), ends=ends)
    if options.estimates_mean:
        given[CONSTANT] = np.array([_WIDE])
    if options.prior_mean is None and not options.has_closed_form:
        ranges["prior_mean"] = Range(np.array([spread]), ENDS["prior_mean"], (0.0,))
    if options.noise == 0 and not np.all(rows.extra.get("error_bar", 0) > 0):
        require(
            options.has_closed_form,
            "noise=0 needs normal noise and no censored label, or else an error bar "
            "above 0 on every row; use a positive number",
        )
        logger.info(f"noise=0 is held at its floor, {FLOOR:g} of the amplitude")
        floor = FLOOR
    return space_of(kernel.terms, ranges, given, floor)


def _under_normal_noise(
    rows: Context, space: Space, options: Options, *how: Any
) -> maximize.Fit:
    n, head, varies = len(rows.y), options.max_fit_rows, rows.y.any(0)
    if not varies.all():
        warn(
            f"{'a' if varies.any() else 'the'} target is constant, so that constant is "
            "predicted, and its sd means nothing"
        )
        if not varies.any():
            return maximize.unfitted(space)
        rows = dataclasses.replace(rows, y=rows.y[:, varies])
    sd = _WIDE * options.estimates_mean
    if n <= head:
        objective = functools.partial(
            newton.objective_of, likelihood=options.likelihood
        )
        return maximize.jointly(
            space, rows, objective, maximize.pure_noise(rows.y, sd), *how
        )
    logger.info(f"fitting hyperparameters by the chain rule, on all {n:,} rows")
    # Queries that see only neighbours are best served by terms that do too.
    return maximize.by_chain_rule(space, rows, head * (not options.neighbors), sd, *how)


def _modest_odds(gp: GP) -> Array:
    """log α ~ N(log 2, 1), for f that is the log of the odds.

    On classes that nearly separate, the likelihood alone grows with α without end. The
    few mistakes that such a model then makes are made with near certainty.
    """
    return -(jnp.log(gp.amplitude / 2) ** 2) / 2


def _by_propagation(
    rows: Context, space: Space, spread: float, options: Options, mesh: Mesh, warm: Any
) -> maximize.Fit:
    n, most, likelihood = len(rows.y), options.max_fit_rows, options.likelihood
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
    return maximize.jointly(space, rows, objective, flat, mesh, warm, 2e-3)


def _warn_if_overdispersed(
    fit: maximize.Fit,
    kernel: Kernel,
    rows: Context,
    spread: float,
    options: Options,
    mesh: Mesh,
) -> None:
    """Neighbours may differ because the rate is rough, so a second fit decides."""
    if not diagnostics.counts_differ(rows):
        return
    options = dataclasses.replace(options, likelihood=likelihoods.NEGATIVE_BINOMIAL)
    space = _space(kernel, rows, spread, options)
    other = _by_propagation(rows, space, spread, options, mesh, None)
    if (gain := fit.misfit - other.misfit) > _DISPERSED:
        warn(
            "the counts vary more than Poisson's, so the fit takes their scatter for "
            f"signal; use likelihood=negative_binomial, which gains {gain:,.0f} nats"
        )


def _warm(
    space: Space, kernel: Kernel, units: Units, earlier: dict[str, Any]
) -> NDArray | None:
    """θ for an earlier fit's values, if it had all that are free now."""
    if any(np.size(earlier.get(k, ())) != len(v.unit) for k, v in space.free.items()):
        return None
    known = kernel.standard({name: earlier[name] for name in space.free})
    if "prior_mean" in space.free:
        known["prior_mean"] = (earlier["prior_mean"] - units.y_centre) / units.y_scale
    return space.start(1, 1, known=known)


def _own(kernel: Kernel, fit: maximize.Fit, space: Space, x: NDArray) -> dict[str, Any]:
    """In the table's units."""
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


def _warn_of_features(kernel: Kernel, space: Space, x: NDArray) -> None:
    layout, factors = kernel.layout, Formula(kernel.terms).factors
    used = {column for factor in factors for column in factor.columns}
    if idle := [
        layout.names[i] for i in layout.numeric if layout.columns[i][0] not in used
    ]:
        warn(
            f"no term of the kernel reads {', '.join(idle)}; name it in one, or leave "
            "it out"
        )
    if "lengthscale" in map(role_of, space.free):
        varies = np.bincount(layout.groups, ~is_constant(x)) > 0
        for name, own in zip(layout.names, layout.columns, strict=True):
            if not varies[layout.groups[own[0]]]:
                warn(f"the feature {name} is constant, and has no effect; leave it out")


def _refuse_half_a_place(kernel: Kernel, options: Options) -> None:
    """Longitude and latitude have become one point on a sphere."""
    layout = kernel.layout
    pair = [n for n, own in zip(layout.names, layout.columns, strict=True) if own[1:]]
    for factor in itertools.chain(*options.terms):
        named = set(map(fold, factor.columns)) & set(map(fold, pair))
        require(
            len(named) != 1,
            f"with lonlat, {' and '.join(pair)} are one place, and the kernel names "
            "only one of them; name both, or leave lonlat out",
        )


def find(
    kernel: Kernel,
    rows: Context,
    units: Units,
    spread: float,
    options: Options,
    earlier: dict[str, Any],
) -> dict[str, Any]:
    """By name, in the table's units. Without a closed form the prior mean is one.

    Args:
      spread: about how much f varies, in standard units.
      earlier: values to start from.
    """
    _refuse_half_a_place(kernel, options)
    space = _space(kernel, rows, spread, options)
    require(
        len(rows.y) > 1 or not space.free.keys() - {"prior_mean"},
        "one row (1 sample) is too few to fit hyperparameters; add rows, or give "
        "the lengthscale, amplitude and noise",
    )
    how = sharding.precise(options.dtype), _warm(space, kernel, units, earlier)
    if not space.free:
        fit = maximize.unfitted(space)
    elif options.has_closed_form:
        fit = _under_normal_noise(rows, space, options, *how)
    else:
        if len(rows.y) > (most := options.max_fit_rows):
            logger.info(
                f"fitting hyperparameters on a random {most:,} of {len(rows.y):,} rows"
            )
        fit = _by_propagation(rows, space, spread, options, *how)
        if options.likelihood == likelihoods.POISSON:
            _warn_if_overdispersed(fit, kernel, rows, spread, options, how[0])
    if options.log and options.likelihood != likelihoods.NORMAL and not options.latent:
        logger.info(
            "the mean and the sd are of the central 99%, as y's own are infinite"
        )
    first = kernel.terms[0][-1]
    names = [] if options.has_formula else kernel.lengthscale_names(first)
    diagnostics.warn_about_fit(fit, rows, kernel.terms, names, options)
    _warn_of_features(kernel, space, rows.x)
    if "censored" in rows.extra and space.free.keys() - {"noise"}:
        diagnostics.warn_if_mostly_censored(rows.extra["censored"])
    found = _own(kernel, fit, space, rows.x)
    if not options.has_formula:
        found = {"lengthscale": None} | found | {"amplitude": found["amplitude"][0]}
    if not options.has_closed_form:
        mean = fit.values.get("prior_mean", [0.0])[0]
        found["prior_mean"] = units.y_centre + units.y_scale * mean
    if not options.likelihood.has_noise:
        del found["noise"]
    return found


def grid(gp: GP, n: int, units: Units, options: Options) -> list[GP]:
    """Every pair. By default three of each, as far apart as n rows leave in doubt."""
    around = np.array([-1, 0, 1])
    lengthscales = np.outer(np.exp(around * min(0.7, 3 / n**0.5)), gp.lengthscale)
    noises = np.unique(gp.noise * np.exp(around * min(0.5, 1.5 / n**0.5)))
    if options.mixture_lengthscales is not None:
        scale = units.x_scale[list(units.groups)]
        lengthscales = options.mixture_lengthscales[:, None] / scale
    if options.mixture_noises is not None:
        noises = options.mixture_noises / units.y_scale
    require(
        len(lengthscales) * len(noises) <= limits.MAX_SETTINGS,
        f"the mixture has more than {limits.MAX_SETTINGS} settings; use a coarser grid",
    )
    pairs = itertools.product(lengthscales, noises)
    return [GP(ell, gp.amplitude, noise, gp.kernel) for ell, noise in pairs]
