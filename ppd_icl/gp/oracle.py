"""The PPD by Markov chain Monte Carlo, where there is no closed form.

BlackJAX's NUTS samples f at the rows, in the prior's whitened eigenbasis, where a
diagonal mass matrix suits it. Given that, f at a query is normal, and needs no draws.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.distributions import Normal
from ppd_icl.errors import require
from ppd_icl.gp import exact
from ppd_icl.kernels import GP, matmul
from ppd_icl.likelihoods.record import Likelihood, rows_of
from ppd_icl.tasks import Context

# The draws of a query's conditional mean are shared out among this many even points.
_POINTS = 129


class Oracle(NamedTuple):
    """Attributes:
    binned: the PPD at each query.
    error: its Monte Carlo error in TV, [q], from the gaps between the chains.
    divergences: how many draws ended a trajectory that diverged.
    """

    binned: bins.Binned
    error: Array
    divergences: Array


def require_installed() -> None:
    require(
        importlib.util.find_spec("blackjax"),
        "the MCMC oracle needs BlackJAX; run pip install blackjax",
    )


def log_posterior(
    likelihood: Likelihood, gp: GP, context: Context, root: Array
) -> Callable[[Array], Array]:
    """Of ε, up to a constant, where f = `root` ε."""
    rows = rows_of(context.y, context.extra)

    def log_p(white: Array) -> Array:
        each = jax.vmap(lambda row, f: likelihood.of_row(row, gp.noise)(f))
        terms = context.masked(each(rows, matmul(root, white)))
        return jnp.sum(terms) - jnp.sum(white**2) / 2

    return log_p


def _chain(
    log_p: Callable[[Array], Array], draws: int, warm_up: int, key: Array, start: Array
) -> tuple[Array, Array]:
    import blackjax

    adapt = blackjax.window_adaptation(
        blackjax.nuts,
        log_p,
        adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
    )
    first, rest = jax.random.split(key)
    (state, tuned), _ = adapt.run(first, start, warm_up)
    nuts = blackjax.nuts(log_p, **tuned)

    def step(state: Any, key: Array) -> tuple[Any, tuple[Array, Array]]:
        state, info = nuts.step(key, state)
        return state, (state.position, info.is_divergent)

    return jax.lax.scan(step, state, jax.random.split(rest, draws))[1]


def _mixed(
    likelihood: Likelihood, noise: Any, edges: Array, means: Array, variance: Array
) -> Array:
    """Each chain's mass in each bin, [chains, C], for one query."""
    points = jnp.linspace(means.min(), means.max(), _POINTS)
    place = jnp.interp(means, points, jnp.arange(_POINTS, dtype=means.dtype))
    low = jnp.minimum(place.astype(int), _POINTS - 2)

    def shares(low: Array, above: Array) -> Array:
        total = jnp.zeros_like(points).at[low].add(1 - above).at[low + 1].add(above)
        return total / len(low)

    # Never narrower than the rounding of the points.
    f = Normal(points, jnp.full_like(points, variance + jnp.spacing(points[-1]) ** 2))
    each = bins.integrate(likelihood.predictive(f, noise), edges)
    masses = jnp.nan_to_num(each.probabilities) * (1 - each.outside)[:, None]
    return matmul(jax.vmap(shares)(low, place - low), masses)


@functools.partial(
    jax.jit, static_argnames=("likelihood", "chains", "draws", "warm_up")
)
def posterior(
    likelihood: Likelihood,
    gp: GP,
    context: Context,
    queries: Array,
    edges: Array,
    key: Array,
    chains: int = 4,
    draws: int = 2000,
    warm_up: int = 300,
) -> Oracle:
    """The PPD of a label at each query, cut to the bins. Use float64.

    Args:
      chains: independent ones. Each takes `warm_up` steps, and then makes `draws`.
    """
    require_installed()
    context = context.cleaned(queries)
    latent = exact.latent(gp, context, queries)
    log_p = log_posterior(likelihood, gp, context, latent.root)
    starts = 0.1 * jax.random.normal(key, (chains, len(context.y)), context.y.dtype)
    chain = functools.partial(_chain, log_p, draws, warm_up)
    white, diverged = jax.vmap(chain)(jax.random.split(key, chains), starts)
    means = jnp.einsum("qn,cdn->qcd", latent.cross, white, precision="highest")
    mixed = functools.partial(_mixed, likelihood, gp.noise, edges)
    masses = jax.lax.map(lambda pair: mixed(*pair), (means, latent.variance))
    inside = masses.sum(-1, keepdims=True)
    pooled = masses.sum(1) / inside.sum(1)
    gaps = abs(masses / inside - pooled[:, None]).sum(-1) / 2
    binned = bins.Binned(edges, jnp.log(pooled), 1 - inside.mean((1, 2)))
    return Oracle(binned, gaps.mean(1) / (chains - 1) ** 0.5, diverged.sum())
