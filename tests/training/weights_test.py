"""A model is its weights: in memory, exported, and in its file."""

import functools
import json
import sys

import chex
import jax
import numpy as np
import pytest
import researcher
from support import ROOT, problem

import ppd_icl
from ppd_icl import Head, InputError, Layer, PPDWarning, configure, load_model
from ppd_icl.evaluation import probes
from ppd_icl.models.model import predict
from ppd_icl.transformer import literal

SMALL = {"d": 2, "depth": 4, "bins": 64, "n_min": 12, "n_max": 12}
GP, CONTEXT, QUERIES = jax.tree.map(np.float32, problem())


def moved(**settings):
    """As if trained: no parameter is at its start."""
    model, rng = (
        ppd_icl.untrained(configure(**SMALL | settings)),
        np.random.default_rng(0),
    )
    shake = lambda a: a + np.float32(0.1 * rng.standard_normal(a.shape))  # noqa: E731
    return model.replace(params=jax.tree.map(shake, model.params))


def probabilities(model):
    return predict(model, CONTEXT, QUERIES).binned.probabilities


@pytest.mark.parametrize("head", ["formula", "bounded", "mlp"])
@pytest.mark.parametrize("forward", [ppd_icl.forward, literal.forward])
def test_the_weights_alone_give_the_models_answer(head, forward):
    model = moved(head=head, attention="full")
    found = ppd_icl.moments(forward(model.weights, CONTEXT, QUERIES))
    expected = predict(model, CONTEXT, QUERIES).continuous
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-6)


def in_numpy(*inputs):
    """The twenty lines that the manual prints."""
    page, names = (ROOT / "docs/workbench.md").read_text(), {"np": np}
    exec(page[page.index("def run_network") : page.index("\narrays = ")], names)
    return names["run_network"](*inputs)


@pytest.mark.parametrize("settings", [{}, {"attention": "full", "head": "bounded"}])
def test_the_export_runs_in_numpy_and_as_a_flax_module(settings, tmp_path):
    model = moved(**settings)
    arrays, module, params = ppd_icl.export(model)
    np.savez(tmp_path / "a.npz", **arrays)
    arrays = dict(np.load(tmp_path / "a.npz"))
    by_numpy = [in_numpy(arrays, CONTEXT.x, CONTEXT.y, query) for query in QUERIES]
    logits = jax.jit(module.apply)({"params": params}, CONTEXT, QUERIES)
    for found in (np.array(by_numpy), jax.nn.softmax(logits)):
        assert abs(found - probabilities(model)).sum(1).max() / 2 < 1e-3


def test_a_modules_export_is_itself():
    settings = {"module": researcher.Logits(), "prior": researcher.steps, "bins": 16}
    model, task = (
        ppd_icl.untrained(configure(**settings)),
        researcher.steps(jax.random.key(0)),
    )
    arrays, module, params = ppd_icl.export(model)
    assert set(arrays) == {"Dense_0.kernel", "Dense_0.bias", "edges"}
    chex.assert_trees_all_close(
        jax.nn.softmax(module.apply({"params": params}, task.context, task.queries)),
        predict(model, task.context, task.queries).binned.probabilities,
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"head": "mlp"}, "no ReLU network"),
        ({"construction": "newton_schulz"}, "cached"),
    ],
)
def test_what_is_not_the_papers_network_is_not_exported(settings, cause):
    with pytest.raises(InputError, match=cause):
        ppd_icl.export(moved(**settings))


def test_k_and_q_are_full_matrices_that_may_differ(x64):
    K, Q = np.random.default_rng(1).standard_normal((2, 3, 2))
    gp, context, queries = problem()
    layer = Layer((Head({"mean": {"label": 1}}, K=K, Q=Q),))
    weights = ppd_icl.richardson(gp, 2).replace(blocks=(ppd_icl.repeat([layer]),))
    gaps = (queries @ Q.T)[:, None] - (context.x @ K.T)[None]
    expected = np.exp(-(gaps**2).sum(-1) / 2) @ context.y
    for trace in (ppd_icl.trace, literal.trace):
        found = trace(weights, context, queries)["mean"][-1, :, -1]
        np.testing.assert_allclose(found, expected)


