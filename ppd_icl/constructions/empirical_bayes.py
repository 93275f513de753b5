"""Empirical Bayes in the forward pass: each round of attention is one step of the fit.

Every token holds θ = (log ℓ_1 … log ℓ_d, log α, log σ), relative to the given GP's, and
its own features u = x/ℓ. The labels' covariance is A = α²(K + ρI), with ρ = σ²/α² plus
a floor. The objective is −log p(y | θ) under a normal prior on θ. In one round:

1. Newton–Schulz steps find a Z with ZZᵀ = (K + ρI)⁻¹, and attention gives a = ZZᵀy.
2. With K′ the kernel's slope, ∂K/∂θ_k = K′ ⊙ (u_ik − u_jk)². So attention by K′ gives
   each token v = (∂A/∂θ) A⁻¹y, and attention by K′ ⊙ ZZᵀ its share of tr(A⁻¹ ∂A/∂θ).
3. Sums over the rows give the gradient g = ½ (trace − yᵀA⁻¹v), and products with the
   average information F = ½ vᵀA⁻¹v.
4. Three steps of conjugate gradients solve (F + |g| + prior precision) δ = −gradient.
5. θ moves by δ, with momentum, and each token rescales its u.

All that passes between tokens is attention. The token-wise sublayers are formulas.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ppd_icl import kernels
from ppd_icl.constructions.newton_schulz import ROWS, correction, gains_for
from ppd_icl.constructions.record import declare
from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import (
    FeedForward,
    Head,
    Layer,
    State,
    Transformer,
    repeat,
)

# The prior's centre for standardised columns and labels, to be used with growth=0.5.
STANDARD = GP(np.exp(0.5), 1.0, np.exp(-1.0))

# (α/100)² is added to the noise's variance. Beyond ROWS rows this floor grows like n,
# which keeps the condition number within what the Newton–Schulz steps can lift.
FLOOR = 0.01**2

# Newton–Schulz steps in a round, and after the last; and conjugate gradient steps.
WHITEN, POLISH, SOLVE = 11, 12, 3

MOMENTUM = 0.4

# No entry of θ goes further from 0. Constant labels would take α to 0.
LIMIT = 12.0

# Channels with a place for each feature, and those with one for each entry of θ.
_EACH_FEATURE = ["feature", "lengthscale", "u", "au", "auu", "s_u", "s_uu", "g_u"]
_EACH_THETA = ["theta", "centre", "precision", "step", "v", "inverse_v", "term", "sum"]
_EACH_THETA += ["gradient", "damping", "diagonal", "delta", "residual", "direction"]
_MORE = dict.fromkeys(_EACH_FEATURE, 0) | dict.fromkeys(_EACH_THETA, 2)
_WIDE = ("position", "z", "m", "slope", "g", "w")
_NARROW = ["one", "label", "count", "amplitude", "noise", "ratio", "share", "a", "zz"]
_NARROW += ["s_1", "g_1", "caution", "unsettled", "mean", "variance", "noise_variance"]


def _formula(*writes: str) -> Callable[[Callable], Any]:
    """A decorator that turns a formula on named channels into a `FeedForward`'s.

    The decorated function takes `params` and then one token's channels, by their names.
    It returns the values that the channels `writes` are to have.
    """

    def flattened(formula: Callable) -> Any:
        reads = tuple(inspect.signature(formula).parameters)[1:]
        is_vector = np.array([name in _MORE for name in reads])
        more = np.array([_MORE.get(name, 1) for name in reads])

        @functools.wraps(formula)
        def function(params: Any, token: Array) -> Array:
            d = (len(token) - more.sum()) // is_vector.sum()
            parts = jnp.split(token, np.cumsum(more + d * is_vector)[:-1])
            old = dict(zip(reads, parts, strict=True))
            new = zip(writes, formula(params, **old), strict=True)
            return jnp.hstack([value - old.get(name, 0) for name, value in new])

        vars(function).update(reads=reads, writes=writes)
        return function

    return flattened


def _layer(
    heads: list[Head], formula: Any = None, params: Any = (), **residual: Any
) -> Layer:
    """A layer that overwrites the channels it writes, unless `residual` has a row."""
    written = [to for head in heads for to in head.value | head.skip]
    sublayer = None
    if formula:
        written += [to for to in formula.writes if to not in formula.reads]
        sublayer = FeedForward(formula, formula.reads, formula.writes, params)
    return Layer(tuple(heads), {to: {} for to in written} | residual, sublayer)


@_formula("centre", "theta", "precision", "unsettled")
def _prior(params: dict[str, Array], feature: Array) -> tuple:
    """The centre and the precision of θ's prior. θ starts at that centre."""
    d = len(feature)
    roles = np.array([0] * d + [1, 2])
    centre = params["shift"][roles] + params["growth"] * np.log(d) * (roles == 0)
    return centre, centre, params["spread"][roles] ** -2, 1


