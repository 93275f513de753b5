"""The ways to solve for one GP's posterior, and what each of them can do.

A method writes weights for a GP, and gives the `condition` that reads rows with them.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import chex
import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl import constructions, kernels, likelihoods
from ppd_icl.certify import residual
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.constructions import mixture, newton_schulz, readout
from ppd_icl.constructions.empirical_bayes import STANDARD
from ppd_icl.constructions.record import Build, Construction
from ppd_icl.errors import InputError, require, warn
from ppd_icl.fit.space import FLOOR
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.models.model import Model
from ppd_icl.solvers import approximate, audited, calibrated, exact, refereed
from ppd_icl.solvers.solver import Condition, Solver
from ppd_icl.support import limits, naming, sharding
from ppd_icl.tables.units import is_constant
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer import checks, posterior
from ppd_icl.transformer.cache import Cache
from ppd_icl.transformer.weights import Transformer

_Tree = TypeVar("_Tree")

# Sites that have not settled by this depth are reported.
_DEEPEST_SWEEP = 412

# A fit in the layers that has not converged in this many rounds is reported.
_MOST_ROUNDS = 64

# Appending more than this share of the rows is slower than factorising again.
_FEW = 0.02


class Job(NamedTuple):
    """What a method is to solve, on the host in float64; and where it is to work.

    Attributes:
      gp: under a mixture, its settings on a leading axis.
      x: the features, with any padding after the first `rows`.
      neighbors: how many rows each query reads, or None for all.
      dtype, mesh: the working precision, and the devices that have it.
      asked: the precision that the user gave, or None.
      is_refitted: a search may fit this small table again for each new row. Spare
        layers then cost less than the programs that they save.
      earlier: this method's solver for the first rows, and their number.
    """

    gp: GP
    likelihood: Likelihood
    accuracy: Accuracy
    x: NDArray
    rows: int
    neighbors: int | None
    dtype: np.dtype
    mesh: Mesh
    asked: np.dtype | None
    is_refitted: bool
    earlier: tuple[Any, int] = None, 0

    def place(self, tree: _Tree) -> _Tree:
        """A pytree's arrays on every device, in the working precision."""
        whole = sharding.whole(self.mesh)
        return jax.device_put(sharding.cast(tree, self.dtype), whole)


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """A way to solve a GP. This base class runs any construction.

    It does so at a given depth, or as deep as each query needs. Each other method is a
    subclass, which says where it differs.

    Attributes:
      depth: kernel-attention layers, or None for as many as reach the tolerance.
      keywords: a `step` and `normalize` for the construction, where they were given.
      stand_in: a method with one depth for all queries, which `posterior_` may run.
      model: the trained model that it runs, if any.
      words: what a message calls the method.
      no_weights: for a method with no weights, its name and a cure, to use in errors.
      approximates: it takes any likelihood, and so has no bound on its errors.
      fits: its layers find the hyperparameters, so no fit runs before them.
      is_exact: it is the closed form, which a certificate compares others with.
      is_audited: all queries share a cache, whose error is measured once.
      takes_formula, takes_several, takes_bars: it works with more than lengthscales in
        the kernel; with several targets; and with error bars.
    """

    construction: Construction
    depth: int | None = None
    keywords: dict[str, float] = dataclasses.field(default_factory=dict)
    stand_in: "Method | None" = None
    model: Model | None = None

    words: ClassVar[str] = "this construction"
    no_weights: ClassVar[tuple[str, str] | None] = None
    approximates: ClassVar[bool] = False
    fits: ClassVar[bool] = False
    is_exact: ClassVar[bool] = False
    is_audited: ClassVar[bool] = False
    takes_formula: ClassVar[bool] = True
    takes_several: ClassVar[bool] = True
    takes_bars: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """The name that `construction_` reports."""
        build = self.construction.build
        return constructions.NAMES.get(build) or naming.name_of(build)

    @property
    def has_joint(self) -> bool:
        """Whether its solver gives the covariance between queries."""
        return self.construction.calibrated

    @property
    def depth_varies(self) -> bool:
        """Whether each query takes its own depth, so no one transformer answers all."""
        return not self.depth

    @property
    def stops(self) -> bool:
        """Whether a query finds its own depth inside the forward pass."""
        return self.depth_varies and self.construction.can_stop

    def merges_repeats(self, likelihood: Likelihood) -> bool:
        """Whether neighbours with the same features can be one row, with no loss."""
        return "step" not in self.keywords  # A given step suits one noise only.

    def room(self, n: int, is_growing: bool) -> tuple[int, float]:
        """The size to pad n rows to, and how many square matrices of it are held.

        A table that grows is padded to a size class, to compile less often.
        """
        return padded_size(n) if is_growing else n, 2

    def on_table(self, gp: GP, rows: Context, y_scale: float) -> Self:
        """The method for a GP on these rows, whose labels were divided by `y_scale`."""
        if self.keywords.get("normalize", True):
            return self
        step = self.keywords["step"] * y_scale**2  # It has the units of 1/y².
        return dataclasses.replace(self, keywords=self.keywords | {"step": step})

    def check_width(self, width: int) -> None:
        """Refuses a table with this many features, if the method cannot read it."""

    def warn_if_depth_is_ignored(self) -> None:
        """Warns of a depth that was given to a method with no layers."""
        if self.depth and self.no_weights:
            name = self.no_weights[0]
            warn(f"{name} has no layers, so depth is ignored; leave one out")

    def warn_if_unsuited(self, gp: GP, rows: Context, neighbors: int | None) -> None:
        """Warns if the method was made for other tables than this one."""

    def own_edges(self) -> NDArray:
        """In standard units, the edges of the bins that its solver gives, if any."""
        raise NotImplementedError

    def gain(self, gp: GP) -> float:
        """What the labels are multiplied by, before the weights read them."""
        return 1.0

    def evidence(self, job: Job, rows: Context) -> tuple[NDArray | None, int]:
        """log p(y) for a mixture's settings, and the depth at which layers found it.

        With None, the closed form's is used.
        """
        return None, 0

    def weights(self, job: Job, depth: int) -> Transformer | None:
        """Builds the weights for the job's GP. A subclass may choose its own depth."""
        gp = sharding.cast(job.gp, job.dtype)  # On a device, each weight is a program.
        return self.construction.build(gp, depth, **self.keywords)

    def condition(self, job: Job, weights: Any) -> Condition:
        """The function from rows to a `Solver`, for what `weights` gave."""
        given = job.gp, job.accuracy
        if not self.construction.calibrated:
            gain = self.gain(job.gp)
            return job.place(Partial(refereed.condition, weights, gain, *given))
        readout.require_calibrated(sharding.cast(job.gp, job.dtype), weights)
        function = calibrated.stopping if self.stops else calibrated.condition
        return job.place(Partial(function, weights, *given))