@pytest.mark.slow
def test_training_moves_k_from_q_and_their_zeros_from_zero():
    model = ppd_icl.train(configure(**SMALL, attention="full", steps=5)).model
    head = model.weights.blocks[-1].layers[0].heads[0]
    assert np.all(head.K[:, 0, 1] != 0) and np.all(head.K != head.Q)


@pytest.mark.slow
def test_a_probe_finds_newton_schulzs_own_iterates():
    config = configure(**SMALL, construction="momentum", parameterization="fixed")
    model = ppd_icl.untrained(config)
    task = model.architecture.tasks.sample(jax.random.key(0), 12, 3)
    found = probes.iterates(model, task, 9, "ns", "newton_schulz")
    errors = [abs(found[f"ns iterate {t}"] - task.truth.mean).max() for t in (1, 9)]
    assert errors[0] > 0.01 and errors[1] < 1e-4
    table = ppd_icl.probe(model, 12, 2, 64, targets=["momentum", "newton_schulz"])
    best = table.groupby("target").r2.max()
    assert best["momentum iterate 2"] > 0.9999 > best["newton_schulz update 2"]


@pytest.fixture
def saved(tmp_path):
    model = moved(construction=researcher.halved)
    ppd_icl.save_model(model, tmp_path / "m.json")
    return tmp_path / "m.json", probabilities(model)


def test_a_file_opens_without_the_code_that_built_it(saved, monkeypatch):
    path, expected = saved
    monkeypatch.setitem(sys.modules, "researcher", None)
    for allow in ([], ["researcher:halved"]):
        model = load_model(path, allow=allow)
        chex.assert_trees_all_close(probabilities(model), expected, atol=1e-6)
    assert ppd_icl.evaluate(model, 8, contexts=2).value.notna().all()
    ppd_icl.save_model(model, path)
    chex.assert_trees_all_equal(load_model(path, allow=[]).weights, model.weights)


def test_changed_code_does_not_change_a_saved_model(saved, monkeypatch):
    monkeypatch.setattr(researcher, "STEP", 0.1)
    jax.clear_caches()
    with pytest.warns(PPDWarning, match="runs on its stored weights"):
        model = load_model(saved[0], allow=["researcher:halved"])
    chex.assert_trees_all_close(probabilities(model), saved[1], atol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(ppd_icl.richardson, step=0.3),
        lambda gp, depth: ppd_icl.richardson(gp, depth, 0.3),
    ],
)
def test_a_partial_or_a_lambda_works_after_loading(build, tmp_path):
    model = moved(construction=build)
    ppd_icl.save_model(model, tmp_path / "m.json")
    found = probabilities(load_model(tmp_path / "m.json"))
    chex.assert_trees_all_close(found, probabilities(model), atol=1e-6)


@pytest.mark.parametrize(
    "kernel", [functools.partial(researcher.cauchy), lambda x, y: x @ y.T]
)
def test_a_kernel_with_no_name_is_not_saved(kernel, tmp_path):
    with pytest.raises(InputError, match="kernel cannot be saved"):
        ppd_icl.save_model(moved(kernel=kernel), tmp_path / "m.json")
    assert not list(tmp_path.iterdir())


def test_loading_runs_only_the_code_in_allow(tmp_path, refused):
    path = tmp_path / "m.json"
    ppd_icl.save_model(moved(kernel=researcher.cauchy), path)
    with pytest.raises(InputError, match=r"allow=\['researcher:cauchy'\]"):
        load_model(path)
    assert load_model(path, allow=["researcher:cauchy"]).gp.kernel is researcher.cauchy
    assert "researcher:cauchy, which is not allowed" in refused(
        f"evaluate --checkpoint={path} --allow=other:name"
    )


@pytest.mark.parametrize(
    "name", ["math:hypot", "researcher:nn.module.functools.reduce"]
)
@pytest.mark.parametrize("place", ["prior", "construction", "kernel"])
def test_the_standard_library_is_never_loaded(saved, name, place):
    stored = json.loads(saved[0].read_text())
    stored["settings"][place] = name
    saved[0].write_text(json.dumps(stored))
    with pytest.raises(InputError, match="standard library"):
        load_model(saved[0], allow=[name, "researcher:halved"])


@pytest.mark.parametrize("n", [8, np.int64(8), np.array([8]), range(8, 9)])
def test_evaluate_takes_any_kind_of_n(n):
    assert set(ppd_icl.evaluate(moved(), n, contexts=2).n) == {8}
