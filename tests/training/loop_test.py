import dataclasses
import json
import shutil
import signal
import socket

import chex
import numpy as np
import pandas as pd
import pytest
from support import ROOT, finish, hostname_is_loopback, slow, start

import ppd_icl
from ppd_icl import DivergenceError, InputError, configure, load_model, train
from ppd_icl.training import checkpoints, step

SETTINGS = {"d": 2, "depth": 3, "n_min": 12, "n_max": 16, "steps": 30, "queries": 4}
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()] + [
    "--checkpoint_every=10"
]
CONFIG = configure(**SETTINGS)

# Runs `train`, and kills it as the checkpoint of step 20 is about to be marked whole.
KILLED_IN_A_SAVE = """
import os, signal, sys
def hook(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("20/metadata/metadata"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
from ppd_icl.launch.main import main
main(["train", *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    finish(start(ROOT / "launch/train.py", f"--workdir={path}", *FLAGS))
    return path


def losses(workdir):
    return pd.read_csv(workdir / "metrics.csv").loss.to_numpy()


def test_a_run_leaves_its_metrics_plot_and_model(workdir, command):
    assert len(losses(workdir)) == 30 and (workdir / "loss.png").stat().st_size > 1000
    chex.assert_trees_all_equal(load_model(workdir), load_model(workdir / "model.json"))
    assert (
        command(
            f"evaluate --checkpoint={workdir} --n=12,16 --contexts=4 --output=e.csv"
        )[0]
        == 0
    )
    table = pd.read_csv("e.csv")
    assert set(table.n) == {12, 16} and table[["value", "stderr"]].notna().all(
        axis=None
    )


@pytest.mark.slow
def test_training_improves_the_model_with_one_compilation_for_each_size():
    config, before = (
        configure(**SETTINGS | {"n_max": 24, "steps": 250, "depth": 4}),
        step.loss_and_gradient._cache_size(),
    )
    models = ppd_icl.untrained(config), train(config).model
    assert step.loss_and_gradient._cache_size() - before == 2
    old, new = (ppd_icl.evaluate(m, [16]).set_index("metric").value.kl for m in models)
    assert new < 0.7 * old


@pytest.mark.slow
def test_killed_in_a_save_it_resumes_to_the_same_weights(workdir, tmp_path):
    victim = start("-c", KILLED_IN_A_SAVE, f"--workdir={tmp_path}", *FLAGS)
    victim.communicate(timeout=600)
    assert (
        victim.returncode == -signal.SIGKILL and checkpoints.latest_step(tmp_path) == 10
    )
    assert list(tmp_path.glob("checkpoints/20/state/*"))
    (tmp_path / "checkpoints/25").mkdir()
    resumed = train(CONFIG, tmp_path, checkpoint_every=7)
    chex.assert_trees_all_equal(resumed.model.params, load_model(workdir).params)
    np.testing.assert_array_equal(losses(tmp_path), losses(workdir))


@pytest.mark.slow
@pytest.mark.parametrize("devices", [8, *slow(3)])
def test_a_checkpoint_goes_on_over_more_devices_with_the_same_losses(
    workdir, tmp_path, devices
):
    shutil.copytree(workdir / "checkpoints/20", tmp_path / "checkpoints/20")
    finish(
        start(
            ROOT / "launch/train.py", f"--workdir={tmp_path}", *FLAGS, devices=devices
        )
    )
    np.testing.assert_allclose(losses(tmp_path), losses(workdir), rtol=1e-3)
    chex.assert_trees_all_close(load_model(tmp_path), load_model(workdir), atol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(
    not hostname_is_loopback(), reason="gloo would listen on a real interface"
)
def test_two_processes_give_the_same_losses(workdir, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [
            *FLAGS,
            f"--coordinator=127.0.0.1:{probe.getsockname()[1]}",
            "--processes=2",
        ]
    hosts = [
        start(
            ROOT / "launch/train.py",
            f"--workdir={tmp_path}",
            *flags,
            f"--process_id={i}",
        )
        for i in range(2)
    ]
    try:
        for host in hosts:
            finish(host)
    finally:
        for host in hosts:
            host.kill()
    np.testing.assert_allclose(losses(tmp_path), losses(workdir), rtol=1e-3)
    chex.assert_trees_all_close(load_model(tmp_path), load_model(workdir), atol=1e-3)


def test_another_config_is_refused_by_name(workdir):
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train(dataclasses.replace(CONFIG, seed=1), workdir)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(tmp_path):
    with pytest.raises(DivergenceError, match="not finite at step"):
        train(
            dataclasses.replace(CONFIG, learning_rate=1e6),
            tmp_path,
            checkpoint_every=10,
        )
    assert checkpoints.latest_step(tmp_path) == 0
    chex.assert_tree_all_finite(load_model(tmp_path))


def test_a_fixed_model_goes_through_the_same_loop(tmp_path):
    config = configure(
        **SETTINGS, construction="conjugate_gradient", parameterization="fixed"
    )
    assert train(config, tmp_path).history.loss.between(0, 10).all()
    chex.assert_trees_all_close(
        load_model(tmp_path).weights, ppd_icl.untrained(config).weights
    )


def test_a_later_format_and_a_damaged_checkpoint_are_refused(workdir, tmp_path):
    shutil.copytree(workdir / "checkpoints/30", tmp_path / "checkpoints/30")
    shutil.rmtree(tmp_path / "checkpoints/30/state")
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path)
    (tmp_path / "checkpoints/30/metadata/metadata").write_text(
        json.dumps({"format_version": 99})
    )
    with pytest.raises(InputError, match="upgrade"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --workdir=w --n_min=9 --n_max=8", "n_min"),
        ("train --workdir=w --construction=pnf", "use pfn, richardson"),
        ("train --workdir=w --loss=l2", "unknown loss"),
        ("train --workdir=w --processes=2", "--coordinator"),
        ("train --workdir=w --n_max=200000", "lower n_max"),
        ("train --workdir=w --module=os:system", "standard library"),
        ("train --workdir=w --construction=pfn --attention=full", "full attention"),
        ("train --workdir=s3://bucket/w", "starts with gs://"),
        ("train", "--workdir"),
        ("evaluate --checkpoint=w", "no checkpoint"),
        ("evaluate --checkpoint=.", "no checkpoint"),
        ("evaluate --checkpoint=w --depth=3", "its own depth"),
        ("evaluate --construction=momentum --n=a", "whole numbers"),
    ],
)
def test_bad_flags_are_refused_before_any_work(refused, tmp_path, line, cause):
    assert cause in refused(line)
    assert not list(tmp_path.iterdir())
