"""What the labels themselves say: their range, their atoms, and bins that hold them."""

import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.support.arrays import Array
from ppd_icl.tables.units import is_constant

# The bins that are the heads' values, and those that the members predict.
BINS, COARSE_BINS = 128, 12

# A label is an atom if this share of the rows have it, and at least so many.
_ATOM_SHARE, _ATOM_ROWS = 0.02, 3

# All labels are atoms if there are at most so many, and as many rows for each.
_FEW_VALUES = 10

# Bins go on beyond the labels, to these shares of their range.
_MARGINS = np.array([0.02, 0.05, 0.1, 0.25])

# The warp is standardised on this many quantiles.
_TYPICAL = 512


@struct.dataclass(eq=False)
class Scale:
    """The target's units, and bins that all queries share.

    Attributes:
      low, span: the least label, and how far it is to the greatest.
      step: 1 if the labels are whole numbers, and else 0.
      edges: of the `BINS` bins, in the target's units. An atom has a bin to itself.
      typical: evenly spaced quantiles of the labels, on a scale from 0 to 1.
    """

    low: Array
    span: Array
    step: Array
    edges: Array
    typical: Array

    def unit(self, y: Array) -> Array:
        """Labels on the scale where the rows' run from 0 to 1."""
        return (y - self.low) / self.span


@struct.dataclass(eq=False)
class Labels:
    """The labels of n rows.

    Attributes:
      y: in the target's units, [n].
      bin, coarse_bin: each label's place among the `BINS` and the `COARSE_BINS`, [n].
      is_atom: whether enough rows share the label to give it a probability, [n].
      gaps: to the next distinct label below and above, or infinite, [n, 2].
    """

    y: Array
    bin: Array
    coarse_bin: Array
    is_atom: Array
    gaps: Array


def _edges(y: NDArray, atoms: NDArray, span: float, step: float) -> NDArray:
    """Bins of about equal count, with one for each atom, and an edge at 0."""
    values, rest = np.unique(y), y[~np.isin(y, atoms)]
    outer = [y.min() - span * _MARGINS, y.max() + span * _MARGINS]
    room = BINS - 2 * len(atoms) - 2 * len(_MARGINS) - 2
    cuts = [*outer, [y.min() - step, y.max()], [-step] * bool(y.min() >= 0)]
    if len(rest) and len(values) > 1:
        above = np.quantile(rest, np.linspace(0, 1, room), method="lower")
        above = np.searchsorted(values, above).clip(1)
        cuts.append((values[above - 1] + values[above]) / 2)
    edges, ends = np.concatenate(cuts), np.append(atoms - step / 2, atoms + step / 2)
    if step:
        edges = np.union1d(np.floor(edges) + 0.5, ends)
    else:
        edges = np.sort(np.append(np.setdiff1d(edges, atoms), ends))
    return np.pad(edges, (0, BINS + 1 - len(edges)), "edge")


def of(y: NDArray) -> tuple[Scale, Labels]:
    """The scale of the labels y, [n], and each one's place on it."""
    low = y.min()
    if is_constant(y):
        y, span = np.full_like(y, low), 1e-6 * (abs(low) or 1)
    else:
        with np.errstate(over="ignore"):
            span = np.ptp(y)
    require(
        1e-140 < span < 1e140,
        "the labels are too large or too small to square; rescale them",
    )
    # Large enough numbers are all whole, for want of digits.
    step = 1.0 * (np.all(y == y.round()) and abs(y).max() < 2**40)
    values, index, counts = np.unique(y, return_inverse=True, return_counts=True)
    is_atom = counts >= max(_ATOM_ROWS, _ATOM_SHARE * len(y))
    is_atom |= len(values) <= min(_FEW_VALUES, len(y) / _FEW_VALUES)
    is_atom[0] |= low == 0
    edges = _edges(y, values[is_atom], span, step)
    # The greatest label closes a bin, and an atom opens its own.
    is_point = is_atom & (step == 0)
    bins = (np.searchsorted(edges, values) - ~is_point).clip(0)
    coarse = (counts.cumsum() - counts / 2) * COARSE_BINS // len(y)
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    gaps = np.column_stack([gaps[:-1], gaps[1:]])
    levels = (np.arange(_TYPICAL) + 0.5) / _TYPICAL
    typical = np.quantile((y - low) / span, levels, method="inverted_cdf")
    own = (a[index] for a in (bins, coarse.astype(int), is_atom, gaps))
    return Scale(low, np.float64(span), np.float64(step), edges, typical), Labels(
        y, *own
    )