@_formula("theta", "lengthscale", "amplitude", "noise", "ratio", "share", "u")
def _rescale(gp: dict[str, Array], theta: Array, feature: Array, count: Array) -> tuple:
    """The hyperparameters that θ stands for. `share` is σ²/α², which is most of ρ."""
    theta = jnp.clip(theta, -LIMIT, LIMIT)
    factors = kernels.exp(theta)
    amplitude = gp["amplitude"] * factors[-2]
    share = (gp["noise"] * factors[-1] / amplitude) ** 2
    ratio = share + FLOOR * jnp.maximum(count / ROWS, 1)
    found = gp["lengthscale"] * factors[:-2], amplitude, amplitude * jnp.sqrt(ratio)
    return theta, *found, ratio, share, feature / factors[:-2]


@_formula("au", "auu")
def _weigh(_: Any, a: Array, u: Array) -> tuple:
    """The values that attention by K′ needs, to expand (u_ik − u_jk)²."""
    return a * u, a * u**2


@_formula("v", "term")
def _slopes(
    _: Any, label: Array, a: Array, zz: Array, amplitude: Array, share: Array, u: Array,
    s_1: Array, s_u: Array, s_uu: Array, g_1: Array, g_u: Array,
) -> tuple:  # fmt: skip
    """This token's v/α, and its term of the gradient.

    α and σ need no attention, since ∂A/∂log σ = 2σ²I and ∂A/∂log α = 2(A − σ²I).
    """
    of_lengthscales = u**2 * s_1 - 2 * u * s_u + s_uu
    v = jnp.hstack([of_lengthscales, 2 * (label - share * a), 2 * share * a])
    trace = 2 * jnp.hstack([u**2 * g_1 - u * g_u, 1 - share * zz, share * zz])
    return v / amplitude, (trace - a * v / amplitude**2) / 2


@_formula("gradient", "damping", "term")
def _with_prior(
    _: Any, sum: Array, theta: Array, centre: Array, precision: Array, v: Array,
    inverse_v: Array,
) -> tuple:  # fmt: skip
    """The objective's gradient, and this token's term of F's diagonal.

    Since θ holds logarithms, the true curvature has a term of the order of |g| that F
    lacks. Damping by |g| keeps steps near 1 or less, even where F vanishes.
    """
    gradient = sum + precision * (theta - centre)
    return gradient, precision + abs(sum), v * inverse_v / 2


@_formula("caution", "damping", "diagonal", "delta", "residual", "direction", "term")
def _begin_solve(
    _: Any, sum: Array, gradient: Array, precision: Array, damping: Array, step: Array,
    caution: Array, v: Array, inverse_v: Array,
) -> tuple:  # fmt: skip
    """Conjugate gradients start at δ = 0, preconditioned by the diagonal.

    F is too small for labels that are smoother than the prior's, and θ would then swing
    for ever. So the damping rises, for a few rounds, after a step that overshot.
    """
    curvature = abs(sum) + precision
    overshoot = jnp.maximum(gradient @ step, 0) / (curvature @ step**2 + 1e-9)
    caution = 0.7 * caution + overshoot / 2
    damping += caution * curvature
    diagonal = abs(sum) + damping
    direction = -gradient / diagonal
    term = v * (inverse_v @ direction) / 2
    return caution, damping, diagonal, 0 * v, -gradient, direction, term


