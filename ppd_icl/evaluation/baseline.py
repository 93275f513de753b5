"""The baseline of any in-context model: a GP that is fitted to each task alone."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ppd_icl import bins
from ppd_icl.constructions.expectation_propagation import expectation_propagation
from ppd_icl.fit.newton import fit_gp
from ppd_icl.gp import exact
from ppd_icl.gp.priors import TaskDistribution
from ppd_icl.support import sharding
from ppd_icl.tasks import Task
from ppd_icl.transformer.posterior import condition

# The sweeps stop when the sites have settled, and at the latest here.
_DEPTH = 412


@jax.jit(static_argnames=("tasks", "mesh"))
def _answers(tasks: TaskDistribution, mesh: Mesh, edges: Array, batch: Task) -> Any:
    likelihood, kernel = tasks.likelihood_record, tasks.typical_gp().kernel

    def one(edges: Array, task: Task) -> Any:
        rows, centre = task.context.cleaned(), 0
        if tasks.simulator and likelihood.additive:  # Only a GP's mean is known.
            centre = rows.y.sum() / rows.count
        rows = dataclasses.replace(rows, y=rows.y - centre)
        gp = fit_gp(rows, kernel, likelihood=likelihood)
        if tasks.has_closed_form:
            label = exact.posterior(gp, rows, task.queries)
            return dataclasses.replace(label, mean=label.mean + centre)
        weights = expectation_propagation(gp, _DEPTH, likelihood, stops=True)
        f = condition(weights, rows)(task.queries)
        f = dataclasses.replace(f, mean=f.mean + centre)
        label = likelihood.predictive(f, gp.noise)
        return bins.integrate(label, edges).log_probabilities

    return sharding.map_rows(one, edges, batch, mesh)


def answers(tasks: TaskDistribution, edges: Array, batch: Task) -> Any:
    """A `Normal` for each query, or else its bins' log probabilities.

    The GP knows the prior's kernel and likelihood, but none of its hyperparameters.
    """
    mesh, batch = sharding.local(np.float64), dataclasses.replace(batch, truth=None)
    with sharding.working(np.float64, mesh):
        inputs = sharding.cast((edges, batch), np.float64)
        found = jax.device_get(_answers(tasks, mesh, *inputs))
    return sharding.cast(found, edges.dtype)
