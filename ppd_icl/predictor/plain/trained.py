"""Trained models as methods: a checkpoint's weights on a table that it never saw."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl import constructions
from ppd_icl.constructions.record import Construction
from ppd_icl.errors import require, warn
from ppd_icl.gp.neighbors import Search
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.likelihoods.supports import SUPPORTS
from ppd_icl.models.model import Model
from ppd_icl.predictor.plain.methods import InContext, Job, Method
from ppd_icl.solvers import network, refereed
from ppd_icl.solvers.solver import Condition
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer


@jax.jit
def _rescaled(model: Model, gp: GP) -> Transformer:
    return refereed.rescaled(model.weights, model.gp, gp)


def _warn_outside_training(model: Model, gp: GP, x: NDArray, count: int | None) -> None:
    """Warns of rows, noise or spread unlike the training's. ℓ and α are rescaled."""
    n_min, n_max = (int(model.constants[name]) for name in ("n_min", "n_max"))
    if count:  # The model sees one neighbourhood at a time.
        scaled = x / gp.lengthscale
        x = x[Search(scaled)(scaled[:1], count)[0]]
    ours, theirs = gp.noise / gp.amplitude, model.gp.noise / model.gp.amplitude
    z = np.random.default_rng(0).standard_normal((1024, x.shape[1]))
    trained_x = np.asarray(model.architecture.tasks.to_inputs(z))  # type: ignore[arg-type]
    spread = np.linalg.norm(x.std(0) / gp.lengthscale)
    trained = np.linalg.norm(trained_x.std(0) / model.gp.lengthscale)
    ratio, stretch = ours / theirs, spread / trained
    reasons = {
        f"{len(x)} rows against {n_min} to {n_max}": n_min <= len(x) <= n_max,
        f"noise/amplitude {ours:.3g} against {theirs:.3g}": 0.8 < ratio < 1.25,
        f"a spread of {spread:.3g} lengthscales against {trained:.3g}": 0.67
        < stretch
        < 1.5,
    }
    architecture = model.architecture
    if not (architecture.family.construction or architecture.tasks.has_one_gp()):
        reasons = dict([next(iter(reasons.items()))])  # Its prior has no one GP.
    if found := [reason for reason, is_fine in reasons.items() if not is_fine]:
        warn(
            "the data are outside what the checkpoint was trained for "
            f"({'; '.join(found)}); train one for them, or leave the checkpoint out"
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Trained(Method):
    """A construction's trained weights, rescaled to the table's GP."""

    model: Model

    words = "a checkpoint"
    takes_formula = depth_varies = has_joint = False

    @property
    def name(self) -> str:
        return Method(
            self.model.architecture.family.construction or self.construction
        ).name

    def merges_repeats(self, likelihood: Likelihood) -> bool:
        return False  # The weights suit one noise only.

    def check_width(self, width: int) -> None:
        require(
            (d := self.model.architecture.tasks.d) == width,
            f"the checkpoint takes {d} features and the data have {width}; train one "
            f"with d={width}",
        )

    def warn_if_unsuited(self, gp: GP, rows: Context, neighbors: int | None) -> None:
        _warn_outside_training(self.model, gp, rows.x, neighbors)

    def gain(self, gp: GP) -> float:
        return float(self.model.constants["gp"]["amplitude"]) / gp.amplitude

    def weights(self, job: Job, depth: int) -> Transformer | None:
        return _rescaled(self.model, job.place(job.gp))

    def condition(self, job: Job, weights: Transformer) -> Condition:
        given = self.gain(job.gp), job.gp, job.accuracy
        return job.place(Partial(refereed.condition, weights, *given))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrainedNetwork(Trained):
    """A `pfn` or a Flax module, which reads the table in the units of its prior.

    Attributes:
      scaling: from standard units to those.
    """

    scaling: network.Scaling | None = None

    name, words = "network", "a network"
    no_weights = words, "use the checkpoint's `params`"
    takes_several = takes_bars = False

    def room(self, n: int, is_growing: bool) -> tuple[int, float]:
        return n, 8  # One that trained on a single size need not heed a mask.

    def on_table(self, gp: GP, rows: Context, y_scale: float) -> Self:
        return dataclasses.replace(self, scaling=network.scaling(self.model, gp, rows))

    def own_edges(self) -> NDArray:
        assert self.scaling
        edges = np.asarray(self.model.edges, float)
        return (edges - self.scaling.level) / self.scaling.gain

    def weights(self, job: Job, depth: int) -> None:
        return None

    def condition(self, job: Job, weights: Transformer | None) -> Condition:
        given = self.model, self.scaling, job.gp, job.accuracy
        return job.place(Partial(network.condition, *given))


def method_of(model: Model, latent: bool) -> Method:
    """The method that runs a trained model, if that can take a table at all."""
    family, tasks = model.architecture.family, model.architecture.tasks
    require(
        not family.construction
        or (family.is_normal and not model.architecture.softmax),
        "this checkpoint works on its own prior only; use `evaluate`, or train "
        "richardson or momentum with kernel attention, a pfn or a module",
    )
    require(
        (labels := tasks.likelihood_record.labels) == SUPPORTS["real"],
        f"this checkpoint's labels are {labels.words}, which cannot be rescaled; "
        "use `evaluate`, or train one on real labels",
    )
    require(
        family.construction or not latent,
        "a network describes only labels, with their noise; leave latent out",
    )
    if family.construction and family.construction.fits:
        return InContext(family.construction, model=model)
    kind = Trained if family.construction else TrainedNetwork
    return kind(Construction.of(constructions.conjugate_gradient), model=model)