@_formula("delta", "residual", "direction", "term", "unsettled")
def _solve(
    tolerance: Array, sum: Array, gradient: Array, damping: Array, diagonal: Array,
    delta: Array, residual: Array, direction: Array, v: Array, inverse_v: Array,
    step: Array, count: Array,
) -> tuple:  # fmt: skip
    """One step of conjugate gradients, once `sum` holds F times the direction.

    A move of θ with δᵀFδ = nt² moves a typical answer by t sd. The fit is settled once
    both δ and the momentum are smaller than that.
    """
    tiny, product = 1e-12, sum + damping * direction
    before = residual @ (residual / diagonal) + tiny
    length = before / (abs(direction @ product) + tiny)
    delta, residual = delta + length * direction, residual - length * product
    turn = residual @ (residual / diagonal) / before
    direction = residual / diagonal + turn * direction
    move = abs(gradient @ delta) + diagonal @ (MOMENTUM * step) ** 2
    unsettled = ~(move <= count * tolerance**2)
    return delta, residual, direction, v * (inverse_v @ direction) / 2, 1.0 * unsettled


def _whitening(steps: int) -> list[Layer]:
    """Layers that leave ZZᵀ ≈ (K + ρI)⁻¹, as in `newton_schulz`.

    They start afresh, so no step of θ can take Z out of their reach.
    """
    place = Head(
        skip={"z": {"position": 1}},
        mass={"one": 1},
        sink={"ratio": 1},
        root=True,
        features="u",
    )
    gram = Head({"m": {"z": 1}}, features="u")
    own_noise = Head(skip={"m": {"z": 1}}, gate={"m": {"ratio": 1}}, keys="self")
    multiply = _layer([gram, own_noise])
    gains = gains_for(jnp.asarray(FLOOR / ROWS), steps)
    return [_layer([place]), *(x for g in gains for x in (multiply, correction(g)))]


def _newton_step(slope: kernels.Kernel, tolerance: Any) -> list[Layer]:
    """Layers that leave δ in `delta`, once Z is at hand."""
    by_slope = functools.partial(Head, features="u", kernel=slope)
    by_inverse = functools.partial(Head, score=("z", "z"))
    total = Head({"sum": {"term": 1}}, score="one")
    first = [
        by_inverse({"a": {"label": 1}}),
        by_inverse({"zz": {"one": 1}}, keys="self"),
        by_slope({"slope": {"position": 1}}),
    ]
    second = [
        by_inverse({"g": {"position": 1}}, gate={"g": {"slope": 1}}),
        by_slope({"s_1": {"a": 1}, "s_u": {"au": 1}, "s_uu": {"auu": 1}}),
    ]
    traces = Head({"g_1": {"one": 1}, "g_u": {"u": 1}}, score=("g", "position"))
    return [
        _layer(first, _weigh),
        _layer(second),
        _layer([traces], _slopes),
        _layer([total, by_inverse({"inverse_v": {"v": 1}})], _with_prior),
        _layer([total], _begin_solve),
        *[_layer([total], _solve, tolerance)] * SOLVE,
    ]


def _query_layers(units: dict[str, Any]) -> list[Layer]:
    """The query copies θ from the rows, and then attends as in `newton_schulz`."""
    copied = {name: {name: 1} for name in ("theta", "count", "unsettled")}
    squares = {"variance": {"amplitude": 1}, "noise_variance": {"noise": 1}}
    attend = [
        Head({"w": {"z": 1}}, gate={"w": {"amplitude": 1}}, features="u"),
        Head(skip=squares, gate=squares, keys="query"),
    ]
    moments = (
        Head({"mean": {"label": 1}}, sink={"amplitude": 1}, score=("w", "z")),
        Head({"variance": {"one": -1}}, score=("w", "w"), keys="query"),
    )
    average = Head(copied, mass={"one": 1}, score="one")
    return [_layer([average], _rescale, units), _layer(attend), Layer(moments)]


