"""What a fit minimises: −log p(y) without its constant, and its gradient.

The kernel and its gradient come from JAX, so any kernel works. LAPACK inverts A, in a
third of the work of differentiating a Cholesky factorisation. None of this answers a
query.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.linalg import lapack

from ppd_icl.distributions import Normal
from ppd_icl.gp import neighbors, sites
from ppd_icl.kernels import GP
from ppd_icl.likelihoods import quadrature
from ppd_icl.likelihoods.record import Likelihood, Row
from ppd_icl.tasks import padded_size

# From a GP and a prior mean to the value, and its slopes in both. NaN is a failure.
Objective = Callable[[GP, float], tuple[float, GP, float]]

# Sites count as settled at this gap, or after this many sweeps.
_SETTLED, _SWEEPS = 1e-3, 40


@jax.jit
def _system(gp: GP, x: Array, variance: Array) -> Array:
    return gp.covariance(x, x) + jnp.diag(gp.noise**2 + variance)


@jax.jit
def _slopes(gp: GP, x: Array, upper: Array, b: Array) -> GP:
    """½ tr((A⁻¹ − bbᵀ) ∂A), from the upper triangle of A⁻¹ and b = A⁻¹y."""
    weights = upper * (1 - jnp.eye(len(x)) / 2) - jnp.outer(b, b) / 2
    return jax.vjp(lambda gp: _system(gp, x, 0 * b), gp)[1](weights)[0]


def _invert(a: NDArray, y: NDArray) -> tuple[float, NDArray, NDArray]:
    """½ yᵀA⁻¹y + ½ log det A, the upper triangle of A⁻¹, and A⁻¹y."""
    factor, failed = lapack.dpotrf(a.T, lower=True)
    if failed or not np.isfinite(np.diag(factor)).all():
        return np.nan, a, y
    b = lapack.dpotrs(factor, y, lower=True)[0]
    value = y @ b / 2 + np.log(np.diag(factor)).sum()
    return value, lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T, b


def closed_form(x: NDArray, y: NDArray, variance: NDArray) -> Objective:
    """For normal noise. `variance` is each row's squared error bar."""

    def objective(gp: GP, mean: float) -> tuple[float, GP, float]:
        value, upper, b = _invert(np.asarray(_system(gp, x, variance)), y)
        return value, _slopes(gp, x, upper, b), 0

    return objective


@jax.jit
@jax.value_and_grad
def _terms(gp: GP, groups: neighbors.Groups) -> Array:
    miss, variance = jax.vmap(neighbors.miss, (None, 0))(gp, groups)
    return jnp.sum(miss**2 / variance + jnp.log(variance)) / 2


def chain_rule(groups: neighbors.Groups, first: Objective | None = None) -> Objective:
    """−Σ log p(y_i | its neighbours among earlier rows), after Vecchia (1988).

    Args:
      first: the terms of the first rows, each given all rows before it.
    """
    batches = jax.device_put(neighbors.in_batches(groups))

    def objective(gp: GP, mean: float) -> tuple[float, GP, float]:
        gp = jax.device_put(gp)
        parts = [_terms(gp, batch) for batch in batches]
        parts += [first(gp, mean)[:2]] if first else []
        value, slopes = jax.tree.map(lambda *a: np.sum(a, 0), *jax.device_get(parts))
        return value, slopes, 0

    return objective


@functools.partial(jax.jit, static_argnums=0)
def _start(likelihood: Likelihood, noise: Array, rows: Row, prior: Array) -> sites.Site:
    start = functools.partial(sites.start, likelihood, noise)
    return jax.vmap(start)(rows, prior, prior * 1e-6)


@functools.partial(jax.jit, static_argnums=0)
def _update(likelihood: Likelihood, noise: Array, *each: Any) -> sites.Site:
    return jax.vmap(functools.partial(sites.update, likelihood, noise))(*each)


@functools.partial(jax.jit, static_argnums=0)
def _corrections(
    likelihood: Likelihood, noise: Array, rows: Row, site: sites.Site, cavity: Normal
) -> tuple[Array, Array]:
    """log of (the cavity's probability of the label over that of the pseudo-label)."""

    def one(noise: Array, row: Row, site: sites.Site, cavity: Normal) -> Array:
        guess, spread = sites.marginal(cavity, site.t, site.s), cavity.variance + site.s
        log_z = quadrature.tilted(likelihood.of_row(row, noise), cavity, guess)[0]
        return log_z + ((site.t - cavity.mean) ** 2 / spread + jnp.log(spread)) / 2

    return jax.vmap(jax.value_and_grad(one), (None, 0, 0, 0))(noise, rows, site, cavity)


class Propagated:
    """Expectation propagation's estimate, for any likelihood. It keeps its constant.

    At settled sites the kernel's gradient is that of normal noise on the pseudo-labels
    (Rasmussen and Williams, 2006, section 5.5). A call starts from the best sites yet.
    """

    def __init__(self, likelihood: Likelihood, x: NDArray, rows: Row) -> None:
        self.likelihood, self.x, self.n = likelihood, x, len(x)
        self.rows, self.least = Row(*map(self._padded, rows)), np.inf
        self.site: sites.Site | None = None

    def _padded(self, a: NDArray) -> NDArray:
        """To a size class, since the sites' program is slow to compile."""
        return np.pad(a, (0, padded_size(self.n) - self.n), "edge")

    def __call__(self, gp: GP, mean: float) -> tuple[float, GP, float]:
        n, likelihood = self.n, self.likelihood
        silent = dataclasses.replace(gp, noise=np.zeros(()))
        gram = np.asarray(_system(silent, self.x, np.zeros(n)))
        prior = self._padded(sites.positive(np.diag(gram), gp.amplitude))
        rows = self.rows._replace(offset=self.rows.offset + mean)
        new = self.site or _start(likelihood, gp.noise, rows, prior)
        new = new._replace(rate=np.full(len(prior), sites.RATE))
        for _ in range(_SWEEPS):
            site = jax.device_get(new)
            value, upper, b = _invert(gram + np.diag(site.s[:n]), site.t[:n])
            if np.isnan(value):
                return value, gp, 0
            p, both = np.diag(upper), gram * upper
            variance = (both.sum(0) + both.sum(1) - np.diag(both)) / p
            moments = site.t[:n] - b / p, sites.positive(variance, gp.amplitude)
            cavity = Normal(*map(self._padded, moments))
            new = _update(likelihood, gp.noise, rows, prior, site, cavity)
            if not np.max(np.asarray(new.gap)) > _SETTLED:
                break
        terms = jax.device_get(_corrections(likelihood, gp.noise, rows, site, cavity))
        value -= terms[0][:n].sum()
        if value < self.least:
            self.least, self.site = value, site
        slopes = _slopes(silent, self.x, upper, b)
        return (
            value,
            dataclasses.replace(slopes, noise=-terms[1][:n].sum()),
            -b.sum(),
        )


@jax.jit
@jax.value_and_grad
def _amplitude_prior(gp: GP) -> Array:
    return jnp.log(gp.amplitude / 2) ** 2 / 2


def with_modest_odds(objective: Objective) -> Objective:
    """Adds the prior log α ~ N(log 2, 1), for f that is the log of the odds.

    On classes that nearly separate, the likelihood alone grows with α without end. The
    few mistakes that such a model then makes are made with near certainty.
    """

    def penalised(gp: GP, mean: float) -> tuple[float, GP, float]:
        value, slopes, in_mean = objective(gp, mean)
        if np.isfinite(value):
            value, slopes = jax.tree.map(np.add, (value, slopes), _amplitude_prior(gp))
        return value, slopes, in_mean

    return penalised
