"""What answers queries. Everything here is in standard units."""

import contextlib
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl import sharding
from ppd_icl.bounds import MomentErrors
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.tasks import Context, padded_size


class Problem(NamedTuple):
    """The rows in float64, and how to answer. Only a mixture has more than one GP.

    Attributes:
      rows: how many are real. Any padding comes after them.
      least_bar: the error bar that the GPs' noise has absorbed; see `gp.error_bars`.
    """

    gps: list[GP]
    context: Context
    rows: int
    options: Options
    dtype: np.dtype
    mesh: Mesh
    least_bar: float = 0.0

    def in_float64(self) -> "Problem":
        """For a check on the answers. Under `precision=float32` the host does it."""
        is_single = self.options.dtype == np.float32
        mesh = sharding.host() if is_single else sharding.local(np.float64)
        return self._replace(dtype=np.dtype(np.float64), mesh=mesh)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return sharding.working(self.dtype, self.mesh)

    def placed(self) -> tuple[list[GP], Context]:
        """The GPs and the rows on every device, in the working precision."""

        def cast(a: Any) -> NDArray:
            a = np.asarray(a)
            return a if a.dtype == bool else a.astype(self.dtype)

        return sharding.replicate(
            jax.tree.map(cast, (self.gps, self.context)), self.mesh
        )

    def single(self) -> tuple[GP, Context]:
        """The one GP, and the rows with their labels scaled for any error bars."""
        [gp], context = self.placed()
        return gp, error_bars.scaled(gp, context)[0]

    def added(self, gp: GP) -> Any:
        """What the sd that errors are measured in has besides f's variance."""
        shared = gp.noise**2 - self.least_bar**2
        return shared * (shared > 0) * (not self.options.latent)


class Solution(NamedTuple):
    """The moments of f at each query, [q], or [q, settings] from a mixture.

    Attributes:
      errors: bounds on their distance from the exact GP's, rounding included.
      depth, layers: kernel-attention layers used, and all layers.
      factors: if asked for, U and V such that the covariance of f is K** − UVᵀ.
      settled: where the posterior is approximated, and has no bounds: that converged.
    """

    mean: Any
    variance: Any
    errors: MomentErrors
    depth: Any
    layers: Any
    factors: tuple[Any, Any] | None = None
    settled: Any = None


class Shares(NamedTuple):
    """The posterior weight of each GP, and a bound on its error."""

    weights: NDArray = np.ones(1)
    errors: NDArray = np.zeros(1)

    @property
    def kept(self) -> NDArray:
        """The GPs that queries are answered for."""
        return np.flatnonzero(self.weights + self.errors)


class Solver(Protocol):
    """Is prepared once, and then answers any number of chunks of queries.

    Attributes:
      floor: about the worst relative error that no depth removes.
      is_light: a query's channels are so few that chunks can be large at any n.
    """

    shares: Shares = Shares()
    floor: float = 0.0
    is_light: bool = False

    @staticmethod
    def suits(options: Options) -> bool:
        """Whether it can do what the options ask."""

    @staticmethod
    def room(rows: int, options: Options, earlier: Any) -> tuple[int, float]:
        """The rows to pad to, and how many square matrices of that size it holds.

        A table that grows is padded to a size class, to compile less often.
        """
        return padded_size(rows) if earlier else rows, 2

    def prepare(self, problem: Problem, earlier: Any) -> None:
        """All the work that needs no query.

        Args:
          earlier: None, or a solver of this kind that has read the first rows.
        """

    def gather(self, queries: NDArray) -> Any:
        """On the host: what `answer` gets of a chunk. Each array has a row for each."""
        return queries

    def answer(self, queries: Any, joint: bool) -> Solution:
        """Queries are [q, d], and none may change another's answer."""
