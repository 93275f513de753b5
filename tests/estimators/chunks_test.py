import threading

import jax
import numpy as np
import pytest
from support import finish, oracle, problem, start

from ppd_icl.predictor import runner
from ppd_icl.support import sharding

MESH = sharding.mesh(jax.devices()[:1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("count", "rows"), [(1, 9), (257, 9), (2500, 9), (600, 9999)])
def test_queries_keep_their_order_and_precision_in_one_shape(count, rows, dtype):
    queries, shapes, done = np.arange(count, dtype=dtype)[:, None] / 3, set(), []

    def double(chunk):
        shapes.add(chunk.shape)
        return 2 * chunk

    found = runner.run(
        double, (queries,), rows, MESH, advance=done.append, is_light=rows < 99
    )
    np.testing.assert_array_equal(found, 2 * queries, strict=True)
    assert len(shapes) == 1 and sum(done) == count


def test_an_error_in_a_chunk_is_raised_and_leaves_no_thread():
    def fail(chunk):
        raise ZeroDivisionError

    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        runner.run(fail, (np.zeros((600, 1), np.float32),), 1024, MESH)
    assert set(threading.enumerate()) <= before


SHARDED = """
import sys, jax, numpy as np, ppd_icl
assert jax.device_count() == 3
data, found = np.load(sys.argv[1]), []
for name in ("conjugate_gradient", "newton_schulz", "richardson"):
    model = ppd_icl.PPDRegressor(
        construction=name, lengthscale=[0.8, 1.3], amplitude=1.2, noise=0.5,
        prior_mean=0.0,
    )
    answers = model.fit(data["x"], data["y"]).predict_distribution(data["queries"])
    assert answers.certified.all()
    found.append([answers.mean, answers.sd])
np.save(sys.argv[2], found)
"""


@pytest.mark.slow
def test_queries_split_over_three_devices_match_scikit_learn(tmp_path):
    gp, context, queries = problem(q=1000)
    given, found = tmp_path / "given.npz", tmp_path / "found.npy"
    np.savez(given, x=context.x, y=context.y, queries=queries)
    finish(start("-c", SHARDED, given, found, devices=3))
    truth = oracle(gp, context, queries)
    sd = truth.variance**0.5
    assert np.max(abs(np.load(found) - [truth.mean, sd]) / sd) <= 0.01
