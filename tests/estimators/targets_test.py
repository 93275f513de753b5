"""Several targets share one kernel. scikit-learn's GP is the oracle, shapes too."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import ppd_icl
from ppd_icl import InputError, PPDRegressor, PPDWarning

RNG = np.random.default_rng(0)
X, AT = RNG.uniform(0, 5, (40, 2)), RNG.uniform(0, 5, (4, 2))
Y = np.sin(X @ [[1, 0.5, 1], [0.4, 1, -0.6]]) + 0.1 * RNG.normal(size=(40, 3))
GIVEN = {"lengthscale": 1.5, "amplitude": 1.0, "noise": 0.2, "prior_mean": 0}
slow = pytest.mark.slow


def peer(x=X, y=Y):
    kernel = sk.RBF(1.5) + sk.WhiteKernel(0.04)
    return GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)


@pytest.mark.parametrize(
    "options",
    [{}, {"exact": True}, {"construction": "conjugate_gradient", "tolerance": 1e-8}],
)
def test_answers_and_their_shapes_are_scikit_learns(options):
    model = PPDRegressor(**GIVEN | options).fit(X, Y)
    for asked in ({"return_std": True}, {"return_cov": True}):
        for ours, theirs in zip(
            *(m.predict(AT, **asked) for m in (model, peer())), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-7, strict=True)
    found = model.predict_distribution(AT)
    assert found.certified.all() and found.certified.shape == (4, 3)
    assert model.predict_quantiles(AT, [0.1, 0.9]).shape == (4, 3, 2)
    np.testing.assert_array_equal(found.summary()[1]["mean"], found.mean[:, 1])


def test_draws_follow_each_target_and_are_independent():
    model = PPDRegressor(**GIVEN).fit(X, Y)
    draws, (mean, sd) = model.sample_y(AT, 4000), model.predict(AT, True)
    assert draws.shape == peer().sample_y(AT, 4000).shape
    np.testing.assert_allclose([draws.mean(2), draws.std(2)], [mean, sd], atol=0.03)
    np.testing.assert_allclose(np.corrcoef(draws[0]), np.eye(3), atol=0.06)


def test_the_fit_is_scikit_learns_with_each_target_on_its_own_scale(tmp_path, x64):
    y = pd.DataFrame(Y * [1, 1000, 0.01] + [0, 5000, 1], columns=["a", "b", "c"])
    kernel = 1.0 * sk.RBF([1, 1]) + sk.WhiteKernel(0.1)
    theirs = GaussianProcessRegressor(kernel, alpha=0, normalize_y=True).fit(X, y)
    model, (mean, sd) = PPDRegressor().fit(X, y), theirs.predict(AT, True)
    np.testing.assert_allclose(
        model.lengthscale_, theirs.kernel_.k1.k2.length_scale, 1e-3
    )
    noise = theirs.kernel_.k2.noise_level**0.5 * y.std(ddof=0)
    np.testing.assert_allclose(
        [model.noise_, model.prior_mean_], [noise, y.mean()], 1e-3
    )

    model.save(tmp_path / "m.json")
    loaded, function = PPDRegressor.load(tmp_path / "m.json"), model.posterior_(AT)
    pd.testing.assert_frame_equal(loaded.training_table()[1], y)
    for found in (
        model.predict(AT, True),
        loaded.predict(AT, True),
        (function.mean, function.sd),
    ):
        np.testing.assert_allclose((np.array(found) - [mean, sd]) / sd, 0, atol=1e-3)


def test_the_chain_rule_adds_the_targets_likelihoods_too():
    # With 20 earlier rows or fewer, each term is exact.
    whole, chained = (PPDRegressor(max_fit_rows=n).fit(X[:21], Y[:21]) for n in (21, 2))
    np.testing.assert_allclose(chained.lengthscale_, whole.lengthscale_, rtol=0.02)


@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")  # Some are shallow.
@pytest.mark.parametrize(
    "options",
    [
        {"prior_mean": "estimated"},
        {"target_transform": "log"},
        pytest.param({"neighbors": 8, "tolerance": 1e-8}, marks=slow),
        pytest.param({"construction": "richardson", "depth": 6}, marks=slow),
        pytest.param({"checkpoint": "sacramento-L32"}, marks=slow),
    ],
    ids=str,
)
def test_each_target_gets_what_it_would_alone(options):
    bars = None if "target_transform" in options else np.linspace(0.1, 0.5, 40)
    together, alone = (
        PPDRegressor(**GIVEN | options).fit(X, y + 2, bars).predict(AT, True)
        for y in (Y, Y[:, 1])
    )
    np.testing.assert_allclose(np.array(together)[..., 1], alone, atol=1e-7)


def test_appended_targets_are_matched_by_name():
    y = pd.DataFrame(Y, columns=["a", "b", "c"])
    model = PPDRegressor(**GIVEN).fit(X[:30], y[:30])
    with pytest.raises(InputError, match="3 targets, and the new ones 1"):
        model.partial_fit(X[30:], y.a[30:])
    model.partial_fit(X[30:], y[30:][["c", "a", "b"]])
    np.testing.assert_allclose(model.predict(AT), peer().predict(AT))


def test_one_column_is_one_target_and_a_constant_one_is_left_out_of_the_fit():
    alone = PPDRegressor().fit(X, Y[:, :1])
    with pytest.warns(PPDWarning, match="a target is constant"):
        both = PPDRegressor().fit(X, np.column_stack([Y[:, 0], np.full(40, 7)]))
    np.testing.assert_allclose(both.predict(AT), np.c_[alone.predict(AT), [7] * 4])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bins": 32}, "bins"),
        ({"likelihood": "student_t"}, "this likelihood"),
        ({"construction": "mixture"}, "the mixture"),
        ({"construction": "expectation_propagation"}, "expectation_propagation"),
    ],
)
def test_what_they_cannot_share_is_refused_by_name(options, cause):
    with pytest.raises(InputError, match=f"several targets do not work with {cause}"):
        PPDRegressor(**options).fit(X, Y)


def test_the_command_takes_a_list_unless_a_column_has_that_name(command, refused):
    table = pd.DataFrame(np.c_[X, Y], columns=["u", "v", "a", "=b", "a,u"])
    table.to_csv("d.csv", index=False)
    pd.DataFrame(AT, columns=["u", "v"]).to_csv("q.csv", index=False)
    flags = " ".join(f"--{name}={value}" for name, value in GIVEN.items())
    line = f"predict --data=d.csv --features=u,v --queries=q.csv {flags}"
    out = command(f"{line} --target=a,=b --draws=1 --save=m.json")[1]
    found = pd.read_csv(io.StringIO(out))
    np.testing.assert_allclose(found[["a_mean", "'=b_mean"]], peer().predict(AT)[:, :2])
    assert found.a_certified.all() and "a_draw_1" in found
    assert command("predict --model=m.json --queries=q.csv --draws=1")[1] == out
    one = pd.read_csv(io.StringIO(command(f"{line} --target=a,u")[1]))
    np.testing.assert_allclose(one["mean"], peer().predict(AT)[:, 2])
    assert list(ppd_icl.read_training("d.csv", ["a", "a,u"])[0]) == ["u", "v", "=b"]

    assert "no column 'z'" in refused(f"{line} --target=a,z")
    assert "used twice" in refused(f"{line} --target=a,a")
    assert "one target" in refused(f"{line} --target=a,=b --plot=p.png")
    assert "one target" in refused("validate --data=d.csv --target=a,=b")
    Path("c.csv").write_text("u,a,b\n0,<1,2\n1,2,3\n2,3,5\n")
    assert "censored" in refused("predict --data=c.csv --target=a,b --grid=2")
