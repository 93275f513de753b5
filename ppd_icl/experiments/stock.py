"""What training does to written-down weights, in the stock block."""

import contextlib
import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pandas as pd
from matplotlib.figure import Figure

from ppd_icl import stock
from ppd_icl.errors import DivergenceError, PPDWarning
from ppd_icl.evaluation import baseline, probes, scores
from ppd_icl.gp.priors import TaskDistribution
from ppd_icl.models.model import Model
from ppd_icl.plots.canvas import panels
from ppd_icl.training import config as configs
from ppd_icl.training import loop

ROWS, FEATURES, DEPTH, BINS = 32, 2, 6, 64

# The weights are always made for the first.
PRIORS = {"the RBF prior": "rbf", "a rough prior, Matérn-1/2": "matern12"}

# With a constant step. At this depth, the ν schedule can take a variance below 0.
_RICHARDSON = probes.DEFAULT_TARGETS["richardson"]

FITTED = "a GP fitted to each task"


class Arm(NamedTuple):
    """`is_relative` multiplies each of Adam's steps by the size of its weight."""

    is_compiled: bool
    rate: float
    is_relative: bool = False


ARMS = {
    "random start": Arm(False, 3e-3),
    "compiled, Adam at 10⁻³": Arm(True, 1e-3),
    "compiled, Adam at 10⁻⁶": Arm(True, 1e-6),
    "compiled, relative steps of 10⁻³": Arm(True, 1e-3, True),
}


def _relative(arm: Arm, steps: int) -> optax.GradientTransformation:
    """Gradients span many powers of ten here, so they are not clipped together."""
    return optax.chain(
        optax.adam(optax.cosine_decay_schedule(arm.rate, steps, 0.1), eps=1e-20),
        optax.stateless(
            lambda updates, params: jax.tree.map(
                lambda u, w: u * abs(w), updates, params
            )
        ),
    )


def _config(module: stock.Llama, prior: str, **more: Any) -> configs.Config:
    sizes: Any = {"d": FEATURES, "n_min": ROWS, "n_max": ROWS, "bins": BINS}
    return configs.configure(
        module=module, prior=prior, batch=8, queries=4, **sizes, **more
    )


@functools.cache
def compiled() -> stock.Compiled:
    """The paper's construction, on the bins that training uses."""
    gp = TaskDistribution(d=FEATURES).typical_gp()
    edges = stock.compiler.default_edges(gp, BINS)
    # At this depth it is far from the exact GP, which is what training may mend.
    with warnings.catch_warnings(action="ignore", category=PPDWarning):
        return stock.compile(_RICHARDSON(gp, DEPTH), gp, ROWS, edges)


def _log_score(table: pd.DataFrame) -> float:
    values = table.set_index("metric").value
    return values.log_score if values.invalid == 0 else np.nan


def curve(label: str, name: str, seed: int, steps: int, contexts: int) -> pd.DataFrame:
    """The log score on fixed tasks, ten times in a run. It ends if the run diverges."""
    start, arm = compiled(), ARMS[name]
    module = start.module if arm.is_compiled else start.module.clone(anchor=1.0)
    how: dict[str, Any] = {"learning_rate": arm.rate}
    how = {"optimizer": _relative(arm, steps)} if arm.is_relative else how
    config = _config(module, PRIORS[label], steps=steps, seed=seed, **how)
    batch, found = (
        scores.draw(config.architecture.tasks, ROWS, contexts, 8, pad=False),
        {},
    )

    def measure(step: int, model: Model, loss: float = 0) -> None:
        if step % max(steps // 10, 1) == 0:
            found[step] = _log_score(scores.score(model, batch))

    first = loop.untrained(config)
    first = (
        dataclasses.replace(first, params=start.params) if arm.is_compiled else first
    )
    measure(0, first)
    with contextlib.suppress(DivergenceError):
        loop.train(config, params=first.params, callback=measure)
    table = pd.DataFrame({"step": list(found), "log_score": list(found.values())})
    return table.assign(prior=label, model=name, seed=seed)


def fitted(label: str, contexts: int) -> pd.DataFrame:
    """The baseline, on the same tasks and bins."""
    model = loop.untrained(_config(stock.Llama(bins=BINS), PRIORS[label]))
    tasks = model.architecture.tasks
    batch = scores.draw(tasks, ROWS, contexts, 8, pad=False)
    table = scores.summarize(
        baseline.answers(tasks, model.edges, batch), model.edges, batch
    )
    return pd.DataFrame(
        [{"prior": label, "model": FITTED, "log_score": _log_score(table)}]
    )


def control(contexts: int) -> pd.DataFrame:
    """Probes of a network whose algorithm is known, and of a random one like it."""
    start, tables = compiled(), []
    for state, anchor in (("compiled", start.module.anchor), ("random", 1.0)):
        model = loop.untrained(_config(start.module.clone(anchor=anchor), "rbf"))
        if state == "compiled":
            model = dataclasses.replace(model, params=start.params)
        table = probes.probe(model, ROWS, DEPTH - 1, contexts)
        tables.append(table.assign(model="stock", state=state))
    return pd.concat(tables)


def draw(table: pd.DataFrame) -> Figure:
    figure, [axes] = panels(1, len(PRIORS), (4.4, 4.0))
    for ax, (prior, rows) in zip(axes, table.groupby("prior", sort=False), strict=True):
        for index, name in enumerate(ARMS):
            for seed, own in rows[rows.model == name].groupby("seed"):
                style = {"color": f"C{index}", "label": name if seed == 0 else None}
                ax.plot(own.step, own.log_score, ".-", linewidth=1, **style)
        level = rows.log_score[rows.model == FITTED].item()
        ax.axhline(level, color="k", linestyle="--", linewidth=1, label=FITTED)
        ax.set(title=prior, xlabel="step", ylim=(level - 0.2, 2))
    axes[0].set_ylabel("log score, lower is better")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
