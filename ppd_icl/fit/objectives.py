"""What a fit minimises, −log p(y), with its gradient and about its curvature.

With a = A⁻¹y, and V the matrix whose column k is (∂A/∂θ_k) a,

    g_k = ½ tr((A⁻¹ − aaᵀ) ∂A/∂θ_k)        F = ½ VᵀA⁻¹V

F is the average information of Gilmour, Thompson and Cullis (1995). It is positive
semidefinite, and costs n² for each parameter. None of this answers a query.

Calls to LAPACK follow one another. Two batched ones that run at once can each wait for
the other's threads for ever.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppd_icl.distributions import Normal
from ppd_icl.gp import exact, neighbors, sites
from ppd_icl.kernels import GP, matmul
from ppd_icl.kernels.formula import simplified
from ppd_icl.likelihoods import quadrature
from ppd_icl.likelihoods.record import Likelihood, Observation, rows_of
from ppd_icl.tasks import Context

# From θ to the GP, and to what is added to the prior mean.
At = Callable[[Array], tuple[GP, Any]]

# Sites count as settled at this gap, or after this many sweeps.
_SETTLED, _SWEEPS = 1e-3, 40

# Rows of A that are differentiated together, which keeps them in the cache.
_BLOCK = 64


class Box(Protocol):
    """What a search needs of the space that θ moves in."""

    def at(self, theta: Any) -> tuple[GP, Any]:
        """The GP at θ, and whatever else its objective reads."""

    def ends(self, xp: Any = ...) -> Any:
        """θ's lower and upper bounds."""


class Local(NamedTuple):
    """An objective near one θ. A value that is NaN is a failure."""

    value: Any
    gradient: Any
    curvature: Any

    def __add__(self, other: Any) -> "Local":  # type: ignore[override]
        return jax.tree.map(jnp.add, self, other)


class Objective:
    """What a fit minimises: a pytree with its rows, and any memory between two θ.

    Attributes:
      is_batched: it calls LAPACK on a batch, so its program must run `sharding.alone`.
    """

    is_batched = False

    def memory(self, xp: Any) -> Any:
        """Before the first call, in NumPy or in JAX."""
        return None

    def __call__(self, at: At, theta: Array, memory: Any) -> tuple[Local, Any]:
        raise NotImplementedError


class _Solved(NamedTuple):
    """−log p(y), A⁻¹ and A⁻¹y."""

    value: Array
    inverse: Array
    a: Array


def _turned(matrix: Array) -> Array:
    """The transpose, written out, which a CPU multiplies much faster than a view."""
    return jax.lax.optimization_barrier(matrix.T)


def _inverses(factor: Array) -> tuple[Array, Array]:
    """L⁻¹ and (LLᵀ)⁻¹. By halves, whose zeros spare over half of the work."""
    if (n := len(factor)) <= 2 * _BLOCK or n % 2:
        root = solve_triangular(factor, jnp.eye(n, dtype=factor.dtype), lower=True)
        return root, matmul(_turned(root), root)
    h = n // 2
    (r1, r2), (p1, p2) = jax.lax.map(
        _inverses, jnp.stack([factor[:h, :h], factor[h:, h:]])
    )
    r21 = -matmul(r2, matmul(factor[h:, :h], r1))
    p21 = matmul(_turned(r2), r21)
    root = jnp.block([[r1, jnp.zeros_like(r21.T)], [r21, r2]])
    return root, jnp.block([[p1 + matmul(_turned(r21), r21), p21.T], [p21, p2]])


def solve(system: Array, y: Array, count: Any) -> _Solved:
    """−log p(y), A⁻¹ and A⁻¹y, for the labels [n, k] of `count` real rows."""
    factor = jnp.linalg.cholesky(system, symmetrize_input=False)
    root, inverse = _inverses(factor)
    whitened = matmul(root, y)
    value = -exact.log_density(factor, whitened, count)
    return _Solved(value, inverse, matmul(whitened.T, root).T)


