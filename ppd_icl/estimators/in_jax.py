"""A fitted table as pure JAX: its weights, its rows, and its posterior function."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from ppd_icl import likelihoods
from ppd_icl.constructions import newton_schulz
from ppd_icl.constructions.record import Construction
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.errors import InputError
from ppd_icl.estimators.fitted import Fitted
from ppd_icl.estimators.options import Options
from ppd_icl.gp import error_bars
from ppd_icl.predictor import runner
from ppd_icl.solvers.solver import Solver
from ppd_icl.support import sharding
from ppd_icl.tables.schema import Features
from ppd_icl.tables.units import Units
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer, static

# Rows at which a function is compared with the estimator's own answers.
_TRIALS = 32


class Absent(InputError, AttributeError):
    """This model has no such attribute, and `hasattr` says so."""


def precision() -> np.dtype:
    """The precision that JAX is in now."""
    return np.dtype(jnp.result_type(float))


@struct.dataclass(eq=False)
class InUnits:
    """A solver between the table's units. Call it on features, [q, d].

    Attributes:
      added: the noise's variance for each setting, if it is included, [H].
      dtype, inner: the precision of the units, and that of the solver.
    """

    solver: Solver
    units: Units
    added: Any
    width: int = static()
    has_bars: bool = static()
    dtype: np.dtype = static()
    inner: np.dtype = static()

    def __call__(self, x: Any) -> Normal | Mixture:
        runner.check_queries(x, self.width, self.dtype)
        return self._answer(jnp.asarray(x, self.dtype))

    @jax.jit
    def _answer(self, x: Array) -> Normal | Mixture:
        x = jnp.pad(self.units.features(x), ((0, 0), (0, int(self.has_bars))))
        found = self.solver(x.astype(self.inner))
        is_mixed = isinstance(found, Mixture)
        f = jax.tree.map(jnp.atleast_3d, found.parts if is_mixed else found)
        centre, scale = (
            jnp.reshape(a, (1, -1, 1))
            for a in (self.units.y_centre, self.units.y_scales)
        )
        variance = scale**2 * (f.variance + self.added[None, None])
        label = Normal(centre + scale * f.mean, variance)
        if is_mixed:  # It has one target.
            return jax.tree.map(lambda a: a[:, 0], Mixture(found.weights, label))
        target = slice(None) if jnp.ndim(self.units.y_centre) else 0
        return jax.tree.map(lambda a: a[:, target, 0], label)


def _at_one_depth(fitted: Fitted, name: str) -> Fitted:
    """Reverse mode cannot pass a query that stops by itself, so this takes a cache."""
    options = fitted.prepared.plan.options
    if not options.depth_varies:
        return fitted
    if not options.is_auto:
        raise Absent(
            f"there is no {name} at an automatic depth of this construction, since "
            "each query takes its own; give a depth, or use the default construction"
        )
    if "one depth" not in fitted.functions:
        cached = {"construction": Construction.of(newton_schulz), "fallback": None}
        options = dataclasses.replace(fitted.options, **cached)  # type: ignore[arg-type]
        fitted.functions["one depth"] = dataclasses.replace(fitted, options=options)
    return fitted.functions["one depth"]


def _reading(fitted: Fitted, name: str) -> Any:
    if fitted.options.exact:
        raise Absent(f"the closed form has no {name}; leave exact out")
    if fitted.options.has_network:
        raise Absent(f"a network has no {name}; use the checkpoint's `params`")
    if fitted.options.construction.mixes:
        raise Absent(
            f"the mixture has no one {name}, but one for each setting; build them with "
            "`mixture_head`, from `mixture_`"
        )
    with jax.core.eval_context():  # The first use may be inside a user's `jit`.
        return _at_one_depth(fitted, name).prepared.reading


def weights(fitted: Fitted) -> Transformer:
    return jax.device_get(_reading(fitted, "weights_").weights)


def context(fitted: Fitted) -> Context:
    reading = _reading(fitted, "context_")
    rows = fitted.prepared.context
    rows = dataclasses.replace(rows, y=float(reading.gain) * rows.y)
    with jax.core.eval_context(), sharding.float64_on_host():
        return jax.device_get(error_bars.scaled(reading.problem.gp, rows)[0])


def posterior(fitted: Fitted, x: NDArray, features: Features) -> InUnits:
    """In the precision that JAX is in now. x has the rows, in the table's units."""
    dtype = precision()
    if dtype not in fitted.functions:
        with jax.core.eval_context():  # The first use may be inside a user's `jit`.
            source = _at_one_depth(fitted, "posterior_")
            function = _function(source, features.width, dtype)
            if source is not fitted or dtype == np.float32:
                _compare(function, fitted, trials(x, features))
        fitted.functions[dtype] = function
    return fitted.functions[dtype]


def _function(fitted: Fitted, width: int, dtype: np.dtype) -> InUnits:
    reading, options = fitted.prepared.reading, fitted.prepared.plan.options
    is_label = options.likelihood == likelihoods.NORMAL and not options.latent
    added = np.array([fitted.gps[h].noise ** 2 * is_label for h in reading.kept])
    solver, inner = reading.solver, min(dtype, reading.plan.dtype)
    if inner != reading.plan.dtype:
        solver = jax.device_put(sharding.cast(solver, inner))
    units, added = sharding.cast((fitted.units, added), dtype)
    return InUnits(solver, units, added, width, options.has_bars, dtype, inner)


def trials(x: NDArray, features: Features) -> NDArray:
    """Some rows, moved a little, so that no two neighbours are equally near."""
    rows = x[np.arange(_TRIALS) * len(x) // _TRIALS]
    moves = np.random.default_rng(0).uniform(0, 0.01, rows.shape)
    moves[:, list(features.schema.levels)] = 0
    return rows + moves * (x.mean(0) - rows)


def _compare(function: InUnits, fitted: Fitted, x: NDArray) -> None:
    found, own = function(x), fitted.prepared.answer(fitted.units.features(x))
    found = jax.device_get(found.parts if isinstance(found, Mixture) else found)
    own = fitted.in_units(own._replace(variance=own.variance + function.added))
    mean, variance = (a.reshape(found.mean.shape) for a in own[:2])
    require_close(found, Normal(mean, variance), function.dtype, fitted.options)


def require_close(found: Any, own: Any, dtype: np.dtype, options: Options) -> None:
    """Refuses a `posterior_` whose means and variances are not the estimator's own."""
    mean, variance = own.mean, own.variance
    with np.errstate(all="ignore"):
        shift = abs(found.mean - mean) / np.sqrt(variance)
        gaps = np.maximum(shift, abs(found.variance / variance - 1))
    worst = np.nan_to_num(gaps, nan=np.inf)[variance > 0].max(initial=0)
    # Each of the two may use the tolerance.
    if worst > 2 * options.tolerance:
        cure = (
            "use it under `with jax.enable_x64(True)`"
            if dtype == np.float32
            else "give a larger noise or tolerance"
        )
        raise Absent(
            f"in {dtype}, posterior_ is not within the tolerance of this "
            f"model's answers; {cure}"
        )
