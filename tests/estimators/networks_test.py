"""A `pfn` or a user's module as the estimator's checkpoint."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import researcher
from support import ROOT, oracle, problem

import ppd_icl
from ppd_icl import GP, Context, InputError, PPDRegressor, PPDWarning
from ppd_icl.gp import exact
from ppd_icl.models.model import predict

pytestmark = pytest.mark.filterwarnings(
    "ignore:.* (are not certified|did not converge)"
)
_, CONTEXT, QUERIES = problem(n=8)
# The prior's lengthscale is 0.8, its amplitude 1 and its noise 0.2.
GIVEN = {"lengthscale": [8, 80], "amplitude": 5, "noise": 1, "prior_mean": 100}


def own_units(x):
    return 1000 + x * [10, 100]


class Oracle(nn.Module):
    """The exact PPD of the RBF prior."""

    @nn.compact
    def __call__(self, context, queries):
        noise = 0.2 + self.param("offset", nn.initializers.zeros, ())
        return exact.posterior(GP(jnp.full(2, 0.8), 1.0, noise), context, queries)


def untrained(**settings):
    return ppd_icl.untrained(ppd_icl.configure(n_min=8, n_max=8, **settings))


def test_a_module_gets_the_table_in_its_priors_units_and_can_be_certified():
    model = PPDRegressor(checkpoint=untrained(module=Oracle(), d=2), **GIVEN)
    model.fit(own_units(CONTEXT.x), 100 + 5 * CONTEXT.y)
    found = model.predict_distribution(own_units(QUERIES))
    truth = oracle(GP(np.full(2, 0.8)), CONTEXT, QUERIES)
    np.testing.assert_allclose(found.mean, 100 + 5 * truth.mean, rtol=1e-6)
    np.testing.assert_allclose(found.sd, 5 * truth.variance**0.5, rtol=1e-5)
    assert found.certified.all() and not hasattr(model, "weights_")
    with pytest.warns(PPDWarning, match="4 rows against 8 to 8"):
        model.fit(own_units(CONTEXT.x[:4]), CONTEXT.y[:4])


@pytest.mark.filterwarnings("ignore:the data are outside")
def test_a_pfn_answers_with_its_own_bins_and_is_saved_with_the_table(tmp_path):
    pfn = ppd_icl.load_model(ROOT / "tests/stored/pfn-v1.json")
    model = PPDRegressor(checkpoint=pfn, **GIVEN)
    model.fit(own_units(CONTEXT.x), 100 + 5 * CONTEXT.y).save(tmp_path / "m.json")
    centre = CONTEXT.x.mean(0)
    own = predict(pfn, CONTEXT.replace(x=CONTEXT.x - centre), QUERIES - centre).binned
    for each in (model, PPDRegressor.load(tmp_path / "m.json")):
        found = each.predict_distribution(own_units(QUERIES))
        np.testing.assert_allclose(found.probabilities, own.probabilities, atol=1e-5)
        np.testing.assert_allclose(found.edges, 100 + 5 * own.edges, rtol=1e-6)
        np.testing.assert_allclose(found.mean, 100 + 5 * own.mean, rtol=1e-6)
        assert not found.certified.any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the data are outside")
def test_the_posterior_of_a_pfn_has_the_answers_and_slopes_of_predict():
    pfn = ppd_icl.load_model(ROOT / "tests/stored/pfn-v1.json")
    model = PPDRegressor(checkpoint=pfn, **GIVEN)
    model.fit(own_units(CONTEXT.x), 100 + 5 * CONTEXT.y)
    at, step = own_units(np.asarray(QUERIES, float)), np.array([0.01, 0])
    found, (mean, sd) = model.posterior_(at), model.predict(at, return_std=True)
    np.testing.assert_allclose([found.mean, found.variance], [mean, sd**2], rtol=1e-5)
    slopes = jax.grad(lambda x: model.posterior_(x).mean.sum())(at)[:, 0]
    rise = model.predict(at + step) - model.predict(at - step)
    np.testing.assert_allclose(slopes, rise / 0.02, rtol=1e-3)


def far_away(key, n, q):
    task = researcher.lines(key, n, q)
    rows = Context(50 + 3 * task.context.x, 7 + task.context.y)
    return ppd_icl.Task(rows, 50 + 3 * task.queries, 7 + task.targets)


class Echo(nn.Module):
    """Its mean is the labels' mean, plus a query's distance from 50 in threes."""

    @nn.compact
    def __call__(self, context, queries):
        mean = context.y.mean() + context.y.std() * (queries[:, 0] - 50) / 3
        return ppd_icl.Normal(
            mean, self.param("v", nn.initializers.ones, ()) + 0 * mean
        )


def test_a_simulators_features_and_labels_set_the_scale():
    config = ppd_icl.configure(module=Echo(), prior=far_away, n_min=64, n_max=64)
    model = PPDRegressor(
        checkpoint=ppd_icl.untrained(config), **GIVEN | {"lengthscale": 1}
    )
    x = np.linspace(0, 10, 64)[:, None]
    found = model.fit(x, 2 * x[:, 0] + 90).predict([[2], [8]])
    np.testing.assert_allclose(found, [94, 106], atol=0.3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the data are outside")
@pytest.mark.parametrize(
    "options",
    [{"neighbors": 4}, {"bins": 64}, {"target_transform": "log", "prior_mean": 0}],
    ids=str,
)
def test_a_pfn_works_with_the_other_options(options):
    pfn = ppd_icl.load_model(ROOT / "tests/stored/pfn-v1.json")
    given = GIVEN | {"amplitude": 1, "noise": 0.2, "prior_mean": 3} | options
    model = PPDRegressor(checkpoint=pfn, **given)
    X, y = own_units(CONTEXT.x), 3 + CONTEXT.y / 2
    found = model.fit(X[:7], y[:7]).partial_fit(X[7:], y[7:]).predict_distribution(X)
    np.testing.assert_allclose(found.cdf(found.quantile(0.3)), 0.3, atol=1e-6)
    np.testing.assert_allclose(found.probabilities.sum(1), 1)
    assert found.probabilities.shape[1] == options.get("bins", len(pfn.edges) - 1)
    assert np.isfinite(found.mean + found.sd).all()


def test_what_a_network_cannot_read_is_refused():
    pfn = ppd_icl.load_model(ROOT / "tests/stored/pfn-v1.json")
    model, (x, y) = PPDRegressor(checkpoint=pfn, **GIVEN), (CONTEXT.x, CONTEXT.y)
    with pytest.raises(InputError, match="reads no error bars"):
        model.fit(x, y, noise_sd=1)
    with pytest.raises(InputError, match="several targets do not work with a network"):
        model.fit(x, np.c_[y, y])
    with pytest.raises(InputError, match="leave latent out"):
        model.set_params(latent=True).fit(x, y)
    classes = ppd_icl.configure(construction="pfn", d=2, likelihood="bernoulli")
    pfn = dataclasses.replace(pfn, architecture=classes.architecture)
    with pytest.raises(InputError, match="labels are 0 or 1"):
        PPDRegressor(checkpoint=pfn).fit(x, y)
