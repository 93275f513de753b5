"""The kinds of member: their kernels on one table, and the prior on their values.

In standard units, a member's covariance is

    α² κ(x/ℓ, x′/ℓ)  +  xᵀx′/t²  +  any categories' terms  +  1
      +  δ(x, x′) Σ_c s_c²/b_c²  +  Σ_c m_c m′_c/g²

The second line is for rows with missing cells. A cell that was filled in, to within an
sd s_c, gives its row an error bar. m_c is 1 on such a cell, since it may say something
that the cell is missing.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.fit.space import (
    CONSTANT,
    Layout,
    Range,
    Space,
    bind,
    role_of,
    space_of,
    with_constant,
)
from ppd_icl.kernels import Kernel
from ppd_icl.kernels.formula import Factor, Terms, same_level, weight


class Kind(NamedTuple):
    """`ranks`: it reads each feature's rank among the rows, in place of its value."""

    kernel: Kernel
    ranks: bool = False


KINDS = {
    "smooth": Kind(kernels.rbf),
    "rough": Kind(kernels.matern32),
    "stepped": Kind(kernels.manhattan, ranks=True),
}


class Columns(NamedTuple):
    """What a member reads: numbers, then categories' codes, then any missing cells'.

    Attributes:
      numbers: how many there are. The rest of their `width` is padding.
      has_holes: there follow s and m for each number, and a tag that is each row's own.
    """

    numbers: int
    categories: int
    has_holes: bool

    @property
    def width(self) -> int:
        """A size class, so that tables of nearly the same width share programs."""
        return 3 if self.numbers <= 3 else self.numbers + -self.numbers % 4

    @property
    def parameters(self) -> int:
        return self.numbers + 2 * self.categories + 3


def terms_on(kernel: Kernel, numbers: int, categories: int) -> tuple[Terms, dict]:
    """One kernel on that many columns, and the terms of the codes that follow them."""
    places = range(numbers + categories)
    names = [f"x{i}" for i in range(numbers)] + [f"c{i}" for i in range(categories)]
    ones = np.ones(len(places))
    layout = Layout(names, [(i,) for i in places], places, ones, places[numbers:])
    terms, ranges = bind(((Factor(kernel),),), layout, 1.0, has_amplitude=True)
    return terms, {k: Range(v.unit, v.ends) for k, v in ranges.items()}


def space_for(
    kind: Kind, columns: Columns, bends: tuple[float, float] | None = None
) -> Space:
    """With `bends`, the transform's bend is free between those."""
    width, end = columns.width, columns.width + columns.categories
    terms, ranges = terms_on(kind.kernel, width, columns.categories)
    own, shared, unit = tuple(range(width)), (0,) * width, Factor(weight, name="unit")

    def linear(owner: str, start: int, groups: tuple[int, ...]) -> Factor:
        name, places = f"{owner}.lengthscale", tuple(start + i for i in own)
        ranges[name] = Range(np.ones(max(groups) + 1), (1e-2, 1e5))
        return Factor(kernels.linear, places, groups, scale=name)

    terms += ((unit, linear("trend", 0, shared)),)
    if columns.has_holes:
        tags = Factor(same_level, (end + 2 * width,))
        terms += ((unit, tags, linear("bars", end, own)),)
        terms += ((unit, linear("holes", end + width, shared)),)
    if bends:
        ranges["bend"] = Range(np.ones(1), bends)
    return space_of(with_constant(terms), ranges, {CONSTANT: np.ones(1)})


def normal_prior(
    space: Space, by_name: dict[str, tuple[float, ...]]
) -> tuple[NDArray, NDArray]:
    """θ's mean and covariance, from a mean and an sd by name, or else by role.

    A vector's entries share those. A third number is the sd of each about the others.
    """
    names = np.array([name for name, _ in space.names])
    each = [(*(by_name.get(name) or by_name[role_of(name)]), 0)[:3] for name in names]
    centre, shared, own = np.array(each).T
    return centre, (names[:, None] == names) * shared**2 + np.diag(own**2)


def prior(
    space: Space, kind: Kind, columns: Columns, spread: float
) -> tuple[NDArray, NDArray]:
    """θ's mean and precision. The lengthscales share a centre, and part by `spread`."""
    root = np.log(max(columns.numbers, 1)) / 2
    length = 2 * root + 1 if kind.ranks else root + 0.3
    by_name: dict[str, tuple[float, ...]] = {
        "lengthscale": (length, 1.2, spread),
        "amplitude": (0.0, 1.0),
        "noise": (-1.2, 1.5),
        "bend": (0.0, 1.5),
        "correlation": (1.2, 1.0),
        "trend.lengthscale": (root + 1, 1.5),
        "bars.lengthscale": (root + 0.5, 1.0, 2.0),
        "holes.lengthscale": (3.0, 1.5),
    }
    by_name |= {f"c{i}.amplitude": (-1.5, 1.5) for i in range(columns.categories)}
    centre, covariance = normal_prior(space, by_name)
    # θ holds the noise as a share of the amplitude.
    alpha, sigma = (space.names.index((name, 0)) for name in ("amplitude", "noise"))
    to_share = np.eye(len(centre))
    to_share[sigma, alpha] = -1
    return to_share @ centre, np.linalg.inv(to_share @ covariance @ to_share.T)
