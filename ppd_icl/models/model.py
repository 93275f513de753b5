"""A model: an architecture with its numbers, and its forward pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.gp import priors
from ppd_icl.models import starts
from ppd_icl.models.architecture import Architecture
from ppd_icl.models.family import HeadOutput
from ppd_icl.models.settings import Variables
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer


@struct.dataclass
class Model(Variables):
    """An architecture with its numbers. It passes through `jit` and `grad` whole.

    Attributes:
      architecture: its prior, construction, depth and other settings.
      params: what training moves.
      constants: what it does not: the GP that the model was built for, the start of its
        arguments, the bins' range and the range of n.
    """

    architecture: Architecture = struct.field(pytree_node=False)

    @property
    def weights(self) -> Transformer:
        """All of the model up to its bins. `forward` on these gives its moments."""
        return self.architecture.family.weights(self)

    def layer_counts(self) -> tuple[Any, Any]:
        """Kernel-attention layers, and all layers. None for a module of your own."""
        if self.architecture.module is not None:
            return None, None
        if self.architecture.family.construction is None:
            return self.architecture.depth, self.architecture.depth
        return jax.eval_shape(lambda model: model.weights, self).counts_after()


def init(
    architecture: Architecture, n_range: tuple[int, int] = (64, 128), seed: int = 0
) -> Model:
    """An untrained model. An unnormalised one gets steps that suit the largest n."""
    gp = architecture.tasks.typical_gp()
    constants = {
        "gp": {k: getattr(gp, k) for k in ("lengthscale", "amplitude", "noise")},
        "start": starts.arguments(architecture, gp, n_range[1]),
        **architecture.tasks.label_range(),
        "n_min": n_range[0],
        "n_max": n_range[1],
    }
    constants = jax.tree.map(lambda value: jnp.asarray(value, float), constants)
    key = priors.stream(seed, priors.INITIALISATION)
    return _with_params(Model(architecture, {}, constants), key)


@jax.jit
def _with_params(model: Model, key: Array) -> Model:
    if model.architecture.is_fixed:
        return model
    return dataclasses.replace(model, params=model.architecture.family.init(model, key))


@functools.partial(jax.jit, static_argnames="remat")
def predict(
    model: Model, context: Context, queries: Array, remat: bool = False
) -> HeadOutput:
    """The model's PPD for one task. Use `vmap` for several.

    Args:
      model: from `train`, `untrained` or `load_model`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].
      remat: gradients recompute each layer, which saves memory.

    Returns:
      `binned`, with [q, C] probabilities, and the `continuous` distribution that they
      were cut from, or None.
    """
    return model.architecture.family.apply(model, context, queries, remat)
