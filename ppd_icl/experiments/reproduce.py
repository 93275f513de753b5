"""From the names of figures to their pictures, numbers and weights."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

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


class Plan(NamedTuple):
    """The models that a figure needs, and what makes it once they are measured."""

    sweeps: list[jobs.Sweep]
    make: Callable[[], Iterator[Artefact]]


def _curves(
    name: str,
    sweeps: list[jobs.Sweep],
    metrics: Sequence[str],
    draw: Callable[[pd.DataFrame], Figure],
    output: Path,
) -> Iterator[Artefact]:
    table = jobs.results(sweeps, output).assign(
        figure="table" if name == "tables" else name
    )
    table = studies.over_seeds(table[table.metric.isin(metrics)])
    table = comparison.beside_published(table)
    yield name, table, draw(table)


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


def _plan(
    name: str, preset: Preset, output: Path, walker_dir: files.PathLike | None
) -> Plan:
    def cached(
        stem: str, compute: Callable[[], pd.DataFrame], key: object = preset
    ) -> pd.DataFrame:
        return jobs.cached(jobs.cache_path(output, stem, key), compute)

    if name == "1":
        own = spatial.sweep("sacramento", datasets.sacramento(), preset)
        return Plan(
            [own], lambda: iter([_single(name, *spatial.sacramento(own, output))])
        )
    if name == "15":
        if walker_dir is None:
            logger.info(f"Figure 15 is skipped: {datasets.WALKER_HELP}")
            return Plan([], lambda: iter([]))
        own = spatial.sweep("walker", spatial.walker_context(walker_dir), preset)
        return Plan(
            [own],
            lambda: iter([_single(name, *spatial.walker(own, output, walker_dir))]),
        )
    if name == "3":
        table = cached(
            "steps",
            lambda: theory.admissible_steps(10 if preset.name == "quick" else 100),
        )
        return Plan(
            [],
            lambda: iter([_single(name, table, theory.draw_admissible_steps(table))]),
        )
    sweeps, metrics, draw = _curve_spec(name, preset)

    def make() -> Iterator[Artefact]:
        yield from _curves(name, sweeps, metrics, draw, output)
        if name == "2":
            table = cached(
                "bound",
                lambda: theory.bound_against_measurement(
                    2 if preset.name == "quick" else 8
                ),
            )
            yield _single("2_bound", table, theory.draw_bound(table))
        if name == "discovery":
            table = cached(
                "probes", lambda: studies.probe_table(sweeps, output), sweeps
            )
            yield "discovery_probes", table, studies.probe_maps(table)

    return Plan(sweeps, make)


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
    if walker_dir is not None and "15" in names:
        for file in ("walker_sample.csv", "walker_exhaustive.csv"):
            require(
                (Path(walker_dir) / file).is_file(),
                f"{walker_dir} has no {file}; {datasets.WALKER_HELP}",
            )
    output = Path(output).resolve()
    output.mkdir(parents=True, exist_ok=True)

    plans = [_plan(name, catalog.PRESETS[preset], output, walker_dir) for name in names]
    sweeps = [sweep for plan in plans for sweep in plan.sweeps]
    jobs.run(sweeps, output, progress)
    for plan in plans:
        for name, table, figure in plan.make():
            _write(table, output / f"{_stem(name)}.csv")
            canvas.save(figure, output / f"{_stem(name)}.png", dpi=72)
            logger.info(f"wrote {output / _stem(name)}.png and .csv")
    _export_models(sweeps, output)
    _summarize(output)
