"""Predictive distributions for a CSV file.

  ppd-icl predict --data=homes.csv --target=price --grid=100 --plot=map.png
  ppd-icl predict --data=homes.csv --target=price --queries=new.csv --output=out.csv
  ppd-icl predict --data=homes.csv --target=price --grid=100 --kernel=matern32

Writes the query's columns, mean, sd (noise included) and the quantiles. For a
target of text, or of 0 and 1, it writes each class's probability. To test whether
the intervals hold on your data, use `ppd-icl validate`. What the fit found, and any
warnings, go to standard error.

The adaptive model runs unless a flag or the data ask for one plain GP; see --adaptive.
That adds a last column: whether the answer is certified to be within --tolerance of the
exact GP's, or, with neighbours or another likelihood, whether the solver converged. A
target such as <0.2 is read as censored. With --target=a,b each result is named for its
target: a_mean.
"""

import dataclasses
import logging
import sys

from ppd_icl.errors import require
from ppd_icl.launch import cli, outputs, table_flags


@dataclasses.dataclass(frozen=True)
class PredictFlags(cli.OutputFlags, table_flags.TableFlags):
    queries: str | None = cli.flag(
        None, "CSV file with the features of the rows to predict."
    )
    grid: int | None = cli.flag(
        None, "Predict on this many even steps across each feature's range."
    )
    plot: str | None = cli.flag(
        None,
        "A .png, .pdf or .svg to write: a band, maps, or each feature's effect.",
    )
    quantiles: tuple[float, ...] = cli.flag(
        "0.05,0.5,0.95", "Levels of the quantile columns."
    )
    exceeds: tuple[float, ...] | None = cli.flag(
        None, "Values V, for columns with P(y > V)."
    )
    draws: int | None = cli.flag(
        None, "Add this many columns, each a joint draw of all the queries."
    )
    seed: int = cli.flag(0, "Of the draws, and of the adaptive model's fit.")
    probabilities: str | None = cli.flag(
        None, "CSV file for each query's bin probabilities. Needs --bins."
    )
    explain: str | None = cli.flag(
        None,
        "CSV file for each feature's share in each answer, and the rows behind it.",
    )
    layers: bool = cli.flag(False, "Also report how many layers the answers took.")
    save: str | None = cli.flag(None, "File to save the fitted model in.")
    model: str | None = cli.flag(
        None, "A file of --save, to use in place of --data and --target."
    )


def command(flags: PredictFlags) -> None:
    require(
        (flags.queries is None) != (flags.grid is None),
        "say where to predict; give either --queries=FILE or --grid=N",
    )
    about_data = {"data", "target", "features", "categorical"}
    about_data |= {"noise_column", "exposure_column"}
    require(
        not (flags.model and flags.present & about_data),
        "a saved model brings its data; leave out --data, --target, --features and any "
        "column's name",
    )
    paths = [flags.output, flags.probabilities, flags.plot, flags.save, flags.explain]
    outputs.check(paths, [flags.data, flags.queries, flags.model, flags.checkpoint])
    import numpy as np
    from sklearn.base import is_classifier

    from ppd_icl.launch import picture, query_file, reports
    from ppd_icl.tables.queries import Grid
    from ppd_icl.tables.schema import Features, Schema

    written = flags.output, flags.probabilities, flags.explain, flags.plot
    columns = flags.quantiles, flags.exceeds or (), flags.draws
    request = reports.Request(*written, *columns, flags.seed, flags.layers)
    if flags.model:
        estimator = flags.loaded(flags.model)
        X, y = estimator.training_table()
        table = estimator.model_.table
        named, features, classes = table.column_names, table.features, table.classes
    else:
        estimator, X, y, keywords = flags.estimator_and_table(flags.seed)
        named = {key: column.name for key, column in keywords.items()}
        features = Features.of(X.shape[1], X.columns, Schema.of(X), flags.lonlat)
        classes = np.unique(y) if is_classifier(estimator) else None
    require(
        y.ndim == 1 or not flags.plot,
        "--plot draws one target; leave it out, or give one --target",
    )
    queries: Grid | query_file.QueryFile
    if flags.queries is None:
        queries = Grid(
            X, flags.grid or 0, features.schema, (features.lonlat or [None])[0]
        )
    else:
        is_compared = flags.plot and not picture.is_drawn_in_place(features, classes)
        target = str(y.name) if is_compared else None
        optional = {key: name for key, name in named.items() if key != "censored"}
        dialect = (
            flags.decimal,
            flags.encoding,
            optional,
            features.schema,
            flags.date_format,
            flags.missing,
        )
        queries = query_file.QueryFile(
            flags.queries, list(X), target, *dialect, classes
        )
    if "exposure" in named and "exposure" not in queries.known:
        require(
            getattr(queries, "target", None) is None,
            f"--plot compares the queries' counts, which need their exposure; add the "
            f"column {named['exposure']!r} to them",
        )
        logging.getLogger("ppd_icl").info(
            f"the queries have no {named['exposure']!r}, so their exposure is 1"
        )
    request.check(estimator.spec_for(), queries)
    if not flags.model:
        estimator.fit(X, y, **keywords)
    reports.describe(estimator.model_)
    reports.write_predictions(estimator.model_, queries, request, cli.shows_progress())
    if flags.save:
        estimator.save(flags.save)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
