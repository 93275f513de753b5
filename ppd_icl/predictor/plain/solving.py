"""A table's rows, read by the first method and precision that reach the tolerance.

No choice here looks at a query.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.certify import rounding
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.errors import DivergenceError, require
from ppd_icl.gp import error_bars, repeats
from ppd_icl.gp.neighbors import Search
from ppd_icl.kernels import GP
from ppd_icl.predictor import runner
from ppd_icl.predictor.plain import stability
from ppd_icl.predictor.plain.methods import Job, Method
from ppd_icl.predictor.plain.spec import PlainSpec
from ppd_icl.solvers import kriging, mixture, neighbors
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.support import limits, sharding
from ppd_icl.tasks import SEARCH_SIZE, Context
from ppd_icl.transformer.weights import Transformer

# Up to this many rows float64 costs nothing that can be noticed.
SMALL = 256

# Up to this many rows a chunk's memory is small, and so is worth spending: more
# queries wait to refill the slots, and a second chunk runs beside the first, since
# the work between two matmuls is too short to be split over cores.
FEW_ROWS = 2048


def _tolerance(spec: PlainSpec) -> float:
    """The part of the tolerance that is left for the innermost solver."""
    return spec.tolerance * (kriging.SHARE if spec.given.estimates_mean else 1)


def _is_refitted(spec: PlainSpec, n: int) -> bool:
    """Whether a search may fit this table of n rows again for each new row."""
    return n <= SMALL and not (spec.given.noise and spec.given.amplitude)


def _room(spec: PlainSpec, method: Method, n: int, grows: bool) -> tuple[int, float]:
    """The size to pad n rows to, and how many square matrices of it are held."""
    if spec.neighbors:
        return n, 0
    size, matrices = method.room(n, grows)
    if method.is_audited and not method.depth and _is_refitted(spec, n):
        size = max(size, SEARCH_SIZE)
    return size, matrices


@jax.jit(static_argnames=("mesh", "joint"))
def solve_chunk(mesh: Mesh, joint: bool, solver: Solver, *chunk: Array) -> Solution:
    """Solves queries, with any of their neighbours' places, split over the mesh."""

    def solve(solver: Solver, chunk: tuple[Array, ...]) -> Solution:
        return solver.solve(chunk[0], joint, *chunk[1:])

    return sharding.on_each_device(solve, mesh)(solver, chunk)


