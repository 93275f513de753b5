"""A user's module, prior, loss, optimizer, parameters and callback in the one loop."""

import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
import researcher
from researcher import Line, Logits, lines, squared_error, steps
from tensorboardX.proto import event_pb2

import ppd_icl
from ppd_icl import InputError, PPDWarning, configure, evaluate, train, untrained
from ppd_icl.support import sharding
from ppd_icl.training import step

ADAM = optax.adamw(0.03)
OWN = {"module": Line(), "prior": lines, "n_min": 8, "n_max": 8, "optimizer": ADAM}
OWN |= {"batch": 16, "queries": 4, "bins": 64, "steps": 12}
NAMES = ["researcher:Line", "researcher:lines"]


def metrics(model, n=8, **options):
    return evaluate(model, n, contexts=64, **options).set_index("metric").value


def stop_after(last):
    def callback(step, model, loss):
        if step == last:
            raise StopIteration

    return callback


@pytest.fixture(scope="module")
def trained():
    return train(configure(**OWN | {"steps": 400, "loss": "kl"})).model


@pytest.mark.slow
def test_a_module_learns_a_simulators_true_ppd(trained):
    before, after = metrics(untrained(configure(**OWN))), metrics(trained)
    assert after.binned_tv < 0.05 and before.binned_tv > 0.2
    assert after.coverage_90 == pytest.approx(0.9, abs=0.03)


def test_under_another_prior_it_is_scored_by_that_one(trained):
    found = metrics(trained, prior=functools.partial(lines, noise=0.75))
    # Intervals made for a noise of 0.5 hold about 2Φ(1.645 · 0.5 / 0.75) − 1.
    assert found.coverage_90 == pytest.approx(0.73, abs=0.04)
    with pytest.warns(PPDWarning, match="outside the model's bins"):
        metrics(trained, prior=functools.partial(lines, noise=9.0))
    with pytest.raises(InputError, match="takes 1 features"):
        metrics(trained, prior=ppd_icl.TaskDistribution(d=3))


def test_a_module_is_probed_layer_by_layer(trained):
    table = ppd_icl.probe(trained, 8, contexts=64, targets=[])
    assert set(table.target) == {"exact mean", "exact variance"}
    assert table[table.target == "exact mean"].r2.iloc[-1] > 0.99


@pytest.mark.slow
def test_a_prior_with_no_truth_gets_the_metrics_that_need_none():
    run = train(configure(prior=steps, depth=3, steps=3, bins=16, batch=2))
    found = metrics(run.model, 12)
    assert np.isfinite(found[["log_score", "crps", "coverage_90"]]).all()
    assert not {"kl", "binned_tv"} & set(found.index)
    with pytest.raises(InputError, match="draws 12 rows"):
        metrics(run.model, 13)


def test_the_update_is_the_optimizers_on_the_losss_gradient():
    settings = OWN | {"optimizer": optax.sgd(0.1), "loss": squared_error, "steps": 1}
    config = configure(**settings)
    start = jax.tree.map(lambda a: a + 0.1, untrained(config).params)
    n, mesh = np.full(16, 8, np.int32), sharding.mesh()
    batch = step.draw_batch(config.architecture.tasks, 0, 0, n, 8, 4, mesh, True)

    def loss(params, task):
        normal = Line().apply({"params": params}, task.context, task.queries)
        mean = ppd_icl.bin_head(normal, untrained(config).edges).mean
        return ((mean - task.targets) ** 2).mean()

    gradient = jax.jit(jax.grad(lambda p: jax.vmap(loss, (None, 0))(p, batch).mean()))
    expected = jax.tree.map(lambda p, g: p - 0.1 * g, start, gradient(start))
    found = train(config, params=start).model.params
    chex.assert_trees_all_close(found, expected, atol=1e-5)


