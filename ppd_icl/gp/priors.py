"""Priors over tasks, sampled on the device.

A prior is one function `(key, d) -> GP`. It may ignore the key, or use it to
draw the hyperparameters of each task. Any other prior is a simulator of whole tasks.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize, special

from ppd_icl import kernels, likelihoods
from ppd_icl.errors import require, require_choice
from ppd_icl.gp import exact, simulators
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.support import naming, sharding
from ppd_icl.tasks import Context, Task

Prior = Callable[..., Any]

# Folded into every seed, so no two uses of one seed share a task.
TRAINING, VALIDATION, EVALUATION, INITIALISATION, ORACLE = range(5)


def stream(seed: int | Array, purpose: int) -> Array:
    return jax.random.fold_in(jax.random.key(seed), purpose)


def blr(key: Array, d: int) -> GP:
    """Bayesian linear regression; thirds of the weights have variance 2, 1, 0.4."""
    index = np.arange(d)
    variance = np.select([index < d // 3, index < 2 * d // 3], [2.0, 1.0], 0.4)
    return GP(jnp.asarray(variance**-0.5), kernel=kernels.linear)


def rbf(key: Array, d: int) -> GP:
    return GP(jnp.full(d, 0.8))


def matern12(key: Array, d: int) -> GP:
    return GP(jnp.full(d, 0.8), kernel=kernels.matern12)


def matern32(key: Array, d: int) -> GP:
    return GP(jnp.full(d, 0.8), kernel=kernels.matern32)


def matern52(key: Array, d: int) -> GP:
    return GP(jnp.full(d, 0.8), kernel=kernels.matern52)


def ard(key: Array, d: int) -> GP:
    """RBF, with log-uniform lengthscales, amplitude and noise drawn for each task.

    Each feature is irrelevant with probability 1/3, and then has the lengthscale 1,000.
    """
    u = jax.random.uniform(key, (2 * d + 2,))

    def between(low: float, high: float, u: Array) -> Array:
        return low * (high / low) ** u

    lengthscale = jnp.where(u[:d] < 1 / 3, 1e3, between(0.3, 2.0, u[d:-2]))
    return GP(lengthscale, between(0.5, 2.0, u[-2]), between(0.05, 0.5, u[-1]))


def grid(gp: GP, lengthscales: Sequence[Any], noises: Sequence[float]) -> GP:
    """`gp` with every pair of a lengthscale and a noise, on a leading axis."""
    settings = [
        dataclasses.replace(gp, lengthscale=jnp.ones_like(gp.scales) * ell, noise=sigma)
        for ell, sigma in itertools.product(lengthscales, noises)
    ]
    return jax.tree.map(lambda *leaves: jnp.array(leaves), *settings)


def mixture_settings(d: int) -> GP:
    return grid(GP(jnp.ones(d)), (0.4, 0.8, 1.2), (0.1, 0.2, 0.3))


def mixture(key: Array, d: int) -> GP:
    """RBF, with one of `mixture_settings` drawn for each task."""
    settings = mixture_settings(d)
    index = jax.random.randint(key, (), 0, len(settings.noise))
    return jax.tree.map(lambda leaf: leaf[index], settings)


# The priors that draw from a finite grid, for which the true PPD is a mixture.
GRIDS: dict[Prior, Callable[[int], GP]] = {mixture: mixture_settings}
PRIORS = {f.__name__: f for f in (blr, rbf, matern12, matern32, matern52, ard, mixture)}
INPUTS = ("normal", "uniform", "unit_norm")


@dataclasses.dataclass(frozen=True, eq=False)
class AbsentPrior(naming.StandIn):
    """A loaded model's prior, without its code: the GP that the model was built for."""

    gp: GP

    def __call__(self, key: Array, d: int) -> GP:
        return self.gp


