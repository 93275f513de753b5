"""Where the bins of a fitted table lie. They never depend on a query."""

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import warn
from ppd_icl.kernels import GP
from ppd_icl.predictor.model import Target
from ppd_icl.predictor.plain.spec import PlainSpec
from ppd_icl.tables.units import Units
from ppd_icl.tasks import Context


def bin_edges(
    spec: PlainSpec, units: Units, rows: Context, gps: list[GP]
) -> NDArray | None:
    """Any bins' edges in the target's units, after any log, for standardised rows."""
    if not (target := spec.target).bins:
        return None
    if target.latent or target.likelihood.additive:
        return _around_f(spec, units, rows, gps)
    return _around_labels(target, rows.y)


def _around_f(spec: PlainSpec, units: Units, rows: Context, gps: list[GP]) -> NDArray:
    """Edges that by default span the labels and the prior mean, and four sd more."""
    target = spec.target
    assert target.bins is not None
    y = rows.y * target.likelihood.additive
    if target.bin_range is None:
        # A fitted amplitude far above the data's spread stands for a trend.
        is_trend = target.likelihood.additive and not spec.given.amplitude
        amplitude = min(gps[0].amplitude, 2.0) if is_trend else gps[0].amplitude
        margin = 4 * np.hypot(amplitude, max(gp.noise for gp in gps))
        ends = np.array([min(y.min(), 0) - margin, max(y.max(), 0) + margin])
        ends = units.y_centre + units.y_scale * ends
    else:
        ends = np.log(target.bin_range) if target.log else target.bin_range
    noise = np.hypot(gps[0].noise, np.min(rows.extra.get("error_bar", 0)))
    width, noise = (ends[1] - ends[0]) / target.bins, units.y_scale * noise
    if width > noise and target.likelihood.additive:
        warn(
            f"the bins ({width:.3g} wide) are coarser than the noise ({noise:.3g}) "
            "and will blur narrow predictions; use more bins, a narrower range, or none"
        )
    return np.linspace(ends[0], ends[1], target.bins + 1)


def _around_labels(target: Target, y: NDArray) -> NDArray:
    """Edges that by default span thrice the labels' range, where y can lie."""
    labels = target.likelihood.labels
    assert target.bins is not None
    low, high = y.min() - np.ptp(y), y.max() + np.ptp(y)
    if labels.top is None:
        allowed = np.asarray(labels.warp(np.array([-np.inf, np.inf])))
        ends = (
            np.clip([low, high], *allowed)
            if target.bin_range is None
            else target.bin_range
        )
        return np.linspace(ends[0], ends[1], target.bins + 1)
    low, high = (
        (0, min(high + 8, labels.top)) if target.bin_range is None else target.bin_range
    )
    # Each bin holds as many whole numbers as the next.
    width = max(np.ceil((np.floor(high) - np.ceil(low) + 1) / target.bins), 1)
    return np.ceil(low) - 0.5 + width * np.arange(target.bins + 1)
