"""The compiled network, run in Flax, against our forward pass and scikit-learn."""

import dataclasses
import json
import shutil
import warnings
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from safetensors import numpy as safetensors
from scipy import special
from support import ROOT, oracle, problem, sklearn_gp, slow

import ppd_icl
from ppd_icl import (
    GP,
    Head,
    InputError,
    Layer,
    PPDWarning,
    bins,
    kernels,
    repeat,
    stock,
)
from ppd_icl.stock import accuracy, bin_head, llama, translation
from ppd_icl.transformer.finish import Finish

PRIOR, CONTEXT, QUERIES = problem(n=12)
TABLE = CONTEXT.x, CONTEXT.y, QUERIES


def tv(p, q):
    return abs(p - q).sum(-1).max() / 2


def ours(weights, edges, context=CONTEXT):
    normal = ppd_icl.moments(ppd_icl.forward(weights, context, QUERIES))
    return np.asarray(ppd_icl.bin_head(normal, edges).probabilities)


@pytest.fixture(scope="module")
def compiled():
    return stock.compile(ppd_icl.newton_schulz(PRIOR, 8, rows=12), PRIOR, 12)


@pytest.mark.parametrize("n", [12, 5])
def test_newton_schulz_gives_the_exact_gp_in_one_pass(compiled, n):
    rows = jax.tree.map(lambda a: a[:n], CONTEXT)
    truth = bins.integrate(oracle(PRIOR, rows, QUERIES), compiled.edges).probabilities
    assert tv(compiled.probabilities(rows.x, rows.y, QUERIES), truth) < 1e-3
    inputs = compiled.inputs(rows.x, rows.y, QUERIES)
    assert inputs["inputs_embeds"].shape == (1, n + 4, compiled.module.width)
    assert (
        not inputs["position_ids"].any() and 0 < compiled.error["tv_to_exact_gp"] < 1e-3
    )


def own_construction(gp, depth):
    """Gates, a root, full K and Q, a residual map, and heads on the token alone."""
    K, Q = np.array([[1, 0.3], [0, 0.8]]), np.array([[0.7, 0], [0.2, 1.1]])
    smooth = Head(
        {"a": {"label": 1}},
        {"a": {"label": 0.3}},
        mass={"one": 2},
        sink={"one": 0.5},
        root=True,
        K=K,
        Q=Q,
    )
    gated = Head(
        {"b": {"a": 0.1, "is_query": 1}},
        {"b": {"a": 1}},
        {"b": {"a": 0.2, "one": 1}},
        mass={"one": 1},
        sink={"one": 1},
        keys="all",
    )
    linear = Head({"mean": {"label": 0.05}}, score=("a", "b"), sink={"one": 2})
    alone = Head({"mean": {"a": 0.1}}, {"b": {"b": 0.5}}, score="b", keys="self")
    layers = [
        Layer((smooth,)),
        Layer((gated,), {"a": {"a": 0.5, "b": 0.2}}),
        Layer((linear, alone)),
    ]
    readout = {"mean": {"mean": 0.2, "b": 0.1}, "variance": {"one": 0.6}}
    channels = "one", "label", "is_query", "a", "b", "mean"
    return ppd_icl.Transformer(
        (repeat(layers, depth),), readout, gp.scales, gp.kernel, channels
    )


TRAINED = Finish(np.float32(0.5), 2.0, {"log_scale": np.array([0.1, -0.2])})
WEIGHTS = {
    "a trained head": lambda: ppd_icl.richardson(PRIOR, 8).replace(finish=TRAINED),
    "a user's own": lambda: own_construction(PRIOR, 1),
    "unnormalised": lambda: ppd_icl.richardson(PRIOR, 8, 0.05, normalize=False),
    "no sink": lambda: ppd_icl.richardson(PRIOR, 6, 0.5, sink=False),
    "momentum": lambda: ppd_icl.momentum(PRIOR, 8, scales=np.ones((6, 2))),
}


@pytest.mark.parametrize("name", [*list(WEIGHTS)[:2], *slow(*list(WEIGHTS)[2:])])
def test_other_weights_give_our_forward_pass(name):
    weights = WEIGHTS[name]()
    with warnings.catch_warnings(action="ignore"):  # Few are near the exact GP.
        compiled = stock.compile(weights, PRIOR, 16)
    assert tv(compiled.probabilities(*TABLE), ours(weights, compiled.edges)) < 2e-4
    assert len(compiled.inputs(*TABLE)["inputs_embeds"]) == len(QUERIES)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_the_labels_units_cost_no_accuracy(size):
    gp = GP(50 * PRIOR.lengthscale, size, size / 2)
    weights = ppd_icl.newton_schulz(gp, 8, rows=12)
    assert stock.compile(weights, gp, 12).error["tv_to_exact_gp"] < 1e-3


