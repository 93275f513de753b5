"""Measures a trained or a theory-set model against the exact PPD, on fresh tasks.

  ppd-icl evaluate --checkpoint=out/run --n=64,128,960
  ppd-icl evaluate --construction=conjugate_gradient --depth=32 --d=16 --n=960

Writes a row for each n and metric, with its standard error over contexts.
"""

import sys

from ppd_icl.launch import cli, model_flags

from ppd_icl import files
from ppd_icl.errors import require, warn

_FLAGS = [
    (
        "string",
        "checkpoint",
        None,
        "A workdir, a model file, or a shipped name. Of the model's flags only "
        "--inputs then applies.",
    ),
    ("integers", "n", "64,128", "Context sizes."),
    ("integer", "contexts", 128, "Contexts at each n."),
    ("integer", "queries", 32, "Queries for each context."),
    ("integer", "seed", 0, "Of the tasks. No seed gives a task that training sees."),
    cli.OUTPUT,
]


def define_flags(values: cli.Flags) -> None:
    for flag in _FLAGS + model_flags.FLAGS:
        cli.define(values, *flag)


def command(values: cli.Flags) -> None:
    settings = cli.given(values, model_flags.NAMES)
    require(
        values.checkpoint or values.construction,
        "say what to evaluate; give --checkpoint or --construction",
    )
    clashing = sorted(set(settings) - {"inputs"}) if values.checkpoint else []
    require(
        not clashing, f"a checkpoint has its own {', '.join(clashing)}; leave that out"
    )
    require(values.n, "n is empty; list context sizes, such as --n=64,128")
    files.check_outputs([values.output], [values.checkpoint])
    from ppd_icl import configure, evaluate, load_model, untrained
    from ppd_icl.tables import writing

    if values.checkpoint:
        model = load_model(values.checkpoint)
    else:
        # Only an unnormalised step depends on n; it is made for the largest.
        sizes = {"n_min": min(values.n), "n_max": max(values.n)}
        model = untrained(configure(parameterization="fixed", **sizes, **settings))
    table = evaluate(
        model,
        values.n,
        values.contexts,
        values.queries,
        values.seed,
        settings.get("inputs"),
    )
    for row in table.query("metric == 'invalid' and value > 0").itertuples():
        warn(
            f"at n = {row.n}, {row.value:.1%} of the answers diverged or have a "
            "variance ≤ 0; they count as TV 1"
        )
    writing.write(table, values.output)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, define_flags, command))
