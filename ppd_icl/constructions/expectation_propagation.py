"""Expectation propagation: any likelihood, as attention and a token-wise sublayer.

Token j holds a site, a pseudo-label t_j with noise of variance s_j, so A = G + diag(s).
It also holds row j of a Z with ZZᵀ ≈ A⁻¹, as in `newton_schulz`. In one sweep:

1. attention gives each token its cavity, the belief about f_j without its own site:

       mean = t_j − Σ_i ⟨z_j, z_i⟩ t_i / ‖z_j‖²      variance = ⟨(GZ)_j, z_j⟩ / ‖z_j‖²

2. a feed-forward sublayer moves the site, by `gp.sites.update`;
3. four Newton–Schulz steps restore Z. The spectrum of ZᵀAZ is still within [¼, 4].

The query then reads the moments of f as in `newton_schulz`, from the pseudo-labels.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from ppd_icl import likelihoods
from ppd_icl.constructions.newton_schulz import correction, gains_for, query_layers
from ppd_icl.constructions.record import declare
from ppd_icl.distributions import Normal
from ppd_icl.errors import require
from ppd_icl.gp import sites
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.record import Likelihood, Observation
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import (
    FeedForward,
    Head,
    Layer,
    State,
    Transformer,
    repeat,
)

# Newton–Schulz steps: before the first sweep, in each, and at least after the last.
START, SWEEP, POLISH = 9, 4, 1

# The first sites keep ZᵀAZ's condition number under this, which START steps can lift.
CONDITION = 2e5

# With the first layer and the query's.
LEAST_DEPTH = START + POLISH + 2

_SITE = (*sites.Site._fields, "unsettled")
_ROW = len(Observation._fields)


@functools.cache
def _sublayers(likelihood: Likelihood) -> tuple[Any, Any]:
    """The two feed-forward functions. Each returns what it adds to the site."""

    def start(params: dict[str, Array], token: Array) -> Array:
        row, (prior, count) = Observation(*token[:_ROW]), token[_ROW:]
        prior = sites.positive(prior, params["amplitude"])
        least = prior * jnp.maximum(count, 1) / (CONDITION - 1)
        return jnp.stack(
            [*sites.start(likelihood, params["noise"], row, prior, least), 1]
        )

    def update(params: dict[str, Array], token: Array) -> Array:
        row = Observation(*token[:_ROW])
        prior, p, u, c = token[_ROW : _ROW + 4]
        old = token[_ROW + 4 :]
        site, size = sites.Site(*old[:-1]), params["amplitude"]
        cavity = Normal(site.t - u / p, sites.positive(c / p, size))
        site = sites.update(
            likelihood, params["noise"], row, sites.positive(prior, size), site, cavity
        )
        return jnp.stack([*site, ~(site.gap <= params["tolerance"])]) - old

    return start, update


def _is_over(state: State, context: Context) -> Array:
    """All sites are settled, or one is no longer a number."""
    unsettled, t = (context.masked(state.context[k]) for k in ("unsettled", "t"))
    return (unsettled.sum(1) < 0.5) | ~jnp.isfinite(t.sum(1))


@declare(
    approximates=True, trainable=False, float32_depth=0, shallowest=LEAST_DEPTH + SWEEP
)
def expectation_propagation(
    gp: GP,
    depth: int,
    likelihood: Any = "normal",
    *,
    tolerance: Any = 0.005,
    stops: bool = False,
) -> Transformer:
    """Weights for any likelihood: (`depth` − 12) // 4 sweeps over the rows.

    The readout has the `mean` and the `variance` of f, not of a label, and the number
    of sites that were `unsettled` in the last sweep. Besides the label, the context may
    bring `offset`, `censored` and `error_bar` in its `extra`, each [n].

    Args:
      gp: the prior of f. Its `noise` is the likelihood's, if that has one.
      depth: kernel-attention layers.
      likelihood: a name, a `Likelihood`, or a function `log_density(y, f)`.
      tolerance: a site is settled once it moves f by less than this many sd.
      stops: leave the sweeps as soon as all sites are settled.
    """
    least = LEAST_DEPTH + SWEEP
    require(depth >= least, f"depth is {depth}; one sweep needs at least {least}")
    sweeps, spare = divmod(depth - LEAST_DEPTH, SWEEP)
    start, update = _sublayers(likelihoods.get(likelihood))
    params = {"noise": gp.noise, "amplitude": gp.amplitude, "tolerance": tolerance}

    gram = Head({"m": {"z": gp.amplitude**2}})
    own_noise = Head(skip={"m": {"z": 1}}, gate={"m": {"s": 1}}, keys="self")
    multiply = Layer((gram, own_noise), {"m": {}})

    survey = (
        Head({"prior": {"one": gp.amplitude**2}}, keys="self"),
        Head({"count": {"one": 1}}, score="one"),
    )
    begin = FeedForward(start, (*Observation._fields, "prior", "count"), _SITE, params)
    place = Head(
        skip={"z": {"position": 1}}, sink={"s": CONDITION}, root=True, keys="self"
    )
    first = [Layer(survey, feed_forward=begin), Layer((place,))]
    lift = gains_for(jnp.asarray(1 / CONDITION), START)

    cavity = (
        Head({"p": {"one": 1}}, score=("z", "z"), keys="self"),
        Head({"u": {"t": 1}}, score=("z", "z")),
        Head({"c": {"one": 1}}, score=("m", "z"), keys="self"),
    )
    move = FeedForward(
        update, (*Observation._fields, "prior", "p", "u", "c", *_SITE), _SITE, params
    )
    warm = gains_for(jnp.asarray(sites.FACTOR**-2), SWEEP)
    # GZ serves the cavity and the first step, whose gain takes the spectrum under 1.
    sweep = [
        Layer((gram,), {"m": {}}),
        Layer(cavity, {"p": {}, "u": {}, "c": {}}, move),
        Layer((own_noise,)),
        correction(warm[0] / sites.FACTOR),
        *(layer for g in warm[1:] for layer in (multiply, correction(g))),
    ]
    settle = repeat(sweep, 1 if stops else sweeps, on="context")
    if stops:
        settle = dataclasses.replace(settle, steps=sweeps, until=Partial(_is_over))

    attend, moments = query_layers(gp, "t")
    tally = Head({"unsettled": {"unsettled": 1}}, score="one")
    last = [attend, Layer((*moments.heads, tally))]
    narrow = "one", *Observation._fields, "prior", "count", "p", "u", "c", *_SITE
    return Transformer(
        blocks=(
            repeat(first, on="context"),
            repeat([multiply, correction(lift)], START, on="context"),
            settle,
            repeat([multiply, correction(1.0)], POLISH + spare, on="context"),
            repeat(last, on="query"),
        ),
        readout={name: {name: 1.0} for name in ("mean", "variance", "unsettled")},
        scales=gp.scales,
        kernel=gp.kernel,
        channels=(*narrow, "mean", "variance", "position", "z", "m", "w"),
        wide=("position", "z", "m", "w"),
    )