def _is_settled(state: State, context: Context) -> Array:
    return context.masked(state.context["unsettled"]).sum(1) < 0.5


def _start(gp: GP, rounds: int, per_layer: bool) -> dict[str, Any]:
    steps = {"step_sizes": np.ones(rounds), "momenta": np.full(rounds, MOMENTUM)}
    return steps | {"shift": np.zeros(3), "spread": np.ones(3)}


@declare(fits=True, start=_start, float32_depth=0)
def empirical_bayes(
    gp: GP,
    rounds: int,
    *,
    shift: Any = (0.0, 0.0, 0.0),
    spread: Any = (1.0, 1.0, 1.0),
    growth: Any = 0.0,
    step_sizes: Any = 1.0,
    momenta: Any = MOMENTUM,
    tolerance: Any = 0.005,
    stops: bool = False,
) -> Transformer:
    """Weights that fit a GP to the rows they read, with a lengthscale for each feature.

    They are for standardised columns, and any number of rows and features. The noise is
    at least α/100, and beyond 1,024 rows √(n/1024) times that. Besides a label's `mean`
    and `variance`, they read out the `amplitude` and the `noise` that they found, and
    `unsettled`, which is 0 if the fit converged. ℓ is in the channel `lengthscale`.

    Args:
      gp: the centre of the prior, where the fit starts. With one lengthscale it serves
        any number of features. Its kernel is `rbf`, `matern32` or `matern52`.
      rounds: steps of the fit. Each takes 32 layers, of which 14 have kernel attention.
      shift: added to the centre's log ℓ, log α and log σ.
      spread: the prior sds of those three.
      growth: the centre's lengthscale is multiplied by d to this power. On standardised
        columns, 0.5 keeps the rows about as many lengthscales apart for any d.
      step_sizes, momenta: one number each, or [rounds].
      tolerance: the fit has converged once a round moves a typical answer by less than
        this many sd.
      stops: leave the rounds as soon as it has converged.
    """
    require(rounds >= 0, f"rounds is {rounds}; use 0 or more, such as 16")
    slope = kernels.traits(gp.kernel).slope
    require(
        slope,
        "empirical_bayes needs the kernel's slope in its lengthscales; use rbf, "
        "matern32 or matern52",
    )
    assert slope
    units = {k: jnp.asarray(getattr(gp, k)) for k in ("amplitude", "noise")}
    units["lengthscale"] = 1 / gp.scales
    prior = {"shift": jnp.asarray(shift), "spread": jnp.asarray(spread)}
    count = Head({"count": {"one": 1}}, score="one")

    step = {"step": momenta, "delta": step_sizes}
    move = _layer([], _rescale, units, step=step, theta={"theta": 1} | step)
    layers = [*_whitening(WHITEN), *_newton_step(slope, tolerance), move]
    fit = repeat(layers, 1 if stops else rounds, frozen=True, on="context")
    if stops:
        fit = dataclasses.replace(fit, steps=rounds, until=Partial(_is_settled))

    rows = {name: {name: 1.0} for name in ("mean", "amplitude", "noise", "unsettled")}
    return Transformer(
        blocks=(
            repeat([_layer([count], _prior, prior | {"growth": growth})], on="context"),
            repeat([_layer([], _rescale, units)], frozen=True, on="context"),
            fit,
            repeat(_whitening(POLISH), frozen=True, on="context"),
            repeat(_query_layers(units), frozen=True, on="query"),
        ),
        readout=rows | {"variance": {"variance": 1.0, "noise_variance": 1.0}},
        scales=gp.scales,
        kernel=gp.kernel,
        channels=(*_NARROW, *_MORE, *_WIDE),
        wide=_WIDE,
        per_feature=tuple(_MORE.items()),
    )
