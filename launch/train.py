"""Trains a model on a prior, or resumes the run in --workdir.

  ppd-icl train --workdir=out/run --prior=rbf --d=8 --n_min=64 --n_max=128 --depth=32

The construction is richardson unless another is given. The workdir gets
checkpoints, metrics.csv, loss.png, and at the end model.json. SIGTERM saves a
checkpoint, and ends the run with the status 143.
"""

import dataclasses
import logging
import sys

from ppd_icl.errors import InputError
from ppd_icl.launch import cli, model_flags
from ppd_icl.support import files


@dataclasses.dataclass(frozen=True)
class RunFlags(model_flags.ModelFlags):
    parameterization: str = cli.flag("learnable", "fixed, theory, learnable or dense.")
    head: str = cli.flag("formula", "formula, bounded (keeps τ ≥ σ²), or mlp.")
    width: int = cli.flag(64, "Of the pfn's tokens.")
    attention: str = cli.flag(
        "diagonal", "diagonal, or full to train each layer's K and Q as two matrices."
    )
    module: str | None = cli.flag(
        None, "module:name of a Flax module, to train in place of a construction."
    )
    n_min: int = cli.flag(64, "The smallest context.")
    n_max: int = cli.flag(128, "The largest context.")
    n_law: str = cli.flag(
        "uniform", "The law of n on that range: uniform or log_uniform."
    )
    preset: str = cli.flag(
        "fast",
        "fast; robust, which holds up better outside the training distribution; or "
        "paper for the published protocol.",
    )
    loss: str | None = cli.flag(
        None,
        "kl, tv, exact_bins, sampled_bin, pinsker or module:function. By default the "
        "preset's.",
    )
    steps: int | None = cli.flag(
        None, "More extend a finished run. By default the preset's."
    )
    batch: int | None = cli.flag(
        None, "Tasks a step, on any number of devices. By default the preset's."
    )
    queries: int | None = cli.flag(None, "Queries a task. By default the preset's.")
    learning_rate: float | None = cli.flag(
        None, "Adam's, at its peak. By default the preset's."
    )
    seed: int = cli.flag(0, "Of the tasks, and of any random start.")


@dataclasses.dataclass(frozen=True)
class TrainFlags(RunFlags):
    workdir: str | None = cli.flag(
        None, "The run's folder: new, empty or its own. It may be gs://…."
    )
    tensorboard: bool = cli.flag(
        False, "Also write WORKDIR/tensorboard. Needs the extra of that name."
    )
    checkpoint_every: int = cli.flag(200, "Steps between checkpoints.")
    coordinator: str | None = cli.flag(
        None,
        "HOST:PORT of process 0, for several hosts; auto on a TPU pod or under Slurm.",
    )
    processes: int | None = cli.flag(
        None, "How many processes there are, with --coordinator=HOST:PORT."
    )
    process_id: int | None = cli.flag(None, "Which of them this is, from 0.")


def command(flags: TrainFlags) -> None:
    if not flags.workdir:
        raise InputError("a run needs a folder; give --workdir=DIR")
    import jax

    from ppd_icl import configure, save_model, train
    from ppd_icl.launch import hosts
    from ppd_icl.plots import canvas, models

    hosts.join(flags.coordinator, flags.processes, flags.process_id)
    config = configure(**flags.given(RunFlags))
    run = train(
        config,
        flags.workdir,
        checkpoint_every=flags.checkpoint_every,
        progress=cli.shows_progress(),
        tensorboard=flags.tensorboard,
    )
    if jax.process_index() == 0:
        workdir = files.at(flags.workdir)
        save_model(run.model, workdir / "model.json")
        canvas.save(models.loss_curve(run.history), workdir / "loss.png")
        loss = run.history.loss.tail(50).mean()
        logging.getLogger("ppd_icl").info(
            f"{config.steps} steps; final loss {loss:.4g}; saved in {workdir}"
        )


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
