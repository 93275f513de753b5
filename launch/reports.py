"""Streams a fitted model's answers to CSV files and a plot: the `predict` command."""

import collections
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd
import tqdm

from ppd_icl.errors import require, warn
from ppd_icl.launch import picture, query_file, writing
from ppd_icl.predictor.joint import check_draws
from ppd_icl.predictor.model import Spec, TableModel
from ppd_icl.predictor.predictive import Predictive, warn_of
from ppd_icl.support import files, limits
from ppd_icl.tables import globe
from ppd_icl.tables.queries import Batch, Grid
from ppd_icl.tables.table import COLUMNS
from ppd_icl.validation.folds import check_seed

MAX_PLOTTED = 1_000_000

# So many rows are listed for each query that is explained.
_LEANED_ON = 5

logger = logging.getLogger("ppd_icl")


@dataclasses.dataclass(frozen=True)
class Request:
    """What `predict` is to write. An `output` of None is standard output."""

    output: files.PathLike | None = None
    probabilities: files.PathLike | None = None
    explain: files.PathLike | None = None
    plot: files.PathLike | None = None
    quantiles: tuple[float, ...] = (0.05, 0.5, 0.95)
    exceeds: tuple[float, ...] = ()
    draws: int | None = None
    seed: int = 0
    layers: bool = False

    def __post_init__(self) -> None:
        require(
            all(0 < level < 1 for level in self.quantiles),
            "quantiles must lie strictly between 0 and 1; write 5% as 0.05",
        )
        require(np.isfinite(self.exceeds).all(), "exceeds must list finite numbers")
        check_seed(self.seed)
        if self.draws is not None:
            check_draws(self.draws)
        if self.plot:
            from ppd_icl.plots import canvas  # Matplotlib is slow to import.

            canvas.check_format(self.plot)

    def check(self, spec: Spec, queries: query_file.QueryFile | Grid) -> None:
        """Refuses what a model of this spec cannot write. It needs no fit."""
        if self.draws:
            limits.check_joint(queries.count())
            spec.check_joint()
        if self.explain:
            spec.check_explain()
        require(
            spec.target.bins or not self.probabilities,
            "--probabilities needs bins; give --bins",
        )
        require(
            not self.plot or queries.count() <= MAX_PLOTTED,
            f"a plot takes at most {MAX_PLOTTED:,} queries; use fewer, or no --plot",
        )


def describe(model: TableModel) -> None:
    """Logs the table's size and features, and what the fit found."""
    table = model.table
    logger.info(f"{len(table.y):,} rows; features: {', '.join(table.features.names)}")
    for line in model.describe():
        logger.info(line)


def _label(value: float) -> str:
    return np.format_float_positional(value, trim="-")


def _results(
    predictive: Predictive, model: TableModel, request: Request
) -> pd.DataFrame:
    if (classes := model.table.classes) is not None:
        p, names = predictive.probabilities, pd.Series(classes).astype(str)
        best = names.map(writing.as_text).to_numpy()[p.argmax(1)]
        return pd.DataFrame(
            {"predicted": best} | dict(zip("p_" + names, p.T, strict=True))
        )
    columns = {"mean": predictive.mean, "sd": predictive.sd}
    labels = model.spec.target.support
    if labels.is_binary:
        columns = {f"p_{model.table.target_name}": predictive.mean} | columns
    is_discrete = labels.is_discrete or np.all(
        getattr(predictive.distribution, "step", 0)
    )
    for level in request.quantiles:
        values = predictive.quantile(level)
        is_whole = is_discrete and not np.any(abs(values) > 2**53)
        columns[f"q{_label(level)}"] = pd.array(values, "Int64") if is_whole else values
    for value in request.exceeds:
        columns[f"p_exceeds_{_label(value)}"] = predictive.exceeds(value)
    if model.spec.target.bins:
        columns["outside"] = predictive.outside
    if model.verdict:
        columns[model.verdict] = getattr(predictive, model.verdict)
    return pd.DataFrame(columns)


def _named_results(
    predictive: Predictive,
    draws: np.ndarray | None,
    model: TableModel,
    request: Request,
) -> pd.DataFrame:
    """A batch's columns, with any draws. Of several targets, each starts its own."""
    parts, tables = predictive.by_target(), []
    for j, name in enumerate(np.atleast_1d(model.table.target_name)):
        table = _results(parts[j], model, request)
        if draws is not None:
            own = pd.DataFrame(draws.reshape(len(draws), len(parts), -1)[:, j])
            table = table.join(own.rename(columns=lambda i: f"draw_{i + 1}"))
        tables.append(table.add_prefix(f"{name}_") if len(parts) > 1 else table)
    return pd.concat(tables, axis=1).rename(columns=writing.as_text)


def _probabilities(predictive: Predictive) -> pd.DataFrame:
    ends = itertools.pairwise(predictive.edges.tolist())
    names = [f"({low!r}, {high!r}]" for low, high in ends]
    return pd.DataFrame(predictive.probabilities, columns=names)


