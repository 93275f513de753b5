"""What accelerators need, tried on CPU devices, lowered text and a bucket in memory."""

import errno
import io
import pathlib
import signal
import socket
import sys

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import finish, hostname_is_loopback, oracle, slow, start

import ppd_icl
from ppd_icl import PPDWarning, configure, kernels, load_model
from ppd_icl.evaluation import scores
from ppd_icl.launch import hosts
from ppd_icl.training import checkpoints

SETTINGS = {"d": 2, "depth": 3, "n_min": 12, "n_max": 16, "steps": 30, "queries": 4}
FLAGS = " ".join(f"--{name}={value}" for name, value in SETTINGS.items())
CONFIG = configure(**SETTINGS)


class Bucket(MemoryFileSystem):
    protocol = ("gs", "gcs")
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for protocol in Bucket.protocol:
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, protocol, Bucket)
    yield Bucket()
    Bucket.store.clear()
    Bucket.pseudo_dirs[:] = [""]


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(bucket, command, tmp_path):
    line = f"train --workdir=gs://b/run {FLAGS} --checkpoint_every=10 --tensorboard"
    assert command(line)[0] == 0
    assert sorted(bucket.ls("b/run/checkpoints", detail=False))[-1].endswith("/30")
    bucket.rm("b/run/checkpoints/30", recursive=True)
    assert command(line)[0] == 0
    expected = ppd_icl.train(CONFIG).model
    for source in ("gs://b/run", "gs://b/run/model.json"):
        chex.assert_trees_all_equal(load_model(source).params, expected.params)
    line = "evaluate --checkpoint=gs://b/run --n=8 --contexts=2 --output=gs://b/e.csv"
    assert command(line)[0] == 0
    assert set(pd.read_csv(io.BytesIO(bucket.cat("b/e.csv"))).n) == {8}
    assert bucket.cat("b/run/loss.png").startswith(b"\x89PNG")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_predictions_and_figures_go_to_a_bucket(bucket, command, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n0,1\n1,2\n2,0\n")
    given = "--lengthscale=1 --amplitude=1 --noise=0.2 --exact --grid=3"
    outputs = "--output=gs://b/p.csv --plot=gs://b/p.png --save=gs://b/m.json"
    assert command(f"predict --data=t.csv --target=y {given} {outputs}")[0] == 0
    status, out, _ = command("predict --model=gs://b/m.json --grid=3")
    assert status == 0 and out.encode() == bucket.cat("b/p.csv")
    assert command("reproduce --figure=relu_head --output=gs://b/o")[0] == 0
    assert bucket.cat("b/o/relu_head.png").startswith(b"\x89PNG")
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


# `train`, which gets SIGTERM in its 13th step.
TERMINATED = """
import os, signal, sys, time
from ppd_icl.launch.main import main
from ppd_icl.training import step
advance = step.advance
def interrupted(state, config, count, mesh):
    if count == 12 and "--process_id=0" not in sys.argv:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1 * (count > 11))
    return advance(state, config, count, mesh)
step.advance = interrupted
sys.exit(main(["train", *sys.argv[1:]]))
"""


@pytest.mark.parametrize("processes", [1, *slow(2)])
def test_sigterm_saves_and_the_run_goes_on_to_the_same_weights(tmp_path, processes):
    flags, each = [f"--workdir={tmp_path}", *FLAGS.split(), "--steps=100"], [[]]
    if processes > 1:
        if not hostname_is_loopback():
            pytest.skip("gloo would listen on a real interface")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            flags += [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
        each = [["--processes=2", f"--process_id={i}"] for i in range(2)]
    hosts = [start("-c", TERMINATED, *flags, *own) for own in each]
    try:
        errors = [host.communicate(timeout=600)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert {host.returncode for host in hosts} == {128 + signal.SIGTERM}, errors
    assert "stopped by SIGTERM" in errors[0] and "Traceback" not in "".join(errors)
    assert 13 <= checkpoints.latest_step(tmp_path) < (14 if processes == 1 else 100)
    config = configure(**SETTINGS | {"steps": 100})
    resumed, whole = (ppd_icl.train(config, where).model for where in (tmp_path, None))
    chex.assert_trees_all_close(resumed, whole, atol=1e-3 * (processes > 1), rtol=0)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("is_slurm", "bind"), [(False, "node0:1"), (True, None)])
def test_slurm_keeps_its_bind_address(monkeypatch, is_slurm, bind):
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **k: asked.update(k))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    if is_slurm:
        monkeypatch.setenv("SLURM_JOB_ID", "1")
    hosts.join("node0:1", 2, 0)
    assert asked["coordinator_bind_address"] == bind


@pytest.mark.parametrize("disk", ["state", "checkpoints/31"])
def test_a_full_disk_loses_no_checkpoint(tmp_path, monkeypatch, refused, disk):
    ppd_icl.train(CONFIG, tmp_path / "w")
    before = load_model(tmp_path / "w")

    def full(path, data, write=pathlib.Path.write_bytes):
        if disk not in str(path):
            return write(path, data)
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "write_bytes", full)
        assert "No space left" in refused(f"train --workdir=w {FLAGS} --steps=31")
    chex.assert_trees_all_equal(load_model(tmp_path / "w"), before)


