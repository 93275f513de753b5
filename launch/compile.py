"""Writes a construction or a trained model into an unchanged Llama.

  ppd-icl compile --rows=64 --d=4 --lengthscale=0.8 --noise=0.2 --output=DIR
  ppd-icl compile --rows=128 --checkpoint=rbf-d4-L16-n128 --output=DIR

DIR gets config.json and model.safetensors, which LlamaForCausalLM.from_pretrained
opens; a card, README.md, with the measured error; and example.npz, one input with its
answer. The kernel is RBF.
"""

import dataclasses
import functools
import logging
import sys

from ppd_icl.errors import InputError, require
from ppd_icl.launch import cli


@dataclasses.dataclass(frozen=True)
class WeightFlags(cli.Flags):
    construction: str = cli.flag(
        "newton_schulz",
        "newton_schulz, richardson, momentum, jacobi, or module:function.",
    )
    depth: int | None = cli.flag(
        None,
        "Kernel-attention layers. By default enough for the solver to converge on this "
        "many rows.",
    )
    step: float | None = cli.flag(
        None, "A constant step for richardson or momentum, in place of the ν schedule."
    )
    normalize: bool = cli.flag(
        True, "Normalised attention, for richardson or momentum."
    )
    d: int = cli.flag(4, "The number of features, unless each has its own lengthscale.")
    lengthscale: tuple[float, ...] = cli.flag("0.8", "One, or one for each feature.")
    amplitude: float = cli.flag(1.0, "The function's prior sd.")
    noise: float = cli.flag(
        0.2, "The noise's sd: at least 0.02 amplitudes, or 0.1 for newton_schulz."
    )
    bins: int = cli.flag(256, "The number of bins, which are the Llama's words.")


@dataclasses.dataclass(frozen=True)
class CompileFlags(cli.AllowFlags, WeightFlags):
    rows: int = cli.flag(64, "The most rows that the network is to read.")
    checkpoint: str | None = cli.flag(
        None, "A trained model: a workdir, a model file, or a shipped name."
    )
    output: str | None = cli.flag(
        None, "The folder to write: new, empty, or a compiled model's."
    )


def _trained(flags: CompileFlags, source: str) -> tuple:
    from ppd_icl import load_model

    own = ", ".join(f"--{name}" for name in flags.given(WeightFlags))
    require(not own, f"a checkpoint has its own {own}; leave that out")
    model = load_model(source, allow=flags.allow)
    family = model.architecture.family
    require(
        family.construction and family.is_normal,
        "this checkpoint is no construction's one transformer; give a trained "
        "richardson, momentum or newton_schulz",
    )
    return model.weights, model.gp, flags.rows, model.edges


def _written(flags: CompileFlags) -> tuple:
    import numpy as np

    from ppd_icl import GP, PPDRegressor, constructions
    from ppd_icl.stock import accuracy, compiler, translation

    if flags.construction != "auto":  # The estimator would refuse it for another cause.
        named = constructions.get(flags.construction, "auto")
        if named.fits:
            translation.check(named.build(GP(1.0), 1))
    names = "construction", "step", "normalize", "lengthscale", "amplitude", "noise"
    given = {name: getattr(flags, name) for name in (*names, "bins")}
    depth = 32 if flags.depth is None else flags.depth
    method = PPDRegressor(**given, depth=depth).spec_for().method
    count = len(flags.lengthscale)
    d = flags.d if "d" in flags.present or count == 1 else count
    require(
        1 <= d <= compiler.MAX_FEATURES,
        f"d is {d}; compile takes 1 to {compiler.MAX_FEATURES}",
    )
    require(count in (1, d), f"{count} lengthscales for {d} features; give 1 or {d}")
    gp = GP(np.ones(d) * flags.lengthscale, flags.amplitude, flags.noise)
    construction = method.construction
    compiler.check(gp, flags.rows, depth, bool(construction.whitens))
    require(
        not construction.mixes,
        "the stock block cannot hold a mixture; use newton_schulz, richardson or "
        "momentum",
    )
    edges = compiler.default_edges(gp, flags.bins)
    if construction.whitens:
        condition = 1 + flags.rows * (gp.amplitude / gp.noise) ** 2
        depth = flags.depth or construction.whitens(condition)
        weights = construction.build(gp, depth, rows=flags.rows)
    else:
        build = functools.partial(construction.build, gp, **method.keywords)
        depth = flags.depth or accuracy.enough_depth(
            build, gp, flags.rows, edges, compiler.MAX_LAYERS
        )
        weights = build(depth)
    return weights, gp, flags.rows, edges


def command(flags: CompileFlags) -> None:
    if not flags.output:
        raise InputError("say where to write the model; give --output=DIR")
    from ppd_icl import stock
    from ppd_icl.stock.compiled import check_folder

    check_folder(flags.output)
    source = _trained(flags, flags.checkpoint) if flags.checkpoint else _written(flags)
    compiled = stock.compile(*source)
    compiled.save(flags.output)
    module, error = compiled.module, compiled.error
    logging.getLogger("ppd_icl").info(
        f"wrote {flags.output}: {module.layers} layers of width {module.width}, "
        f"{compiled.parameters:,} parameters\nmean TV on {flags.rows} rows: "
        f"{error['tv_to_exact_gp']:.2g} to the exact GP, and "
        f"{error['tv_to_weights']:.2g} to the weights that were compiled; at the worst "
        f"spread of the rows, {error['worst_tv_to_exact_gp']:.2g} to the exact GP"
    )


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
