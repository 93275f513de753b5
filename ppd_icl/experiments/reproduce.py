"""From the names of figures to their pictures, numbers and weights."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ppd_icl import datasets, files
from ppd_icl.errors import require, require_choice
from ppd_icl.experiments import (
    catalog,
    comparison,
    figures,
    jobs,
    spatial,
    studies,
    theory,
)
from ppd_icl.experiments.catalog import Preset
from ppd_icl.plots import canvas
from ppd_icl.training import config as configs
from ppd_icl.training import storage

PAPER = (*map(str, range(1, 16)), "tables", "ablation")
STUDIES = ("mixture", "shallow", "discovery")

_INTERVALS = ("log_prediction_mse", "coverage_90", "width_90")
_MOMENTS = ("log_binned_tv", "log_first_moment_mse", "log_second_moment_mse")

logger = logging.getLogger("ppd_icl")

# A file's stem, its numbers and its picture.
Artefact = tuple[str, pd.DataFrame, Figure]


def _single(name: str, table: pd.DataFrame, figure: Figure) -> Artefact:
    return name, comparison.beside_published(table.assign(figure=name)), figure


def _curve_spec(
    name: str, preset: Preset
) -> tuple[list[jobs.Sweep], Sequence[str], Callable]:
    if name.isdecimal() and int(name) in catalog.GRID_FIGURES:
        shown = _INTERVALS if int(name) in (5, 6, 8, 11, 13) else _MOMENTS
        draw = functools.partial(figures.by_depth_and_range, metrics=shown)
        kept = (*shown, "true_width_90") if shown is _INTERVALS else shown
        return catalog.grid(preset, *catalog.GRID_FIGURES[int(name)]), kept, draw
    coverage = ["coverage_50", "coverage_90"]
    sweeps, metrics, drawing = {
        "2": (catalog.figure_2, ["log_continuous_tv"], figures.depth_and_bins),
        "4": (catalog.figure_4, ["log_binned_tv"], figures.by_model),
        "ablation": (catalog.ablation, ["log_binned_tv"], figures.by_model),
        "tables": (catalog.tables, ["crps", *coverage, "coverage_95"], figures.tables),
        "mixture": (catalog.mixture, ["binned_tv", *coverage], studies.mixture),
        "shallow": (catalog.shallow, ["log_binned_tv", "coverage_90"], studies.shallow),
        "discovery": (
            catalog.discovery,
            ["log_binned_tv", "coverage_90"],
            studies.discovery,
        ),
    }[name]
    return sweeps(preset), metrics, drawing


def _cached(
    output: Path, stem: str, key: object, compute: Callable, *arguments: object
) -> pd.DataFrame:
    return jobs.cached(jobs.cache_path(output, stem, key), lambda: compute(*arguments))


def _companion(
    name: str, sweeps: list[jobs.Sweep], preset: Preset, output: Path
) -> Iterator[Artefact]:
    """The second picture of those figures that have one."""
    if name == "2":
        contexts = 2 if preset.name == "quick" else 8
        table = _cached(
            output, "bound", preset, theory.bound_against_measurement, contexts
        )
        yield _single("2_bound", table, theory.draw_bound(table))
    if name == "discovery":
        table = _cached(output, "probes", sweeps, studies.probe_table, sweeps, output)
        yield "discovery_probes", table, studies.probe_maps(table)


def _sweeps(name: str, preset: Preset, walker_dir: Any) -> list[jobs.Sweep]:
    """The models that a figure needs."""
    if name == "1":
        return [spatial.sweep("sacramento", datasets.sacramento(), preset)]
    if name == "15":
        return [spatial.sweep("walker", spatial.walker_context(walker_dir), preset)]
    return [] if name == "3" else _curve_spec(name, preset)[0]


def _make(
    name: str, sweeps: list[jobs.Sweep], preset: Preset, output: Path, walker_dir: Any
) -> Iterator[Artefact]:
    """The figure, once its models are trained and measured."""
    if name == "1":
        folds = 2 if preset.name == "quick" else 5
        yield _single(name, *spatial.sacramento(sweeps[0], output, folds))
    elif name == "15":
        yield _single(
            name, *spatial.walker(sweeps[0], output, walker_dir, preset.stride)
        )
    elif name == "3":
        trials = 10 if preset.name == "quick" else 100
        table = _cached(output, "steps", preset, theory.admissible_steps, trials)
        yield _single(name, table, theory.draw_admissible_steps(table))
    else:
        _, metrics, draw = _curve_spec(name, preset)
        table = jobs.results(sweeps, output)
        table = table.assign(figure="table" if name == "tables" else name)
        table = comparison.beside_published(
            studies.over_seeds(table[table.metric.isin(metrics)])
        )
        yield name, table, draw(table)
        yield from _companion(name, sweeps, preset, output)


def _write(table: pd.DataFrame, path: Path) -> None:
    files.write_text(path, table.to_csv(index=False, float_format="%.5g"))


def _export_models(sweeps: list[jobs.Sweep], output: Path) -> None:
    """The weights by name, and runs.csv with what each was trained under."""
    trained = {s.name: s.config for s in sweeps if not s.config.architecture.is_fixed}
    (output / "weights").mkdir(exist_ok=True)
    for name, config in trained.items():
        storage.save_model(
            jobs.trained(name, config, output), output / "weights" / f"{name}.json"
        )
    path = output / "runs.csv"
    runs = pd.DataFrame(
        [{"name": name} | configs.flatten(c) for name, c in trained.items()]
    )
    if path.exists():
        runs = pd.concat([pd.read_csv(path), runs])
    if len(runs):
        _write(runs.drop_duplicates("name", keep="last").sort_values("name"), path)


def _summarize(output: Path) -> None:
    """Over every figure of the paper that the folder holds by now."""
    paths = [output / f"{_stem(name)}.csv" for name in (*PAPER, "2_bound")]
    tables = [
        pd.read_csv(path, dtype={"figure": str}) for path in paths if path.exists()
    ]
    if tables:
        table = comparison.tidy(pd.concat(tables))
        _write(table, output / "reproduction.csv")
        _write(comparison.scoreboard(table), output / "scoreboard.csv")


def _stem(name: str) -> str:
    return f"figure_{name}" if name[0].isdecimal() else name


def reproduce(
    names: Sequence[str],
    preset: str,
    output: files.PathLike,
    walker_dir: files.PathLike | None = None,
    progress: bool = False,
) -> None:
    """Writes each figure as PNG and CSV. `all` is the paper's, `studies` ours."""
    groups = {"all": PAPER, "studies": STUDIES}
    require(names, "no figure was named; use all, or numbers such as 2,4")
    for name in names:
        require_choice("figure", name, (*groups, *PAPER, *STUDIES))
    require_choice("preset", preset, catalog.PRESETS)
    names = list(
        dict.fromkeys(each for name in names for each in groups.get(name, [name]))
    )
    if "15" in names and walker_dir is None:
        logger.info(f"Figure 15 is skipped: {datasets.WALKER_HELP}")
        names = [name for name in names if name != "15"]
    chosen = catalog.PRESETS[preset]
    needs = {name: _sweeps(name, chosen, walker_dir) for name in names}
    sweeps = [sweep for own in needs.values() for sweep in own]

    output = Path(output).resolve()
    output.mkdir(parents=True, exist_ok=True)
    jobs.run(sweeps, output, progress)
    for name, own in needs.items():
        for made, table, figure in _make(name, own, chosen, output, walker_dir):
            _write(table, output / f"{_stem(made)}.csv")
            canvas.save(figure, output / f"{_stem(made)}.png", dpi=72)
            logger.info(f"wrote {output / _stem(made)}.png and .csv")
    _export_models(sweeps, output)
    _summarize(output)
