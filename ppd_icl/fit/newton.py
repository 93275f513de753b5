"""The one fit, by damped second-order steps on any objective; and `fit_gp`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from ppd_icl import likelihoods
from ppd_icl.errors import require, require_choice
from ppd_icl.fit import objectives
from ppd_icl.fit.objectives import Box, Local, Objective
from ppd_icl.fit.space import FLOOR, Layout, Range, bind, role_of, space_of
from ppd_icl.kernels import GP, formula, matmul
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.support import sharding
from ppd_icl.tasks import Context

# About the most that one entry of θ moves in a step.
REACH = 2.0

MAX_STEPS = 200

# λ is 1 at the first step, and shrinks by this factor after each good one.
_RELIEF = 0.3

# (lengthscale / √d, noise / amplitude) of the one start that `fit_gp` takes.
START = 1.0, 0.5


class Descent(NamedTuple):
    """The best θ so far, the objective there, and the step to try next.

    Attributes:
      promised: nats that the curvature expects of that step.
      damping: λ, which shortens the steps while the promises fail.
    """

    theta: Any
    local: Local
    memory: Any
    step: Any
    promised: Any
    damping: Any
    steps: Any
    is_done: Any


def begin(objective: Objective, theta: Any) -> Descent:
    """The first step, of length 0, works out the objective."""
    xp = theta.__array_namespace__()
    zero = xp.zeros((), theta.dtype)
    local = Local(zero + xp.inf, 0 * theta, 0 * xp.diag(theta))
    counts = xp.zeros((), xp.int32), xp.zeros((), bool)
    return Descent(
        theta,
        local,
        objective.memory(xp),
        0 * theta,
        zero,
        zero + 1 / _RELIEF,
        *counts,
    )


def _secant(new: Local, step: Array, change: Array) -> Local:
    """With the curvature along the last step that its change of gradient has shown."""
    expected = matmul(new.curvature, step)
    modelled, seen = matmul(step, expected), matmul(step, change)
    # Powell's damping keeps it positive, and still lengthens the next step.
    least = modelled / 5
    share = jnp.where(seen < least, (modelled - least) / (modelled - seen), 1)
    change = share * change + (1 - share) * expected
    update = jnp.outer(change, change) / jnp.maximum(seen, least)
    update -= jnp.outer(expected, expected) / modelled
    is_sound = (modelled > 0) & (abs(step).max() < 1)
    return new._replace(curvature=new.curvature + jnp.where(is_sound, update, 0))


def _step(local: Local, theta: Array, damping: Array, ends: tuple) -> Array:
    """−(F + diag(λ + |g|/r))⁻¹g, where r is `REACH` or the way to a bound ahead."""
    g, (low, high) = local.gradient, ends
    room = jnp.minimum(jnp.where(g > 0, theta - low, high - theta), REACH)
    is_free = room > 1e-6
    added = damping + abs(g) / jnp.where(is_free, room, 1)
    system = local.curvature * jnp.outer(is_free, is_free) + jnp.diag(added)
    factor = jnp.linalg.cholesky(system, symmetrize_input=False)
    step = jnp.nan_to_num(-cho_solve((factor, True), g * is_free))
    step *= jnp.minimum(1, 1.5 * REACH / abs(step).max())
    return jnp.clip(theta + step, low, high) - theta


def descend(
    objective: Objective,
    space: Box,
    descent: Descent,
    tolerance: Any,
    steps: Any,
) -> Descent:
    """Up to this many more steps, or until one promises under `tolerance` nats."""
    ends = [end.astype(descent.theta.dtype) for end in space.ends(jnp)]

    def advance(old: Descent) -> Descent:
        theta = old.theta + old.step
        local, memory = objective(space.at, theta, old.memory)
        gain = old.local.value - local.value
        is_better = (gain > 0) & jnp.isfinite(
            local.curvature.sum() + local.gradient.sum()
        )
        local = _secant(local, old.step, local.gradient - old.local.gradient)
        theta, local, memory = jax.tree.map(
            functools.partial(jnp.where, is_better), (theta, local, memory), old[:3]
        )
        is_kept = is_better & (gain > old.promised / 10)
        # After a failure, λ is at least what halves that step.
        along = old.promised / jnp.maximum(jnp.sum(old.step**2), 1e-12)
        raised = jnp.maximum(4 * old.damping, along)
        lowered = old.damping * jnp.where(gain > old.promised / 2, _RELIEF, 1)
        damping = jnp.where(is_kept, jnp.maximum(lowered, 1e-9), raised)
        step = _step(local, theta, damping, tuple(ends))
        slope = matmul(local.gradient, step)
        promised = -slope - matmul(step, matmul(local.curvature, step)) / 2
        # A value that still runs may be on its way to a bound.
        is_over = (abs(slope) < tolerance) & (abs(step).max() < REACH / 4)
        is_over |= (old.steps >= MAX_STEPS) | ~jnp.isfinite(local.value)
        return Descent(
            theta, local, memory, step, abs(promised), damping, old.steps + 1, is_over
        )

    last = descent.steps + steps
    return jax.lax.while_loop(lambda d: ~d.is_done & (d.steps < last), advance, descent)


def fit(
    objective: Objective,
    space: Box,
    starts: Sequence[Array | np.ndarray | Descent],
    tolerance: float,
    stride: int | None = None,
    steps: int = MAX_STEPS,
    each: Callable[..., Iterable[Descent]] = map,
    is_behind: Callable[[Descent, Descent], bool] = lambda own, better: False,
) -> list[Descent]:
    """The optima that descents reach from these starts. Every fit comes through here.

    Args:
      objective: −log p(y), with any prior, as a pytree that holds the rows.
      space: maps θ to a GP, and has θ's bounds.
      starts: each is a θ, or an earlier descent that is to go on.
      tolerance: a descent ends when a step would gain fewer nats than this.
      stride: steps between returns to Python, where Ctrl-C works and descents are
        compared. The best then comes first. With None, `fit` works under `jit`.
      steps: the most that one descent takes.
      each: `map`, or one that moves the descents side by side.
      is_behind: whether to give a descent up, beside a better one.
    """
    field = [
        start._replace(is_done=np.False_)
        if isinstance(start, Descent)
        else begin(objective, start)
        for start in starts
    ]
    if stride is None:
        return [descend(objective, space, start, tolerance, steps) for start in field]
    program = sharding.quickly_compiled(descend)
    if objective.is_batched:
        program = functools.partial(sharding.alone, program)

    def advance(old: Descent) -> Descent:
        if old.is_done:
            return old
        new = jax.device_get(program(objective, space, old, tolerance, stride))
        return new._replace(is_done=new.is_done or new.steps >= steps)

    while not all(descent.is_done for descent in field):
        moved, field = sorted(each(advance, field), key=lambda d: d.local.value), []
        for descent in moved:
            if not any(is_behind(descent, better) for better in field):
                field.append(descent)
    return field


def objective_of(
    rows: Context, likelihood: Likelihood, log_prior: Callable | None = None
) -> Objective:
    """The joint likelihood of all these rows, which are cleaned."""
    is_closed = likelihoods.has_closed_form(likelihood, "censored" in rows.extra)
    found = (
        objectives.ClosedForm(rows)
        if is_closed
        else objectives.Propagated(likelihood, rows)
    )
    return (
        objectives.Penalised(found, rows.x.shape[1], log_prior) if log_prior else found
    )


def _spread(context: Context, values: Array) -> Array:
    """The root mean square of each column, or 1 where that is 0."""
    mean_square = context.masked(values.T**2).sum(-1) / context.count
    return jnp.where(mean_square > 0, jnp.sqrt(mean_square), 1)


def _vectors(values: Mapping[str, Any], ranges: dict[str, Range], dtype: Any) -> dict:
    values = {name: jnp.asarray(value, dtype) for name, value in values.items()}
    for name, value in values.items():
        require_choice("hyperparameter", name, ranges)
        size = len(ranges[name].unit)
        require(
            value.ndim <= 1 and value.size in (1, size),
            f"{name} has the wrong shape; give one number"
            + f", or {size}" * (size > 1),
        )
    return {
        name: jnp.broadcast_to(value, ranges[name].unit.shape)
        for name, value in values.items()
    }


@jax.jit(static_argnames=("parsed", "likelihood", "log_prior"))
def _fit_gp(
    context: Context,
    start: dict[str, Any],
    fixed: dict[str, Any],
    parsed: formula.Terms,
    likelihood: Likelihood,
    log_prior: Callable | None,
) -> GP:
    is_normal = likelihoods.has_closed_form(likelihood, "censored" in context.extra)
    rows = context.cleaned(several=is_normal)
    (x, y), d, dtype = (rows.x, rows.y), rows.x.shape[1], rows.x.dtype
    extra = {k: rows.masked(jnp.asarray(v, dtype)) for k, v in rows.extra.items()}
    if is_normal and "offset" in extra:
        y = y - jnp.expand_dims(extra["offset"], range(1, y.ndim))
    rows = dataclasses.replace(rows, y=y, extra=extra)
    is_linear = parsed[0][0].is_linear and formula.is_plain(parsed)
    centre = (not is_linear) * x.sum(0, keepdims=True) / rows.count
    names, columns = [f"x{i}" for i in range(d)], [(i,) for i in range(d)]
    layout = Layout(names, columns, range(d), _spread(rows, x - centre))
    spread = _spread(rows, y).mean() if likelihood.additive else 1.0
    terms, ranges = bind(parsed, layout, spread, has_amplitude=True)
    floor = max(FLOOR, 30 * float(jnp.finfo(dtype).eps) ** 0.5)
    ranges["noise"] = Range(jnp.ones(1), (floor, 1e3))
    ranges = jax.tree.map(lambda a: jnp.asarray(a, dtype), ranges)
    start, fixed = (_vectors(values, ranges, dtype) for values in (start, fixed))
    for weight, *factors in terms:  # Of a linear term, only α/ℓ matters.
        if any(f.is_linear and f.scale not in fixed for f in factors):
            name = weight.scale
            fixed.setdefault(name, start.get(name, ranges[name].unit))
    if not likelihood.has_noise:
        fixed.setdefault("noise", jnp.ones(1, dtype))
    for name in (k for k in ranges if role_of(k) == "period" and k not in fixed):
        require(name in start, f"{name} has many optima; give it in start or in fixed")
        ranges[name] = ranges[name]._replace(
            stretch=7 * ranges[name].unit / start[name]
        )
    space = space_of(terms, ranges, fixed)
    theta = space.start(*START, known=start, xp=jnp).astype(dtype)
    if space.free:
        objective = objective_of(rows, likelihood, log_prior)
        tolerance = 1e-3 if is_normal and dtype == jnp.float64 else 5e-3
        [found] = fit(objective, space, [theta], tolerance)
        theta = jnp.where(jnp.isfinite(found.local.value), found.theta, jnp.nan)
    return formula.simplified(space.at(theta)[0], d)


def fit_gp(
    context: Context,
    kernel: Any = "rbf",
    *,
    likelihood: Any = "normal",
    start: GP | Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    log_prior: Callable[[GP], Array] | None = None,
) -> GP:
    """The GP of prior mean 0 under which the labels are most probable.

    It works under `jit` and `vmap`, on the device and in the precision of the rows. It
    descends from one start, to a local optimum. If the likelihood is not a number at
    that start, nor is the result. Reverse mode cannot pass it; stop its gradient.

    Args:
      context: the n observed rows, with d features each. Under normal noise the labels
        may be [n, k], for k targets that share the GP. Its `extra` may have
        `error_bar`, `offset` and `censored`, as for `expectation_propagation`.
      kernel: a name or a function; or sums and products such as `linear+rbf(x0)`, in
        which the features are x0, x1 and so on. Under `jit` it is static.
      likelihood: a name, a `Likelihood`, or a function `log_density(y, f)`.
      start: an earlier result, or values by name: `lengthscale`, `amplitude`, `noise`,
        or a term's, such as `periodic.period`. The rest start from the data's spreads.
      fixed: values by name, which are held. All values are in the data's own units.
      log_prior: a JAX function of a `GP`, which is added to the log likelihood.

    Returns:
      A `GP` with a lengthscale for each feature. That of a sum or a product has the
      lengthscale 1, and its values by name in `gp.kernel.values`.
    """
    if isinstance(start, GP):
        own = {"lengthscale": start.lengthscale, "amplitude": start.amplitude}
        start = getattr(start.kernel, "values", own) | {"noise": start.noise}
    given = dict(start or {}), dict(fixed or {})
    for name, value in (*given[0].items(), *given[1].items()):
        require(
            all(
                isinstance(each, jax.core.Tracer) or np.all(np.greater(each, 0))
                for each in jax.tree.leaves(value)
            ),
            f"{name} is not positive; use a positive number, or leave it to be fitted",
        )
    require(
        not isinstance(kernel, formula.Formula),
        "a fitted kernel cannot be fitted again; give its formula, and its GP as start",
    )
    return _fit_gp(
        context, *given, formula.parse(kernel), likelihoods.get(likelihood), log_prior
    )
