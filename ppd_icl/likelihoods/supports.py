"""The sets that labels can lie in, from the smallest to the largest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Support(NamedTuple):
    """Attributes:
    words: what a label must be.
    holds: whether each label of a NumPy array is in the set.
    warp: a rising map from the real line onto it, or onto the whole numbers' cells.
    top: for a set of whole numbers, the largest; they start from 0.
    """

    words: str
    holds: Callable[[Any], Any]
    warp: Callable[[Any], Any]
    top: float | None = None

    @property
    def is_discrete(self) -> bool:
        return self.top is not None

    @property
    def is_binary(self) -> bool:
        return self.top == 1


def _is_count(y: Any) -> Any:
    return (y >= 0) & (y == np.round(y))


SUPPORTS = {
    "binary": Support("0 or 1", lambda y: np.isin(y, (0, 1)), jax.nn.sigmoid, 1),
    "counts": Support(
        "whole numbers from 0", _is_count, lambda u: jnp.exp(u) - 0.5, np.inf
    ),
    "unit": Support("between 0 and 1", lambda y: (y > 0) & (y < 1), jax.nn.sigmoid),
    "positive": Support("positive", lambda y: y > 0, jnp.exp),
    "real": Support("finite", np.isfinite, lambda u: u),
}
