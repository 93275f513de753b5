"""What answers queries. Everything here is in standard units, and on the devices."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl.constructions.certificate import Target
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.tasks import Context


class Problem(NamedTuple):
    """The rows, and how to answer. Only a mixture has more than one GP."""

    gps: list[GP]
    context: Context
    options: Options
    mesh: Mesh

    def target(self, gp: GP) -> Target:
        added = gp.noise**2 * (not self.options.latent)
        return Target(gp.noise, 0 * added + self.options.tolerance, added)


class Solution(NamedTuple):
    """The moments of f at each query, [q], or [q, settings] from a mixture.

    Attributes:
      error: bounds the mean's error in sd and the variance's relative error.
      depth, layers: kernel-attention layers used, and all layers.
    """

    mean: Any
    variance: Any
    error: Any
    depth: Any
    layers: Any


class Solver(Protocol):
    """Is prepared once, and then answers any number of chunks of queries.

    Attributes:
      matrices: how many of n × n it holds at once.
      weights: of each GP. It answers for those above 0.
    """

    matrices: float = 2
    weights: NDArray = np.ones(1)

    @staticmethod
    def suits(options: Options) -> bool:
        """Whether it can do what the options ask."""

    def prepare(self, problem: Problem) -> None:
        """All the work that needs no query."""

    def answer(self, queries: Array) -> Solution:
        """Queries are [q, d], and none may change another's answer."""