class TableSolver:
    """A solver that has read a table by one method, in one precision.

    Args:
      gps: several only in a mixture. Any error bars are in their kernel.
      rows: in standard units, with no padding.
      extra: by how much the rows' least noise variance exceeds a new label's.
      earlier: one for the first of these rows, whose work is kept.

    Attributes:
      solver: the composed posterior, at the `depth` that queries start from.
      shares, kept: a mixture's weights, and the settings that queries are answered for.
    """

    solver: Solver

    def __init__(
        self,
        spec: PlainSpec,
        method: Method,
        dtype: np.dtype,
        gps: list[GP],
        rows: Context,
        extra: float,
        earlier: "TableSolver | None",
        is_growing: bool,
    ) -> None:
        self.spec, self.method, self.rows, self.extra = spec, method, rows, extra
        n, given = len(rows.y), spec.given
        size = _room(spec, method, n, is_growing)[0]
        rows = dataclasses.replace(rows, y=rows.y.reshape(n, -1))
        # A full table gets a mask too, if padded ones share its size.
        if size > n or earlier or method.is_audited:
            rows = rows.padded(size)
        gp = jax.tree.map(lambda *a: np.array(a), *gps) if given.grid else gps[0]
        shared = gp.noise**2 - extra
        added = shared * (shared > 0) * (not spec.target.latent)
        self.job = Job(
            gp=gp,
            likelihood=spec.target.likelihood,
            accuracy=Accuracy(_tolerance(spec) + 0 * added, added),
            x=rows.x,
            rows=n,
            neighbors=spec.neighbors,
            dtype=dtype,
            mesh=sharding.local(dtype),
            asked=spec.dtype,
            is_refitted=_is_refitted(spec, n),
        )
        self.depth, self.kept = (
            method.depth or (3 if method.stops else 16),
            np.arange(1),
        )
        self.shares = mixture.Shares(np.zeros(1), np.ones(1), np.zeros(1))
        self._weights: dict[int, Transformer | None] = {}
        with sharding.working(dtype, self.job.mesh):
            self._placed = self.job.place(rows)
            if given.grid:
                self._weigh(rows)
            job = self.job
            if earlier and not given.grid:  # Only this call holds the earlier cache.
                inner = getattr(earlier.solver, "inner", earlier.solver)
                job = job._replace(earlier=(inner, earlier.job.rows))
            self.solver = self._read(job, self.depth)
            self.floor = self._floor()
        if spec.neighbors:
            self._search = Search(self.rows.x / gp.lengthscale, gp.kernel)

    def _weigh(self, rows: Context) -> None:
        """Finds a mixture's weights, and drops the settings that cannot matter."""
        job, n = self.job, len(rows.y)
        evidence, self.depth = self.method.evidence(job, rows)
        limits.check_memory(n, 2 * 8 * n**2)
        with sharding.working(np.float64, sharding.precise(job.asked)):
            self.shares = jax.device_get(mixture.shares(job.gp, rows, evidence))
        if not np.isfinite(self.shares.evidence).all():
            raise DivergenceError(
                "a setting's likelihood is not finite; use larger noises"
            )
        self.kept = np.flatnonzero(self.shares.weights + self.shares.errors)
        if self.method.is_exact:  # It holds a factor for each setting that is kept.
            limits.check_memory(n, (len(self.kept) + 2) * n**2 * job.dtype.itemsize)
        gp, accuracy = jax.tree.map(lambda a: a[self.kept], (job.gp, job.accuracy))
        self.job = job._replace(gp=gp, accuracy=accuracy)

    def weights(self, depth: int) -> Transformer | None:
        """The method's transformer at this depth, if the method has one."""
        if depth not in self._weights:
            self._weights[depth] = self.method.weights(self.job, depth)
        return self._weights[depth]

    def _read(self, job: Job, depth: int) -> Solver:
        """Reads the rows. Each option wraps the `condition` so far, whichever it is."""
        spec, gp, x = self.spec, job.gp, job.x
        read, kernel = self.method.condition(job, self.weights(depth)), gp.kernel
        if error_bars.has_bars(gp):
            read = Partial(error_bars.condition, read, job.place(gp))
            x, kernel = x[:, :-1], kernel.kernel  # type: ignore[attr-defined]
        if spec.given.grid:
            evidence = job.place(self.shares.evidence[self.kept])
            read = Partial(mixture.condition, read, evidence)
        if spec.given.estimates_mean:
            alone = kernel.last_alone(job.x.shape[1])  # type: ignore[attr-defined]
            constant = job.place((gp.amplitude * x[0, -1], alone))
            read = Partial(kriging.condition, read, *constant)
        if spec.neighbors:
            read = Partial(neighbors.condition, read, job.place(gp), spec.neighbors)
        return read(self._placed)

    def _floor(self) -> float:
        """The error that no depth removes. Only this comes back from the device."""
        if not np.isnan(floor := float(self.solver.floor)):
            return floor
        require(
            not self.method.is_exact,
            f"the covariance is singular in {self.job.dtype}; give a larger noise",
        )
        if self.method.fits:
            raise DivergenceError(
                "the layers' fit left the finite numbers; use precision=float64, or "
                "look for a wild cell"
            )
        if self.method.approximates:
            raise DivergenceError(
                "the sites left the finite numbers; use precision=float64, give a "
                "smaller amplitude or a larger noise, or check the likelihood"
            )
        return np.inf

    def near(self, queries: NDArray) -> NDArray:
        """The places of each query's nearest rows, [q, neighbors]."""
        assert self.spec.neighbors
        scaled = queries / self.job.gp.lengthscale
        return self._search(scaled, self.spec.neighbors).astype(np.int32)

    def solve(
        self,
        queries: NDArray,
        advance: runner.Advance = runner.unwatched,
        joint: bool = False,
    ) -> Solution:
        """f at the queries, in float64, with moments [q, targets, kept settings]."""
        job, depth = self.job, self.depth
        with np.errstate(over="ignore"):
            more = (0, 0), (0, int(error_bars.has_bars(job.gp)))
            queries = np.pad(queries, more).astype(job.dtype)
        best = self._run(self.solver, queries, advance, joint)
        # The depth doubles, and each query keeps its own first certified answer.
        deepens = self.method.depth_varies and not self.method.stops
        while deepens and depth < limits.MAX_DEPTH:
            added = np.reshape(job.accuracy.added, (1, 1, -1))
            with np.errstate(all="ignore"):
                error = rounding.relative(best.errors, best.variance, added)
            if not (left := ~(error <= self.spec.tolerance).all((1, 2))).any():
                break
            with sharding.working(job.dtype, job.mesh):
                solver = self._read(job, depth := 2 * depth)
            deeper = self._run(solver, queries[left], runner.unwatched, joint)
            best = jax.tree.map(np.array, best)
            for whole, part in zip(*map(jax.tree.leaves, (best, deeper)), strict=True):
                whole[left] = part
        return best

    def _run(
        self, solver: Solver, queries: NDArray, advance: runner.Advance, joint: bool
    ) -> Solution:
        job, method = self.job, self.method
        is_cached = method.is_audited or method.approximates or method.fits
        found = runner.run(
            functools.partial(solve_chunk, job.mesh, joint, solver),
            (queries,),
            job.neighbors or len(job.x),
            job.mesh,
            lambda x: (x, self.near(x)) if job.neighbors else (x,),
            advance,
            is_light=is_cached or bool(job.neighbors) or job.rows <= FEW_ROWS,
            is_batched=method.is_exact and bool(job.neighbors),
        )
        moments = jax.tree.map(lambda a: np.atleast_3d(a).astype(float), found[:3])
        return Solution(*moments, *found[3:])


