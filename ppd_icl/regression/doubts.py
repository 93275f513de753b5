"""Warnings about what was fitted."""

from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels, sharding
from ppd_icl.errors import warn
from ppd_icl.gp import neighbors
from ppd_icl.gp.fit import Fit
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.supports import SUPPORTS
from ppd_icl.models.model import Model
from ppd_icl.options import Options
from ppd_icl.regression.observed import Observed
from ppd_icl.tasks import Context
from ppd_icl.units import is_constant

_MEANINGS = {
    ("lengthscale", "lower"): "nearby rows tell nothing about each other",
    ("lengthscale", "upper"): "the feature has almost no effect, and can be left out",
    ("noise", "lower"): "the target looks free of noise; give the noise if it is known",
}


# Fewer rows say too little about their kind.
_LEAST_ROWS = 10

# Each row that is checked is predicted from this many others.
_OTHERS, _CHECKED = 12, 4096


def warn_about_fit(
    fit: Fit, lengthscale_names: Sequence[str], options: Options, has_bars: bool
) -> None:
    is_noise = fit.gain < max(3, fit.free)
    if is_noise:
        warn(
            "the data look like pure noise: the fit hardly beats a constant; check "
            "the target and the features, or add rows"
        )
    at_bound, is_ridge = fit.at_bound, False
    if options.has_formula:  # It speaks for its own parameters.
        at_bound = [each for each in at_bound if each[0] == "noise"]
    else:
        is_ridge = not is_noise and np.ptp(np.log(fit.gp.lengthscale)) < np.log(30)
    harmless = {
        ("noise", "lower"): has_bars,  # They explain all of it.
        ("amplitude", "upper"): options.likelihood.labels.is_binary,  # Clean classes.
        ("lengthscale", "upper"): is_ridge,  # All grew with the amplitude.
    }
    for name, index, side in at_bound:
        of = f" of {lengthscale_names[index]}" if name == "lengthscale" else ""
        meaning = _MEANINGS.get((name, side), "do not trust it; give it if it is known")
        if not harmless.get((name, side)):
            warn(f"the {name}{of} ended at its {side} bound: {meaning}")


_misses = jax.jit(jax.vmap(neighbors.miss, (None, 0)))


def _left_out(gp: GP, rows: Context) -> tuple[NDArray, NDArray, float]:
    """Some rows; how many sd each is from what its neighbours say; and the usual miss.

    Of a large table these are the most extreme labels, and as many spread evenly.
    """
    n, half = len(rows.y), _CHECKED // 2
    checked = even = np.arange(n)
    if n > _CHECKED:
        even = np.arange(half) * n // half
        checked = np.union1d(even, np.argpartition(-abs(rows.y), half)[:half])
    near = neighbors.others(
        kernels.place(gp.kernel, rows.x / gp.lengthscale), checked, _OTHERS
    )
    variance = rows.extra.get("error_bar", 0 * rows.y) ** 2
    groups = neighbors.gather(rows.x, rows.y, variance, checked, near)
    with sharding.float64_on_host(), np.errstate(all="ignore"):
        found = [_misses(gp, batch) for batch in neighbors.in_batches(groups)]
        miss, spread = np.hstack(jax.device_get(found))[:, : len(checked)]
        z = np.nan_to_num(abs(miss) / np.sqrt(spread))
    return checked, z, 1.48 * np.median(z[np.isin(checked, even)])


def warn_about_labels(data: Observed, gp: GP, rows: Context, options: Options) -> None:
    """Under normal noise: labels of another kind, and gross outliers."""
    y = data.y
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
            "below 0; use likelihood=poisson"
        )
    else:
        checked, z, usual = _left_out(gp, rows)
        # An outlier inflates a fitted noise, so it is measured against the other rows.
        if z.max() > max(2.5, 10 * usual):
            row = checked[z.argmax()]
            warn(
                f"the label {y[row]:g} in row {data.rows[row]} is a gross outlier: its "
                "neighbours miss it by over 10 times their usual error; correct or "
                "remove it, or use likelihood=student_t"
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
    if found := [reason for reason, is_fine in reasons.items() if not is_fine]:
        warn(
            "the data are outside what the checkpoint was trained for "
            f"({'; '.join(found)}); train one for them, or leave the checkpoint out"
        )
