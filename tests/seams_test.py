"""A user's construction, family or solver gets what a built-in gets."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from support import oracle, problem

import ppd_icl
from ppd_icl import (
    Head,
    InputError,
    Layer,
    PPDRegressor,
    configure,
    kernels,
    repeat,
)
from ppd_icl.bounds import MomentErrors
from ppd_icl.constructions import CONSTRUCTIONS, mixture
from ppd_icl.gp import exact, priors
from ppd_icl.models import families
from ppd_icl.models.family import Family, HeadOutput
from ppd_icl.models.model import predict
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.transformer import literal

GP, CONTEXT, QUERIES = problem(q=8)
GIVEN = {"lengthscale": GP.lengthscale, "amplitude": 1.2, "noise": 0.5, "prior_mean": 0}
SMALL = {"d": 2, "depth": 4, "bins": 32, "n_min": 8, "n_max": 8}


def fit(**options):
    return PPDRegressor(**GIVEN | options).fit(CONTEXT.x, CONTEXT.y)


@ppd_icl.declare(calibrated=True, can_stop=True)
def steepest_descent(gp, depth):
    multiply = Head({"q": {"r": gp.amplitude**2}}, {"q": {"r": gp.noise**2}})
    descend = Head(
        {"a": {"r": 1}, "r": {"r": 1}},
        gate={"a": {"r": 1}, "r": {"q": -1}},
        mass={"q": 1},
        score="r",
        guard=("r", "kernel"),
    )
    layers = [Layer((multiply,), {"q": {}}), Layer((descend,))]
    return ppd_icl.calibrated(gp, repeat(layers, depth - 2), ("q",), start=("r",))


@ppd_icl.declare(
    calibrated=True, start=lambda gp, depth, _: {"step": np.ones(depth - 2)}
)
def damped(gp, depth, step=1.0):
    return ppd_icl.momentum(gp, depth, step, beta=0.0)


def test_a_declared_construction_stops_each_query_by_itself_and_is_saved(tmp_path):
    queries = np.vstack([QUERIES, [[50.0, 0]]])
    fitted = fit(construction=steepest_descent)
    found, truth = fitted.predict_distribution(queries), oracle(GP, CONTEXT, queries)
    assert found.certified.all() and len(set(found.depth)) > 3 and found.depth[-1] == 2
    assert np.all(abs(found.mean - truth.mean) <= found.error * truth.sd)
    fitted.save(tmp_path / "m.json")
    allow = [f"{__name__}:steepest_descent"]
    loaded = PPDRegressor.load(tmp_path / "m.json", allow=allow)
    np.testing.assert_array_equal(loaded.predict(queries), found.mean)


@pytest.mark.slow
def test_a_declared_construction_trains_its_arguments_under_the_pinsker_loss():
    config = configure(
        **SMALL,
        construction=damped,
        parameterization="theory",
        loss="pinsker",
        steps=30,
    )
    before, after = ppd_icl.untrained(config), ppd_icl.train(config).model
    assert list(after.params["arguments"]) == ["step"]
    old, new = (
        ppd_icl.evaluate(m, [8]).set_index("metric").value for m in (before, after)
    )
    assert new.kl < 0.9 * old.kl and new.coverage_90 == pytest.approx(0.9, abs=0.02)


def test_an_undeclared_construction_is_certified_by_its_gap():
    found = fit(
        construction=lambda gp, depth: ppd_icl.momentum(gp, depth)
    ).predict_distribution(QUERIES)
    truth = oracle(GP, CONTEXT, QUERIES)
    assert found.certified.all()
    assert np.all(abs(found.mean - truth.mean) <= found.error * truth.sd)


@pytest.mark.parametrize(
    "build",
    [
        lambda gp, depth: ppd_icl.richardson(gp, depth),
        lambda gp, depth: ppd_icl.momentum(gp.replace(noise=2 * gp.noise), depth),
        lambda gp, depth: ppd_icl.calibrated(
            gp, repeat([Layer(residual={"kernel": {}})])
        ),
    ],
)
def test_a_false_declaration_is_refused(build):
    with pytest.raises(InputError, match="declared calibrated, and is not"):
        fit(construction=ppd_icl.declare(calibrated=True)(build))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the intervals are likely too narrow")
@pytest.mark.parametrize("name", CONSTRUCTIONS)
def test_a_function_and_its_name_behave_alike(name):
    # Layers that find the hyperparameters take none, and have too few rows here.
    found = ("lengthscale", "amplitude", "noise") * ppd_icl.constructions.get(name).fits
    by_name, by_function = (
        fit(construction=c, **dict.fromkeys(found)).predict_distribution(QUERIES)
        for c in (name, CONSTRUCTIONS[name])
    )
    chex.assert_trees_all_equal(vars(by_name), vars(by_function))
    kind = "learnable" if ppd_icl.constructions.get(name).trainable else "fixed"
    small = SMALL | {"depth": max(4, ppd_icl.constructions.get(name).least_depth)}
    models = (
        ppd_icl.untrained(
            configure(**small, construction=c, prior=p, parameterization=kind)
        )
        for c, p in ((name, "mixture"), (CONSTRUCTIONS[name], priors.mixture))
    )
    chex.assert_trees_all_equal(*((m.params, m.weights) for m in models))


@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")  # It is shallow.
def test_the_estimators_mixture_is_the_mixture_transformers_own_answer(x64):
    grid = {"mixture_lengthscales": [0.7, 1.5], "mixture_noises": [0.4, 0.9]}
    found = fit(construction="mixture", depth=4, **grid).predict_distribution(QUERIES)
    settings, basis = priors.grid(GP, *grid.values()), 12**0.5 * np.eye(12)
    expected = mixture.mix(
        *jax.jit(mixture.heads, static_argnums=1)(settings, 4, CONTEXT, QUERIES, basis)
    )
    chex.assert_trees_all_close(found.distribution.parts, expected.parts)
    chex.assert_trees_all_close(found.distribution.weights, expected.weights, atol=1e-3)


class Constant(Family):
    """The same learned bins whatever the context."""

    def check(self, architecture):
        pass

    def init(self, model, key):
        return {"logits": jnp.zeros(model.architecture.bins)}

    def apply(self, model, context, queries, remat):
        log_p = jnp.tile(jax.nn.log_softmax(model.params["logits"]), (len(queries), 1))
        return HeadOutput(ppd_icl.Binned(model.edges, log_p), None)


@pytest.mark.slow
def test_a_new_family_trains_is_stored_and_is_evaluated(monkeypatch, tmp_path):
    monkeypatch.setitem(families.FAMILIES, "constant", Constant())
    ppd_icl.train(configure(**SMALL, construction="constant", steps=200), tmp_path)
    model = ppd_icl.load_model(tmp_path)
    # It can learn only the prior's own distribution of a label.
    variance = predict(model, CONTEXT, QUERIES).binned.variance
    np.testing.assert_allclose(variance, 1.04, rtol=0.2)
    table = ppd_icl.evaluate(model, [8]).set_index("metric")
    assert table.value.coverage_90 == pytest.approx(0.9, abs=0.05)


@struct.dataclass
class Dense(Solver):
    """A user's solver, whose mean is off by `shift` and says so."""

    gp: ppd_icl.GP
    rows: ppd_icl.Context
    floor: float = 0.0
    shift = 0.0

    @classmethod
    def condition(cls, gp, accuracy, context):
        return cls(gp, context.first_target())

    def solve(self, queries, joint=False):
        label = exact.posterior(self.gp, self.rows, queries)
        mean, variance = label.mean[:, None], label.variance[:, None] - self.gp.noise**2
        errors, none = (
            MomentErrors(self.shift + 0 * mean, 0 * mean),
            jnp.zeros(len(mean)),
        )
        return Solution(mean + self.shift, variance, errors, none, none)


