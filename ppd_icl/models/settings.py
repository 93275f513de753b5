"""What a family is told of a model. `Architecture` and `Model` add the family."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ppd_icl import bins
from ppd_icl.constructions.record import Build
from ppd_icl.gp.priors import TaskDistribution
from ppd_icl.kernels import GP


@dataclasses.dataclass(frozen=True)
class Settings:
    """A hashable description of a model; `jit` compiles once for each.

    Attributes:
      tasks: the distribution that the model is built and trained for.
      construction: a construction, or the name of another family, such as `pfn`.
      parameterization: `fixed` trains nothing. `theory` trains the construction's
        arguments, `learnable` each weight that it returns and feature scales for
        each layer, and `dense` every channel-to-channel weight.
      head: how a trained model's moments become ψ. `formula` has two learned
        scales, `bounded` has none and keeps τ ≥ σ², and `mlp` is a network.
      step: a constant step in place of the start's schedule.
      start: the preset that says where the parameters start and how they move.
      sink, normalize_first: see `richardson`.
      width: of the `pfn`'s tokens.
      attention: `full` trains each layer's K and Q as two matrices.
      module: a Flax module to train in place of a construction; see `models.network`.
    """

    tasks: TaskDistribution = TaskDistribution()
    construction: str | Build = "richardson"
    depth: int = 32
    bins: int = 256
    parameterization: str = "learnable"
    normalize: bool = True
    softmax: bool = False
    head: str = "formula"
    step: float | None = None
    start: str = "fast"
    sink: bool = True
    normalize_first: bool = False
    width: int = 64
    attention: str = "diagonal"
    module: nn.Module | None = None

    @property
    def is_fixed(self) -> bool:
        return self.parameterization == "fixed"


@struct.dataclass
class Variables:
    """A model's settings with its numbers; see `Model`."""

    architecture: Settings = struct.field(pytree_node=False)
    params: dict[str, Any]
    constants: dict[str, Any]

    @property
    def gp(self) -> GP:
        """The hyperparameters that it was built for."""
        kernel = self.architecture.tasks.typical_gp().kernel
        return GP(**self.constants["gp"], kernel=kernel)

    @property
    def edges(self) -> Array:
        """The edges of its C bins, [C + 1]. Whole numbers get a bin each, from 0."""
        limit, count = self.constants["limit"], self.architecture.bins
        labels = self.architecture.tasks.likelihood_record.labels
        if labels.top is not None:
            return jnp.arange(min(count, labels.top + 1) + 1) - 0.5
        if "low" in self.constants:
            return bins.equal_edges(self.constants["low"], limit, count)
        if labels.holds(np.array(-1.0)):
            return bins.equal_edges(-limit, limit, count)
        return bins.equal_edges(0, labels.warp(limit), count)
