"""The families whose weights a construction writes down."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.constructions import mixture
from ppd_icl.constructions.record import Construction
from ppd_icl.distributions import Normal, mix
from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.models import parameterizations
from ppd_icl.models.family import Family, HeadOutput
from ppd_icl.models.settings import Settings, Variables
from ppd_icl.support import naming
from ppd_icl.tasks import Context
from ppd_icl.transformer.bin_head import bin_head
from ppd_icl.transformer.finish import Finish, MLPHead
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.trace import trace
from ppd_icl.transformer.weights import Transformer, moments


def _has_free_readout(model: Variables, weights: Transformer) -> bool:
    """Otherwise τ is left as it is: a floor or a scale would undo its calibration."""
    return not (model.architecture.is_fixed or weights.is_readout_frozen)


def _finish(model: Variables, weights: Transformer) -> Finish | None:
    params = model.params.get("head", {})
    if not _has_free_readout(model, weights):
        return Finish(params=params) if params else weights.finish
    if model.architecture.head != "bounded":
        return Finish(0.5 * model.gp.noise**2, 2.0, params)
    # On denser inputs the readout runs low, and a sharp floor would hold τ at σ².
    sharpness = 1.5 if model.architecture.start == "robust" else 10.0
    return Finish(model.gp.noise**2, sharpness, params)


@dataclasses.dataclass(frozen=True, eq=False)
class Written(naming.StandIn):
    """A loaded model's construction, without its code: the weights that it gave."""

    weights: Transformer

    def __call__(self, gp: GP, depth: int) -> Transformer:
        return self.weights


class Explicit(Family):
    """One transformer, and a head on its two moments."""

    construction: Construction
    is_normal = True

    def __init__(self, construction: Construction) -> None:
        self.construction = construction

    def check(self, architecture: Settings) -> None:
        depth, least = architecture.depth, self.construction.least_depth
        require(depth >= least, f"depth is {depth}; use at least {least}")
        require(
            architecture.tasks.has_closed_form or self.construction.approximates,
            "this construction assumes normal noise and no detection limit; use "
            "expectation_propagation or pfn",
        )

    def weights(self, model: Variables) -> Transformer:
        weights = parameterizations.build(self.construction, model)
        return dataclasses.replace(weights, finish=_finish(model, weights))

    def init(self, model: Variables, key: Array) -> dict[str, Any]:
        params = parameterizations.init(self.construction, model, key)
        weights = self.weights(dataclasses.replace(model, params=params))
        if model.architecture.head == "mlp":
            example = Normal(jnp.zeros(1), jnp.ones(1))
            params["head"] = MLPHead().init(key, example)["params"]
        elif model.architecture.head == "formula" and _has_free_readout(model, weights):
            params["head"] = {"log_scale": jnp.zeros(2)}
        return params

    def apply(
        self, model: Variables, context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        normal = moments(forward(self.weights(model), context, queries, remat=remat))
        return HeadOutput(bin_head(normal, model.edges), normal)

    def activations(
        self, model: Variables, context: Context, queries: Array
    ) -> list[Array]:
        weights = self.weights(model)
        names = tuple(name for name in weights.channels if name not in weights.wide)
        history = trace(weights, context, queries, names)
        return list(jnp.dstack([z[:, :, -1] for z in history.values()]))


class Frozen(Explicit):
    """The weights of a `Written`, which `params` no longer move."""

    def __init__(self, written: Written) -> None:
        self.written = written
        self.construction = Construction(written, trainable=False)

    def weights(self, model: Variables) -> Transformer:
        return self.written.weights


class Mixing(Explicit):
    """One head for each setting on the prior's grid."""

    is_normal = False

    def check(self, architecture: Settings) -> None:
        super().check(architecture)
        require(
            architecture.tasks.has_grid,
            "the mixture construction needs settings to mix; use prior=mixture",
        )

    def weights(self, model: Variables) -> Transformer:
        """One lane of one head: all have this structure."""
        return self.construction.build(model.gp, model.architecture.depth, 1.0)

    def apply(
        self, model: Variables, context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        settings, depth = model.architecture.tasks.settings(), model.architecture.depth
        assert settings is not None
        build = self.construction.build
        mixed = mix(*mixture.heads(settings, depth, context, queries, build=build))
        return HeadOutput(bin_head(mixed, model.edges), mixed)


class Approximating(Explicit):
    """The transformer describes f, and the head averages the likelihood over that."""

    is_normal = False

    def weights(self, model: Variables) -> Transformer:
        depth, tasks = model.architecture.depth, model.architecture.tasks
        return self.construction.build(model.gp, depth, tasks.likelihood_record)

    def apply(
        self, model: Variables, context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        f = moments(forward(self.weights(model), context, queries))
        label = model.architecture.tasks.likelihood_record.predictive(f, model.gp.noise)
        return HeadOutput(bins.integrate(label, model.edges), None)
