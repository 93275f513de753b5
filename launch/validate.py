"""Cross-validates the transformer, the exact GP and a constant on a CSV file.

  ppd-icl validate --data=homes.csv --target=price --plot=calibration.png

Writes RMSE, CRPS and log score (lower is better) and the coverage of the central
50, 90 and 95% intervals, each with its standard error.
"""

import sys

from ppd_icl.launch import cli, table_flags

from ppd_icl import files


def define_flags(values: cli.Flags) -> None:
    table_flags.define(values)
    cli.define(values, "integer", "folds", 5, "The number of folds.")
    cli.define(values, "integer", "seed", 0, "Of the shuffle that makes the folds.")
    cli.define(values, *cli.OUTPUT)
    cli.define(
        values,
        "string",
        "plot",
        None,
        "Picture to write: calibration, and predicted against observed.",
    )


def command(values: cli.Flags) -> None:
    files.check_outputs([values.output, values.plot], [values.data, values.checkpoint])
    from ppd_icl import PPDRegressor, cross_validate
    from ppd_icl.plots import canvas, predictions
    from ppd_icl.tables import writing

    canvas.check_format(values.plot)
    X, y = table_flags.read_data(values)
    estimator = PPDRegressor(**table_flags.estimator_arguments(values))
    scores, held_out = cross_validate(
        estimator, X, y, values.folds, values.seed, progress=True
    )
    if values.plot:
        canvas.save(predictions.calibration(held_out, y.name), values.plot)
    writing.write(scores.reset_index(), values.output)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, define_flags, command))
