"""One optimisation step, with its tasks drawn on the devices that use them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from ppd_icl.errors import one_line_for
from ppd_icl.gp import priors
from ppd_icl.models import model as models
from ppd_icl.models.model import Model
from ppd_icl.support import naming, sharding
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
    optimizer: optax.OptState


def _flat_adam(
    gradient: Any, state: Any, params: Any = None, *, rate: Any, **unused: Any
) -> tuple[Any, Any]:
    """As one vector: hundreds of tiny leaves would be slow to compile."""
    gradient, unravel = ravel_pytree(gradient)
    clipped, _ = _CLIP.update(gradient, optax.EmptyState())
    direction, state = _ADAM.update(clipped, state)
    return unravel(-rate * direction), state


_DEFAULT = optax.GradientTransformationExtraArgs(
    lambda params: _ADAM.init(np.zeros(optax.tree.size(params), np.float32)),
    _flat_adam,  # type: ignore[arg-type]
)


def start(config: Config, model: Model) -> TrainState:
    return TrainState(model, (config.optimizer or _DEFAULT).init(model.params))


@sharding.cache_by_precision(maxsize=4)
def learning_rates(config: Config) -> np.ndarray:
    """5% warm-up, then cosine decay to 10%, or to 0 for a shallow `robust` model."""
    peak, warmup = config.learning_rate, config.steps // 20
    # Its peak is high, and a tenth of that leaves the last batches' noise in the model.
    settles = config.architecture.start == "robust" and config.architecture.depth <= 8
    schedule = optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, config.steps, 0.0 if settles else peak / 10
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


@functools.partial(
    jax.jit, static_argnames=("tasks", "size", "queries", "mesh", "is_whole")
)
def draw_batch(
    tasks: priors.TaskDistribution,
    seed: Array,
    step: Array,
    n: Array,
    size: int,
    queries: int,
    mesh: Mesh,
    is_whole: bool = False,
) -> Task:
    """One task for each entry of n, each drawn on the device that will use it.

    Devices that are left over repeat the first tasks, so any number of them gives
    the same run.
    """
    key = jax.random.fold_in(priors.stream(seed, priors.TRAINING), step)
    keys, n = sharding.repeated((jax.random.split(key, len(n)), n), mesh)

    def draw(key: Array, n: Array) -> Task:
        return tasks.sample(key, size, queries, None if is_whole else n)

    return sharding.split(jax.vmap(draw)(*sharding.split((keys, n), mesh)), mesh)


def task_loss(model: Model, task: Task, loss: Any, remat: bool = False) -> Array:
    output = models.predict(model, task.context, task.queries, remat)
    with one_line_for("the loss", "write it in JAX, as (output, task) -> [q]"):
        return jnp.mean(naming.resolve(loss, LOSSES, "loss")(output, task))


def batch_loss(
    model: Model, batch: Task, loss: Any, remat: bool = False, count: int | None = None
) -> Array:
    """The mean over the first `count` tasks, or over all."""
    losses = jax.vmap(lambda task: task_loss(model, task, loss, remat))(batch)
    return jnp.mean(losses[:count])


@functools.partial(jax.jit, static_argnames=("loss", "mesh", "count"))
def loss_and_gradient(
    model: Model, batch: Task, loss: Any, mesh: Mesh, count: int
) -> tuple[Array, optax.Params]:
    tasks, size = batch.context.y.shape
    stored = 4 * tasks // mesh.size * model.architecture.depth * size**2
    remat = model.architecture.parameterization == "learnable" and stored > REMAT_BYTES

    def objective(params: optax.Params) -> Array:
        moved = dataclasses.replace(model, params=params)
        return batch_loss(moved, batch, loss, remat, count)

    result = jax.value_and_grad(objective)(model.params)
    return jax.lax.with_sharding_constraint(result, sharding.whole(mesh))


@functools.partial(jax.jit, static_argnames="optimizer")
def descend(
    optimizer: Any, state: TrainState, loss: Array, gradient: optax.Params, rate: Any
) -> tuple[TrainState, Array]:
    update = optax.with_extra_args_support(optimizer or _DEFAULT).update
    with one_line_for(
        "the optimizer", "use one that needs only gradients and the loss"
    ):
        updates, inner = update(
            gradient, state.optimizer, state.model.params, value=loss, rate=rate
        )
    params = optax.apply_updates(state.model.params, updates)
    norm = jnp.linalg.norm(ravel_pytree(gradient)[0])
    model = dataclasses.replace(state.model, params=params)
    return TrainState(model, inner), jnp.stack([loss, norm])


def is_whole(config: Config) -> bool:
    """Whether a simulator's tasks go uncut, and so keep any truth."""
    return bool(config.architecture.tasks.simulator) and config.n_min == config.n_max


def advance(
    state: TrainState, config: Config, step: int, mesh: Mesh
) -> tuple[TrainState, Array]:
    """The state after step number `step`, and that step's loss and gradient norm.

    Drawing, differentiating and descending are compiled apart, since each of them
    is reused where the others change: over depths, seeds and context sizes.
    """
    n, size = context_sizes(config, step)
    shape = size, config.queries, mesh, is_whole(config)
    batch = draw_batch(config.architecture.tasks, config.seed, step, n, *shape)
    found = loss_and_gradient(state.model, batch, config.loss, mesh, config.batch)
    return descend(config.optimizer, state, *found, learning_rates(config)[step])
