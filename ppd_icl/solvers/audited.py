"""Weights that whiten the rows once, so that a query attends only once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh

from ppd_icl.certify import audit, rounding
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.kernels import GP
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.support import sharding
from ppd_icl.tasks import Context
from ppd_icl.transformer.posterior import Posterior


@struct.dataclass(eq=False)
class Audited(Solver):
    """A posterior that reads out f from a cache Z, and the audit of that Z."""

    posterior: Posterior
    gp: GP
    accuracy: Accuracy
    audit: audit.Audit
    floor: Array | float

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        read, state, steps = self.posterior.output(queries)
        w, variance = state.query["w"][0].T, read["variance"].T
        prior = self.gp.latent_variance(queries)[:, None]
        errors = self.audit.errors(w, prior, variance)
        if self.audit.scales is not None:
            rows, z = self.posterior.context, self.posterior.cache.channels["z"]
            error = rounding.relative(errors, variance, self.accuracy.added)
            # Twice this is the most that `floor` may be.
            is_loose = ~(error <= self.accuracy.tolerance / 4)

            def closer() -> Array:
                found = audit.second_look(
                    self.audit, self.gp, rows, z, queries, w, variance
                )
                return jnp.where(
                    is_loose, jnp.fmin(errors.variance, found), errors.variance
                )

            closest = jax.lax.cond(is_loose.any(), closer, lambda: errors.variance)
            errors = errors._replace(variance=closest)
        counts, factors = self.posterior.counts(steps[0]), (w.T, w.T) if joint else None
        return Solution(read["mean"].T, variance, errors, *counts, factors)


@jax.jit
def _worst_at_rows(solver: Audited) -> Array:
    found = solver.solve(rounding.some_rows(solver.posterior.context, 32))
    return rounding.relative(found.errors, found.variance, solver.accuracy.added).max()


def audited(
    read: Posterior, gp: GP, x: Any, accuracy: Accuracy, precise: Mesh, is_last: bool
) -> Audited:
    """Not one program, since the audit is in float64 whatever the posterior is in.

    Args:
      gp, x: the GP and the rows' features, in float64.
      precise: where the audit runs.
      is_last: no higher precision is open, which would be the cheaper cure.
    """
    rows, cache, n = read.context, read.cache, len(x)
    dtype, home = rows.x.dtype, rows.x.sharding
    held = rows.y, rows.mask, cache.channels["z"], cache.pooled["z", "label"]
    is_away = home.device_set != set(precise.devices.flat)

    def measure(scales: Any) -> tuple[audit.Audit, Array, Array]:
        with sharding.working(jnp.float64, precise):
            inputs = *held, scales
            if is_away:
                inputs = jax.device_put(inputs, sharding.whole(precise))
            y, mask, z, u, scales = inputs
            probes = scales * audit.draw_probes(n)
            truth, span = Context(x, y, mask), read.weights.span or n
            run = sharding.quickly_compiled(audit.measure, "span")
            found = run(gp, truth, z, u, probes, accuracy.added, span)
        return jax.device_put(found, home) if is_away else found

    checked, floor, scales = measure(1.0)
    own: tuple[GP, Accuracy] = jax.device_put(
        sharding.cast((gp, accuracy), dtype), home
    )
    solver = Audited(read, *own, checked, floor)
    if not is_last or float(floor) <= accuracy.tolerance / 2:
        return solver
    checked = checked.sharpened(measure(scales)[0], scales)
    solver = dataclasses.replace(solver, audit=checked)
    return dataclasses.replace(solver, floor=2 * _worst_at_rows(solver))