@struct.dataclass
class Shifted(Dense):
    shift = 0.1


def test_a_users_solver_answers_and_its_own_bound_decides_the_certificate(tmp_path):
    fitted, truth = fit(construction=Dense), oracle(GP, CONTEXT, QUERIES)
    found = fitted.predict_distribution(QUERIES)
    chex.assert_trees_all_close(
        (found.mean, found.sd**2), (truth.mean, truth.variance), atol=1e-5
    )
    assert found.certified.all() and fitted.construction_ == f"{__name__}:Dense"
    fitted.save(path := tmp_path / "m.json")
    again = PPDRegressor.load(path, allow=[fitted.construction_])
    np.testing.assert_array_equal(again.predict(QUERIES), found.mean)
    with pytest.warns(ppd_icl.PPDWarning, match="8 of 8 queries are not certified"):
        shifted = fit(construction=Shifted).predict(QUERIES)
    np.testing.assert_allclose(shifted - found.mean, 0.1 * 1.2)


@pytest.mark.parametrize("options", [{"neighbors": 5}, {"bins": 512}, {"latent": True}])
def test_a_users_solver_works_with_the_options_around_it(options):
    bars = np.linspace(0.1, 0.5, len(CONTEXT.y))
    found, expected = (
        PPDRegressor(**GIVEN, **options, **own)
        .fit(CONTEXT.x, CONTEXT.y, noise_sd=bars)
        .predict(QUERIES, return_std=True)
        for own in ({"construction": Dense}, {"exact": True})
    )
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_what_a_users_solver_lacks_is_refused_by_name():
    with pytest.warns(ppd_icl.PPDWarning, match="no layers, so depth is ignored"):
        fitted = fit(construction=Dense, depth=8)
    with pytest.raises(InputError, match="gives no `factors`"):
        fitted.predict(QUERIES, return_cov=True)
    assert not hasattr(fitted, "weights_")
    with pytest.raises(InputError, match="of your own needs normal noise"):
        fit(construction=Dense, likelihood="student_t")
    with pytest.raises(InputError, match="gave moments for 1 of 2 targets"):
        both = np.column_stack([CONTEXT.y, -CONTEXT.y])
        PPDRegressor(**GIVEN, construction=Dense).fit(CONTEXT.x, both).predict(QUERIES)


