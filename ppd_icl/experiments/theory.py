"""The theorems against measurement: Figure 3, and Theorems 4.1 and 5.2."""

import itertools

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.sparse.linalg import eigsh

from ppd_icl import bins, bounds, constructions, kernels
from ppd_icl.distributions import Normal
from ppd_icl.evaluation import metrics, scores
from ppd_icl.gp import exact, priors
from ppd_icl.plots.canvas import panels
from ppd_icl.support import sharding
from ppd_icl.tasks import Task
from ppd_icl.transformer.bin_head import bin_head
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import moments

# With a constant step the RBF prior's condition number, about 1,500, needs
# thousands of layers. The last depth has converged, and gives the slope in C.
DEPTHS = {
    "blr": (8, 12, 16, 20, 24, 28, 160),
    "rbf": (2000, 3000, 4000, 5000, 6000, 16000),
}
BINS = (16, 32, 64, 128, 256, 1024, 16384)


def _slope(x: pd.Series, y: pd.Series) -> float:
    return np.polyfit(x, y, 1)[0]


def admissible_steps(trials: int) -> pd.DataFrame:
    """Figure 3: 2/(λ₁ + σ²) against n, for d = 16, ℓ = 1 and σ² = 0.2."""
    rng, rows = np.random.default_rng(0), []
    for name, _ in itertools.product(("linear", "rbf"), range(trials)):
        x = rng.standard_normal((1000, 16)).astype(np.float32) / 4
        gram = np.asarray(jax.jit(kernels.get(name))(x, x))
        for n in range(100, 1001, 100):
            top = eigsh(
                gram[:n, :n].copy(), 1, tol=1e-4, v0=x[:n, 0], return_eigenvectors=False
            )[0]
            rows.append(
                (name, n, bounds.admissible_step(bounds.Spectrum(0.2, top + 0.2)))
            )
    steps = (
        pd.DataFrame(rows, columns=["prior", "n", "step"]).groupby(["prior", "n"]).step
    )
    table = steps.agg(value="mean", stderr="sem").reset_index()
    slopes = table.groupby("prior").apply(
        lambda t: _slope(np.log(t.n), np.log(t.value))
    )
    slopes = slopes.reset_index(name="value").assign(metric="slope_in_log_n")
    table = pd.concat([table.assign(metric="admissible_step"), slopes])
    return table.assign(d=16, model="theory", eval_inputs="normal")


def draw_admissible_steps(table: pd.DataFrame) -> Figure:
    published = {"linear": (0.087, 0.013), "rbf": (0.0245, 0.0025)}
    figure, [axes] = panels(1, 2)
    for ax, (name, rows) in zip(axes, table.groupby("prior"), strict=True):
        slope = rows[rows.metric == "slope_in_log_n"].value.item()
        rows = rows[rows.metric == "admissible_step"]
        ax.plot(rows.n, rows.value, ".-", label="2/(λ₁ + σ²), the bound")
        ax.plot(rows.n, rows.value / 2, ".--", label="half of it, as the paper plots")
        ax.plot((100, 1000), published[str(name)], "kx", label="published")
        ax.set(xlabel="n", ylabel="largest admissible step", ylim=0)
        ax.set_title(f"{name}: slope {slope:.2f} in log n")
    axes[0].legend()
    return figure


def condition_numbers(trials: int) -> pd.DataFrame:
    """Theorem 5.2 on Figure 2's RBF prior, before and after preconditioning."""
    tasks, rows = priors.TaskDistribution("rbf", 2), []
    gp, sizes = tasks.typical_gp(), (32, 64, 128, 256, 512, 1024)
    for x in tasks.some_inputs(trials, sizes[-1]):
        with sharding.float64_on_host():
            precise = jax.numpy.asarray(x, float)
            gram = np.asarray(gp.covariance(precise, precise))
        for n in sizes:
            own = gram[:n, :n]
            spectra = {
                "A": bounds.spectrum(own, gp.noise),
                "D⁻¹A": bounds.preconditioned_spectrum(own, gp.noise),
                "bound": bounds.worst_spectrum(n, gp.amplitude, gp.noise),
            }
            rows += [(name, n, each.condition) for name, each in spectra.items()]
    values = pd.DataFrame(rows, columns=["model", "n", "K"]).groupby(["model", "n"]).K
    table = values.agg(value="mean", stderr="sem").reset_index()
    return table.assign(prior="rbf", d=2, metric="condition_number")


def draw_condition_numbers(table: pd.DataFrame) -> Figure:
    figure, [[ax]] = panels(size=(5, 3.4))
    for name, rows in table.groupby("model"):
        slope = _slope(np.log(rows.n), np.log(rows.value))
        style = "k--" if name == "bound" else ".-"
        ax.loglog(rows.n, rows.value, style, label=f"{name}, slope {slope:.2f}")
    ax.set(xlabel="n", ylabel="condition number", title="RBF, d = 2")
    ax.legend()
    return figure