def test_it_resumes_exactly_and_a_finished_run_is_extended(tmp_path):
    whole = train(configure(**OWN))
    short = configure(**OWN | {"steps": 8})
    assert len(train(short, tmp_path, callback=stop_after(5)).history) == 5
    train(short, tmp_path)
    extended = train(configure(**OWN), tmp_path)
    chex.assert_trees_all_equal(extended.model.params, whole.model.params)
    pd.testing.assert_frame_equal(extended.history, whole.history)
    loaded = ppd_icl.load_model(tmp_path, allow=NAMES)
    chex.assert_trees_all_equal(loaded.params, whole.model.params)
    with pytest.raises(InputError, match="steps was 12 and is now 8"):
        train(short, tmp_path)


def nameless(noise=0.5, power=2, **changes):
    """New objects at each call, whose names say nothing."""
    return configure(
        **OWN | {"steps": 1, "prior": functools.partial(lines, noise=noise)} | changes,
        loss=lambda output, task: (output.binned.mean - task.targets) ** power,
    )


def test_changed_code_is_not_mixed_into_a_run(tmp_path):
    train(nameless(), tmp_path)
    for config, cause in [
        (nameless(noise=0.6), "the prior now computes"),
        (nameless(power=4), "the loss now computes"),
        (nameless(optimizer=optax.adamw(0.04)), "the optimizer now computes"),
        (nameless(module=Line(4)), "module was"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(config, tmp_path)
    assert len(train(nameless(steps=2), tmp_path).history) == 2


def test_a_changed_global_of_a_construction_is_seen(tmp_path, monkeypatch):
    small = {"d": 2, "depth": 3, "n_min": 8, "n_max": 8, "steps": 1}
    config = configure(**small, construction=researcher.halved)
    train(config, tmp_path)
    monkeypatch.setattr(researcher, "STEP", 0.4)
    with pytest.raises(InputError, match="the model now computes"):
        train(config, tmp_path)


def events(folder):
    """TFRecords: a length, its checksum, the message, and its checksum."""
    for path in sorted(folder.iterdir(), key=lambda path: path.suffix):
        data = path.read_bytes()
        while data:
            size = int.from_bytes(data[:8], "little")
            event = event_pb2.Event.FromString(data[12 : 12 + size])
            yield from (
                (event.step, v.tag, v.simple_value) for v in event.summary.value
            )
            data = data[16 + size :]


def test_a_callbacks_numbers_reach_the_history_and_tensorboard(tmp_path):
    def watch(step, model, loss):
        return {"twice": 2 * loss} if step % 4 == 0 else None

    options = {"callback": watch, "tensorboard": True, "checkpoint_every": 5}
    train(configure(**OWN | {"steps": 7}), tmp_path, **options)
    history = train(configure(**OWN), tmp_path, **options).history
    np.testing.assert_array_equal(history.twice.dropna(), 2 * history.loss[3::4])
    shown = pd.DataFrame(events(tmp_path / "tensorboard")).pivot(columns=1, index=0)[2]
    np.testing.assert_array_equal(shown[list(history)], history)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, context, queries):
        return nn.Dense(64)(nn.BatchNorm(use_running_average=False)(queries))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"module": Logits(), "bins": 16, "n_max": 16}, "changes with the padding"),
        ({"module": Logits(5)}, "set bins to match"),
        ({"module": Noisy()}, "keeps .'batch_stats'."),
        ({"module": Line}, "give an instance"),
        ({"depth": 3}, "its own depth"),
        ({"learning_rate": 0.1}, "its own learning rate"),
        ({"optimizer": "adam"}, "not optax's"),
        ({"prior": steps, "loss": "kl"}, "no closed form"),
        ({"prior": lambda key: 3.0}, "returns a float"),
        ({"prior": lambda key, n, q: np.asarray(key)}, "write it in JAX"),
        ({"loss": lambda output: 0}, "the loss fails"),
        ({"inputs": "uniform"}, "draws its own inputs"),
    ],
)
def test_what_cannot_work_is_refused_by_name(change, cause):
    with pytest.raises(InputError, match=cause):
        train(configure(**OWN | change))


def test_parameters_of_another_shape_are_refused():
    other = untrained(configure(**OWN | {"module": Line(3)})).params
    with pytest.raises(InputError, match=r"params has \(3, 2\) at Dense_0.kernel"):
        train(configure(**OWN), params=other)