@sharding.quickly_compiled
def _degree_and_radius(gp: GP, x: Array) -> tuple[Array, Array]:
    degree = abs(gp.covariance(x, x)).sum(1).max()
    return degree, kernels.radius(gp.kernel, x * gp.scales[None])


def _single_may_do(gp: GP, x: NDArray, method: Method, tolerance: float) -> bool:
    """Whether float32 looks enough, from a sample. To try in vain is to read twice."""
    n, eps = len(x), np.finfo(np.float32).eps
    sample = x[np.arange(SMALL) * n // SMALL]
    degree, radius = map(float, _degree_and_radius(gp, sample))
    growth = degree * n / SMALL / gp.noise**2  # It bounds A's condition number.
    if method.is_audited:
        ratio = (gp.amplitude / gp.noise) ** 2
        growth = growth**0.5 * ratio  # Measured: the audit's bound.
        # What a rounded k does to the mean, if yᵀA⁻¹y is about n. The audit doubles it.
        if 2 * rounding.SAFETY * eps * (1 + radius) * n**0.5 * ratio > 0.75 * tolerance:
            return False
    return eps * growth <= min(tolerance, 0.01) / 10


def _choices(
    spec: PlainSpec, gps: list[GP], x: NDArray
) -> Iterator[tuple[Method, np.dtype]]:
    """The methods and precisions worth trying, from the fastest to the most robust."""
    (n, d), methods = x.shape, spec.methods
    # A linear kernel's A is solved in d + 1 steps that cost n·d each.
    is_linear = spec.given.terms[0][0].is_linear and not spec.given.formula
    for method in methods[::-1] if is_linear and n > max(SMALL, 2 * d) else methods:
        is_deep = (method.depth or limits.MAX_DEPTH) > method.construction.float32_depth
        is_double = spec.dtype is not None or n <= SMALL or spec.neighbors or is_deep
        if not is_double and all(
            _single_may_do(gp, x, method, _tolerance(spec)) for gp in gps
        ):
            yield method, np.dtype(np.float32)
        yield method, np.dtype(np.float64) if spec.dtype is None else spec.dtype


def _with_one_noise(
    spec: PlainSpec, gps: list[GP], rows: Context
) -> tuple[list[GP], Context, float]:
    """The same problem with repeats merged, and with error bars in the kernel.

    Returns the GPs, the rows, and the rows' noise variance less a new label's.
    """
    noise, method = gps[0].noise, spec.method
    if spec.neighbors and method.merges_repeats(spec.target.likelihood):
        site = repeats.sites_of(rows.x)
        sizes = np.bincount(site)
        # A stray repeat crowds out nothing, and is not worth every row's error bar.
        if len(sizes) <= 0.95 * len(site) or sizes.max() > max(spec.neighbors / 4, 1):
            if method.approximates:
                return gps, repeats.summed(rows, site), 0.0
            rows = repeats.merged(rows, site, noise)
            gps = [dataclasses.replace(gps[0], noise=0 * noise)]
    if (bars := rows.extra.get("error_bar")) is None or method.approximates:
        return gps, rows, 0.0
    extra = float(bars.min() ** 2 + (gps[0].noise ** 2 - noise**2))
    gps, x = error_bars.absorb(gps, rows.x, bars)
    return gps, Context(x, rows.y), extra


def read(
    spec: PlainSpec, gps: list[GP], rows: Context, earlier: TableSolver | None = None
) -> TableSolver:
    """The first solver that fits in memory and can reach the tolerance, or the best.

    Args:
      spec: its tolerance is the solver's share.
      gps, rows: in standard units.
      earlier: a solver for the first of these rows, whose work is kept where it can be.
    """
    gps, rows, extra = _with_one_noise(spec, gps, rows)
    n, choices = len(rows.y), list(_choices(spec, gps, rows.x))
    keys, key = [(type(method), dtype) for method, dtype in choices], None
    is_growing = False
    if earlier and not spec.neighbors:
        has_bars = map(error_bars.has_bars, (earlier.job.gp, gps[0]))
        is_growing = earlier.extra == extra and len(set(has_bars)) == 1
        key = (type(earlier.method), earlier.job.dtype) if is_growing else None
    if key in keys:  # Going back to a faster choice would read every row again.
        del choices[: keys.index(key)]
    rooms = (_room(spec, method, n, is_growing) for method, _ in choices)
    sizes = [
        count * size**2 * dtype.itemsize
        for (size, count), (_, dtype) in zip(rooms, choices, strict=True)
    ]
    available, best = limits.check_memory(n, min(sizes)), None
    for (method, dtype), size in zip(choices, sizes, strict=True):
        if size <= available and not (best and best.floor <= _tolerance(spec) / 2):
            same = earlier if (type(method), dtype) == key else None
            found = TableSolver(spec, method, dtype, gps, rows, extra, same, is_growing)
            best = found if best is None or found.floor <= best.floor else best
    assert best
    if "step" in best.method.keywords and not best.method.is_exact:
        x = rows.x[best.near(rows.x[:1])[0]] if spec.neighbors else rows.x
        stability.check_step(best.method, best.job, x)
    return best