def _answering_all(condition: Condition, rows: Context) -> Solver:
    """A user's solver. One that dropped a target would have its answers broadcast."""
    solver, count = condition(rows), rows.y.shape[1]
    shape = jax.eval_shape(solver.solve, rows.x[:1]).mean.shape
    require(
        shape == (1, count),
        f"the solver gave moments for {np.prod(shape)} of {count} targets; return them "
        "as [queries, targets], and note that prior_mean=estimated adds one",
    )
    return solver


class OwnSolver(Method):
    """A user's subclass of `Solver`, which stands in the place of a construction."""

    words = "a solver of your own"
    no_weights = words, "use a construction"
    depth_varies, has_joint = False, True

    def weights(self, job: Job, depth: int) -> None:
        return None

    def condition(self, job: Job, weights: None) -> Condition:
        own = Partial(self.construction.build.condition, job.gp, job.accuracy)  # type: ignore[attr-defined]
        return Partial(_answering_all, job.place(own))


class Factorized(Method):
    """The closed form, from a Cholesky factor."""

    name = words = "exact"
    no_weights = "the closed form", "leave exact out"
    is_exact, depth_varies, has_joint = True, False, True

    def weights(self, job: Job, depth: int) -> None:
        return None

    def room(self, n: int, is_growing: bool) -> tuple[int, float]:
        return super().room(n, is_growing)[0], 3

    def condition(self, job: Job, weights: None) -> Condition:
        (old, first), given = job.earlier, job.place((job.gp, job.accuracy))
        if old and job.rows - first <= max(_FEW * job.rows, 8):
            return Partial(exact.extend, *given, old.factor, first, job.rows)
        return Partial(exact.condition, *given)


