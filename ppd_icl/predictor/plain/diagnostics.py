"""Warnings about what the plain model's fit found, and about labels that it misses."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from ppd_icl.errors import warn
from ppd_icl.fit import periods
from ppd_icl.fit.maximize import Fit
from ppd_icl.fit.space import Layout, Space, role_of
from ppd_icl.gp import neighbors
from ppd_icl.kernels import GP
from ppd_icl.kernels.formula import Formula, Terms
from ppd_icl.likelihoods.supports import SUPPORTS
from ppd_icl.predictor.model import Target
from ppd_icl.predictor.plain.spec import Given, PlainSpec
from ppd_icl.support import sharding
from ppd_icl.tables.table import Table
from ppd_icl.tables.units import is_constant
from ppd_icl.tasks import Context

_MEANINGS = {
    ("lengthscale", "lower"): "nearby rows tell nothing about each other",
    ("lengthscale", "upper"): (
        "it adds almost nothing to the other features, which may carry its "
        "information; it can be left out while they stay"
    ),
    ("noise", "lower"): "the target looks free of noise; give noise=0 if it is",
}

# In a formula, other bounds than these are harmless.
_IN_A_FORMULA = {
    ("amplitude", "lower"): "that term has almost no effect, and can be left out",
    ("lengthscale", "lower"): _MEANINGS["lengthscale", "lower"],
    ("smoothness", "lower"): "no cycle of that period shows; give another period",
}

# Fewer rows say too little about their kind.
_LEAST_ROWS = 10

# Each row that is checked is predicted from this many others.
_OTHERS, _CHECKED = 12, 4096

_CURE = "use --adaptive, or AdaptiveRegressor"

# With fewer rows for each hyperparameter, 90% intervals usually hold under 85%.
_ROWS_EACH = 5

# The chance of each warning on a table that the GP suits, if its residuals were apart.
_CHANCE = 0.003

# With more of the labels censored, a fit often misses how far f goes beyond the limit.
_CENSORED = 0.65

# A cell is wild, and a query is beyond the rows, at these multiples of the rows' range.
_WILD, _BEYOND = 100, 0.25

_JUDGED_ROWS, _END = 24, stats.norm.ppf(0.95)


def doubts_of_cells(table: Table) -> Iterator[str]:
    """A warning for each feature with cells so far out that all others look alike."""
    spared = 1 + len(table.x) // 50
    for i in table.features.numeric if len(table.x) >= _LEAST_ROWS else ():
        column = table.x[:, i]
        low, high = np.sort(column)[[spared, -1 - spared]]
        row = np.maximum(low - column, column - high).argmax()
        if 0 < _WILD * (high - low) < max(low - column[row], column[row] - high):
            yield (
                f"the cell {column[row]:g} in row {table.rows[row]} of "
                f"{table.features.names[i]!r} lies over {_WILD} times as far out as "
                "the others spread, and hides that feature's effect; correct or "
                "remove it, or use the adaptive model"
            )


def lie_beyond(table: Table, given: Given, x: NDArray) -> NDArray:
    """Whether each query is far outside the rows, where a fitted GP falls to its mean.

    A kernel with a line or a cycle is meant to go on there, and so is a given one.
    """
    factors = list(itertools.chain(*given.terms))
    if given.lengthscale is not None or any(f.is_linear or f.period for f in factors):
        return np.zeros(len(x), bool)
    features = table.features
    skipped = [*features.schema.levels, *(features.lonlat or ())[:1]]
    rows, x = (np.delete(a, skipped, 1) for a in (table.x, x))
    low, high = rows.min(0), rows.max(0)
    margin = (_BEYOND + 10 / len(rows)) * (high - low)
    return ((margin > 0) & ((x < low - margin) | (x > high + margin))).any(1)


def doubts_of_few_rows(rows: int, hyperparameters: int) -> Iterator[str]:
    """A warning that one setting of so many hyperparameters is overconfident."""
    if rows < _ROWS_EACH * hyperparameters:
        yield (
            "the intervals are likely too narrow, since there are under "
            f"{_ROWS_EACH} rows for each of the {hyperparameters} hyperparameters; "
            f"{_CURE}"
        )


def doubts_of_fit(
    fit: Fit,
    rows: Context,
    terms: Terms,
    lengthscale_names: Sequence[str],
    given: Given,
    target: Target,
) -> Iterator[str]:
    """Warnings of too few rows, of pure noise, and of values that ended at a bound."""
    n, has_bars = len(rows.y), "error_bar" in rows.extra
    is_binary = target.likelihood.labels.is_binary
    is_noise = fit.gain < max(3, fit.free) and (given.noise != 0 or has_bars)
    if not fit.is_settled_by(n):
        interpolates = ("noise", 0, "lower") in fit.at_bound and not has_bars
        interpolates &= not target.likelihood.takes_exposure
        # A class says under a nat, so a few gain little even where they separate.
        is_plain = target.has_closed_form and not has_bars and given.noise != 0
        is_narrow = is_plain and n < _ROWS_EACH * fit.free
        if (is_noise or interpolates) and not is_binary:
            yield (
                f"{n} rows are too few to settle {fit.free} hyperparameters; add rows, "
                "or give those that you know, such as the noise"
                + f"; or {_CURE}"
                * is_narrow
            )
        elif is_narrow:
            yield from doubts_of_few_rows(n, fit.free)
        return
    if is_noise:
        yield (
            "the data look like pure noise: the fit hardly beats a constant; check "
            "the target and the features, or add rows"
        )
    harmless = {
        # Error bars explain all of it, or the counts are Poisson's.
        ("noise", "lower"): has_bars or target.likelihood.takes_exposure,
        ("amplitude", "upper"): is_binary,  # Clean classes.
    }
    if not given.formula:  # They can all grow together.
        is_ridge = np.ptp(np.log(fit.values["lengthscale"])) < np.log(30)
        harmless["lengthscale", "upper"] = is_noise or is_ridge
    for name, index, side in fit.at_bound:
        if given.formula and name != "noise":
            meaning = _IN_A_FORMULA.get((role_of(name), side))
            if meaning and not _is_expected(name, fit, rows, terms):
                yield (f"{name} ended at its {side} bound: {meaning}")
        elif not harmless.get((name, side)):
            of = f" of {lengthscale_names[index]}" if name == "lengthscale" else ""
            meaning = _MEANINGS.get(
                (name, side), "do not trust it; give it if it is known"
            )
            yield (f"the {name}{of} ended at its {side} bound: {meaning}")


def _is_expected(name: str, fit: Fit, rows: Context, terms: Terms) -> bool:
    """Whether a bound is harmless: a level's offset may be 0, and a cycle a pulse."""
    for weight, *factors in terms:
        if weight.scale == name:
            return any(f.is_level and not f.scale for f in factors)
        for factor in (f for f in factors if f.scale == name and f.period):
            t, period = rows.x[:, factor.columns[0]], fit.values[factor.period][0]
            return periods.shows(t, rows.y, period)
    return False


