"""Settings for every test, and for the processes that tests start."""

import gc
import os
import shutil
import tempfile
from importlib import metadata

import pytest

os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Nearly all of the suite's time is compilation, so it is light and shared.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
if metadata.version("jaxlib").startswith("0.10."):  # Later ones lack the faster way.
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
        " --xla_cpu_parallel_codegen_split_count=1"  # pytest's workers fill the cores.
    ).strip()
# Tracing makes many small objects, which the garbage collector would keep scanning.
gc.set_threshold(100_000)


def pytest_configure(config):
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    """Each live program holds memory maps, of which Linux gives a process 65,530."""
    yield
    import jax

    jax.clear_caches()


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `ppd-icl ...` in this process and in an empty folder."""
    import warnings

    from ppd_icl.launch.main import main

    monkeypatch.chdir(tmp_path)

    def run(line):
        with warnings.catch_warnings(action="default"):
            status = main(line.split())
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refused(command):
    """Asserts a failure with one line of error, and returns that line."""

    def run(line):
        status, out, err = command(line)
        errors = [line for line in err.splitlines() if "error:" in line]
        assert status != 0 and out == "" and "Traceback" not in err
        assert len(errors) == 1 and err.endswith(errors[0] + "\n")
        return errors[0]

    return run