def _explanation(model: TableModel, x: np.ndarray) -> pd.DataFrame:
    """The baseline and each feature's share, and then each row's line and weight."""
    found = model.explain(x, _LEANED_ON)
    columns = {"baseline": found.baseline, **found.shares.add_prefix("share_")}
    ranks = found.rows.groupby("query").cumcount()
    for k in range(_LEANED_ON):
        own = found.rows[ranks == k].set_index("query").reindex(found.shares.index)
        columns |= {
            f"row_{k + 1}": own.row.convert_dtypes(),
            f"weight_{k + 1}": own.weight,
        }
    return pd.DataFrame(columns)


def _usable(model: TableModel, x: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """A query that cannot be answered keeps its place behind a stand-in."""
    return np.where(usable[:, None], x, model.table.x[0])


def _answers(
    model: TableModel,
    queries: query_file.QueryFile | Grid,
    request: Request,
    progress: bool,
) -> Iterator[tuple[Batch, np.ndarray, Predictive, np.ndarray | None]]:
    """Each batch, which of its rows can be answered, their answers, and any draws."""
    bar = tqdm.tqdm(
        total=queries.count(), unit="query", delay=0.5, disable=not progress
    )
    with bar:
        for batch in queries.batches(
            limits.MAX_JOINT + 1 if request.draws else model.batch
        ):
            usable = ~np.isinf(batch.x).any(1)
            usable &= model.takes_missing | ~np.isnan(batch.x).any(1)
            if lonlat := model.table.features.lonlat:
                usable &= globe.holds(batch.x, lonlat)
            known = {}
            for name, values in batch.known.items():
                neutral, is_allowed, _ = COLUMNS[name]
                # A new label need have no error bar, but a count has an exposure.
                values = values if neutral else np.nan_to_num(values)
                usable &= is_allowed(values)
                known[name] = np.where(usable, values, neutral)
            x = _usable(model, batch.x, usable)
            if not request.draws:
                yield batch, usable, model.predict(x, bar.update, **known), None
                continue
            require(
                not known,
                "joint draws take no error bars or exposure of the queries; remove "
                "that column, or leave --draws out",
            )
            joint = model.predict_joint(x)
            draws = joint.sample(request.draws, request.seed)
            yield batch, usable, joint.marginals, draws


def _placed(table: pd.DataFrame, usable: np.ndarray) -> pd.DataFrame:
    return table[usable].reindex(table.index)


def write_predictions(
    model: TableModel,
    queries: query_file.QueryFile | Grid,
    request: Request,
    progress: bool = False,
) -> None:
    """Answers the queries in batches. Only a plot's memory grows with their number."""
    request.check(model.spec, queries)
    doubts, depths = collections.Counter[str](), collections.Counter[tuple]()
    plotted, checked, skipped = [], [], 0
    stride = max(queries.count() // 1024, 1)
    with contextlib.ExitStack() as stack:
        paths = [
            request.output,
            *filter(None, [request.probabilities, request.explain]),
        ]
        outputs = [stack.enter_context(writing.destination(path)) for path in paths]
        answers = _answers(model, queries, request, progress)
        for index, (batch, usable, predictive, draws) in enumerate(answers):
            tables = [_named_results(predictive, draws, model, request)]
            tables += [_probabilities(predictive)] if request.probabilities else []
            if request.explain:
                tables.append(_explanation(model, _usable(model, batch.x, usable)))
            for file, table in zip(outputs, tables, strict=True):
                table = writing.beside(batch.columns, _placed(table, usable))
                writing.append(table, file, index == 0)
            if request.plot:
                summary = picture.summary(model, predictive, batch.observed)
                summary = summary.join(tables[0].filter(regex="^(sd$|p_exceeds_)"))
                plotted.append(
                    (batch.x, _placed(summary, usable).assign(**batch.known))
                )
            checked.append(batch.x[usable][::stride].copy())
            doubts += predictive.doubts(usable)
            counts = predictive.depth[usable], predictive.layers[usable]
            depths.update(zip(*counts, strict=True))
            skipped += int(np.sum(~usable))
        if request.plot:
            xs, summaries = zip(*plotted, strict=True)
            x, summary = np.vstack(xs), pd.concat(summaries, ignore_index=True)
            picture.plot(model, x, summary, queries.shape, request.plot)

    if request.layers and max(depths, default=(0, 0))[1]:
        (low, low_layers), (high, high_layers) = min(depths), max(depths)
        mean = np.average([depth for depth, _ in depths], weights=[*depths.values()])
        logger.info(
            f"depth {low} to {high} kernel-attention layers (mean {mean:.1f}); "
            f"{low_layers} to {high_layers} layers in all"
        )
    if depths:
        has_converged = not (doubts["unconverged"] or doubts["diverged"])
        for line in model.remarks(np.vstack(checked), has_converged):
            logger.info(line)
    if skipped:
        warn(
            f"{skipped:,} query rows have a missing or impossible feature, and their "
            "results are left empty"
            + "; --adaptive takes missing ones"
            * (not model.takes_missing)
        )
    warn_of(doubts)
