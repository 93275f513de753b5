"""One optimisation step, with its tasks drawn on the devices that use them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from ppd_icl import sharding
from ppd_icl.gp import priors
from ppd_icl.models import model as models
from ppd_icl.models.model import Model
from ppd_icl.tasks import Task, padded_size
from ppd_icl.training.config import Config
from ppd_icl.training.losses import LOSSES

# Above this many bytes of stored patterns on a device, gradients recompute them.
REMAT_BYTES = 2**26

# With fewer steps, compiling for a second size takes longer than padding to n_max.
SHORT_RUN = 250

_CLIP, _ADAM = optax.clip_by_global_norm(1.0), optax.scale_by_adam()


class TrainState(NamedTuple):
    model: Model
    adam: optax.ScaleByAdamState


def adam_state(params: optax.Params) -> optax.ScaleByAdamState:
    return _ADAM.init(np.zeros(optax.tree.size(params), np.float32))


@functools.lru_cache(maxsize=4)
def learning_rates(config: Config) -> np.ndarray:
    """5% warm-up, then cosine decay to 10%."""
    peak, warmup = config.learning_rate, config.steps // 20
    schedule = optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, config.steps, peak / 10
    )
    return np.asarray(jax.jit(schedule)(np.arange(config.steps)))


def context_sizes(config: Config, step: int) -> tuple[np.ndarray, int]:
    """Each task's n at this step, and the size that they are padded to.

    The tasks of a step share a padded size, which is drawn with the total
    probability of the values of n that it holds, so each n has the config's law.
    """
    rng = np.random.default_rng([config.seed, step])
    choices = np.arange(config.n_min, config.n_max + 1)
    # n_min is padded like the next n, so that it needs no compilation of its own.
    sizes = np.array([padded_size(max(int(n), config.n_min + 1)) for n in choices])
    sizes = np.minimum(sizes, config.n_max)
    if config.steps < SHORT_RUN:
        sizes[:] = config.n_max
    odds = 1 / choices if config.n_law == "log_uniform" else np.ones(len(choices))
    size = rng.choice(sizes, p=odds / odds.sum())
    odds *= sizes == size
    n = rng.choice(choices, config.batch, p=odds / odds.sum())
    return n.astype(np.int32), int(size)


@functools.partial(jax.jit, static_argnames=("tasks", "size", "queries", "mesh"))
def draw_batch(
    tasks: priors.TaskDistribution,
    seed: Array,
    step: Array,
    n: Array,
    size: int,
    queries: int,
    mesh: Mesh,
) -> Task:
    """One task for each entry of n, each drawn on the device that will use it."""
    key = jax.random.fold_in(priors.stream(seed, priors.TRAINING), step)
    keys, n = sharding.split((jax.random.split(key, len(n)), n), mesh)
    batch = jax.vmap(lambda key, n: tasks.sample(key, size, queries, n))(keys, n)
    return sharding.split(batch, mesh)


def batch_loss(model: Model, batch: Task, loss: str, remat: bool = False) -> Array:
    def task_loss(task: Task) -> Array:
        output = models.predict(model, task.context, task.queries, remat)
        return LOSSES[loss](output, task)

    return jnp.mean(jax.vmap(task_loss)(batch))


@functools.partial(jax.jit, static_argnames=("loss", "mesh"))
def loss_and_gradient(
    model: Model, batch: Task, loss: str, mesh: Mesh
) -> tuple[Array, optax.Params]:
    tasks, size = batch.context.y.shape
    stored = 4 * tasks // mesh.size * model.architecture.depth * size**2
    remat = model.architecture.parameterization == "learnable" and stored > REMAT_BYTES

    def objective(params: optax.Params) -> Array:
        return batch_loss(dataclasses.replace(model, params=params), batch, loss, remat)

    result = jax.value_and_grad(objective)(model.params)
    return jax.lax.with_sharding_constraint(result, sharding.whole(mesh))


@jax.jit
def _descend(
    state: TrainState, loss: Array, gradient: optax.Params, rate: Array
) -> tuple[TrainState, Array]:
    # As one vector: hundreds of tiny leaves would be slow to compile.
    gradient, _ = ravel_pytree(gradient)
    params, unravel = ravel_pytree(state.model.params)
    direction, adam = _ADAM.update(
        _CLIP.update(gradient, optax.EmptyState())[0], state.adam
    )
    model = dataclasses.replace(state.model, params=unravel(params - rate * direction))
    return TrainState(model, adam), jnp.stack([loss, optax.tree.norm(gradient)])


def advance(
    state: TrainState, config: Config, step: int, mesh: Mesh
) -> tuple[TrainState, Array]:
    """The state after step number `step`, and that step's loss and gradient norm.

    Drawing, differentiating and descending are compiled apart, since each of them
    is reused where the others change: over depths, seeds and context sizes.
    """
    n, size = context_sizes(config, step)
    tasks = config.architecture.tasks
    batch = draw_batch(tasks, config.seed, step, n, size, config.queries, mesh)
    loss, gradient = loss_and_gradient(state.model, batch, config.loss, mesh)
    return _descend(state, loss, gradient, learning_rates(config)[step])
