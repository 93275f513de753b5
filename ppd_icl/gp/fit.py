"""Hyperparameters by maximum marginal likelihood, from several starts.

The data are expected in standard units. The kernel and its gradient come from JAX,
so any kernel works; LAPACK inverts A, in a third of the work of differentiating a
Cholesky factorisation.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax import Array
from numpy.typing import NDArray
from scipy import optimize
from scipy.linalg import lapack

from ppd_icl import kernels
from ppd_icl.errors import require
from ppd_icl.kernels import GP

# A free noise is bounded as a share of the amplitude, which keeps A solvable.
BOUNDS = {"lengthscale": (1e-3, 1e3), "amplitude": (1e-3, 1e3), "noise": (1e-4, 1e3)}

# (lengthscale / √d, noise / amplitude), from wiggly to nearly linear.
STARTS = ((0.04, 0.3), (0.2, 0.5), (1.0, 0.5), (4.0, 0.1))

# Each start gets a few iterations; those within this many nats of the best go on.
_SCOUTING_ITERATIONS, _CONTENDERS, _NATS = 15, 2, 20.0

_FAILED = 1e12

# Up to here BLAS threads gain little, and on a busy machine they spin waiting for
# each other, which makes a fit a hundred times as slow.
_ONE_THREAD_ROWS = 1000


class Fit(NamedTuple):
    """The result.

    Attributes:
      at_bound: (name, index, "lower" or "upper") for each value that ended there.
      gain: nats of log likelihood over labels that are pure noise.
    """

    gp: GP
    at_bound: list[tuple[str, int, str]]
    gain: float
    free: int


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Which hyperparameters the optimiser's vector holds, as logarithms."""

    kernel: kernels.Kernel
    groups: tuple[int, ...]
    free: tuple[str, ...]

    @property
    def names(self) -> list[tuple[str, int]]:
        count = {"lengthscale": max(self.groups) + 1}
        return [(name, i) for name in self.free for i in range(count.get(name, 1))]

    def gp(self, theta: Any, given: dict[str, Any]) -> GP:
        values = dict(given)
        for name in self.free:
            index = [i for i, (other, _) in enumerate(self.names) if other == name]
            values[name] = (
                np.e ** theta[np.array(index) if name == "lengthscale" else index[0]]
            )
        if "noise" in self.free:
            values["noise"] *= values["amplitude"]
        values["lengthscale"] = values["lengthscale"][np.array(self.groups)]
        return GP(**values, kernel=self.kernel)


@functools.partial(jax.jit, static_argnums=0)
def _system(layout: _Layout, theta: Array, given: dict[str, Any], x: Array) -> Array:
    gp = layout.gp(theta, given)
    return gp.covariance(x, x) + gp.noise**2 * jnp.eye(len(x))


@functools.partial(jax.jit, static_argnums=0)
def _gradient(
    layout: _Layout,
    theta: Array,
    given: dict[str, Any],
    x: Array,
    upper: Array,
    b: Array,
) -> Array:
    """½ tr((A⁻¹ − bbᵀ) ∂A), from the upper triangle of A⁻¹ and b = A⁻¹y."""
    weights = upper * (1 - jnp.eye(len(x)) / 2) - jnp.outer(b, b) / 2
    return jax.vjp(lambda t: _system(layout, t, given, x), theta)[1](weights)[0]


def _objective(
    theta: NDArray, layout: _Layout, given: dict[str, Any], x: NDArray, y: NDArray
) -> tuple[float, NDArray]:
    """−log p(y) without its constant, and the gradient."""
    a = np.asarray(_system(layout, theta, given, x))
    factor, failed = lapack.dpotrf(a.T, lower=True)
    if failed or not np.isfinite(np.diag(factor)).all():
        return _FAILED, np.zeros_like(theta)
    b = lapack.dpotrs(factor, y, lower=True)[0]
    value = y @ b / 2 + np.log(np.diag(factor)).sum()
    lower = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    return value, np.asarray(_gradient(layout, theta, given, x, lower.T, b))


def fit(
    x: NDArray,
    y: NDArray,
    kernel: kernels.Kernel = kernels.rbf,
    given: dict[str, Any] | None = None,
    groups: tuple[int, ...] | None = None,
) -> Fit:
    """Fits those of `lengthscale`, `amplitude` and `noise` that are not given.

    Args:
      groups: for each column, the index of its lengthscale. By default its own.
    """
    given = {
        name: np.asarray(value, np.float64) for name, value in (given or {}).items()
    }
    if kernel is kernels.linear and "lengthscale" not in given:
        given.setdefault("amplitude", np.float64(1))  # Only α/ℓ matters.
    free = tuple(name for name in BOUNDS if name not in given)
    layout = _Layout(kernel, groups or tuple(range(x.shape[1])), free)
    if not free:
        return Fit(layout.gp(None, given), [], np.inf, 0)
    require(
        len(y) > 1,
        "one row (1 sample) is too few to fit hyperparameters; add rows, or give "
        "the lengthscale, amplitude and noise",
    )
    bounds = np.log([BOUNDS[name] for name, _ in layout.names])

    def start(lengthscale: float, noise: float) -> tuple[float, ...]:
        guess = {"lengthscale": lengthscale * x.shape[1] ** 0.5, "noise": noise}
        return tuple(np.log(guess.get(name, 1.0)) for name, _ in layout.names)

    def descend(theta: Any, iterations: int) -> optimize.OptimizeResult:
        return optimize.minimize(
            _objective,
            np.asarray(theta),
            (layout, given, x, y),
            "L-BFGS-B",
            jac=True,
            bounds=bounds,
            options={"maxiter": iterations, "ftol": 1e-8, "maxcor": 30},
        )

    threads = 1 if len(y) <= _ONE_THREAD_ROWS else None
    with jax.enable_x64(True), threadpoolctl.threadpool_limits(threads, "blas"):
        starts = dict.fromkeys(start(*pair) for pair in STARTS)
        scouts = sorted(
            (descend(t, _SCOUTING_ITERATIONS) for t in starts), key=lambda r: r.fun
        )
        contenders = [r for r in scouts[:_CONTENDERS] if r.fun < scouts[0].fun + _NATS]
        best = min(
            (r if r.success else descend(r.x, 200) for r in contenders),
            key=lambda r: r.fun,
        )
    require(
        best.fun < _FAILED,
        "the covariance matrix is singular at every start; give a larger noise",
    )
    at_bound = [
        (*name, side)
        for name, value, ends in zip(layout.names, best.x, bounds, strict=True)
        for side, end in zip(("lower", "upper"), ends, strict=True)
        if abs(value - end) < 0.05
    ]
    pure_noise = len(y) / 2 * (1 + np.log(max(np.mean(y**2), np.finfo(float).tiny)))
    return Fit(layout.gp(best.x, given), at_bound, pure_noise - best.fun, len(bounds))