@pytest.mark.slow
def test_at_the_least_noise_narrow_weights_need_the_depth_that_is_advised():
    gp = GP(np.full(4, 0.8), 1.0, 0.02)
    with pytest.warns(PPDWarning, match="a greater depth"):
        stock.compile(ppd_icl.richardson(gp, 32), gp, 16)
    with warnings.catch_warnings(action="ignore"):
        compiled = stock.compile(ppd_icl.richardson(gp, 256), gp, 16)
    assert compiled.error["tv_to_weights"] < 1e-3


def test_the_slope_the_rational_root_and_the_silu_reciprocal():
    t = np.linspace(-0.4, 0.4, 100)
    found = sum(w * np.exp(k * t) for k, w in translation.slope().items())
    np.testing.assert_allclose(found, t, rtol=1e-6)
    D = np.geomspace(1, 257, 999)
    found = sum(a / (D + t) for a, t in translation.inverse_root(1, 257))
    np.testing.assert_allclose(found, D**-0.5, rtol=1e-5)
    tau = np.append(np.geomspace(0.005, 8, 999), [-0.01, -0.03])
    curves = bin_head.reciprocal(None, 0.04, 8)
    found = sum(a * (s := (t - tau) / w) * special.expit(s) for t, w, a in curves)
    np.testing.assert_allclose(found[:-2], 1 / tau[:-2], rtol=1e-4)
    np.testing.assert_allclose(found[-2:], 1 / tau[-2:], rtol=0.05)


ROUGH = dataclasses.replace(PRIOR, kernel=kernels.matern12)
QUIET = dataclasses.replace(PRIOR, noise=0.06)


@pytest.mark.parametrize(
    ("build", "gp", "rows", "cause"),
    [
        (ppd_icl.richardson, ROUGH, 8, "the kernel matern12"),
        (ppd_icl.conjugate_gradient, PRIOR, 8, "a guard"),
        (ppd_icl.expectation_propagation, PRIOR, 8, "a sublayer that is a formula"),
        (lambda *a: ppd_icl.newton_schulz(*a, span=4), PRIOR, 8, "spans"),
        (ppd_icl.newton_schulz, QUIET, 8, "too low .* float32; use at least 0.12"),
        (ppd_icl.newton_schulz, PRIOR, 257, "rows is 257; use 1 to 256"),
        (ppd_icl.richardson, PRIOR, 2049, "rows is 2049"),
    ],
)
def test_what_has_no_translation_is_refused_by_name(build, gp, rows, cause):
    with pytest.raises(InputError, match=cause):
        stock.compile(jax.eval_shape(lambda: build(gp, 16)), gp, rows)


def test_inputs_that_it_cannot_read_are_refused_or_warned_of(compiled):
    x, y, queries = TABLE
    for table, cause in (
        ((np.vstack([x, x]), np.append(y, y), queries), "reads 1 to 12"),
        ((x[:, :1], y, queries), r"give \[n, 2\]"),
        ((x, y * np.nan, queries), "missing or infinite"),
        ((x + 100, y, queries), "a row is over 40 lengthscales"),
        ((x, y, queries + 1000), "a query is over 100 lengthscales"),
    ):
        with pytest.raises(InputError, match=cause):
            compiled.inputs(*table)
    with pytest.warns(PPDWarning, match="outside the bins"):
        compiled.inputs(x, y + 100, queries)


def test_the_card_says_what_the_stream_holds(compiled):
    """The direction that it calls `mean` ends with the exact GP's mean."""
    [line] = [row for row in compiled.card.splitlines() if row.endswith("| `mean` |")]
    z, allowed = compiled.module.tokens(CONTEXT, QUERIES.astype("float32"))
    run = jax.jit(lambda *a: compiled.module.apply(*a, method="sequence"))
    stream = run({"params": compiled.params}, z[0], allowed)[1]
    found = stream[-1, -3:, int(line.split("|")[1])]
    np.testing.assert_allclose(found, oracle(PRIOR, CONTEXT, QUERIES).mean, atol=1e-3)


