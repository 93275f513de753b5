"""What a researcher brings: a module, priors, a loss and a construction."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import ppd_icl
from ppd_icl import Context, Normal, Task


class Line(nn.Module):
    """It can learn the exact PPD of `lines`, from the context's two sums."""

    width: int = 8

    @nn.compact
    def __call__(self, context, queries):
        x = context.x[:, 0]
        precision = 1 + 4 * jnp.sum(x**2)
        slope = 4 * jnp.sum(x * context.y) / precision
        z = jnp.hstack([queries * slope, queries**2 / precision])
        z = z + nn.Dense(2)(nn.tanh(nn.Dense(self.width)(z)))
        mean, log_variance = nn.Dense(2)(z).T
        return Normal(mean, jnp.exp(log_variance))


class Logits(nn.Module):
    """It takes padding for data."""

    bins: int = 16

    @nn.compact
    def __call__(self, context, queries):
        return nn.Dense(self.bins)(queries + jnp.mean(context.y**2))


def lines(key, n, q, noise=0.5):
    """y = a x + noise, with a standard normal a, and its PPD."""
    z = jax.random.normal(key, (2 * (n + q) + 1,))
    x, slope = z[: n + q], z[-1]
    y = slope * x + noise * z[n + q : -1]
    precision = 1 + jnp.sum(x[:n] ** 2) / noise**2
    mean = jnp.sum(x[:n] * y[:n]) / noise**2 / precision
    truth = Normal(mean * x[n:], x[n:] ** 2 / precision + noise**2)
    return Task(Context(x[:n, None], y[:n]), x[n:, None], y[n:], truth)


def steps(key):
    """A jump at a random place: no GP, no truth, and one size."""
    z = jax.random.normal(key, (2, 21))
    x = z[0, 1:, None]
    y = jnp.sign(x[:, 0] - z[0, 0]) + 0.2 * z[1, 1:]
    return Task(Context(x[:12], y[:12]), x[12:], y[12:])


def squared_error(output, task):
    return (output.binned.mean - task.targets) ** 2


STEP = 0.5


def halved(gp, depth):
    return ppd_icl.richardson(gp, depth, step=STEP)


def cauchy(x, y):
    return 1 / (1 + ppd_icl.kernels.squared_distance(x, y))
