"""The built package works away from the checkout."""

import io
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from support import ROOT


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_has_the_command_the_data_and_the_weights(
    tmp_path,
):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "out", "dist", "build", "*.egg-info"),
    )
    run(sys.executable, "-m", "build", source)
    [wheel] = source.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    assert not (site / "launch").exists() and (site / "ppd_icl/py.typed").exists()
    packaged = {path.relative_to(site) for path in site.glob("ppd_icl/**/*")}
    assert {path.relative_to(ROOT) for path in ROOT.glob("ppd_icl/**/*.py")} <= packaged

    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(
        sys.executable, "-c", "import ppd_icl; print(ppd_icl.__file__)", **away
    )
    assert "10,000 certified" in run(site / "bin/ppd-icl", "demo", **away)
    data = site / "ppd_icl/data"
    tables = f"--data={data}/homes.csv", f"--queries={data}/new_homes.csv"
    written = run(site / "bin/ppd-icl", "predict", *tables, "--target=price", **away)
    homes = pd.read_csv(io.StringIO(written))
    assert len(homes) == 100
    assert 0.8 <= homes.price.between(homes["q0.05"], homes["q0.95"]).mean() <= 0.98
    evaluate = ["evaluate", "--checkpoint=rbf-d4-L4-n128", "--n=64", "--contexts=2"]
    assert "log_binned_tv" in run(site / "bin/ppd-icl", *evaluate, **away)