def _slopes(
    at: At, theta: Array, rows: Context, solved: _Solved, has_noise: bool
) -> Local:
    """Each row of A is differentiated by itself, which gives its part of g and of V."""
    (value, inverse, a), (n, k) = solved, solved.a.shape

    def one(row: tuple[Array, Array, Array]) -> Array:
        i, x, of_inverse = row

        def entries(theta: Array) -> tuple[Array, Array]:
            gp = at(theta)[0]
            return gp.covariance(x[None], rows.x)[0], has_noise * gp.noise**2

        weights = (k * of_inverse - jnp.sum(a * a[i][None], 1)) / 2
        weights = jnp.vstack([weights, a.T])
        return jax.vmap(jax.vjp(entries, theta)[1])((weights, weights[:, i]))[0]

    each = jnp.arange(n), rows.x, inverse
    slopes = jax.lax.map(one, each, batch_size=n if n <= 2 * _BLOCK else _BLOCK)
    slopes = rows.masked(slopes.T).T
    v = slopes[:, 1:]
    moved = matmul(inverse, v.reshape(n, -1)).reshape(n * k, -1)
    return Local(value, slopes[:, 0].sum(0), matmul(v.reshape(n * k, -1).T, moved) / 2)


@struct.dataclass(eq=False)
class ClosedForm(Objective):
    """For normal noise, on cleaned rows with any `error_bar`."""

    rows: Context

    def __call__(self, at: At, theta: Array, memory: None) -> tuple[Local, None]:
        rows, gp = self.rows, at(theta)[0]
        y = rows.y.reshape(len(rows.y), -1)
        bars = rows.extra.get("error_bar", jnp.zeros_like(y[:, 0]))
        solved = solve(exact.system(gp, rows, gp.noise**2 + bars**2), y, rows.count)
        return _slopes(at, theta, rows, solved, True), None


@struct.dataclass(eq=False)
class ChainRule(Objective):
    """−Σ log p(y_i | its neighbours among earlier rows), after Vecchia (1988).

    Attributes:
      groups: with a leading axis of batches, of which `count` are in use.
      first: the terms of the first rows, each given all rows before it.
    """

    groups: neighbors.Groups
    count: Any
    first: ClosedForm | None = None

    is_batched = True

    def __call__(self, at: At, theta: Array, memory: None) -> tuple[Local, None]:
        def term(group: neighbors.Groups) -> tuple[Array, Array, Array]:
            def moments(theta: Array) -> Array:
                miss, variance = neighbors.miss(at(theta)[0], group)
                return jnp.append(miss, variance)

            found, pull = jax.vjp(moments, theta)
            slopes = jax.vmap(pull)(jnp.eye(len(found), dtype=found.dtype))[0]
            k, sd = len(found) - 1, jnp.sqrt(found[-1])
            z, of_miss, of_log = found[:-1] / sd, slopes[:-1] / sd, slopes[-1] / sd**2
            value = (jnp.sum(z**2) + k * jnp.log(2 * jnp.pi * sd**2)) / 2
            gradient = matmul(z, of_miss) + (k - jnp.sum(z**2)) / 2 * of_log
            # A root of the term's Fisher information.
            root = jnp.vstack([of_miss, (k / 2) ** 0.5 * of_log])
            return jax.tree.map(
                lambda a: jnp.where(group.real[-1], a, 0), (value, gradient, root)
            )

        def add(i: Array, total: Local) -> Local:
            batch = jax.tree.map(lambda a: a[i], self.groups)
            value, gradient, root = jax.vmap(term)(batch)
            root = root.reshape(-1, len(theta))
            return total + Local(value.sum(), gradient.sum(0), matmul(root.T, root))

        total = Local(0 * theta[0], 0 * theta, 0 * jnp.diag(theta))
        total = self.first(at, theta, None)[0] if self.first else total
        return jax.lax.fori_loop(0, self.count, add, total), None


