"""Cross-validates the transformer, the exact GP and a constant on a CSV file.

  ppd-icl validate --data=homes.csv --target=price --plot=calibration.png

Writes RMSE, CRPS and log score (lower is better) and the coverage of the central
50, 90 and 95% intervals, each with its standard error. Two classes get the log
score, the Brier score and the error rate. Censored labels get no RMSE or CRPS.
"""

import dataclasses
import sys

from ppd_icl import files
from ppd_icl.launch import cli, table_flags


@dataclasses.dataclass(frozen=True)
class Flags(
    cli.OutputFlags, cli.AllowFlags, table_flags.EstimatorFlags, table_flags.DataFlags
):
    folds: int = cli.flag(5, "The number of folds.")
    seed: int = cli.flag(0, "Of the shuffle that makes the folds.")
    plot: str | None = cli.flag(
        None, "Picture to write: calibration, and predicted against observed."
    )


def command(flags: Flags) -> None:
    files.check_outputs([flags.output, flags.plot], [flags.data, flags.checkpoint])
    from ppd_icl import PPDRegressor, cross_validate
    from ppd_icl.plots import canvas, predictions
    from ppd_icl.tables import writing

    canvas.check_format(flags.plot)
    estimator = PPDRegressor(**flags.arguments(flags.allow))
    X, y, columns = flags.read(estimator)
    scores, held_out = cross_validate(
        estimator, X, y, flags.folds, flags.seed, progress=True, **columns
    )
    if flags.plot:
        canvas.save(predictions.calibration(held_out, y.name), flags.plot)
    writing.write(scores.reset_index(), flags.output)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
