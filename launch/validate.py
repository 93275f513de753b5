"""Cross-validates a model on a CSV file, beside a constant and a linear model.

  ppd-icl validate --data=homes.csv --target=price --plot=calibration.png

Writes RMSE, CRPS and log score (lower is better) and the coverage of the central
50, 90 and 95% intervals, each with its standard error; and that of the 90% interval
in each quarter of the predictions, from the lowest. Classes get the log
score, the Brier score and the error rate. Censored labels get no RMSE or CRPS.
The model is chosen as for `predict`; see --adaptive.
Folds are random, unless --group, --blocks or --time says what to hold out.
"""

import dataclasses
import sys

from ppd_icl.errors import warn
from ppd_icl.launch import cli, outputs, table_flags


@dataclasses.dataclass(frozen=True)
class ValidateFlags(cli.OutputFlags, table_flags.TableFlags):
    folds: int = cli.flag(5, "The number of folds.")
    seed: int = cli.flag(
        0, "Of the shuffle that makes the folds, and of the adaptive model's fit."
    )
    group: str | None = cli.flag(
        None, "A column. Rows with the same value in it are held out together."
    )
    blocks: int | None = cli.flag(
        None, "Cut the places into this many compact blocks, and hold whole ones out."
    )
    time: str | None = cli.flag(
        None, "A column of dates or numbers. Each fold is predicted from earlier rows."
    )
    plot: str | None = cli.flag(
        None, "A .png, .pdf or .svg to write: calibration, predictions and residuals."
    )


def command(flags: ValidateFlags) -> None:
    outputs.check([flags.output, flags.plot], [flags.data, flags.checkpoint])
    import numpy as np
    from sklearn.base import is_classifier

    from ppd_icl import cross_validate
    from ppd_icl.launch import writing
    from ppd_icl.plots import canvas, predictions
    from ppd_icl.tables.schema import Features, Schema

    canvas.check_format(flags.plot)
    estimator, X, y, columns = flags.estimator_and_table(
        flags.seed, group_column=flags.group, time_column=flags.time
    )
    result = cross_validate(
        estimator,
        X,
        y,
        flags.folds,
        flags.seed,
        cli.shows_progress(),
        blocks=flags.blocks,
        **columns,
    )
    if flags.plot:
        lonlat = Features.of(X.shape[1], X.columns, Schema.of(X), flags.lonlat).lonlat
        name = (
            predictions.event(y.name, np.unique(y))
            if is_classifier(estimator)
            else y.name
        )
        canvas.save(
            predictions.calibration(result.held_out, name, X, lonlat), flags.plot
        )
    writing.write(result.scores.reset_index(), flags.output)
    if advice := result.advice:
        warn(advice)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