def test_batches_change_no_answer_and_give_one_warning(monkeypatch):
    fitted = fit(construction=Shifted)
    with pytest.warns(ppd_icl.PPDWarning):
        whole = fitted.predict_distribution(QUERIES)
    monkeypatch.setattr("ppd_icl.predictor.model.BATCH", 3)
    with pytest.warns(ppd_icl.PPDWarning, match="8 of 8 queries") as caught:
        found = fitted.predict_quantiles(QUERIES, [0.2])
    np.testing.assert_allclose(found[:, 0], whole.quantile(0.2))
    assert len(caught) == 1


def test_a_solver_is_prepared_at_fit_and_never_again(monkeypatch):
    fitted = fit()
    again = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(again.predict(QUERIES), fitted.predict(QUERIES))
    monkeypatch.setattr("ppd_icl.predictor.plain.solving.TableSolver", None)
    assert fitted.predict_distribution(QUERIES).certified.all()
    with pytest.raises(dataclasses.FrozenInstanceError):
        fitted.model_.spec.method.depth = 3


@pytest.mark.parametrize(
    "function",
    [
        lambda q: ppd_icl.forward(ppd_icl.momentum(GP, 3), CONTEXT, q),
        lambda q: ppd_icl.trace(ppd_icl.momentum(GP, 3), CONTEXT, q),
        lambda q: literal.forward(ppd_icl.momentum(GP, 3), CONTEXT, q),
        lambda q: exact.posterior(GP, CONTEXT, q),
        lambda q: mixture.mixture(priors.grid(GP, [1], [1]), 3, CONTEXT, q),
        lambda q: kernels.linear(CONTEXT.x, q),
        lambda q: kernels.matern32(CONTEXT.x, q),
    ],
)
@pytest.mark.parametrize("queries", [QUERIES[0], QUERIES[:, :1], 1j * QUERIES])
def test_array_functions_check_rank_shape_and_type(function, queries):
    with pytest.raises(AssertionError, match="Chex"):
        function(queries)
