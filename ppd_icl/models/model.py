"""A model: an architecture with its numbers, and its forward pass."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl import bins
from ppd_icl.constructions import mixture
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.errors import require
from ppd_icl.gp import priors
from ppd_icl.kernels import GP
from ppd_icl.models import parameterizations, starts
from ppd_icl.models.architecture import Architecture
from ppd_icl.models.pfn import PFN
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Transformer


class Prediction(NamedTuple):
    """The bins, and the distribution that they were cut from; a PFN has none."""

    binned: bins.Binned
    continuous: Normal | Mixture | None


@struct.dataclass
class Model:
    """A pytree, so it passes through `jit` and `grad` whole.

    Attributes:
      params: what training moves.
      constants: what it does not: the GP that the model was built for, the start
        of its arguments, the bins' limit and the range of n.
    """

    architecture: Architecture = struct.field(pytree_node=False)
    params: dict[str, Any]
    constants: dict[str, Any]

    @property
    def gp(self) -> GP:
        kernel = self.architecture.tasks.typical_gp().kernel
        return GP(**self.constants["gp"], kernel=kernel)

    @property
    def edges(self) -> Array:
        limit = self.constants["limit"]
        return bins.equal_edges(-limit, limit, self.architecture.bins)

    @property
    def weights(self) -> Transformer:
        """What the evaluators run."""
        name = self.architecture.construction
        require(name != "pfn", "a pfn is a Flax module; its weights are in `params`")
        if name == "mixture":  # One lane of one head: all have this structure.
            return mixture.mixture_head(self.gp, self.architecture.depth, 1.0)
        start = self.constants.get("start", {})
        return parameterizations.build(self.architecture, self.gp, start, self.params)

    def layer_counts(self) -> tuple[int, int]:
        """Kernel-attention layers, and all layers."""
        if self.architecture.construction == "pfn":
            return self.architecture.depth, self.architecture.depth
        return jax.eval_shape(lambda model: model.weights, self).counts_after()


def network(architecture: Architecture) -> PFN:
    return PFN(architecture.depth, architecture.width, architecture.bins)


def _has_free_readout(model: Model, weights: Transformer) -> bool:
    """Otherwise τ is left as it is: a floor or a scale would undo its calibration."""
    return not (model.architecture.is_fixed or parameterizations.is_calibrated(weights))


def _head(model: Model, weights: Transformer) -> nn.Module | None:
    if model.architecture.head == "mlp":
        return head.MLPHead()
    scaled = model.architecture.head == "formula" and _has_free_readout(model, weights)
    return head.FormulaHead() if scaled else None


def init(
    architecture: Architecture, n_range: tuple[int, int] = (64, 128), seed: int = 0
) -> Model:
    """An untrained model. An unnormalised one gets steps that suit the largest n."""
    gp = architecture.tasks.typical_gp()
    constants = {
        "gp": {k: getattr(gp, k) for k in ("lengthscale", "amplitude", "noise")},
        "start": starts.arguments(architecture, gp, n_range[1]),
        "limit": architecture.tasks.label_limit(),
        "n_min": n_range[0],
        "n_max": n_range[1],
    }
    constants = jax.tree.map(lambda value: jnp.asarray(value, float), constants)
    key = priors.stream(seed, priors.INITIALISATION)
    return _with_params(Model(architecture, {}, constants), key)


@jax.jit
def _with_params(model: Model, key: Array) -> Model:
    architecture = model.architecture
    if architecture.is_fixed:
        return model
    if architecture.construction == "pfn":
        x = jnp.zeros((1, architecture.tasks.d))
        params = dict(network(architecture).init(key, Context(x, x[:, 0]), x)["params"])
        return dataclasses.replace(model, params=params)
    params = parameterizations.init(
        architecture, model.gp, model.constants["start"], key
    )
    model = dataclasses.replace(model, params=params)
    if module := _head(model, model.weights):
        variables = module.init(key, Normal(jnp.zeros(1), jnp.ones(1)))
        model = dataclasses.replace(
            model, params=params | {"head": variables["params"]}
        )
    return model


@functools.partial(jax.jit, static_argnames="remat")
def predict(
    model: Model, context: Context, queries: Array, remat: bool = False
) -> Prediction:
    """The model's PPD at each row of `queries`; vmap it over tasks."""
    architecture = model.architecture
    if architecture.construction == "pfn":
        logits, _ = network(architecture).apply(
            {"params": model.params}, context, queries
        )
        outside = jnp.zeros(len(queries))
        return Prediction(
            bins.Binned(model.edges, nn.log_softmax(logits), outside), None
        )
    if architecture.construction == "mixture":
        settings = priors.mixture_settings(architecture.tasks.d)
        mixed = mixture.mixture(settings, architecture.depth, context, queries)
        return Prediction(head.bin_head(mixed, model.edges), mixed)

    weights = model.weights
    normal = head.moments(shared.forward(weights, context, queries, remat=remat))
    if _has_free_readout(model, weights):
        share, sharpness = (1, 10) if architecture.head == "bounded" else (0.5, 2)
        variance = head.smooth_max(
            normal.variance, share * model.gp.noise**2, sharpness
        )
        normal = Normal(normal.mean, variance)
    if module := _head(model, weights):
        normal = cast(Normal, module.apply({"params": model.params["head"]}, normal))
    return Prediction(head.bin_head(normal, model.edges), normal)
