"""Linear probes: which of the known algorithms' quantities does a layer hold?"""

import itertools

import einops
import jax
import numpy as np
import pandas as pd
from jax import Array
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ppd_icl import constructions
from ppd_icl.errors import require
from ppd_icl.evaluation import scores
from ppd_icl.kernels import GP, matmul
from ppd_icl.models import model as models
from ppd_icl.tasks import Task
from ppd_icl.transformer import shared


def iterates(gp: GP, task: Task, steps: int) -> dict[str, Array]:
    """The solvers' estimates of the mean after each step, and the exact moments.

    All estimates resemble each other, so what each step adds is a target too.
    """
    inputs = task.context, task.queries
    richardson = shared.trace(constructions.richardson(gp, steps + 1, 1.0), *inputs)
    gradients = shared.trace(constructions.conjugate_gradient(gp, steps + 2), *inputs)
    a = gradients["a"][1 : 3 * steps + 2 : 3, :, :-1]
    means = {
        "richardson": richardson["mean"][1:, :, -1],
        "cg": matmul(a, task.context.y),
    }
    targets = {"exact mean": task.truth.mean, "exact variance": task.truth.variance}
    for (name, mean), t in itertools.product(means.items(), range(1, steps + 1)):
        targets[f"{name} iterate {t}"] = mean[t]
        if t > 1:
            targets[f"{name} update {t}"] = mean[t] - mean[t - 1]
    return targets


@jax.jit(static_argnames="steps")
def _observe(
    model: models.Model, batch: Task, steps: int
) -> tuple[Array, dict[str, Array]]:
    def observe(task: Task) -> tuple[Array, dict[str, Array]]:
        tokens = model.architecture.family.activations(
            model, task.context, task.queries
        )
        return tokens, iterates(model.gp, task, steps)

    return jax.lax.map(observe, batch)


def probe(
    model: models.Model,
    n: int,
    steps: int = 4,
    contexts: int = 256,
    queries: int = 16,
    seed: int = 0,
) -> pd.DataFrame:
    """The R² of a ridge regression from each layer's query token to each target.

    It is fitted on half of the contexts and scored on the other half. Probe the
    `untrained` model too: random features already predict a good deal.

    Returns:
      The columns `layer`, `target` and `r2`; layer 0 is the embedding.
    """
    require(
        contexts >= 4 and steps >= 1,
        "a probe needs at least 4 contexts and 1 step; use more",
    )
    require(
        model.architecture.tasks.has_closed_form,
        "a probe looks for the closed form's solvers; probe a model of normal noise",
    )
    batch = scores.draw(model.architecture.tasks, n, contexts, queries, seed)
    tokens, targets = jax.device_get(_observe(model, batch, steps))
    require(
        np.isfinite(tokens).all(),
        f"the model diverges at n = {n}; probe a smaller context",
    )
    half = contexts // 2 * queries
    tokens = einops.rearrange(
        tokens.astype(float), "task layer q width -> layer (task q) width"
    )
    y = np.stack([values.ravel() for values in targets.values()], 1).astype(float)
    rows = []
    for layer, z in enumerate(tokens):
        ridge = make_pipeline(
            StandardScaler(), RidgeCV(np.logspace(-6, 3, 10), alpha_per_target=True)
        )
        predicted = ridge.fit(z[:half], y[:half]).predict(z[half:])
        r2 = r2_score(y[half:], predicted, multioutput="raw_values")
        rows += [(layer, *pair) for pair in zip(targets, r2, strict=True)]
    return pd.DataFrame(rows, columns=["layer", "target", "r2"])
