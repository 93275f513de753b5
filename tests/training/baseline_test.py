"""`evaluate`'s baseline: a GP that is fitted to each task."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import ppd_icl
from ppd_icl import Context, Task, TaskDistribution
from ppd_icl.evaluation import baseline, scores


def test_it_is_scikit_learns_fit_of_each_task():
    tasks = TaskDistribution(d=1)
    batch = jax.device_get(scores.draw(tasks, 50, contexts=3, queries=4))
    found = baseline.answers(tasks, np.linspace(-3, 3, 9, dtype=np.float32), batch)
    for i, queries in enumerate(batch.queries):
        theirs = GaussianProcessRegressor(1.0 * RBF() + WhiteKernel(0.1))
        theirs.fit(np.float64(batch.context.x[i, :50]), batch.context.y[i, :50])
        ours = found.mean[i], found.variance[i] ** 0.5
        np.testing.assert_allclose(ours, theirs.predict(queries, True), atol=0.01)


@pytest.mark.slow
def test_the_command_puts_it_beside_a_model_that_knows_the_hyperparameters(command):
    status, out, _ = command(
        "evaluate --construction=conjugate_gradient --depth=24 --prior=rbf --d=2 "
        "--n=16,64 --contexts=16 --baseline"
    )
    tv = pd.read_csv(io.StringIO(out)).query("metric == 'binned_tv'").set_index("n")
    assert status == 0 and (tv.value < tv.baseline).all()
    assert 0 < tv.baseline_stderr[64] < tv.baseline[64] < tv.baseline[16] / 1.5


def lifted_lines(key, n, q):
    x, noise = jax.random.normal(key, (2, n + q, 1))
    y = 100 + 2 * x[:, 0] + 0.5 * noise[:, 0]
    return Task(Context(x[:n], y[:n]), x[n:], y[n:])


def test_under_a_simulator_it_finds_the_mean_and_the_noise():
    tasks = TaskDistribution(lifted_lines)
    batch = scores.draw(tasks, 40, contexts=16)
    found = baseline.answers(tasks, np.float32([90, 110]), batch)
    assert -found.log_density(batch.targets).mean() == pytest.approx(0.78, abs=0.12)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"likelihood": "poisson"}, {"detection_limit": -0.5}], ids=str
)
def test_with_no_closed_form_it_is_near_the_model_that_knows_the_prior(settings):
    settings = settings | {"construction": "expectation_propagation", "depth": 52}
    config = ppd_icl.configure(prior="rbf", d=1, parameterization="fixed", **settings)
    table = ppd_icl.evaluate(ppd_icl.untrained(config), 64, 16, baseline=True)
    row = table.set_index("metric").loc["log_score"]
    assert -0.02 < row.baseline - row.value < 0.1