def warn_about_features(layout: Layout, space: Space, x: NDArray) -> None:
    """Warns of a feature that no term reads, and of one that is constant."""
    factors = Formula(space.terms).factors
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


_misses = jax.vmap(neighbors.miss, (None, 0))


def _left_out(gp: GP, rows: Context) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """The places of some rows, their neighbours' misses, those in sd, and a mask.

    Of a large table these are the most extreme labels, and as many spread evenly. The
    mask is True on the latter, which are a fair sample.
    """
    n, half = len(rows.y), _CHECKED // 2
    checked = even = np.arange(n)
    if n > _CHECKED:
        even = np.arange(half) * n // half
        checked = np.union1d(even, np.argpartition(-abs(rows.y), half)[:half])
    near = neighbors.others(rows.x / gp.lengthscale, checked, _OTHERS, gp.kernel)
    variance = rows.extra.get("error_bar", 0 * rows.y) ** 2
    groups = neighbors.gather(rows.x, rows.y, variance, checked, near)
    with sharding.float64_on_host(), np.errstate(all="ignore"):
        batches = zip(*neighbors.in_batches(groups), strict=True)
        misses = sharding.quickly_compiled(_misses)
        found = [sharding.alone(misses, gp, neighbors.Groups(*b)) for b in batches]
        miss, spread = map(np.concatenate, zip(*jax.device_get(found), strict=True))
        z = np.nan_to_num(miss[:, 0] / np.sqrt(spread))[: len(checked)]
    return checked, miss[: len(checked), 0], z, np.isin(checked, even)