@jax.jit(static_argnums=2)
def _moments(gp: kernels.GP, step: float, depth: int, task: Task) -> Normal:
    weights = constructions.richardson(gp, depth, step, normalize=False)
    return moments(forward(weights, task.context, task.queries))


@jax.jit(static_argnums=3)
def _tv(normal: Normal, truth: Normal, limit: float, count: int) -> jax.Array:
    tv = metrics.continuous_tv(
        truth, bin_head(normal, bins.equal_edges(-limit, limit, count))
    )
    return jax.numpy.where(normal.variance > 0, tv, 1).mean()


def _one_context(tasks: priors.TaskDistribution, task: Task) -> pd.DataFrame:
    gp, limit, x = tasks.typical_gp(), tasks.label_limit(), task.context.x
    spectrum = bounds.spectrum(
        gp.covariance(x, x), gp.noise, tasks.d if gp.kernel is kernels.linear else None
    )
    step = bounds.optimal_step(spectrum)
    k = np.asarray(gp.variance(task.queries)) - gp.noise**2
    fit = float(np.linalg.norm(exact.factorize(gp, task.context)[1]))
    outside = np.asarray(
        bins.mass_outside(task.truth, bins.equal_edges(-limit, limit, 1))
    )
    rows, depths = [], DEPTHS[str(tasks.prior)]
    for depth in depths:
        normal = _moments(gp, step, depth, task)
        errors = bounds.richardson_errors(depth, step, spectrum, k, fit)
        for count in BINS if depth == depths[-1] else BINS[-1:]:
            bound = bounds.total_variation(
                errors, gp.noise, count, 2 * limit, outside
            ).mean()
            rate = np.log(bounds.contraction_rate(spectrum, step))
            tv = float(_tv(normal, task.truth, limit, count))
            rows.append((depth, count, tv, bound, rate))
    return pd.DataFrame(
        rows, columns=["depth", "bins", "measured", "bound", "log_rate"]
    )


def bound_against_measurement(contexts: int = 8) -> pd.DataFrame:
    """Theorem 4.1 for theory-set weights: unnormalised, n = 128, the optimal step."""
    tables = []
    for prior, d in (("blr", 5), ("rbf", 2)):
        with sharding.float64_on_host():
            tasks = priors.TaskDistribution(prior, d)
            batch = jax.device_get(scores.draw(tasks, 128, contexts, 8))
            each = (jax.tree.map(lambda a, i=i: a[i], batch) for i in range(contexts))
            rows = pd.concat(_one_context(tasks, task) for task in each)
        means = rows.groupby(["depth", "bins"])[["measured", "bound"]].mean()
        means = means.apply(np.log).reset_index()
        deepest = means.depth == means.depth.max()
        in_depth, in_bins = means[~deepest], means[deepest & (means.bins <= 1024)]
        log_bins = np.log(in_bins.bins)
        slopes = [
            ("measured", "slope_in_depth", _slope(in_depth.depth, in_depth.measured)),
            ("bound", "slope_in_depth", rows.log_rate.max()),  # The slowest context.
            ("measured", "slope_in_log_bins", _slope(log_bins, in_bins.measured)),
            ("bound", "slope_in_log_bins", -1.0),
        ]
        points = means.melt(["depth", "bins"], var_name="model")
        lines = pd.DataFrame(slopes, columns=["model", "metric", "value"])
        table = pd.concat([points.assign(metric="log_continuous_tv"), lines])
        tables.append(
            table.assign(prior=prior, d=d, n=128, noise_sd=0.2, eval_inputs="normal")
        )
    return pd.concat(tables)


def draw_bound(table: pd.DataFrame) -> Figure:
    figure, axes = panels(2, 2)
    for (left, right), (prior, rows) in zip(axes, table.groupby("prior"), strict=True):
        for model, own in rows.groupby("model"):
            tv = own[own.metric == "log_continuous_tv"]
            slope = own.set_index("metric").value
            deepest = tv.depth == tv.depth.max()
            style = ".--" if model == "bound" else ".-"
            label = f"{model}, slope {slope['slope_in_depth']:.2g}"
            left.plot(tv[~deepest].depth, tv[~deepest].value, style, label=label)
            label = f"{model}, slope {slope['slope_in_log_bins']:.2f}"
            right.semilogx(tv[deepest].bins, tv[deepest].value, style, label=label)
        left.set(
            title=f"{prior}, C = {BINS[-1]}",
            xlabel="depth L",
            ylabel="continuous log TV",
        )
        right.set(title=f"{prior}, L = {rows.depth.max():.0f}", xlabel="bins C")
        left.legend()
        right.legend()
    return figure
