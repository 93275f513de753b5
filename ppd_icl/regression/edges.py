"""Where the bins of a fitted table lie. They never depend on a query."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import warn
from ppd_icl.regression.fitted import Fitted


def with_edges(fitted: Fitted) -> Fitted:
    options = fitted.options
    if not options.bins:
        return fitted
    is_f = options.latent or options.likelihood.additive
    return dataclasses.replace(
        fitted, edges=_edges_around_f(fitted) if is_f else _label_edges(fitted)
    )


def _edges_around_f(fitted: Fitted) -> NDArray:
    """By default the labels and the prior mean, and four sd beyond."""
    options, units, gps = fitted.options, fitted.units, fitted.gps
    assert options.bins is not None
    y = fitted.rows.y * options.likelihood.additive
    if options.bin_range is None:
        # A fitted amplitude far above the data's spread stands for a trend.
        is_trend = options.likelihood.additive and not options.amplitude
        amplitude = min(gps[0].amplitude, 2.0) if is_trend else gps[0].amplitude
        margin = 4 * np.hypot(amplitude, max(gp.noise for gp in gps))
        ends = np.array([min(y.min(), 0) - margin, max(y.max(), 0) + margin])
        ends = units.y_centre + units.y_scale * ends
    else:
        ends = np.log(options.bin_range) if options.log else options.bin_range
    noise = np.hypot(gps[0].noise, np.min(fitted.rows.extra.get("error_bar", 0)))
    width, noise = (ends[1] - ends[0]) / options.bins, units.y_scale * noise
    if width > noise and options.likelihood.additive:
        warn(
            f"the bins ({width:.3g} wide) are coarser than the noise ({noise:.3g}) "
            "and will blur narrow predictions; use more bins, a narrower range, or none"
        )
    return np.linspace(ends[0], ends[1], options.bins + 1)


def _label_edges(fitted: Fitted) -> NDArray:
    """By default the labels' range, and as much again on each side where y can lie."""
    options, y, labels = fitted.options, fitted.rows.y, fitted.options.likelihood.labels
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
