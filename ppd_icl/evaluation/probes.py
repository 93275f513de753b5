"""Linear probes: which of the known algorithms' quantities does a layer hold?"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import einops
import jax
import jax.numpy as jnp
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
from ppd_icl.kernels import GP
from ppd_icl.models import model as models
from ppd_icl.support import naming, sharding
from ppd_icl.tasks import Task
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import Transformer

DEFAULT_TARGETS: dict[str, Any] = {
    "richardson": functools.partial(constructions.richardson, step=1.0),
    "cg": constructions.conjugate_gradient,
}


def _cut_short(
    build: Callable[[int], Transformer], least: int, steps: int
) -> list[Transformer]:
    """The same weights after 1 to `steps` turns of the block that grows with depth."""

    def turns(depth: int) -> np.ndarray:
        return np.array([b.steps for b in jax.eval_shape(lambda: build(depth)).blocks])

    shallow, deep = turns(least), turns(least + 16)
    require(
        len(shallow) == len(deep) and (deep > shallow).any(),
        "a target's iterates are the turns of one `repeat` that grows with its depth; "
        "write the construction with one",
    )
    index = int(np.argmax(deep - shallow))
    weights = build(next(L for L in itertools.count(least) if turns(L)[index] >= steps))

    def after(t: int) -> Transformer:
        blocks = list(weights.blocks)
        layers = jax.tree.map(lambda a: a[:t], blocks[index].layers)
        blocks[index] = dataclasses.replace(blocks[index], layers=layers, steps=t)
        return dataclasses.replace(weights, blocks=tuple(blocks))

    return [after(t) for t in range(1, steps + 1)]


def iterates(
    model: models.Model, task: Task, steps: int, name: str, target: Any
) -> dict[str, Array]:
    """A construction's estimate of the mean after each step, for the model's GP.

    All estimates resemble each other, so what each step adds is a target too.
    """
    construction = constructions.get(target)
    require(
        not construction.mixes, "a mixture has no one iterate; probe for its solver"
    )
    likelihood = model.architecture.tasks.likelihood_record
    options = {"likelihood": likelihood} if construction.approximates else {}
    build = functools.partial(construction.build, model.gp, **options)
    means = [
        forward(weights, task.context, task.queries).readout["mean"]
        for weights in _cut_short(build, construction.least_depth, steps)
    ]
    found = {f"{name} iterate {t}": mean for t, mean in enumerate(means, 1)}
    pairs = enumerate(itertools.pairwise(means), 2)
    return found | {f"{name} update {t}": new - old for t, (old, new) in pairs}


def hyperparameters(gp: GP) -> dict[str, Array]:
    """A GP's 1/ℓ and log σ, as a probe's targets. An irrelevant feature's 1/ℓ is 0."""
    scales = enumerate(jnp.moveaxis(gp.scales, -1, 0))
    found = {f"1/lengthscale {k}": scale for k, scale in scales}
    return found | {"log noise": jnp.log(gp.noise)}


@jax.jit(static_argnames=("steps", "targets"))
def _observe(
    model: models.Model, batch: Task, steps: int, targets: tuple[tuple[str, Any], ...]
) -> tuple[list[Array], dict[str, Array]]:
    def observe(
        model: models.Model, task: Task
    ) -> tuple[list[Array], dict[str, Array]]:
        found = {"label": task.targets}
        if task.truth is not None:
            found = {
                "exact mean": task.truth.mean,
                "exact variance": task.truth.variance,
            }
        if task.gp and not model.architecture.tasks.has_one_gp():
            drawn = hyperparameters(task.gp).items()
            found |= {k: jnp.full_like(task.targets, value) for k, value in drawn}
        for name, target in targets:
            found |= iterates(model, task, steps, name, target)
        family = model.architecture.family
        return family.activations(model, task.context, task.queries), found

    return sharding.map_rows(observe, model, batch, sharding.local())


def _by_name(targets: Any) -> dict[str, Any]:
    if targets is None or isinstance(targets, Mapping):
        return DEFAULT_TARGETS if targets is None else dict(targets)
    listed = targets if isinstance(targets, list | tuple) else [targets]
    named = {naming.name_of(each).rpartition(":")[2]: each for each in listed}
    require(len(named) == len(listed), "two targets have one name; give a dictionary")
    return named


def probe(
    model: models.Model,
    n: int,
    steps: int = 4,
    contexts: int = 256,
    queries: int = 16,
    seed: int = 0,
    targets: Any = None,
) -> pd.DataFrame:
    """The R² of a ridge regression from each layer's query token to each target.

    It is fitted on half of the contexts and scored on the other half. Probe the
    `untrained` model too: random features already predict a good deal.

    Args:
      model: from `train`, `untrained` or `load_model`.
      n: the context size.
      steps: how many of each construction's iterates to look for.
      contexts, queries: tasks to draw, and queries in each.
      seed: of the tasks.
      targets: a construction, by name or as a function; a list of them; or a dictionary
        that labels them. By default Richardson's and conjugate gradient's. The exact
        moments are always targets too, or the label where there are none. So are a
        task's own 1/ℓ and log σ, if the prior draws them.

    Returns:
      The columns `layer`, `target` and `r2`; layer 0 is the embedding.
    """
    require(
        contexts >= 4 and steps >= 1,
        "a probe needs at least 4 contexts and 1 step; use more",
    )
    architecture = model.architecture
    batch = scores.draw(
        architecture.tasks, n, contexts, queries, seed, pad=architecture.module is None
    )
    layers, found = jax.device_get(
        _observe(model, batch, steps, tuple(_by_name(targets).items()))
    )
    require(
        all(np.isfinite(z).all() for z in layers),
        f"the model diverges at n = {n}; probe a smaller context",
    )
    tokens = [
        einops.rearrange(z.astype(float), "task q width -> (task q) width")
        for z in layers
    ]
    y = np.stack([values.ravel() for values in found.values()], 1).astype(float)
    require(np.isfinite(y).all(), f"a target diverges at n = {n}; use fewer steps")
    half = contexts // 2 * batch.targets.shape[1]
    rows = []
    for layer, z in enumerate(tokens):
        ridge = make_pipeline(
            StandardScaler(), RidgeCV(np.logspace(-6, 3, 10), alpha_per_target=True)
        )
        predicted = ridge.fit(z[:half], y[:half]).predict(z[half:])
        r2 = r2_score(y[half:], predicted, multioutput="raw_values")
        rows += [(layer, *pair) for pair in zip(found, r2, strict=True)]
    return pd.DataFrame(rows, columns=["layer", "target", "r2"])