def test_a_folder_is_whole_or_refused(compiled, tmp_path):
    compiled.save(folder := tmp_path / "new/model")
    compiled.save(folder)
    again = stock.load(folder)
    chex.assert_trees_all_equal(
        (again.params, again.edges), (compiled.params, compiled.edges)
    )
    assert (again.module, again.card) == (compiled.module, compiled.card)
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted(
        [
            "new",
            "model",
            ".ppd-icl",
            "README.md",
            "config.json",
            "example.npz",
            "model.safetensors",
        ]
    )
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="not a folder of ppd-icl compile"):
        compiled.save(tmp_path)
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="is damaged"):
        stock.load(folder)


def test_a_card_that_was_edited_is_not_written_over(compiled, tmp_path):
    compiled.save(tmp_path)
    (tmp_path / "README.md").write_text(edited := compiled.card + "\nMy notes.\n")
    with pytest.raises(InputError, match="may have been edited"):
        compiled.save(tmp_path)
    assert stock.load(tmp_path).card == edited


def nan_weight(folder):
    weights = safetensors.load_file(folder / "model.safetensors")
    weights["lm_head.weight"][0, 0] = np.nan
    safetensors.save_file(weights, folder / "model.safetensors")


def setting(name, value):
    def edit(folder):
        stored = json.loads((folder / "config.json").read_text())
        stored["ppd_icl"][name] = value
        (folder / "config.json").write_text(json.dumps(stored))

    return edit


@pytest.mark.parametrize("name", ["compiled-v1", "compiled-v2"])
@pytest.mark.parametrize(
    "edit", [nan_weight, setting("anchor", 2.0), setting("rows", 9)]
)
def test_a_changed_weight_or_setting_is_refused_as_damage(name, edit, tmp_path):
    shutil.copytree(ROOT / "tests/stored" / name, tmp_path / name)
    edit(tmp_path / name)
    with pytest.raises(InputError, match="is damaged"):
        stock.load(tmp_path / name)


