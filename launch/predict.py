"""Predictive distributions for a CSV file.

  ppd-icl predict --data=homes.csv --target=price --grid=100 --plot=map.png
  ppd-icl predict --data=homes.csv --target=price --queries=new.csv --output=out.csv

Writes the query's columns, mean, sd (noise included), the quantiles, and whether
the answer is certified to be within --tolerance of the exact GP's. Fitted values,
depth and warnings go to standard error.
"""

import sys

from ppd_icl.launch import cli, table_flags

from ppd_icl import files
from ppd_icl.errors import require

_FLAGS = [
    ("string", "queries", None, "CSV file with the features of the rows to predict."),
    (
        "integer",
        "grid",
        None,
        "Predict on this many even steps across each feature's range.",
    ),
    cli.OUTPUT,
    (
        "string",
        "plot",
        None,
        "Picture to write: a band, maps, or predicted against observed.",
    ),
    ("floats", "quantiles", "0.05,0.5,0.95", "Levels of the quantile columns."),
    ("floats", "exceeds", None, "Values V, for columns with P(y > V)."),
    (
        "string",
        "probabilities",
        None,
        "CSV file for each query's bin probabilities. Needs --bins.",
    ),
    ("string", "save", None, "File to save the fitted model in."),
    (
        "string",
        "model",
        None,
        "A file of --save, to use in place of --data and --target.",
    ),
]


def define_flags(values: cli.Flags) -> None:
    table_flags.define(values)
    for flag in _FLAGS:
        cli.define(values, *flag)


def command(values: cli.Flags) -> None:
    require(
        (values.queries is None) != (values.grid is None),
        "say where to predict; give either --queries=FILE or --grid=N",
    )
    require(
        not (values.model and cli.given(values, ["data", "target", "features"])),
        "a saved model brings its data; leave out --data, --target and --features",
    )
    outputs = [values.output, values.plot, values.probabilities, values.save]
    files.check_outputs(
        outputs, [values.data, values.queries, values.model, values.checkpoint]
    )
    from ppd_icl import PPDRegressor, reports
    from ppd_icl.tables.queries import Grid, QueryFile

    request = reports.Request(
        values.output,
        values.probabilities,
        values.plot,
        values.quantiles,
        values.exceeds or (),
    )
    arguments = table_flags.estimator_arguments(values)
    if values.model:
        estimator = PPDRegressor.load(values.model, **arguments)
        X, y = estimator.training_table()
    else:
        estimator = PPDRegressor(**arguments)
        X, y = table_flags.read_data(values)
    queries: Grid | QueryFile
    if values.grid is None:
        target = str(y.name) if values.plot and X.shape[1] > 2 else None
        queries = QueryFile(
            values.queries, list(X), target, values.decimal, values.encoding
        )
    else:
        queries = Grid(X, values.grid)
    request.check(estimator, queries)
    if not values.model:
        estimator.fit(X, y)
    reports.describe_fit(estimator)
    reports.write_predictions(estimator, queries, request, progress=True)
    if values.save:
        estimator.save(values.save)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, define_flags, command))
