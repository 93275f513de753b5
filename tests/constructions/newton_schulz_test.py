import chex
import jax
import numpy as np
import pytest
from support import SKLEARN_KERNELS, oracle, problem, slow

import ppd_icl
from ppd_icl import (
    Context,
    InputError,
    bounds,
    configure,
    forward,
    kernels,
    moments,
    newton_schulz,
    trace,
)
from ppd_icl.experiments import depth


def system(gp, x):
    gram = gp.amplitude**2 * SKLEARN_KERNELS[gp.kernel](x / gp.lengthscale)
    return gram + gp.noise**2 * np.eye(len(x))


@pytest.mark.parametrize("kernel", [kernels.rbf, kernels.linear])
def test_each_two_layers_map_the_eigenvalues_by_the_cubic(kernel, x64):
    gp, context, queries = problem(kernel, q=1)
    a, gains = system(gp, context.x), np.array([2.5, 1.7, 1.0])
    zs = trace(newton_schulz(gp, 5, gains=gains), context, queries)["z"][1:8:2, 0, :-1]
    chex.assert_trees_all_close(zs[0], np.diag(abs(a).sum(1) ** -0.5))
    lam = np.linalg.eigvalsh(zs[0].T @ a @ zs[0])
    for g, z in zip(gains, zs[1:], strict=True):
        lam = np.sort(g * lam * (3 - g * lam) ** 2 / 4)
        chex.assert_trees_all_close(np.linalg.eigvalsh(z.T @ a @ z), lam)


@pytest.mark.parametrize("layers", [3, 4, 6])
def test_it_is_never_overconfident_at_any_depth(layers, x64):
    gp, context, queries = problem(q=1)
    # μ_L is linear in y, so the unit vectors give its coefficients.
    weights = newton_schulz(gp, layers)
    found = [
        moments(forward(weights, Context(context.x, y), queries)) for y in np.eye(12)
    ]
    error = np.append([-normal.mean[0] for normal in found], 1)
    true = error @ system(gp, np.vstack([context.x, queries])) @ error
    assert found[0].variance[0] > true > oracle(gp, context, queries).variance[0]


def test_errors_stay_under_the_bound_and_its_depth_suffices(x64):
    gp, context, queries = problem(n=40, q=20)
    spectrum = bounds.worst_spectrum(40, gp.amplitude, gp.noise, normalize=True)
    truth = oracle(gp, context, queries)
    fit = np.sqrt(context.y @ np.linalg.solve(system(gp, context.x), context.y))
    enough = bounds.newton_schulz_depth(spectrum, 1e-6)
    for layers in range(enough - 2, enough + 1):
        found = moments(forward(newton_schulz(gp, layers, rows=40), context, queries))
        errors = bounds.newton_schulz_errors(layers, spectrum, gp.amplitude**2, fit)
        assert abs(found.mean - truth.mean).max() <= errors.mean
        assert (
            errors.variance / 100
            < abs(found.variance - truth.variance).max()
            <= errors.variance
        )
        assert (errors.variance <= 1e-6 * gp.amplitude**2) == (layers == enough)


def test_the_depth_bound_grows_like_log_n():
    depths = [
        bounds.newton_schulz_depth(
            bounds.worst_spectrum(round(100 * 6.75**k), 1, 0.2), 1e-3
        )
        for k in range(6)
    ]
    assert set(np.diff(depths)) == {1}


def test_ten_untrained_layers_reach_a_log_tv_of_minus_eight():
    config = configure(
        construction="newton_schulz", d=16, depth=10, parameterization="fixed"
    )
    table = ppd_icl.evaluate(ppd_icl.untrained(config), [960], contexts=4)
    assert table.set_index("metric").value.log_binned_tv <= -8 and set(table.depth) == {
        10
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["learnable", *slow("theory")])
def test_it_trains_in_the_one_loop_and_then_answers_a_table(kind, tmp_path):
    small = {"d": 2, "depth": 5, "n_min": 24, "n_max": 32, "steps": 100}
    config = configure(construction="newton_schulz", parameterization=kind, **small)
    ppd_icl.train(config, tmp_path)
    before, after = ppd_icl.untrained(config), ppd_icl.load_model(tmp_path)
    old, new = (
        ppd_icl.evaluate(m, [32]).set_index("metric").value for m in (before, after)
    )
    assert new.kl < 0.8 * old.kl and list(after.params["arguments"]) == ["gains"]
    if kind == "theory":
        task = config.architecture.tasks.sample(jax.random.key(0), 30, 3)
        given = {"lengthscale": 0.8, "amplitude": 1, "noise": 0.2, "prior_mean": 0}
        table = ppd_icl.PPDRegressor(checkpoint=after, tolerance=10, **given)
        found = table.fit(task.context.x, task.context.y).predict(task.queries)
        expected = forward(after.weights, task.context, task.queries).readout["mean"]
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert set(ppd_icl.probe(after, 8, 1, contexts=4).layer) == set(range(10))


@pytest.mark.parametrize(
    "bad", [{"parameterization": "dense"}, {"loss": "pinsker"}, {"step": 1.0}]
)
def test_what_it_cannot_train_under_is_refused(bad):
    with pytest.raises(InputError, match=f"{next(iter(bad))}|dense|pinsker"):
        ppd_icl.untrained(configure(construction="newton_schulz", depth=4, **bad))


@pytest.mark.slow
def test_the_depth_study_orders_the_solvers_under_their_bounds():
    table = depth.needed([16], 2)
    dense = table[:3]
    assert dense.layers.is_monotonic_decreasing and (dense.layers <= dense.bound).all()
    assert list(dense.layers) == list(dense.depth * [1, 3, 2] - [0, 3, 1])
    assert table.set_index("solver").layers[depth.DEFAULT] >= dense.layers[2]
    named = [t.get_text().split("\n")[0] for t in depth.draw(table).legends[0].texts]
    assert table.depth.min() > 4 and named[: len(table)] == list(table.solver)
