"""Inputs that break GP and PFN tools. The expected values are the closed form's."""

import numpy as np
import pandas as pd
import pytest
from support import finish, start

from ppd_icl import DivergenceError, InputError, PPDRegressor, PPDWarning

GIVEN = {"lengthscale": 1.0, "amplitude": 1.0, "noise": 0.2, "prior_mean": 0.0}
BASE = [0, 1, 2], [1, 2, 0]


def column(values):
    return np.array(values, float)[:, None]


def answer(x, y, queries, **options):
    fitted = PPDRegressor(**GIVEN | options).fit(column(x), y)
    return fitted.predict_distribution(column(queries))


@pytest.mark.parametrize("options", [{"tolerance": 1e-7}, {"exact": True}])
@pytest.mark.parametrize(
    ("x", "y", "query", "mean", "variance"),
    [
        (*BASE, 0.5, 1.752180, 0.085377),
        ([0] * 30, [1] * 30, 0, 0.998668, 0.041332),
        ([0, 0], [1, 3], 0, 1.960784, 0.059608),
        ([0], [2], 1, 1.166405, 0.686270),
        (np.add(BASE[0], 5e6), BASE[1], 5e6 + 0.5, 1.752180, 0.085377),
        (*BASE, 1e6, 0, 1.04),
    ],
)
def test_known_answers(x, y, query, mean, variance, options):
    found = answer(x, y, [query], **options)
    np.testing.assert_allclose(
        [found.mean[0], found.sd[0] ** 2], [mean, variance], atol=1e-6
    )
    assert found.certified[0]


def test_a_large_offset_survives_float32():
    found = answer(
        np.add(BASE[0], 5e6), BASE[1], [5e6 + 0.3], precision="float32", depth=6
    )
    assert found.mean[0] == pytest.approx(
        answer(*BASE, [0.3], exact=True).mean[0], abs=1e-5
    )


def test_a_diverging_step_is_reported():
    with pytest.raises(DivergenceError, match="1.5 times the admissible"):
        answer(
            [0] * 30,
            [1] * 30,
            [0],
            construction="richardson",
            normalize=False,
            step=0.1,
            depth=4,
        )


def test_one_row_is_too_few_to_fit():
    with pytest.raises(InputError, match="one row .* too few"):
        PPDRegressor().fit([[0.0]], [2.0])


@pytest.mark.parametrize(
    "y", [np.full(3, 0.1), np.full(3, 5000, np.float32), np.zeros(3)]
)
def test_a_constant_target_gives_the_constant_and_a_warning(y):
    with pytest.warns(PPDWarning, match="target is constant"):
        fitted = PPDRegressor().fit(column(BASE[0]), y)
    assert list(fitted.predict(column([0.5, 9]))) == [y[0]] * 2


@pytest.mark.parametrize("options", [{}, {"bins": 256}, {"construction": "momentum"}])
def test_an_answer_does_not_depend_on_the_other_queries(options):
    alone, beside = (
        answer(*BASE, queries, **options) for queries in ([0.5], [0.5, 1e6, 1.7])
    )
    for name in ("mean", "sd", "depth"):
        assert getattr(alone, name)[0] == pytest.approx(
            getattr(beside, name)[0], rel=1e-12
        )


def test_columns_are_matched_by_name():
    X = pd.DataFrame({"east": [0.0, 1, 2], "north": [5.0, 3, 4]})
    fitted = PPDRegressor(**GIVEN).fit(X, BASE[1])
    np.testing.assert_array_equal(
        fitted.predict(X[["north", "east"]]), fitted.predict(X)
    )


@pytest.mark.slow
def test_tiny_noise_converges_in_float64_and_is_not_certified_in_float32():
    x = np.linspace(0, 5, 20)
    found = answer(x, np.sin(x), [2.5], noise=1e-4)
    assert found.certified[0] and found.mean[0] == pytest.approx(0.598472, abs=2e-6)
    assert found.sd[0] ** 2 == pytest.approx(1.6e-8, abs=5e-10)
    with pytest.warns(PPDWarning, match="not certified|no answer"):
        assert not answer(
            x, np.sin(x), [2.5], noise=1e-4, precision="float32"
        ).certified[0]


def test_a_prediction_beyond_the_bins_is_never_confident():
    with pytest.warns(PPDWarning, match="outside the bins"):
        found = answer([0] * 30, [6] * 30, [0], bins=256, bin_range=(-4, 4))
    assert (
        found.outside[0] > 0.999 and np.isnan(found.mean[0]) and not found.certified[0]
    )


IN_A_NEW_PROCESS = """
import sys, jax, numpy as np
before = dict(jax.config.values)
import ppd_icl
queries = np.linspace(0, 3, 50)[:, None]
print(*ppd_icl.PPDRegressor.load(sys.argv[1]).predict(queries).tolist())
ppd_icl.PPDRegressor().fit(queries, np.sin(queries[:, 0])).predict(queries)
assert jax.device_count() == 3
assert before == {name: jax.config.values[name] for name in before}
"""


@pytest.mark.slow
def test_a_saved_model_loads_on_other_devices_and_no_jax_setting_changes(tmp_path):
    fitted = PPDRegressor(**GIVEN).fit(column(BASE[0]), BASE[1])
    fitted.save(tmp_path / "model.json")
    out = finish(start("-c", IN_A_NEW_PROCESS, tmp_path / "model.json", devices=3))
    expected = fitted.predict(np.linspace(0, 3, 50)[:, None])
    np.testing.assert_allclose(np.array(out.split(), float), expected, rtol=1e-10)
