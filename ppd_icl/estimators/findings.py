"""What the adaptive estimator found in a table, as numbers and in words."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ppd_icl.adaptive.stacked import Stacked, tail_variance
from ppd_icl.estimators.ensemble import Ensemble
from ppd_icl.estimators.member import run

# A smaller bend hardly changes the labels.
_STRAIGHT = 0.5


class Findings(NamedTuple):
    """From the rows that were left out.

    Attributes:
      members: a row for each, with its `weight`, its `bend` and its `tail`.
      noise: the 10% and the 90% quantile over the rows of the noise's sd.
      coverage: of the 90% intervals.
    """

    members: pd.DataFrame
    noise: tuple[float, float]
    coverage: float


def _at_rows(found: Stacked, y: Array, shares: Array) -> tuple[Array, Array]:
    """Whether each label is inside, and the noise's sd there.

    Args:
      shares: the noise's sd over each member's whole sd, [n, members].
    """
    parts, warps = found.parts, found.warps
    slopes = jnp.exp(warps.log_slope(warps.inverse(parts.centre))) / found.span
    sds = shares * parts.scale * jnp.sqrt(tail_variance(parts.tail)) / slopes
    # Mass that has moved to 0 can hold both ends of an interval.
    below = jnp.where(y == 0, 0, found.cdf(y))
    return (found.cdf(y) >= 0.05) & (below <= 0.95), jnp.sum(found.weights * sds, 1)


def of(ensemble: Ensemble) -> Findings:
    rows: dict[str, Any] = {}
    shares, (found, y) = [], ensemble.left_out()
    for member, weight in zip(ensemble.members, ensemble.weights, strict=True):
        values = member.reader.values
        rows[member.reader.kind] = weight, values["bend"][0, 0], member.head["tail"][0]
        shares.append((np.mean(values["noise"] ** 2) / member.left_out.variance) ** 0.5)
    # Padded as the members' own rows are, so that near sizes share a program.
    index = np.arange(len(ensemble.members[0].own[1])) % len(y)
    parts, *more = jax.tree.map(
        lambda a: a[index], (found.parts, y, np.column_stack(shares))
    )
    each = run(_at_rows, dataclasses.replace(found, parts=parts), *more)
    is_inside, noise = (np.asarray(a)[: len(y)] for a in each)
    table = pd.DataFrame.from_dict(rows, "index", columns=["weight", "bend", "tail"])
    return Findings(table, tuple(np.quantile(noise, [0.1, 0.9])), is_inside.mean())


def _transform(bend: float, y: np.ndarray) -> str:
    if abs(bend) < _STRAIGHT:
        return "almost none"
    side = "high" if bend > 0 else "low"
    words = f"{side} labels are drawn together, by up to {np.exp(abs(bend)):,.1f} times"
    if bend > 0 and y.min() > 0:
        words += f" (a logarithm would give {y.max() / y.min():,.1f})"
    return words


def in_words(found: Findings, ensemble: Ensemble) -> str:
    table, first, (low, high) = found.members, ensemble.first, found.noise
    weights = ", ".join(f"{name} {weight:.2f}" for name, weight in table.weight.items())
    draws = len(first.values["noise"])
    weights += f"; each averages {draws} draws of its hyperparameters" * (draws > 1)
    weights += f"; each on a query's {first.neighbors} nearest rows" * bool(
        first.neighbors
    )
    transform = _transform(table.weight @ table.bend, first.labels.y)
    transform += "; kept from going below 0" * (first.labels.below_zero[0] < 1)
    return (
        f"members: {weights}\n"
        f"transform: {transform}\n"
        f"noise: its sd varies {high / low:.1f}-fold, from {low:.3g} to {high:.3g} "
        "over the middle 80% of the rows\n"
        f"leave-one-out: the 90% intervals hold {found.coverage:.0%} of "
        f"{len(ensemble.members[0].kept):,} rows"
    )
