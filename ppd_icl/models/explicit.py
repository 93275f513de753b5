"""The families whose weights a construction writes down."""

import dataclasses
from typing import TYPE_CHECKING, Any, cast

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.constructions import mixture
from ppd_icl.constructions.record import Construction
from ppd_icl.distributions import Normal, mix
from ppd_icl.errors import require
from ppd_icl.gp import priors
from ppd_icl.models import parameterizations
from ppd_icl.models.family import Family, HeadOutput
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Transformer

if TYPE_CHECKING:
    from ppd_icl.models.architecture import Architecture
    from ppd_icl.models.model import Model


def _has_free_readout(model: "Model", weights: Transformer) -> bool:
    """Otherwise τ is left as it is: a floor or a scale would undo its calibration."""
    return not (model.architecture.is_fixed or weights.is_readout_frozen)


def _head(model: "Model", weights: Transformer) -> nn.Module | None:
    if model.architecture.head == "mlp":
        return head.MLPHead()
    scaled = model.architecture.head == "formula" and _has_free_readout(model, weights)
    return head.FormulaHead() if scaled else None


def label(
    model: "Model",
    weights: Transformer,
    context: Context,
    queries: Array,
    encoded: Any = None,
    remat: bool = False,
) -> Normal:
    """The forward pass and the head, before any bins."""
    normal = head.moments(shared.forward(weights, context, queries, encoded, remat))
    if _has_free_readout(model, weights):
        share, sharpness = (1, 10) if model.architecture.head == "bounded" else (0.5, 2)
        variance = head.smooth_max(
            normal.variance, share * model.gp.noise**2, sharpness
        )
        normal = Normal(normal.mean, variance)
    if module := _head(model, weights):
        normal = cast(Normal, module.apply({"params": model.params["head"]}, normal))
    return normal


class Explicit(Family):
    """One transformer, and a head on its two moments."""

    construction: Construction
    is_normal = True

    def __init__(self, construction: Construction) -> None:
        self.construction = construction

    def check(self, architecture: "Architecture") -> None:
        depth, least = architecture.depth, self.construction.least_depth
        require(depth >= least, f"depth is {depth}; use at least {least}")
        require(
            architecture.tasks.has_closed_form or self.construction.approximates,
            "this construction assumes normal noise and no detection limit; use "
            "expectation_propagation or pfn",
        )

    def weights(self, model: "Model") -> Transformer:
        return parameterizations.build(self.construction, model)

    def init(self, model: "Model", key: Array) -> dict[str, Any]:
        params = parameterizations.init(self.construction, model, key)
        if module := _head(model, dataclasses.replace(model, params=params).weights):
            params["head"] = module.init(key, Normal(jnp.zeros(1), jnp.ones(1)))[
                "params"
            ]
        return params

    def apply(
        self, model: "Model", context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        normal = label(model, model.weights, context, queries, remat=remat)
        return HeadOutput(head.bin_head(normal, model.edges), normal)

    def activations(self, model: "Model", context: Context, queries: Array) -> Array:
        history = shared.trace(model.weights, context, queries)
        return jnp.stack([z[..., -1] for z in history.values() if z.ndim == 3], -1)


class Mixed(Explicit):
    """One head for each setting on the prior's grid."""

    is_normal = False

    def check(self, architecture: "Architecture") -> None:
        super().check(architecture)
        require(
            architecture.tasks.prior_function in priors.GRIDS,
            "the mixture construction needs settings to mix; use prior=mixture",
        )

    def weights(self, model: "Model") -> Transformer:
        """One lane of one head: all have this structure."""
        return self.construction.build(model.gp, model.architecture.depth, 1.0)

    def apply(
        self, model: "Model", context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        settings, depth = model.architecture.tasks.settings(), model.architecture.depth
        assert settings is not None
        build = self.construction.build
        mixed = mix(*mixture.heads(settings, depth, context, queries, build=build))
        return HeadOutput(head.bin_head(mixed, model.edges), mixed)


class Approximate(Explicit):
    """The transformer describes f, and the head averages the likelihood over that."""

    is_normal = False

    def weights(self, model: "Model") -> Transformer:
        depth, tasks = model.architecture.depth, model.architecture.tasks
        return self.construction.build(model.gp, depth, tasks.likelihood_record)

    def apply(
        self, model: "Model", context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        f = head.moments(shared.forward(model.weights, context, queries))
        label = model.architecture.tasks.likelihood_record.predictive(f, model.gp.noise)
        return HeadOutput(bins.integrate(label, model.edges), None)
