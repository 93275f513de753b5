"""Theorem 4.1's ReLU network: its error against its width, beside its bound."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from matplotlib.figure import Figure

from ppd_icl import bins, bounds
from ppd_icl.constructions import newton_schulz
from ppd_icl.constructions.relu_head import with_relu_head
from ppd_icl.evaluation import metrics, scores
from ppd_icl.gp import priors
from ppd_icl.plots.canvas import panels
from ppd_icl.support import sharding
from ppd_icl.tasks import Task
from ppd_icl.transformer.bin_head import bin_head
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import Transformer, moments

TASKS, MEAN_LIMIT = priors.TaskDistribution("rbf", d=2), 4.0


@jax.jit
def _errors(weights: Transformer, edges: Array, batch: Task) -> tuple[Array, Array]:
    """Against the formula, on the same moments: the worst logit, and the mean TV."""

    def one(task: Task) -> tuple[Array, Array]:
        output = forward(weights, task.context, task.queries)
        label, xi = moments(output), bins.midpoints(edges)[None]
        psi_1, psi_2 = (output.readout[name][:, None] for name in ("psi_1", "psi_2"))
        logits = psi_1 * xi + psi_2 * xi**2
        formula = (label.mean[:, None] * xi - xi**2 / 2) / label.variance[:, None]
        binned = bins.Binned(edges, jax.nn.log_softmax(logits))
        return abs(logits - formula), metrics.binned_tv(binned, bin_head(label, edges))

    logit, tv = jax.lax.map(one, batch)
    return jnp.max(logit), jnp.mean(tv)


def against_width(widths: Sequence[int], contexts: int) -> pd.DataFrame:
    """Behind Newton–Schulz of depth 10, on 32 rows, with 256 bins, in float64."""
    rows = []
    with sharding.float64_on_host():
        gp, limit = TASKS.typical_gp(), TASKS.label_limit()
        ranges = MEAN_LIMIT, (gp.noise**2, gp.noise**2 + gp.amplitude**2)
        batch = scores.draw(TASKS, 32, contexts)
        edges = bins.equal_edges(-limit, limit, 256)
        for width in widths:
            weights = with_relu_head(newton_schulz(gp, 10), width, *ranges)
            first, second = bounds.relu_head_errors(width, *ranges)
            found = map(float, _errors(weights, edges, batch))
            rows.append((width, limit * first + limit**2 * second, *found))
    return pd.DataFrame(
        rows, columns=["width", "bound", "worst_logit_error", "mean_tv"]
    )


def draw(table: pd.DataFrame) -> Figure:
    figure, [[ax]] = panels(size=(7.5, 5))
    ax.loglog(
        table.width, table.bound, "k--", label="bound on a logit's error, and on the TV"
    )
    ax.loglog(table.width, table.worst_logit_error, "o-", label="worst logit's error")
    ax.loglog(table.width, table.mean_tv, "s-", label="mean TV to the formula's bins")
    ax.set_xticks(np.array(table.width), map(str, table.width))
    ax.set_xticks([], minor=True)
    ax.set(xlabel="width of each hidden layer", ylabel="error")
    ax.set_title("ψ from a ReLU network with written-down weights")
    ax.legend()
    return figure
