"""The flags that `train` and `evaluate` share: the tasks, and the architecture."""

FLAGS = [
    (
        "string",
        "prior",
        "rbf",
        "blr, rbf, matern32, matern52, mixture, or module:function.",
    ),
    ("integer", "d", 8, "The number of features."),
    ("string", "inputs", "normal", "Their law: normal, uniform or unit_norm."),
    (
        "string",
        "kernel",
        None,
        "Replaces the prior's kernel: a name, or module:function.",
    ),
    (
        "floats",
        "lengthscale",
        None,
        "Replaces the prior's: one, or one for each feature.",
    ),
    ("float", "amplitude", None, "Replaces the prior's."),
    ("float", "noise", None, "Replaces the prior's noise sd."),
    (
        "string",
        "construction",
        None,
        "richardson, momentum, jacobi, conjugate_gradient, mixture, pfn, or "
        "module:function.",
    ),
    ("integer", "depth", 32, "L, the number of kernel-attention layers."),
    ("integer", "bins", 256, "C, the number of bins."),
    ("bool", "normalize", True, "Divide attention by its total weight plus σ²."),
    ("bool", "softmax", False, "Softmax attention. Needs --inputs=unit_norm."),
    ("float", "step", None, "A constant step in place of the schedule."),
]
NAMES = [name for _, name, *_ in FLAGS]
