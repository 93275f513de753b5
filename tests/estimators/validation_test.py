"""Each fold of `cross_validate` is what `fit` gives on that fold's rows."""

import numpy as np
import pytest
from sklearn.model_selection import KFold

from ppd_icl import AdaptiveRegressor, InputError, PPDRegressor, cross_validate

pytestmark = pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")

X = np.linspace(0, 6, 24)[:, None]
Y = np.sin(X[:, 0]) + 0.2 * np.random.default_rng(0).standard_normal(24)
LAST = 1 * (np.arange(24) == 23)


def test_a_fold_with_no_censored_row_has_the_closed_form_and_adds_no_model():
    model = PPDRegressor(lengthscale=1, amplitude=1, noise=0.2)
    found = cross_validate(model, X, Y, 2, time=X[:, 0], censored=LAST)
    assert list(found.scores.index) == ["transformer", "constant", "linear"]
    first = found.held_out.query("model == 'transformer' and row < 16")
    np.testing.assert_allclose(first["mean"], model.fit(X[:8], Y[:8]).predict(X[8:16]))


def test_the_adaptive_model_refuses_a_censored_row_that_no_fold_is_fitted_on():
    with pytest.raises(InputError, match="takes no censored labels"):
        cross_validate(AdaptiveRegressor(), X, Y, 2, time=X[:, 0], censored=LAST)


def test_each_fold_starts_from_the_same_random_state():
    def model():
        return AdaptiveRegressor(random_state=np.random.RandomState(1))

    found = cross_validate(model(), X, Y, 2).held_out.query("model == 'adaptive'")
    _, (train, test) = KFold(2, shuffle=True, random_state=0).split(X)
    expected = model().fit(X[train], Y[train]).predict(X[test])
    np.testing.assert_allclose(found["mean"][-12:], expected)
