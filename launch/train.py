"""Trains a model on a prior, or resumes the run in --workdir.

  ppd-icl train --workdir=out/run --prior=rbf --d=8 --n_min=64 --n_max=128 --depth=32

The construction is richardson unless another is given. The workdir gets
checkpoints, metrics.csv, loss.png, and at the end model.json.
"""

import logging
import sys
from pathlib import Path

from ppd_icl.launch import cli, model_flags

from ppd_icl.errors import require

_SETTINGS = model_flags.FLAGS + [
    ("string", "parameterization", "learnable", "fixed, theory, learnable or dense."),
    ("string", "head", "formula", "formula, bounded (keeps τ ≥ σ²), or mlp."),
    ("integer", "width", 64, "Of the pfn's tokens."),
    ("integer", "n_min", 64, "The smallest context."),
    ("integer", "n_max", 128, "The largest context."),
    (
        "string",
        "n_law",
        "uniform",
        "The law of n on that range: uniform or log_uniform.",
    ),
    (
        "string",
        "preset",
        "fast",
        "fast, or paper for the published protocol and start.",
    ),
    (
        "string",
        "loss",
        None,
        "kl, exact_bins, sampled_bin or pinsker. By default the preset's.",
    ),
    ("integer", "steps", None, "By default the preset's."),
    (
        "integer",
        "batch",
        None,
        "Tasks a step; the devices must divide it. By default the preset's.",
    ),
    ("integer", "queries", None, "Queries a task. By default the preset's."),
    ("float", "learning_rate", None, "Adam's, at its peak. By default the preset's."),
    ("integer", "seed", 0, "Of the tasks, and of any random start."),
]
_RUN = [
    ("string", "workdir", None, "The run's folder."),
    ("integer", "checkpoint_every", 200, "Steps between checkpoints."),
    (
        "string",
        "coordinator",
        None,
        "HOST:PORT of process 0, for several hosts; auto on a TPU pod or under Slurm.",
    ),
    (
        "integer",
        "processes",
        None,
        "How many processes there are, with --coordinator=HOST:PORT.",
    ),
    ("integer", "process_id", None, "Which of them this is, from 0."),
]


def define_flags(values: cli.Flags) -> None:
    for flag in _RUN + _SETTINGS:
        cli.define(values, *flag)


def command(values: cli.Flags) -> None:
    require(values.workdir, "a run needs a folder; give --workdir=DIR")
    import jax

    from ppd_icl import configure, save_model, sharding, train
    from ppd_icl.plots import canvas, models

    sharding.join_hosts(values.coordinator, values.processes, values.process_id)
    config = configure(**cli.given(values, [name for _, name, *_ in _SETTINGS]))
    run = train(
        config, values.workdir, checkpoint_every=values.checkpoint_every, progress=True
    )
    if jax.process_index() == 0:
        workdir = Path(values.workdir)
        save_model(run.model, workdir / "model.json")
        canvas.save(models.loss_curve(run.history), workdir / "loss.png")
        loss = run.history.loss.tail(50).mean()
        logging.getLogger("ppd_icl").info(
            f"{config.steps} steps; final loss {loss:.4g}; saved in {workdir}"
        )


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, define_flags, command))
