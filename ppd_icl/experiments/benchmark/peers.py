"""Other libraries' predictive mean and sd, for an RBF GP with prior mean 0."""

import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

from ppd_icl.kernels import GP

Job = Callable[[], tuple[Any, Any]]


def regressor(gp: GP) -> GaussianProcessRegressor:
    kernel = float(gp.amplitude) ** 2 * RBF(gp.lengthscale) + WhiteKernel(gp.noise**2)
    return GaussianProcessRegressor(kernel, alpha=0, optimizer=None)


def scikit_learn(gp: GP, x: NDArray, y: NDArray, queries: NDArray) -> Job:
    return lambda: regressor(gp).fit(x, y).predict(queries, return_std=True)


def tinygp(gp: GP, x: NDArray, y: NDArray, queries: NDArray) -> Job:
    import tinygp as peer

    @jax.jit
    def predict(x: Any, y: Any, queries: Any) -> tuple[Any, Any]:
        kernel = float(gp.amplitude) ** 2 * peer.kernels.ExpSquared()
        process = peer.GaussianProcess(kernel, x, diag=gp.noise**2)
        conditioned = process.condition(y, queries, diag=gp.noise**2).gp
        return conditioned.loc, conditioned.variance**0.5

    return lambda: predict(x / gp.lengthscale, y, queries / gp.lengthscale)


def gpytorch(gp: GP, x: NDArray, y: NDArray, queries: NDArray) -> Job:
    """In float32, in chunks, from one Cholesky factor: its fastest exact way here."""
    import gpytorch as peer
    import torch

    inputs, labels, points = (
        torch.tensor(a, dtype=torch.float32)
        for a in (x / gp.lengthscale, y, queries / gp.lengthscale)
    )

    class PeerGP(peer.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(inputs, labels, peer.likelihoods.GaussianLikelihood())
            self.kernel = peer.kernels.ScaleKernel(peer.kernels.RBFKernel())
            self.kernel.outputscale = float(gp.amplitude) ** 2
            self.kernel.base_kernel.lengthscale = 1.0
            self.likelihood.noise = float(gp.noise) ** 2

        def forward(self, z: Any) -> Any:
            return peer.distributions.MultivariateNormal(
                torch.zeros(len(z)), self.kernel(z)
            )

    def predict() -> tuple[Any, Any]:
        model = PeerGP().eval()
        exactly = peer.settings.max_cholesky_size(len(labels))
        with torch.no_grad(), exactly, peer.settings.fast_pred_var():
            parts = [model.likelihood(model(chunk)) for chunk in points.split(1000)]
            return tuple(
                np.concatenate([getattr(p, k) for p in parts])
                for k in ("mean", "stddev")
            )  # type: ignore[return-value]

    return predict


def is_installed(name: str) -> bool:
    found = importlib.util.find_spec(name) is not None
    if not found:
        logging.getLogger("ppd_icl").info(
            f"{name} is left out; the `benchmark` extra installs it"
        )
    return found


def installed(*problem: Any) -> dict[str, Job]:
    jobs = {
        f.__name__: f(*problem) for f in (tinygp, gpytorch) if is_installed(f.__name__)
    }
    return {"scikit-learn": scikit_learn(*problem)} | jobs