@struct.dataclass(eq=False)
class Propagated(Objective):
    """Expectation propagation's estimate, for any likelihood. It remembers the sites.

    At settled sites the kernel's gradient is that of normal noise on the pseudo-labels
    (Rasmussen and Williams, 2006, section 5.5). The sites move as in the construction,
    but their cavities come from the A⁻¹ that the gradient needs anyway.
    """

    likelihood: Likelihood = struct.field(pytree_node=False)
    rows: Context

    def memory(self, xp: Any) -> sites.Site:
        zeros = xp.zeros(self.rows.y.shape, self.rows.y.dtype)
        return sites.Site(*[zeros] * len(sites.Site._fields))

    def _settled(
        self, gp: GP, each: Observation, site: sites.Site
    ) -> tuple[sites.Site, Normal, _Solved]:
        rows, (likelihood, noise) = self.rows, (self.likelihood, gp.noise)
        gram = exact.system(gp, rows, jnp.zeros_like(rows.y))
        prior = sites.positive(jnp.diag(gram), gp.amplitude)

        def start() -> sites.Site:
            one = jax.vmap(lambda *a: sites.start(likelihood, noise, *a))
            return one(each, prior, prior * 1e-6)

        def sweep(state: tuple) -> tuple:
            count, site = state[:2]
            system, t = gram + jnp.diag(rows.masked(site.s)), rows.masked(site.t)
            solved = solve(system, t[:, None], rows.count)
            p = jnp.diag(solved.inverse)
            variance = sites.positive(
                jnp.sum(gram * solved.inverse, 0) / p, gp.amplitude
            )
            cavity = Normal(t - solved.a[:, 0] / p, variance)
            one = jax.vmap(lambda *a: sites.update(likelihood, noise, *a))
            return count + 1, one(each, prior, site, cavity), (site, cavity, solved)

        def is_moving(state: tuple) -> Array:
            gap = rows.masked(state[1].gap).max()
            return (state[0] == 0) | ((gap > _SETTLED) & (state[0] < _SWEEPS))

        site = jax.lax.cond((site.s > 0).any(), lambda: site, start)
        site = site._replace(rate=jnp.full_like(site.s, sites.RATE))
        blank = site, Normal(prior, prior), _Solved(prior[0], gram, prior[:, None])
        return jax.lax.while_loop(is_moving, sweep, (0, site, blank))[2]

    def __call__(self, at: At, theta: Array, memory: Any) -> tuple[Local, sites.Site]:
        rows, (gp, mean) = self.rows, at(theta)
        each = rows_of(rows.y, rows.extra)
        each = each._replace(offset=each.offset + mean)
        site, cavity, solved = self._settled(gp, each, memory)

        @jax.value_and_grad
        def correction(noise: Array, row: Observation, site: Any, cavity: Any) -> Array:
            """log of the cavity's probability of the pseudo-label over the label's."""
            log_p = self.likelihood.of_row(row, noise)
            guess = sites.marginal(cavity, site.t, site.s)
            pseudo = Normal(cavity.mean, cavity.variance + site.s).log_density(site.t)
            return pseudo - quadrature.tilted(log_p, cavity, guess)[0]

        terms = jax.vmap(correction, (None, 0, 0, 0))(gp.noise, each, site, cavity)
        value, in_noise = map(rows.masked, terms)
        of_noise = jax.grad(lambda theta: at(theta)[0].noise)(theta)
        of_mean = jax.grad(lambda theta: at(theta)[1] + 0 * theta[0])(theta)
        rest = Local(
            value.sum(),
            in_noise.sum() * of_noise - solved.a.sum() * of_mean,
            jnp.sum(in_noise**2) * jnp.outer(of_noise, of_noise)
            + rows.masked(solved.inverse.sum(0)).sum() * jnp.outer(of_mean, of_mean),
        )
        return _slopes(at, theta, rows, solved, False) + rest, site


@struct.dataclass(eq=False)
class Penalised(Objective):
    """Another objective, less a log prior on the GP, for this many features."""

    inner: Objective
    width: int = struct.field(pytree_node=False)
    log_prior: Callable[[GP], Array] = struct.field(pytree_node=False)

    def memory(self, xp: Any) -> Any:
        return self.inner.memory(xp)

    def __call__(self, at: At, theta: Array, memory: Any) -> tuple[Local, Any]:
        def penalty(theta: Array) -> Array:
            return -jnp.sum(self.log_prior(simplified(at(theta)[0], self.width)))

        found, memory = self.inner(at, theta, memory)
        after = 0 * found.value  # So that LAPACK has finished with the rows.
        sizes, axes = jnp.linalg.eigh(jax.hessian(penalty)(theta) + after)
        curvature = matmul(axes * sizes.clip(0)[None], axes.T)
        return found + Local(*jax.value_and_grad(penalty)(theta), curvature), memory


@struct.dataclass(eq=False)
class Shrunk(Objective):
    """Another objective under a normal prior on θ. A new prior needs no new program."""

    inner: Objective
    centre: Any
    precision: Any

    def memory(self, xp: Any) -> Any:
        return self.inner.memory(xp)

    def __call__(self, at: At, theta: Array, memory: Any) -> tuple[Local, Any]:
        found, memory = self.inner(at, theta, memory)
        pull = matmul(self.precision, theta - self.centre)
        value = matmul(theta - self.centre, pull) / 2
        return found + Local(value, pull, self.precision), memory
