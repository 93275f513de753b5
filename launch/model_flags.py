"""The flags that `train` and `evaluate` share: the tasks, and the architecture."""

import dataclasses

from ppd_icl.launch import cli


@dataclasses.dataclass(frozen=True)
class ModelFlags(cli.Flags):
    prior: str = cli.flag(
        "rbf",
        "blr, rbf, matern12, matern32, matern52, ard, mixture, or module:function.",
    )
    d: int = cli.flag(8, "The number of features.")
    inputs: str = cli.flag("normal", "Their law: normal, uniform or unit_norm.")
    kernel: str | None = cli.flag(
        None, "Replaces the prior's kernel: a name, or module:function."
    )
    lengthscale: tuple[float, ...] | None = cli.flag(
        None, "Replaces the prior's: one, or one for each feature."
    )
    amplitude: float | None = cli.flag(None, "Replaces the prior's.")
    noise: float | None = cli.flag(None, "Replaces the prior's noise sd.")
    likelihood: str = cli.flag(
        "normal",
        "normal, bernoulli, poisson, negative_binomial, student_t, or module:name.",
    )
    df: float | None = cli.flag(None, "Student-t's degrees of freedom. By default 4.")
    detection_limit: float | None = cli.flag(
        None, "Context labels below it are censored there."
    )
    construction: str | None = cli.flag(
        None,
        "richardson, momentum, jacobi, conjugate_gradient, newton_schulz, mixture, "
        "expectation_propagation, empirical_bayes, pfn, or module:function.",
    )
    depth: int = cli.flag(
        32, "L, the number of kernel-attention layers. For empirical_bayes, rounds."
    )
    bins: int = cli.flag(256, "C, the number of bins.")
    normalize: bool = cli.flag(True, "Divide attention by its total weight plus σ².")
    softmax: bool = cli.flag(False, "Softmax attention. Needs --inputs=unit_norm.")
    step: float | None = cli.flag(None, "A constant step in place of the schedule.")