class Propagation(Method):
    """A construction that approximates the posterior under any likelihood."""

    approximates, depth_varies, has_joint = True, False, True

    def merges_repeats(self, likelihood: Likelihood) -> bool:
        return likelihoods.traits(likelihood).sums_repeats

    def room(self, n: int, is_growing: bool) -> tuple[int, float]:
        # Small tables take longer to compile for than to pad.
        return super().room(n, is_growing or n <= 128)[0], 10

    def weights(self, job: Job, depth: int) -> Transformer:
        # A site that moves by less than this leaves about the tolerance unsettled.
        settled = {"tolerance": job.accuracy.tolerance / 2, "stops": not self.depth}
        build = functools.partial(self.construction.build, likelihood=job.likelihood)
        with sharding.float64_on_host():
            found = jax.device_get(
                build(job.gp, self.depth or _DEEPEST_SWEEP, **settled)
            )
        require(
            found.is_cached and "unsettled" in found.readout,
            "the construction is declared to approximate, and does not; give it cached "
            "weights, and read out `unsettled`",
        )
        return found

    def condition(self, job: Job, weights: Transformer) -> Condition:
        return job.place(Partial(approximate.condition, weights))


class InContext(Method):
    """Weights that find the hyperparameters themselves. The depth counts rounds."""

    words = "empirical_bayes"
    fits, depth_varies, has_joint = True, False, True
    takes_formula = takes_several = takes_bars = False

    def room(self, n: int, is_growing: bool) -> tuple[int, float]:
        return super().room(n, is_growing or n <= 128)[0], 12

    def weights(self, job: Job, depth: int) -> Transformer:
        """The same for every table, except that a constant feature is not read."""
        varies = ~is_constant(job.x[: job.rows])
        gp = dataclasses.replace(STANDARD, kernel=job.gp.kernel)
        if self.model:
            gp = _in_standard_units(self.model, len(varies))
        if not varies.all():
            own = gp.lengthscale * varies.mean() ** 0.5
            gp = dataclasses.replace(gp, lengthscale=np.where(varies, own, 1e30))
        with sharding.float64_on_host():
            if self.model:
                values = {name: vars(gp)[name] for name in self.model.constants["gp"]}
                constants = self.model.constants | {"gp": values}
                found = dataclasses.replace(self.model, constants=constants).weights
            else:
                given = {"tolerance": job.accuracy.tolerance / 2, "growth": 0.5}
                rounds = self.depth or _MOST_ROUNDS
                found = self.construction.build(
                    gp, rounds, stops=not self.depth, **given
                )
            return jax.device_get(found)

    def condition(self, job: Job, weights: Transformer) -> Condition:
        of_f = weights.readout | {"variance": {"variance": 1.0}}
        weights = dataclasses.replace(weights, readout=of_f)
        return job.place(Partial(approximate.condition, weights))


def _in_standard_units(model: Model, width: int) -> GP:
    """The GP that a model was built for, on this many standardised columns."""
    gp, tasks = jax.device_get(model.gp), model.architecture.tasks
    lengthscale = gp.lengthscale / np.std(tasks.some_inputs(64, 64), (0, 1))
    if width != tasks.d:
        lengthscale = np.exp(np.log(lengthscale).mean()) * (width / tasks.d) ** 0.5
    size = np.hypot(gp.amplitude, gp.noise)
    return GP(lengthscale, gp.amplitude / size, gp.noise / size, gp.kernel)


_heads = jax.jit(mixture.heads, static_argnames=("depth", "build"))


@jax.jit
def _steps(gp: GP, context: Context, tolerance: float) -> Array:
    rows, accuracy = error_bars.scaled(gp, context)[0], Accuracy(tolerance, 0.0)
    return residual.solve_dual(gp, rows, accuracy, limits.MAX_DEPTH, Cache()).steps


@jax.jit(static_argnames=("build", "depth"))
def _lanes(build: Build, settings: GP, depth: int) -> Transformer:
    """One lane for each setting. The compiler drops what only the evidence needs."""
    return jax.vmap(lambda gp: build(gp, depth, 1.0))(settings)


