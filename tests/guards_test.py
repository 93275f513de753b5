"""Signals, the compilation cache, and limits that the whole process shares."""

import contextlib
import os
import signal

import pytest
import threadpoolctl
from support import start

from ppd_icl.fit import maximize
from ppd_icl.launch import cli
from ppd_icl.support import files, limits

# `predict`, which gets a signal once it has begun to write, while a thread is busy.
SIGNALLED = """
import gc, os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
from ppd_icl.predictor.plain.model import PlainModel
from ppd_icl.launch.main import main
number, where = int(sys.argv.pop()), sys.argv.pop()
def send(*details):
    gc.callbacks.clear()
    os.kill(os.getpid(), number)
    time.sleep(0.1)
def answer(*arguments):
    assert any(name.startswith(".") for name in os.listdir())
    threading.Thread(target=time.sleep, args=(600,)).start()
    if where == "collector":
        gc.callbacks.append(send)
        gc.collect()
        for _ in range(600):
            time.sleep(0.1)
        print('The signal was lost.', file=sys.stderr)
    send()
PlainModel.predict = answer
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("number", "where"), [(signal.SIGTERM, "answer"), (signal.SIGINT, "collector")]
)
def test_a_signal_ends_a_command_and_leaves_no_part_of_a_file(number, where, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n0,1\n1,2\n2,0\n")
    (tmp_path / "o.csv").write_text("old")
    line = "predict --data=t.csv --target=y --grid=3 --output=o.csv --exact"
    line += f" --lengthscale=1 --amplitude=1 --noise=0.2 {where} {number}"

    process = start("-c", SIGNALLED, *line.split(), cwd=tmp_path)
    try:
        _, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 128 + number and "lost" not in err, err
    assert err.endswith("interrupted\n") and "Traceback" not in err
    assert sorted(os.listdir(tmp_path)) == ["o.csv", "t.csv"]
    assert (tmp_path / "o.csv").read_text() == "old"


def test_the_compilation_cache_loses_its_oldest_and_its_damaged_entries(
    tmp_path, monkeypatch
):
    (folder := tmp_path / "ppd-icl").mkdir()
    for age, name in enumerate("abcd"):
        (entry := folder / f"jit_{name}-0f-cache").write_bytes(bytes(100))
        os.utime(entry, (1000 - age,) * 2)
    monkeypatch.setattr(cli, "CACHE_BYTES", 250)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    cli._use_compilation_cache()
    assert sorted(os.listdir(folder)) == ["jit_a-0f-cache", "jit_b-0f-cache"]
    assert cli._forget_damaged(
        "Error reading persistent compilation cache entry for 'jit_a': error: bad data"
    )
    assert os.listdir(folder) == ["jit_b-0f-cache"]


def test_fits_that_overlap_leave_blas_as_it_was():
    def threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    with threadpoolctl.threadpool_limits(2, "blas"):
        first.enter_context(maximize._one_blas_thread())
        second.enter_context(maximize._one_blas_thread())
        first.close()
        assert threads() == {1}
        second.close()
        assert threads() == {2}


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("5:cpu:/a\n4:memory:/docker/ab", "memory/memory.limit_in_bytes"),
        ("4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_a_control_groups_memory_limit_is_seen(groups, file, tmp_path):
    contents = {"proc/self/cgroup": groups, "sys/fs/cgroup/memory.max": "max"}
    for name, text in (contents | {f"sys/fs/cgroup/{file}": "4096\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.memory_bytes(tmp_path) == 4096


def test_a_folder_that_lists_its_own_marker_is_copied(tmp_path, monkeypatch):
    (tmp_path / "from/inner").mkdir(parents=True)
    (tmp_path / "from/inner/file").write_text("kept")
    listed = type(tmp_path).iterdir
    monkeypatch.setattr(type(tmp_path), "iterdir", lambda p: [p, *listed(p)])
    files.copy_tree(tmp_path / "from", tmp_path / "to")
    assert (tmp_path / "to/inner/file").read_text() == "kept"
    assert os.listdir(tmp_path / "to") == ["inner"]
