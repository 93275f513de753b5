"""The flags that `predict` and `validate` share: the data, and the estimator."""

from typing import Any

from ppd_icl.launch import cli

from ppd_icl.errors import require

_DATA = [
    ("string", "data", None, "CSV file with the observed rows."),
    ("string", "target", None, "The column to predict."),
    (
        "list",
        "features",
        None,
        "Columns to predict from. By default all that hold numbers which vary, but no "
        "row numbers.",
    ),
    (
        "string",
        "decimal",
        None,
        "The decimal mark, '.' or ','. Needed only where a file does not show it.",
    ),
    (
        "string",
        "encoding",
        None,
        "The files' encoding, if it is not UTF-8, UTF-16 or Windows-1252.",
    ),
]
_ESTIMATOR = [
    ("string", "kernel", "rbf", "rbf, matern32, matern52, linear, or module:function."),
    (
        "floats",
        "lengthscale",
        None,
        "One, or one for each feature, in the features' units. Fitted if left out.",
    ),
    (
        "float",
        "amplitude",
        None,
        "The function's prior sd, in the target's units. Fitted if left out.",
    ),
    (
        "float",
        "noise",
        None,
        "The noise's sd, in the target's units. Fitted if left out.",
    ),
    ("float", "prior_mean", None, "By default the target's average."),
    ("string", "transform", None, "log: model the logarithm of a positive target."),
    ("bool", "latent", False, "Describe the function without the noise."),
    (
        "bool",
        "lonlat",
        False,
        "Two features are longitude and latitude; their lengthscale is in km.",
    ),
    (
        "string",
        "construction",
        "conjugate_gradient",
        "conjugate_gradient, momentum, richardson, mixture, module:function, or "
        "jacobi, the fastest when queries far outnumber rows.",
    ),
    (
        "string",
        "depth",
        "auto",
        "Kernel-attention layers, or auto to stop each query once it is certified.",
    ),
    (
        "float",
        "tolerance",
        0.01,
        "On the mean's error in sd, and on the variance's relative error.",
    ),
    (
        "string",
        "precision",
        "auto",
        "float32, float64, or auto for float32 only where it is safe.",
    ),
    ("bool", "exact", False, "Use the closed form in place of the transformer."),
    (
        "integer",
        "bins",
        None,
        "Take the summaries from the bin head, with this many bins.",
    ),
    (
        "floats",
        "bin_range",
        None,
        "LOW,HIGH of the bins. By default it follows from the data.",
    ),
    (
        "float",
        "step",
        None,
        "A constant step for richardson or momentum, in place of the ν schedule.",
    ),
    ("bool", "normalize", True, "Normalised attention, for richardson or momentum."),
    (
        "string",
        "checkpoint",
        None,
        "A trained model: a workdir, a model file, or a shipped name.",
    ),
    (
        "floats",
        "mixture_lengthscales",
        None,
        "The mixture's lengthscales. By default three around the fitted ones.",
    ),
    (
        "floats",
        "mixture_noises",
        None,
        "The mixture's noise sds. By default three around the fitted one.",
    ),
    (
        "integer",
        "max_fit_rows",
        1500,
        "Fit the hyperparameters on a random sample of at most this many rows.",
    ),
]


def define(values: cli.Flags) -> None:
    for flag in _DATA + _ESTIMATOR:
        cli.define(values, *flag)


def estimator_arguments(values: cli.Flags) -> dict[str, Any]:
    """Those on the command line, under the estimator's names."""
    arguments = cli.given(values, [name for _, name, *_ in _ESTIMATOR])
    if "transform" in arguments:
        arguments["target_transform"] = arguments.pop("transform")
    if values.depth.isdecimal():
        arguments["depth"] = int(values.depth)
    return arguments


def read_data(values: cli.Flags) -> Any:
    require(
        values.data and values.target,
        "the data and the target are needed; give --data=FILE --target=COLUMN",
    )
    from ppd_icl import read_training

    return read_training(
        values.data, values.target, values.features, values.decimal, values.encoding
    )