class Lanes(Method):
    """A mixture's heads, side by side, which also read out each setting's evidence."""

    def _depth(self, job: Job, rows: Context) -> int:
        """Half as deep again as the hardest setting needs to solve for y."""
        tolerance, most = float(job.accuracy.tolerance[0]), 0
        for h in np.flatnonzero(job.gp.noise == job.gp.noise.min()):
            gp = job.place(jax.tree.map(lambda a, h=h: a[h], job.gp))
            most = max(most, int(_steps(gp, rows, tolerance)))
        return min(padded_size(3 * most // 2 + 8), limits.MAX_DEPTH)

    def evidence(self, job: Job, rows: Context) -> tuple[NDArray, int]:
        rows, n = job.place(rows), len(rows.y)
        depth = self.depth or self._depth(job, rows)
        # As many probes as rows can be a basis, which leaves no noise.
        probes = n**0.5 * np.eye(n) if n <= 64 else None
        inputs = job.place(job.gp), depth, rows.first_target(), rows.x[:1], probes
        return jax.device_get(_heads(*inputs, self.construction.build)[0]), depth

    def weights(self, job: Job, depth: int) -> Transformer:
        return _lanes(self.construction.build, job.place(job.gp), depth)

    def condition(self, job: Job, weights: Transformer) -> Condition:
        given = job.gp.noise**2, job.gp, job.accuracy
        return job.place(Partial(calibrated.as_written, weights, *given))


@jax.jit
def _largest_variance(gp: GP, x: Array) -> Array:
    return gp.latent_variance(x).max()


def _build(
    build: Build, gp: GP, depth: int, rows: float, span: int | None
) -> Transformer:
    return build(gp, depth, rows=rows, span=span)


_built = sharding.quickly_compiled(_build, "build", "depth", "span")


def _require_whitening(weights: Transformer, gp: GP) -> None:
    """Checks the parts of a user's whitening weights that the audit takes on trust."""
    models = weights, _built(newton_schulz, gp, 3, 1.0, None)
    trusted = [(w.answering, w.readout, w.finish, w.scales) for w in models]
    try:
        chex.assert_trees_all_close(*jax.device_get(trusted))
        assert weights.kernel == gp.kernel
        assert not any(b.written & {"one", "label"} for b in weights.reading)
    except (AssertionError, ValueError):
        raise InputError(
            "the construction is declared to whiten, and does not; keep the kernel, "
            "the scales, the labels, the last block and the readout of `newton_schulz`"
        ) from None


class Whitening(Method):
    """A construction that whitens the rows, at the depth that their spectrum needs."""

    depth_varies, has_joint = False, True

    def weights(self, job: Job, depth: int) -> Transformer:
        own, construction = job.gp, self.construction
        assert construction.whitens is not None
        gp, top, noise = job.place(own), own.amplitude**2, own.noise
        if not kernels.traits(own.kernel).is_stationary:
            x = np.resize(job.x[: job.rows], job.x.shape)  # Real rows fill the padding.
            top = float(_largest_variance(gp, job.place(x)))
        # At a given depth the rows are one span: only converged spans can be joined.
        span = None if self.depth or job.neighbors else sharding.span(job.mesh)
        degree = (span or min(job.neighbors or job.rows, job.rows)) * top
        if span and job.is_refitted:
            noise = min(noise, FLOOR * own.amplitude)
        depth = self.depth or construction.whitens(min(1 + degree / noise**2, 1e30))
        found = _built(construction.build, gp, depth, degree / own.amplitude**2, span)
        if construction.build not in constructions.NAMES:
            _require_whitening(found, gp)
        return found


class Cached(Whitening):
    """Whitening weights that read all the rows once. This is the default."""

    is_audited = True

    def room(self, n: int, is_growing: bool) -> tuple[int, float]:
        size = super().room(n, is_growing)[0]
        if self.depth:
            return size, 8
        return padded_size(size, is_fine=True), 1.3 if is_growing else 0.75

    def condition(self, job: Job, weights: Transformer) -> Condition:
        # To add σ² and then take it off would lose the digits of a small variance.
        variance = weights.readout["variance"] | {"one": 0}
        of_f = dataclasses.replace(
            weights, readout=weights.readout | {"variance": variance}
        )
        return functools.partial(_audited, job, of_f)


def _audited(job: Job, weights: Transformer, context: Context) -> audited.Audited:
    require(
        context.y.shape[1] == 1 or "z" not in checks.fed_by_labels(weights),
        "this construction's cache reads the labels, so several targets or an "
        "estimated mean cannot share it; use newton_schulz",
    )
    old, first = job.earlier
    cache = old.posterior.cache if old and weights.span else None
    read = posterior.extend(weights, context, cache, first if cache else 0)
    is_last = job.asked is not None or job.dtype == np.float64
    truth = job.gp, job.x, job.accuracy
    return audited.audited(read, *truth, sharding.precise(job.asked), is_last)


def method_for(construction: Construction, has_neighbors: bool) -> type[Method]:
    """The method that runs a construction, by what that has declared."""
    if hasattr(construction.build, "solve"):
        return OwnSolver
    if construction.mixes:
        return Lanes
    if construction.fits:
        return InContext
    if construction.approximates:
        return Propagation
    if construction.whitens:  # A cache is no use where each query has its own rows.
        return Whitening if has_neighbors else Cached
    return Method