@dataclasses.dataclass(frozen=True)
class TaskDistribution:
    """A prior, a law of the inputs, and hyperparameters that replace the prior's.

    Attributes:
      prior: a name; `(key, d) -> GP`; or a simulator, `(key, n, q) -> Task` or `(key)
        -> Task`. A simulator sets d and draws its own inputs and labels. The
        hyperparameters then only say which GP a construction starts from.
      d: the number of features.
      inputs: their law: `normal` with variance 1/d, `uniform` on ±1/√d, or `unit_norm`.
      kernel, lengthscale, amplitude, noise: each replaces the prior's, unless it is
        None. See `GP`.
      likelihood, df: how labels come from f, as for `PPDRegressor`. For a simulator it
        only says which labels can occur.
      detection_limit: a context label below it is censored there. Queries never are.
    """

    prior: str | Prior = "rbf"
    d: int = 8
    inputs: str = "normal"
    kernel: str | kernels.Kernel | None = None
    lengthscale: tuple[float, ...] | None = None
    amplitude: float | None = None
    noise: float | None = None
    likelihood: Any = "normal"
    df: float | None = None
    detection_limit: float | None = None

    def __post_init__(self) -> None:
        has_grid = self.has_grid
        kernels.get(self.kernel or "rbf")
        require(self.d >= 1, f"d is {self.d}; use at least 1 feature")
        require_choice("inputs", self.inputs, INPUTS)
        if self.simulator:
            d = simulators.outline(self.simulator).queries.shape[1]
            require(
                self.d in (d, TaskDistribution.d),
                f"d is {self.d}, and the prior draws {d} features; leave d out",
            )
            object.__setattr__(self, "d", d)
            require(
                (self.inputs, self.detection_limit) == (TaskDistribution.inputs, None),
                "this prior draws its own inputs and labels; leave out inputs and "
                "detection_limit",
            )
        require(
            self.lengthscale is None or len(self.lengthscale) in (1, self.d),
            f"give one lengthscale, or one for each of the {self.d} features",
        )
        for name, value in self._replaced.items():
            require(
                np.all(np.isfinite(value) & np.greater(value, 0)),
                f"{name} is {value}; use a positive number",
            )
        require(
            not has_grid or not (self._replaced or self.kernel),
            "the mixture prior draws its own hyperparameters; leave them out",
        )
        require(
            self.likelihood_record.sample and self.likelihood_record.support,
            "tasks need a likelihood that can draw labels; give a `Likelihood` with "
            "`support` and `sample`",
        )
        require(
            self.detection_limit is None
            or (self.likelihood_record.log_cdf and np.isfinite(self.detection_limit)),
            "a detection limit must be a finite number, under normal noise; change it, "
            "or leave it out",
        )
        require(
            self.has_closed_form or not has_grid,
            "the mixture prior needs normal noise and no detection limit; use another",
        )

    @property
    def likelihood_record(self) -> Likelihood:
        return likelihoods.get(self.likelihood, self.df)

    @property
    def has_closed_form(self) -> bool:
        """Whether a GP's labels would have one. A simulator's need not."""
        is_censored = self.detection_limit is not None
        return likelihoods.has_closed_form(self.likelihood_record, is_censored)

    @property
    def has_grid(self) -> bool:
        """Whether the prior draws from finitely many GPs, which `settings` lists."""
        return self.prior_function in GRIDS

    @property
    def prior_function(self) -> Prior:
        return naming.resolve(self.prior, PRIORS, "prior")

    @property
    def simulator(self) -> simulators.Simulator | None:
        prior = self.prior_function
        return prior if simulators.draws_tasks(prior, self.d) else None

    def has_truth(self, n_min: int, n_max: int) -> bool:
        """Whether tasks of these sizes come with their true PPD."""
        if not (simulator := self.simulator):
            return self.has_closed_form
        is_whole = n_min == n_max == (simulators.fixed_rows(simulator) or n_max)
        return is_whole and simulators.outline(simulator).truth is not None

    def settings(self) -> GP | None:
        """The prior's grid of GPs, stacked on a leading axis, if it has one."""
        grid = GRIDS.get(self.prior_function)
        return grid(self.d) if grid else None

    @property
    def _replaced(self) -> dict[str, Any]:
        given = {k: getattr(self, k) for k in ("lengthscale", "amplitude", "noise")}
        return {name: value for name, value in given.items() if value is not None}

    def draw_gp(self, key: Array) -> GP:
        gp = (rbf if self.simulator else self.prior_function)(key, self.d)
        gp = dataclasses.replace(gp, **self._replaced)
        return GP(
            jnp.broadcast_to(jnp.asarray(gp.lengthscale, float), (self.d,)),
            jnp.asarray(gp.amplitude, float),
            jnp.asarray(gp.noise, float),
            kernels.get(self.kernel or gp.kernel),
        )

    def to_inputs(self, z: Array) -> Array:
        """Rows of standard normals, [n, d], as rows of this law's inputs."""
        if self.inputs == "unit_norm":
            return z / jnp.linalg.norm(z, axis=1, keepdims=True)
        uniform = self.inputs == "uniform"
        return (jax.scipy.special.erf(z / 2**0.5) if uniform else z) / self.d**0.5

    def some_inputs(self, count: int, n: int) -> Any:
        """The features of `count` contexts, [count, n, d]."""
        if self.simulator:
            return simulators.survey(self.simulator, n, count).context.x
        z = np.random.default_rng(0).standard_normal((count, n, self.d))
        return jax.jit(jax.vmap(self.to_inputs))(z)

    def sample(
        self, key: Array, size: int, queries: int, n: Array | None = None
    ) -> Task:
        """Draws one task.

        The labels are y = Lε, so the factor that draws them also gives the PPD.
        Each query's label is drawn from its own PPD, apart from the others'.

        Args:
          key: a JAX random key.
          size: the number of rows, padding included.
          queries: the number of queries.
          n: how many of the rows are real. By default all.
        """
        require(
            not isinstance(self.prior, AbsentPrior),
            f"the model was loaded without its prior, {naming.name_of(self.prior)}; "
            "give a prior, or load it again with that one in allow and importable",
        )
        if self.simulator:
            return simulators.sample(self.simulator, key, size, queries, n)
        gp_key, row_key = jax.random.split(key)
        gp = self.draw_gp(gp_key)
        # One draw, since each costs a second to compile. The context comes last,
        # so padding it changes no real row.
        z = jax.random.normal(row_key, (queries + size, self.d + 1))
        x_query, x = jnp.split(self.to_inputs(z[:, 1:]), [queries])
        mask = None if n is None else jnp.arange(size) < n
        white = Context(x, z[queries:, 0], mask).cleaned()
        if not self.has_closed_form:
            label_key = jax.random.fold_in(key, 2)
            return self._through_f(label_key, gp, white, x_query, z[:queries, 0])
        factor, _ = exact.factorize(gp, white)
        truth = exact.label_at(gp, white, factor, white.y, x_query)
        targets = truth.mean + truth.sd * z[:queries, 0]
        context = Context(white.x, kernels.matmul(factor, white.y), mask)
        return Task(context, x_query, targets, truth, gp)

    def _through_f(
        self, key: Array, gp: GP, white: Context, queries: Array, z: Array
    ) -> Task:
        """Draws f, and then each label from it. There is no true PPD to give."""
        assert self.likelihood_record.sample is not None
        latent = exact.latent(gp, white, queries)
        f = jnp.append(
            kernels.matmul(latent.cross, white.y) + jnp.sqrt(latent.variance) * z,
            kernels.matmul(latent.root, white.y),
        )
        targets, y = jnp.split(
            self.likelihood_record.sample(key, f, gp.noise), [len(queries)]
        )
        extra = {}
        if (limit := self.detection_limit) is not None:
            extra["censored"] = white.masked(jnp.where(y < limit, -1, 0 * y))
            y = jnp.maximum(y, limit)
        context = Context(white.x, white.masked(y), white.mask, extra)
        return Task(context, queries, targets, None, gp)

    def typical_gp(self) -> GP:
        """The median of each hyperparameter: what a construction is built for."""
        return jax.tree.map(lambda leaf: np.median(leaf, 0), _survey(self)[0])

    def has_one_gp(self) -> bool:
        """Whether all tasks have the same hyperparameters."""
        varies = (np.ptp(x, 0).any() for x in jax.tree.leaves(_survey(self)[0]))
        return not (self.simulator or any(varies))

    def least_noise(self) -> float:
        """The smallest share of a label's sd that is noise, over the GPs drawn."""
        gps, variances = _survey(self)
        return float(np.min(gps.noise / np.sqrt(variances.mean(1))))

    def label_range(self) -> dict[str, float]:
        """The bins' upper `limit`; for a simulator also their `low` end."""
        if not (simulator := self.simulator):
            return {"limit": self.label_limit()}
        y = simulators.survey(
            simulator, simulators.fixed_rows(simulator) or 32, 2048
        ).targets
        labels = self.likelihood_record.labels
        require(
            labels.holds(y).all(),
            f"the prior's labels are not {labels.words}; change the likelihood",
        )
        low, limit = np.quantile(y, [0.001, 0.999])
        require(low < limit, "the prior's labels are all the same; let them vary")
        return {"low": low, "limit": limit}

    def label_limit(self) -> float:
        """The 99.9% quantile of f plus normal noise; a real y's bins span ± this."""
        sd = np.sqrt(_survey(self)[1].astype(np.float64))
        return optimize.brentq(
            lambda y: special.ndtr(y / sd).mean() - 0.999, 0, 4 * sd.max()
        )


@sharding.cache_by_precision(maxsize=None)
def _survey(tasks: TaskDistribution) -> tuple[GP, np.ndarray]:
    """Many draws of the hyperparameters, and of the prior variance of y."""

    def draw(seed: Array, z: Array) -> tuple[GP, Array]:
        gp = tasks.draw_gp(jax.random.key(seed))
        return gp, gp.variance(tasks.to_inputs(z))

    z = np.random.default_rng(0).standard_normal((1023, 32, tasks.d))
    with jax.core.eval_context():  # Numbers, even when called under `jit`.
        return jax.device_get(jax.jit(jax.vmap(draw))(np.arange(len(z)), z))
