"""Small problems, and scikit-learn as their oracle."""

import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from ppd_icl import GP, Context, Normal, kernels

ROOT = Path(__file__).parents[1]

SKLEARN_KERNELS = {
    kernels.linear: sk.DotProduct(0.0),
    kernels.rbf: sk.RBF(),
    kernels.matern12: sk.Matern(nu=0.5),
    kernels.matern32: sk.Matern(nu=1.5),
    kernels.matern52: sk.Matern(nu=2.5),
}


def slow(*cases):
    """Cases of a parametrised test that `make test` leaves to `make test-slow`."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def long(*cases):
    """Slow cases that `.ci/run` leaves out too."""
    marks = [pytest.mark.slow, pytest.mark.long]
    return [pytest.param(case, marks=marks) for case in cases]


def problem(kernel=kernels.rbf, n=12, d=2, q=3, seed=0):
    rng = np.random.default_rng(seed)
    gp = GP(np.linspace(0.8, 1.3, d), 1.2, 0.5, kernel)
    x = rng.standard_normal((n + q, d)) / d**0.5
    return gp, Context(x[:n], rng.standard_normal(n)), x[n:]


def squash(matrix, token):
    """A feed-forward function."""
    return jnp.tanh(kernels.matmul(matrix, token))


def padded(context, extra=4):
    """With NaN in the padding, so that any use of it shows."""
    x = np.pad(context.x, ((0, extra), (0, 0)), constant_values=np.nan)
    y = np.pad(context.y, (0, extra), constant_values=np.nan)
    return Context(x, y, np.isfinite(y))


def sklearn_gp(gp, context):
    kernel = gp.amplitude**2 * SKLEARN_KERNELS[gp.kernel] + sk.WhiteKernel(gp.noise**2)
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None)
    with np.errstate(divide="ignore"):  # It takes the log of DotProduct's 0.
        return model.fit(context.x / gp.lengthscale, context.y)


def oracle(gp, context, queries):
    mean, sd = sklearn_gp(gp, context).predict(queries / gp.lengthscale, True)
    return Normal(mean, sd**2)


def ordinary_kriging(gp, x, y, queries, bars=0.0):
    """From the system with a Lagrange multiplier: the mean, and the covariance of f."""
    kernel, n = gp.amplitude**2 * sk.RBF(gp.lengthscale), len(y)
    noise = np.eye(n) * (gp.noise**2 + bars**2)
    system = np.pad(kernel(x) + noise, (0, 1), constant_values=1)
    system[n, n] = 0
    right = np.vstack([kernel(x, queries), np.ones(len(queries))])
    weights = np.linalg.solve(system, right)
    return y @ weights[:n], kernel(queries) - right.T @ weights


def start(*arguments, devices=1, **options):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=env, **pipes, **options
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def hostname_is_loopback():
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
