"""Measures a trained or a theory-set model against the exact PPD, on fresh tasks.

  ppd-icl evaluate --checkpoint=out/run --n=64,128,960
  ppd-icl evaluate --construction=conjugate_gradient --depth=32 --d=16 --n=960

Writes a row for each n and metric, with its standard error over contexts.
"""

import dataclasses
import sys

from ppd_icl.errors import require, warn
from ppd_icl.launch import cli, model_flags, outputs

_SHIFTS = {"prior", "inputs", "kernel", "lengthscale", "amplitude", "noise"}
_SHIFTS |= {"likelihood", "df", "detection_limit"}


@dataclasses.dataclass(frozen=True)
class EvaluateFlags(cli.OutputFlags, cli.AllowFlags, model_flags.ModelFlags):
    checkpoint: str | None = cli.flag(
        None,
        "A workdir, a model file, or a shipped name. The prior's flags then change "
        "the tasks that it is tested on.",
    )
    n: tuple[int, ...] = cli.flag("64,128", "Context sizes.")
    contexts: int = cli.flag(128, "Contexts at each n.")
    queries: int = cli.flag(32, "Queries for each context.")
    seed: int = cli.flag(0, "Of the tasks. No seed gives a task that training sees.")
    oracle: int | None = cli.flag(
        None,
        "Take the truth from MCMC, with this many draws in each of four chains. It "
        "gives a TV where there is no closed form.",
    )
    baseline: bool = cli.flag(False, "Also score a GP that is fitted to each task.")


def command(flags: EvaluateFlags) -> None:
    settings = flags.given(model_flags.ModelFlags)
    require(
        flags.checkpoint or flags.construction,
        "say what to evaluate; give --checkpoint or --construction",
    )
    clashing = sorted(set(settings) - _SHIFTS) if flags.checkpoint else []
    require(
        not clashing, f"a checkpoint has its own {', '.join(clashing)}; leave that out"
    )
    require(flags.n, "n is empty; list context sizes, such as --n=64,128")
    outputs.check([flags.output], [flags.checkpoint])
    from ppd_icl import configure, evaluate, load_model, untrained
    from ppd_icl.evaluation.scores import shifted
    from ppd_icl.launch import writing

    if flags.checkpoint:
        model = load_model(flags.checkpoint, allow=flags.allow)
        prior = shifted(model, **settings) if settings else None
    else:
        # Only an unnormalised step depends on n; it is made for the largest.
        settings |= {"n_min": min(flags.n), "n_max": max(flags.n)}
        model, prior = untrained(configure(parameterization="fixed", **settings)), None
    sample = flags.n, flags.contexts, flags.queries, flags.seed
    table = evaluate(model, *sample, None, flags.oracle, prior, flags.baseline)
    for row in table.query("metric == 'invalid' and value > 0").itertuples():
        warn(
            f"at n = {row.n}, {row.value:.1%} of the answers diverged or have a "
            "variance ≤ 0; they count as TV 1"
        )
    writing.write(table, flags.output)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
