"""Warnings about what was fitted."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from ppd_icl.errors import warn
from ppd_icl.estimators.observed import Observed
from ppd_icl.estimators.options import Options
from ppd_icl.fit import periods
from ppd_icl.fit.maximize import Fit
from ppd_icl.fit.space import role_of
from ppd_icl.gp import neighbors, repeats
from ppd_icl.kernels import GP
from ppd_icl.kernels.formula import Terms
from ppd_icl.likelihoods.supports import SUPPORTS
from ppd_icl.models.model import Model
from ppd_icl.support import sharding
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

_JUDGED_ROWS, _END = 24, stats.norm.ppf(0.95)


def warn_about_fit(
    fit: Fit,
    rows: Context,
    terms: Terms,
    lengthscale_names: Sequence[str],
    options: Options,
) -> None:
    n, has_bars = len(rows.y), "error_bar" in rows.extra
    is_binary = options.likelihood.labels.is_binary
    is_noise = fit.gain < max(3, fit.free) and (options.noise != 0 or has_bars)
    if not fit.is_settled_by(n):
        interpolates = ("noise", 0, "lower") in fit.at_bound and not has_bars
        interpolates &= not options.likelihood.takes_exposure
        # A class says under a nat, so a few gain little even where they separate.
        is_plain = options.has_closed_form and not has_bars and options.noise != 0
        is_narrow = is_plain and n < _ROWS_EACH * fit.free
        if (is_noise or interpolates) and not is_binary:
            warn(
                f"{n} rows are too few to settle {fit.free} hyperparameters; add rows, "
                "or give those that you know, such as the noise"
                + f"; or {_CURE}"
                * is_narrow
            )
        elif is_narrow:
            warn(
                "the intervals are likely too narrow, since there are under "
                f"{_ROWS_EACH} rows for each of the {fit.free} "
                f"hyperparameters; {_CURE}"
            )
        return
    if is_noise:
        warn(
            "the data look like pure noise: the fit hardly beats a constant; check "
            "the target and the features, or add rows"
        )
    harmless = {
        # Error bars explain all of it, or the counts are Poisson's.
        ("noise", "lower"): has_bars or options.likelihood.takes_exposure,
        ("amplitude", "upper"): is_binary,  # Clean classes.
    }
    if not options.has_formula:  # They can all grow together.
        is_ridge = np.ptp(np.log(fit.values["lengthscale"])) < np.log(30)
        harmless["lengthscale", "upper"] = is_noise or is_ridge
    for name, index, side in fit.at_bound:
        if options.has_formula and name != "noise":
            meaning = _IN_A_FORMULA.get((role_of(name), side))
            if meaning and not _is_expected(name, fit, rows, terms):
                warn(f"{name} ended at its {side} bound: {meaning}")
        elif not harmless.get((name, side)):
            of = f" of {lengthscale_names[index]}" if name == "lengthscale" else ""
            meaning = _MEANINGS.get(
                (name, side), "do not trust it; give it if it is known"
            )
            warn(f"the {name}{of} ended at its {side} bound: {meaning}")


def _is_expected(name: str, fit: Fit, rows: Context, terms: Terms) -> bool:
    """Levels need no offsets, and a cycle that shows may be as sharp as a pulse."""
    for weight, *factors in terms:
        if weight.scale == name:
            return any(f.is_level and not f.scale for f in factors)
        for factor in (f for f in factors if f.scale == name and f.period):
            t, period = rows.x[:, factor.columns[0]], fit.values[factor.period][0]
            return periods.shows(t, rows.y, period)
    return False


_misses = jax.vmap(neighbors.miss, (None, 0))


def _left_out(gp: GP, rows: Context) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Some rows; by how much their neighbours miss each, and in sd; and a fair sample.

    Of a large table these are the most extreme labels, and as many spread evenly. The
    last result is True on those.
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


def warn_about_labels(
    data: Observed, names: list[str], gp: GP, rows: Context, options: Options
) -> None:
    """Under normal noise: labels of another kind, outliers, and unsuited intervals."""
    y = data.y
    if y.ndim > 1:
        for own, standard in zip(y.T, rows.y.T, strict=True):
            one = dataclasses.replace(rows, y=standard)
            warn_about_labels(data._replace(y=own), names, gp, one, options)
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
                f"the label {y[row]:g} in row {data.rows[row]} is a gross outlier: its "
                "neighbours miss it by over 10 times their usual error; correct or "
                "remove it, or use likelihood=student_t"
            )
            # It spoils what the rows around it are predicted to be, too.
            apart = np.linalg.norm(
                (rows.x[checked] - rows.x[row]) / gp.lengthscale, axis=1
            )
            is_fair[np.argsort(apart)[: min(_OTHERS + 1, len(y) // 2)]] = False
        # The cure takes neither error bars nor a noise of 0.
        if "error_bar" not in rows.extra and options.noise != 0:
            fair, scale = checked[is_fair], np.ptp(y) / np.ptp(rows.y)
            left_out = data.x[fair], y[fair] - scale * miss[is_fair], z[is_fair]
            can_cross = y.min() >= 0 and not (options.log or options.latent)
            if options.log:
                left_out = left_out[0], rows.y[fair] - miss[is_fair], left_out[2]
            floor = scale * gp.noise if can_cross else None
            _warn_if_unsuited(_LeftOut(*left_out), names, floor)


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
    if (share := np.mean(sides != 0)) > _CENSORED:
        warn(
            f"{share:.0%} of the labels are censored, so answers beyond the limit rest "
            "on a prior that the few others had to settle, and their intervals may be "
            "far too narrow; trust only exceeds(limit) there, or give the lengthscale, "
            "the amplitude and the prior mean"
        )


def warn_if_crowded(x: NDArray, count: int) -> None:
    """For neighbours among which each repeat takes a place of its own."""
    sizes = np.bincount(repeats.sites_of(x))
    if count < len(x) and sizes[2 * sizes > max(count, 2)].sum() > len(x) / 10:
        warn(
            f"up to {sizes.max():,} rows have the same features, so {count} neighbours "
            "come from one or two places, and answers between places are poor; give "
            "several times that many neighbors"
        )


def warn_outside_training(model: Model, gp: GP, x: NDArray, count: int | None) -> None:
    """Data are rescaled to the model's ℓ and α. That leaves three things to differ."""
    n_min, n_max = (int(model.constants[name]) for name in ("n_min", "n_max"))
    if count:  # The model sees one neighbourhood at a time.
        scaled = x / gp.lengthscale
        x = x[neighbors.Search(scaled)(scaled[:1], count)[0]]
    ours, theirs = gp.noise / gp.amplitude, model.gp.noise / model.gp.amplitude
    z = np.random.default_rng(0).standard_normal((1024, x.shape[1]))
    trained_x = np.asarray(model.architecture.tasks.to_inputs(z))  # type: ignore[arg-type]
    spread = np.linalg.norm(x.std(0) / gp.lengthscale)
    trained = np.linalg.norm(trained_x.std(0) / model.gp.lengthscale)
    ratio, stretch = ours / theirs, spread / trained
    reasons = {
        f"{len(x)} rows against {n_min} to {n_max}": n_min <= len(x) <= n_max,
        f"noise/amplitude {ours:.3g} against {theirs:.3g}": 0.8 < ratio < 1.25,
        f"a spread of {spread:.3g} lengthscales against {trained:.3g}": 0.67
        < stretch
        < 1.5,
    }
    architecture = model.architecture
    if not (architecture.family.construction or architecture.tasks.has_one_gp()):
        reasons = dict([next(iter(reasons.items()))])  # Its prior has no one GP.
    if found := [reason for reason, is_fine in reasons.items() if not is_fine]:
        warn(
            "the data are outside what the checkpoint was trained for "
            f"({'; '.join(found)}); train one for them, or leave the checkpoint out"
        )


class _LeftOut(NamedTuple):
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


def _warn_if_unsuited(rows: _LeftOut, names: list[str], floor: float | None) -> None:
    """One warning at most, since all have the same cure.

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
