"""What the default's programs are made of, and what passes between them."""

import jax
import numpy as np
import pytest
from jax.extend import core
from support import oracle, problem

import ppd_icl
from ppd_icl import Context, PPDRegressor
from ppd_icl.certify import audit
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.predictor import runner
from ppd_icl.solvers.audited import Audited
from ppd_icl.support import sharding
from ppd_icl.transformer import posterior

GP, CONTEXT, QUERIES = problem(n=300, q=5)
GIVEN = {"lengthscale": GP.lengthscale, "amplitude": 1.2, "noise": 0.5, "prior_mean": 0}


def products(program):
    """How many matmuls run at most. A loop of unknown length fails."""
    count = 0
    for equation in program.eqns:
        assert equation.primitive.name != "while"
        inner = [products(each) for each in core.jaxprs_in_params(equation.params)]
        count += equation.primitive.name == "dot_general"
        count += equation.params.get("length", 1) * max(inner, default=0)
    return count


@pytest.mark.parametrize(("n", "span"), [(640, 128), (20_096, 128), (40_000, 1024)])
@pytest.mark.parametrize("looks_twice", [False, True])
def test_a_chunk_takes_at_most_64_products_in_loops_of_known_length(
    n, span, looks_twice
):
    gp = ppd_icl.GP(np.ones(8))

    def read(rows, probes):
        found = ppd_icl.condition(ppd_icl.newton_schulz(gp, 12, span=span), rows)
        held = found.cache.channels["z"], found.cache.pooled["z", "label"]
        checked, floor, scales = audit.measure(gp, rows, *held, probes, 0.04, span)
        checked = checked.sharpened(checked, scales) if looks_twice else checked
        return Audited(found, gp, Accuracy(0.01, 0.04), checked, floor)

    x, y, probes = (
        jax.ShapeDtypeStruct((n, k), np.float32) for k in (8, 1, audit.PROBES)
    )
    solver = jax.eval_shape(
        read, Context(x, y, jax.ShapeDtypeStruct((n,), bool)), probes
    )
    program = jax.make_jaxpr(Audited.solve)(solver, np.zeros((1024, 8), np.float32))
    assert 5 < products(program.jaxpr) <= 64


def test_one_number_comes_back_between_reading_the_rows_and_answering(monkeypatch):
    model, fetched = PPDRegressor(**GIVEN).fit(CONTEXT.x, CONTEXT.y), []
    kind, extend = type(jax.numpy.zeros(())), posterior.extend

    def read(*inputs):
        fetched.clear()
        return extend(*inputs)

    def watch(name):
        original = getattr(kind, name)
        monkeypatch.setattr(
            kind, name, lambda a, *r, **k: (fetched.append(a), original(a, *r, **k))[1]
        )

    for name in ("__array__", "__float__", "__int__", "__bool__", "copy_to_host_async"):
        watch(name)
    # NumPy reads a CPU's array without asking, so look at what the solver holds too.
    monkeypatch.setattr(posterior, "extend", read)
    solver = model.fit(CONTEXT.x, CONTEXT.y).model_.solver.solver
    assert model.precision_ == "float32" and [a.shape for a in fetched] == [()]
    assert all(isinstance(a, jax.Array) for a in jax.tree.leaves(solver))


def test_an_accelerator_gets_long_spans_and_large_chunks(monkeypatch):
    mesh = sharding.local()
    assert (sharding.span(mesh), sharding.chunk(mesh, 20_000)) == (128, 512)
    monkeypatch.setattr(sharding, "_is_cpu", lambda mesh: False)
    assert runner.chunk_size(10_000, sharding.chunk(mesh, 20_000)) == 4096
    model = PPDRegressor(**GIVEN).fit(CONTEXT.x, CONTEXT.y)
    found = model.predict_distribution(QUERIES)
    assert model.weights_.span == 1024 and found.certified.all()
    np.testing.assert_allclose(found.mean, oracle(GP, CONTEXT, QUERIES).mean, atol=1e-3)


def test_float32_is_not_tried_where_rounded_features_would_fail_it(monkeypatch):
    tried, extend = [], posterior.extend
    monkeypatch.setattr(
        posterior, "extend", lambda *a: (tried.append(a[1].x.dtype), extend(*a))[1]
    )
    far = np.linspace(0, 400, 300)[:, None]
    PPDRegressor(lengthscale=1, amplitude=1, noise=0.2).fit(far, np.sin(far[:, 0]))
    assert tried == [np.float64]
