"""Where the bins of a fitted table lie. They never depend on a query."""

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import warn
from ppd_icl.estimators.options import Options
from ppd_icl.kernels import GP
from ppd_icl.tables.units import Units
from ppd_icl.tasks import Context


def bin_edges(options: Options, units: Units, rows: Context, gps: list[GP]) -> NDArray:
    """In the target's units, after any log. `rows` and `gps` are in standard ones."""
    if options.latent or options.likelihood.additive:
        return _around_f(options, units, rows, gps)
    return _around_labels(options, rows.y)


def _around_f(options: Options, units: Units, rows: Context, gps: list[GP]) -> NDArray:
    """By default the labels and the prior mean, and four sd beyond."""
    assert options.bins is not None
    y = rows.y * options.likelihood.additive
    if options.bin_range is None:
        # A fitted amplitude far above the data's spread stands for a trend.
        is_trend = options.likelihood.additive and not options.amplitude
        amplitude = min(gps[0].amplitude, 2.0) if is_trend else gps[0].amplitude
        margin = 4 * np.hypot(amplitude, max(gp.noise for gp in gps))
        ends = np.array([min(y.min(), 0) - margin, max(y.max(), 0) + margin])
        ends = units.y_centre + units.y_scale * ends
    else:
        ends = np.log(options.bin_range) if options.log else options.bin_range
    noise = np.hypot(gps[0].noise, np.min(rows.extra.get("error_bar", 0)))
    width, noise = (ends[1] - ends[0]) / options.bins, units.y_scale * noise
    if width > noise and options.likelihood.additive:
        warn(
            f"the bins ({width:.3g} wide) are coarser than the noise ({noise:.3g}) "
            "and will blur narrow predictions; use more bins, a narrower range, or none"
        )
    return np.linspace(ends[0], ends[1], options.bins + 1)


def around_range(low: float, span: float, is_floored: bool) -> tuple[float, float]:
    """The labels' range, and as much again on each side, but not below a floor at 0."""
    # A bin lacks its lower edge, and labels that are 0 must be inside.
    floor = -1e-9 * span * (low == 0) if is_floored else -np.inf
    return max(low - span, floor), low + 2 * span


def _around_labels(options: Options, y: NDArray) -> NDArray:
    """By default the labels' range, and as much again on each side where y can lie."""
    labels = options.likelihood.labels
    assert options.bins is not None
    low, high = y.min() - np.ptp(y), y.max() + np.ptp(y)
    if labels.top is None:
        allowed = np.asarray(labels.warp(np.array([-np.inf, np.inf])))
        ends = (
            np.clip([low, high], *allowed)
            if options.bin_range is None
            else options.bin_range
        )
        return np.linspace(ends[0], ends[1], options.bins + 1)
    low, high = (
        (0, min(high + 8, labels.top))
        if options.bin_range is None
        else options.bin_range
    )
    # Each bin holds as many whole numbers as the next.
    width = max(np.ceil((np.floor(high) - np.ceil(low) + 1) / options.bins), 1)
    return np.ceil(low) - 0.5 + width * np.arange(options.bins + 1)