@pytest.mark.parametrize("part", ["metadata", "state"])
def test_a_truncated_checkpoint_is_named_and_kept(tmp_path, refused, part):
    ppd_icl.train(CONFIG, tmp_path / "w")
    for path in (tmp_path / "w/checkpoints/30" / part).rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "30 is damaged" in refused(f"train --workdir=w {FLAGS}")
    (tmp_path / "w/checkpoints/30").rename(tmp_path / "away")
    assert len(ppd_icl.train(CONFIG, tmp_path / "w").history) == 30


@pytest.mark.parametrize(
    "name", [k for k in kernels.KERNELS.values() if kernels.traits(k).is_stationary]
)
def test_kernels_ask_for_an_accurate_exp(name):
    x = np.ones((2, 2), np.float32)
    kernel = jax.jit(kernels.get(name))
    exps = [
        line for line in str(kernel.trace(x, x).jaxpr).splitlines() if " exp" in line
    ]
    assert exps and all("HIGHEST" in line for line in exps)
    assert "result_accuracy_mode<HIGHEST>" in kernel.lower(x, x).as_text()


def test_the_truth_holds_at_low_noise_or_evaluate_says_not():
    tasks = ppd_icl.TaskDistribution(d=1, noise=0.003)
    task = jax.tree.map(lambda a: a[0], scores.draw(tasks, 64, 2, 8))
    gp, context, queries = jax.tree.map(
        np.float64, (tasks.typical_gp(), task.context, task.queries)
    )
    truth = oracle(gp, context, queries)
    assert np.max(abs(task.truth.mean - truth.mean) / truth.sd) < 0.01
    np.testing.assert_allclose(task.truth.variance, truth.variance, rtol=0.01)
    with pytest.warns(PPDWarning, match="not to be trusted"):
        scores.draw(ppd_icl.TaskDistribution(d=1, noise=1e-6), 8, 2, 2)


# Device 0 stands for the host, and the others for accelerators. It prints each program
# with float64 that was compiled for one of those.
FLOAT64_ON_ACCELERATORS = """
import warnings, jax, numpy as np, ppd_icl
from jax._src import compiler
from ppd_icl.support import sharding
sharding.accelerators = lambda: jax.devices()[1:]
jax.config.update("jax_default_device", jax.devices()[1])
compile, seen = compiler.compile_or_get_cached, []
def watched(backend, module, devices, *rest, **more):
    if any(device.id for device in devices.flat):
        seen.append(module)
        if "f64" in str(module):
            print(str(module).splitlines()[0])
    return compile(backend, module, devices, *rest, **more)
compiler.compile_or_get_cached = watched
warnings.simplefilter("ignore")
x = np.random.default_rng(0).uniform(0, 5, (40, 2))
y = np.round(3 + 2 * np.sin(x[:, 0]))
for options in OPTIONS:
    model = ppd_icl.PPDRegressor(precision="float32", **options).fit(x, y)
    found = model.predict_distribution(x[:5])
    assert np.isfinite([found.quantile(0.9), found.crps(y[:5])]).all(), options
    assert seen, options
    seen.clear()
"""


@pytest.mark.slow
def test_float32_sends_no_float64_to_an_accelerator():
    options = [
        {},
        {"construction": "conjugate_gradient", "bins": 32},
        {"construction": "richardson", "depth": 8, "noise": 2.0},
        {"construction": "mixture", "depth": 32},
        {"exact": True},
        {"neighbors": 8},
        {"likelihood": "poisson"},
    ]
    script = f"OPTIONS = {options}\n{FLOAT64_ON_ACCELERATORS}"
    assert finish(start("-c", script, devices=3)) == ""


SHARDED_EVALUATION = """
import jax, ppd_icl
from ppd_icl.evaluation import scores
model = ppd_icl.untrained(ppd_icl.configure(d=2, depth=3))
batch = scores.draw(model.architecture.tasks, 64, 16, 4)
for array in (batch.context.x, scores.predict_batch(model, batch).mean):
    assert {len(shard.data) for shard in array.addressable_shards} == {2}
print(ppd_icl.evaluate(model, 64, 13, 4).to_csv())
"""


@pytest.mark.slow
def test_evaluation_is_split_over_eight_devices_with_the_same_scores():
    found = pd.read_csv(io.StringIO(finish(start("-c", SHARDED_EVALUATION, devices=8))))
    model = ppd_icl.untrained(configure(d=2, depth=3))
    expected = ppd_icl.evaluate(model, 64, 13, 4)
    np.testing.assert_allclose(found.value, expected.value, rtol=1e-3)