def warn_about_labels(table: Table, gp: GP, rows: Context, spec: PlainSpec) -> None:
    """Warns of labels that normal noise does not suit, and of intervals that fail."""
    y, given, target = table.y, spec.given, spec.target
    if y.ndim > 1:
        for own, standard in zip(y.T, rows.y.T, strict=True):
            one = dataclasses.replace(rows, y=standard)
            warn_about_labels(dataclasses.replace(table, y=own), gp, one, spec)
        return
    if len(y) < _LEAST_ROWS or is_constant(y):
        return
    if np.isin(y, (0, 1)).all():
        warn(
            "the target is all 0 and 1, and normal noise gives no probabilities; use "
            "likelihood=bernoulli, or PPDClassifier"
        )
    elif SUPPORTS["counts"].holds(y).all() and y.min() == 0 and np.median(y) <= 5:
        warn(
            "the target looks like small counts, and normal noise would predict some "
            "below 0; use likelihood=poisson or negative_binomial"
        )
    else:
        checked, miss, z, is_fair = _left_out(gp, rows)
        # An outlier inflates a fitted noise, so it is measured against the other rows.
        if abs(z).max() > max(2.5, 10 * 1.48 * np.median(abs(z[is_fair]))):
            row = checked[abs(z).argmax()]
            warn(
                f"the label {y[row]:g} in row {table.rows[row]} is a gross outlier: "
                "its neighbours miss it by over 10 times their usual error; correct "
                "or remove it, or use likelihood=student_t"
            )
            # It spoils what the rows around it are predicted to be, too.
            apart = np.linalg.norm(
                (rows.x[checked] - rows.x[row]) / gp.lengthscale, axis=1
            )
            is_fair[np.argsort(apart)[: min(_OTHERS + 1, len(y) // 2)]] = False
        # The cure takes neither error bars nor a noise of 0.
        if "error_bar" not in rows.extra and given.noise != 0:
            fair, scale = checked[is_fair], np.ptp(y) / np.ptp(rows.y)
            left_out = table.x[fair], y[fair] - scale * miss[is_fair], z[is_fair]
            can_cross = y.min() >= 0 and not (target.log or target.latent)
            if target.log:
                left_out = left_out[0], rows.y[fair] - miss[is_fair], left_out[2]
            floor = scale * gp.noise if can_cross else None
            _warn_if_unsuited(_Misses(*left_out), table.features.names, floor)


def counts_differ(rows: Context) -> bool:
    """Whether nearest rows' counts differ by more than one Poisson rate explains."""
    own = np.arange(len(rows.y))[:: -(-len(rows.y) // _CHECKED)]
    near = neighbors.others(rows.x, own, 1)[:, 0]
    total, offset = rows.y[own] + rows.y[near], rows.extra["offset"]
    share = special.expit(offset[own] - offset[near])
    with np.errstate(all="ignore"):
        squares = (rows.y[own] - share * total) ** 2 / (total * share * (1 - share))
    # A pair is often counted from both of its ends.
    pairs = max(np.sum(total > 0) / 2, 1)
    return stats.chi2.sf(np.nansum(squares) / 2, pairs) < 0.05


def warn_if_mostly_censored(sides: NDArray) -> None:
    """Warns if few of the labels are known, given each one's `censored`."""
    if (share := np.mean(sides != 0)) > _CENSORED:
        warn(
            f"{share:.0%} of the labels are censored, so answers beyond the limit rest "
            "on a prior that the few others had to settle, and their intervals may be "
            "far too narrow; trust only exceeds(limit) there, or give the lengthscale, "
            "the amplitude and the prior mean"
        )


class _Misses(NamedTuple):
    """Rows as others predict them, in the labels' units. `z` is the miss in sd."""

    x: NDArray
    mean: NDArray
    z: NDArray


def _is_narrow(z: NDArray) -> bool:
    inside = np.sum(abs(z) < _END)
    return inside < 0.82 * len(z) and stats.binom.cdf(inside, len(z), 0.9) < _CHANCE


def _unevenness(along: NDArray, z: NDArray) -> float:
    """The p-value of equal misses in each quarter; or 1, unless they differ twofold."""
    quarter = (stats.rankdata(along) - 1) * 4 // len(z)
    groups = [abs(z[quarter == k]) for k in range(4) if np.sum(quarter == k) > 4]
    sizes = [np.mean(group) for group in groups]
    # Misses that all stay under a normal's usual 0.8 sd do no harm.
    if len(groups) < 2 or max(sizes) <= max(2 * min(sizes), 0.8):
        return 1.0
    return stats.kruskal(*groups).pvalue


def _warn_if_unsuited(rows: _Misses, names: list[str], floor: float | None) -> None:
    """Warns, once at most, of intervals that are uneven, narrow, or cross 0.

    Args:
      names: of the features.
      floor: the noise's sd, if no label is negative and an answer can be.
    """
    found = []
    if len(rows.z) >= _JUDGED_ROWS:
        along = dict(zip(map(repr, names), rows.x.T, strict=True))
        along["the prediction"] = rows.mean
        chances = {name: _unevenness(v, rows.z) for name, v in along.items()}
        if min(chances.values()) * len(chances) < _CHANCE:
            name = min(chances, key=chances.__getitem__)
            found.append(
                f"are uneven, since the size of the misses changes with {name}"
            )
        if _is_narrow(rows.z):
            found.append("are too narrow for rows that are left out")
    # No answer's sd is below the noise's.
    if floor and np.mean(rows.mean < _END * floor) > 0.1:
        found.append("often reach below 0, where no label does")
    if found:
        warn(f"the intervals {', and '.join(found)}; {_CURE}")
