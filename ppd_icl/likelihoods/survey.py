"""What the labels say before any model: their support, and roughly where f lies."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl.errors import InputError, require
from ppd_icl.likelihoods import quadrature, tabulated
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.likelihoods.supports import SUPPORTS, Support
from ppd_icl.support import sharding

_SAMPLE = 256


@functools.partial(jax.jit, static_argnums=0)
def _places(likelihood: Likelihood, y: Array, noise: Array) -> Array:
    def one(y: Array) -> Array:
        reach = jnp.full_like(y, 30)
        log_p = lambda v: likelihood.at(y, jnp.sinh(v), noise)  # noqa: E731
        return jnp.sinh(quadrature.steepest(log_p, -reach, reach, 10))

    return jax.vmap(one)(y)


def rough_f(likelihood: Likelihood, y: NDArray, offset: Any = 0) -> tuple[float, float]:
    """A centre and a spread of f that outliers do not move. They only start a fit."""
    if not likelihood.additive:
        rows = np.arange(_SAMPLE) * len(y) // _SAMPLE
        with sharding.float64_on_host():
            noise = 1.0 if likelihood.takes_exposure else y.std() or 1.0
            places = np.asarray(_places(likelihood, y[rows], noise))
        y = places - (offset + 0 * y)[rows]
    centre = float(np.median(y))
    # Half of the labels may lie at a detection limit, which is then their median.
    half, most = np.quantile(abs(y - centre), [0.5, 0.75])
    spread = max(1.48 * half, most / 2) or y.std() or abs(centre) or 1.0
    return centre, float(max(spread, 1) if likelihood.labels.is_discrete else spread)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _total(
    likelihood: Likelihood, labels: Support, f: Array, noise: Array, largest: Array
) -> Array:
    """The probability of all these labels together."""
    log_p = functools.partial(likelihood.at, f=f, noise=noise)
    if labels.top is None:
        return jnp.exp(tabulated.scan_labels(log_p, labels, f)[1]).sum()
    count = int(min(labels.top + 1, 2**16))
    stride = 1 if labels.is_binary else jnp.ceil(20 * (largest + 1) / count)
    return stride * jnp.nansum(
        jnp.exp(jax.vmap(log_p)(stride * jnp.arange(0.0, count)))
    )


def check_labels(likelihood: Likelihood, y: NDArray, rows: Any) -> None:
    """`rows` names each label."""
    if len(bad := np.flatnonzero(~likelihood.labels.holds(y))):
        raise InputError(
            f"this likelihood's labels must be {likelihood.labels.words}, and "
            f"{len(bad):,} are not, such as {y[bad[0]]:g} in row {rows[bad[0]]}; "
            "correct them, or choose another likelihood"
        )


def with_support(
    likelihood: Likelihood, y: NDArray, noise: float | None, latent: bool
) -> Likelihood:
    """A user's function, with the smallest support on which it sums to 1."""
    with sharding.float64_on_host():
        try:
            shape = jax.eval_shape(likelihood.at, *np.ones(3)).shape
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"the likelihood fails under JAX ({type(error).__name__}); write it "
                "with jax.numpy, and with jnp.where in place of `if`"
            ) from error
        require(not shape, "the likelihood must return one number for one y and one f")
        centre = rough_f(likelihood, y)[0]
        for name, labels in SUPPORTS.items():
            totals = (
                _total(likelihood, labels, f, noise or y.std() or 1.0, y.max())
                for f in (centre, -abs(centre) - 1, abs(centre) + 1)
            )
            if labels.holds(y).all() and all(abs(t - 1) < 0.02 for t in totals):
                return dataclasses.replace(likelihood, support=name)
    require(
        latent,
        "the likelihood does not sum to 1 over any set of labels that holds these; "
        "check the labels, include its constant, or use latent to describe f alone",
    )
    return likelihood
