"""What a likelihood is, and what it can do. Nothing asks what it is called."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ppd_icl.distributions import Normal
from ppd_icl.errors import require_choice
from ppd_icl.likelihoods import tabulated
from ppd_icl.likelihoods.supports import SUPPORTS, Support


class Observation(NamedTuple):
    """What one row brings besides its features. Each field is a channel of its token.

    Attributes:
      offset: is added to f. For counts it is the log of the exposure.
      censored: −1 if the true value is at most the label, and 1 if it is at least that.
      error_bar: an sd that is known, beside the shared noise.
    """

    label: Any
    offset: Any = 0.0
    censored: Any = 0.0
    error_bar: Any = 0.0


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """How a label y comes from the function's value f. Solvers describe only f.

    Attributes:
      log_density: log p(y | f), as a JAX function `(y, f)` of two scalars. If it has a
        third parameter, `noise`, that is a positive number to be given or fitted.
      support: the labels that can occur: `binary`, `counts`, `unit` (between 0 and 1),
        `positive` or `real`. The estimator finds it if it is None.
      sample: `(key, f, noise) -> y`, for an array f. `train` and `evaluate` need it.
      average: `(f: Normal, noise) ->` the distribution of y, in place of a table.
        The log transform needs that to have an `mgf`, and the noise to be `additive`.
      additive: y is f plus symmetric noise of scale `noise`. Error bars then add to it.
      log_cdf: `(y, f, noise)`, for censored labels. It needs additive noise.
      weight: `(y, f: Normal, noise) ->` how much a label counts; usually about 1.
      takes_exposure: f is the log of a rate.
    """

    log_density: Callable[..., Array]
    support: str | None = None
    sample: Callable[..., Array] | None = None
    average: Callable[..., Any] | None = None
    additive: bool = False
    log_cdf: Callable[..., Array] | None = None
    weight: Callable[..., Array] | None = None
    takes_exposure: bool = False

    def __post_init__(self) -> None:
        require_choice("support", self.support or "real", SUPPORTS)

    @property
    def has_noise(self) -> bool:
        return "noise" in inspect.signature(self.log_density).parameters

    @property
    def labels(self) -> Support:
        return SUPPORTS[self.support or "real"]

    def at(self, y: Array, f: Array, noise: Any) -> Array:
        """`log_density`, whether or not it has a noise."""
        return self.log_density(y, f, **{"noise": noise} if self.has_noise else {})

    def of_row(self, row: Observation, noise: Any) -> Callable[[Array], Array]:
        """log p(what the row says | f), as a function of f."""
        scale = jnp.sqrt(noise**2 + row.error_bar**2)

        def log_p(f: Array) -> Array:
            f = f + row.offset
            exact = self.at(row.label, f, scale)
            if self.log_cdf is None:
                return exact
            side = -row.censored  # By symmetry, "at least y" is "at most −y" for −f.
            bounded = self.log_cdf(side * row.label, side * f, scale)
            return jnp.where(side == 0, exact, bounded)

        return log_p

    def predictive(self, f: Normal, noise: Any) -> Any:
        """The distribution of a label, from that of f, [q]."""
        noise = noise + 0 * f.mean
        if self.average:
            return self.average(f, noise)
        return tabulated.average(self.at, self.labels, f, noise)


def rows_of(y: Any, extra: dict[str, Any]) -> Observation:
    """A `Observation` of arrays [n], with zeros for what `extra` does not have."""
    return Observation(y, *(extra.get(name, 0 * y) for name in Observation._fields[1:]))