def test_the_example_has_the_networks_answer_and_shows_tf32(compiled, tmp_path):
    compiled.save(tmp_path)
    example = np.load(tmp_path / "example.npz")
    given = example["inputs_embeds"][0], example["attention_mask"][0, 0] == 0

    def gap(params):
        logits = compiled.module.apply({"params": params}, *given, method="sequence")[0]
        return tv(special.softmax(logits[-1:], 1), example["probabilities"])

    def in_tf32(w):
        return ((w.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)

    assert gap(compiled.params) < 1e-3 and "TF32" in compiled.card
    with mock.patch.object(llama, "matmul", lambda a, b: in_tf32(a) @ in_tf32(b)):
        assert not gap(compiled.params) < 0.005 and "sum() < 0.01" in compiled.card


def gaps_to_the_exact_gp(compiled, gp, x):
    """On labels that scikit-learn draws, with the last 8 of x as the queries."""
    rows = ppd_icl.Context(x[8:], np.zeros(len(x) - 8))
    y = sklearn_gp(gp, rows).L_ @ np.random.default_rng(0).normal(size=len(x) - 8)
    truth = bins.integrate(oracle(gp, ppd_icl.Context(x[8:], y), x[:8]), compiled.edges)
    return abs(compiled.probabilities(x[8:], y, x[:8]) - truth.probabilities).sum(1) / 2


@pytest.mark.slow
@pytest.mark.parametrize("construction", ["newton_schulz", "richardson"])
def test_the_manuals_model_holds_however_the_rows_are_spread(command, construction):
    status, _, err = command(f"compile --construction={construction} --output=m")
    compiled, rng = stock.load("m"), np.random.default_rng(0)
    worst = compiled.error["worst_tv_to_exact_gp"]
    assert (
        status == 0 and "warning" not in err and f"worst {worst:.2g}" in compiled.card
    )
    tables = [rng.normal(0, sd, (72, 4)) for sd in (0, 0.01, 0.1, 0.5, 2)]
    tables.append(rng.normal(0, 0.01, (72, 4)) + rng.choice([-1, 1], (72, 1)))
    for x in tables:
        gap = gaps_to_the_exact_gp(compiled, GP(np.full(4, 0.8)), x).mean()
        assert gap < min(0.02, 3 * worst)


@pytest.mark.slow
def test_a_depth_that_falls_short_is_warned_of_or_not_chosen(command, refused):
    err = command("compile --construction=richardson --depth=8 --rows=16 --output=m")[2]
    assert "from the exact GP" in err and "a greater depth" in err
    line = "compile --construction=richardson --step=1e-4 --rows=8 --output=other"
    assert "no depth up to 512" in refused(line)


@pytest.mark.slow
def test_the_search_for_a_depth_ends_at_the_most_layers_that_compile():
    """`momentum` has one more layer than its depth."""
    gp, tried = GP(np.ones(1)), []

    def build(depth):
        tried.append(ppd_icl.momentum(gp, depth, step=1e-9))
        return tried[-1]

    with pytest.raises(InputError, match="no depth up to 127"):
        accuracy.enough_depth(build, gp, 8, np.linspace(-4, 4, 33), 128)
    assert tried[-1].num_layers == 128


def test_rows_too_crowded_for_a_network_are_refused(compiled):
    """Rounding that the measurement finds sets the limit; here it is given."""
    limited = dataclasses.replace(compiled, crowding=10.0)
    x, y, queries = TABLE
    assert limited.inputs(x, y, queries)
    with pytest.raises(InputError, match="too crowded .* 12 lie near each"):
        limited.inputs(x / 1000, y, queries)


@pytest.mark.slow
def test_a_network_that_is_measured_to_fail_on_crowded_rows_refuses_them(command):
    """On rows that are one point, float32 takes momentum far from its weights."""
    assert command("compile --construction=momentum --output=m")[0] == 0
    compiled, x = stock.load("m"), np.random.default_rng(0).normal(0, 0.5, (72, 4))
    assert gaps_to_the_exact_gp(compiled, GP(np.full(4, 0.8)), x).mean() < 0.02
    with pytest.raises(InputError, match="too crowded"):
        compiled.inputs(0 * x[8:], np.zeros(64), x[:8])


def test_version_1_refuses_the_crowded_rows_that_its_card_misses(tmp_path):
    shutil.copytree(ROOT / "tests/stored/compiled-v1", folder := tmp_path / "m")
    setting("gp", {"lengthscale": [0.8] * 16, "amplitude": 1, "noise": 0.1})(folder)
    with pytest.raises(InputError, match="too crowded"):
        stock.load(folder).inputs(np.zeros((3, 16)), np.zeros(3), np.zeros((1, 16)))


def test_wide_weights_are_not_trained_nor_a_compiled_network_evaluated(compiled):
    config = ppd_icl.configure(module=compiled.module, d=2, n_min=12, n_max=12, steps=1)
    with pytest.raises(InputError, match="do not survive one step"):
        ppd_icl.train(config, params=compiled.params)
    with pytest.raises(InputError, match="evaluate takes a Model"):
        ppd_icl.evaluate(compiled, 16)


@pytest.mark.parametrize("name", ["compiled-v1", "compiled-narrow-v1", "compiled-v2"])
def test_a_stored_model_gives_the_answers_that_it_gave(name):
    answers = ROOT / f"tests/stored/answers-compiled-{name[-2:]}.json"
    stored = json.loads(answers.read_text())
    found = stock.load(ROOT / "tests/stored" / name).probabilities(*stored["table"])
    np.testing.assert_allclose(found, stored[name], atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give --output"),
        ("--output=m --rows=100000", "rows is 100000"),
        ("--output=m --noise=0.001", "too low"),
        ("--output=m --rows=256 --depth=99", "parameters, and the limit"),
        ("--output=m --depth=4000", "depth is 4000"),
        ("--output=m --d=3 --lengthscale=1,2", "2 lengthscales for 3 features"),
        ("--output=m --construction=mixture", "cannot hold a mixture"),
        ("--output=m --checkpoint=rbf-d4-L4-n128 --noise=1", "its own --noise"),
        ("--output=m --checkpoint=softmax-d8-L4-n128", "the kernel exponential"),
    ],
)
def test_the_command_refuses_in_one_line(refused, flags, cause, tmp_path):
    assert cause in refused(f"compile {flags}") and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_trains_in_the_one_loop_and_a_probe_finds_its_algorithm(tmp_path):
    from ppd_icl.experiments import stock as study

    curve = study.curve("the RBF prior", "random start", 0, 60, 16)
    assert curve.log_score.iloc[-1] < curve.log_score.iloc[0] - 0.2
    r2 = study.control(32).groupby(["state", "target"]).r2.max()
    assert r2["compiled", "richardson iterate 4"] > 0.999
    assert r2["random", "richardson iterate 4"] < 0.9
    config = ppd_icl.configure(
        module=stock.Llama(1, 8, 1, 4, 8, 8), d=1, bins=8, steps=2
    )
    ppd_icl.save_model(ppd_icl.train(config).model, tmp_path / "m.json")
    assert ppd_icl.load_model(tmp_path / "m.json").architecture == config.architecture
