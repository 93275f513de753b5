"""Which models each figure needs, and where they are measured."""

import dataclasses
import itertools
from typing import Any

from ppd_icl.experiments.jobs import Sweep
from ppd_icl.training.config import Config, configure

NORMALISED = "learnable normalised"
REFERENCES = ("momentum", "conjugate_gradient")


@dataclasses.dataclass(frozen=True)
class Preset:
    """How finely to reproduce.

    Attributes:
      training: the training preset of the paper's models.
      effort: times that preset's number of steps.
      stride: every so many of the paper's values of n are measured.
    """

    training: str = "robust"
    effort: float = 1.0
    depths: tuple[int, ...] = (2, 4, 8, 16, 32)
    n_maxes: tuple[int, ...] = (128, 256, 512)
    contexts: int = 64
    queries: int = 64
    stride: int = 1

    @property
    def is_quick(self) -> bool:
        return self.effort < 1

    @property
    def for_studies(self) -> "Preset":
        """Our own studies use the default training, which their readers start from."""
        is_paper = self.training == "paper"
        return self if is_paper else dataclasses.replace(self, training="fast")

    def config(self, **settings: Any) -> Config:
        config = configure(self.training, **settings)
        return dataclasses.replace(config, steps=round(config.steps * self.effort))

    def sweep(
        self, name: str, label: str, config: Config, n: Any, **more: Any
    ) -> Sweep:
        sizes = tuple(n)[:: self.stride]
        return Sweep(name, label, config, sizes, self.contexts, self.queries, **more)


PRESETS = {
    "quick": Preset("robust", 0.1, (4, 8), (128,), 8, 32, 7),
    "standard": Preset(),
    "paper": Preset("paper", 1.0, contexts=4096, queries=1),
}

BINS = (16, 32, 64, 128, 256)
WIDE_N = range(64, 961, 64)
FIGURE_2_PRIORS: dict[str, dict[str, Any]] = {
    "blr": {"d": 5, "n_min": 128, "n_max": 512},
    "rbf": {"d": 2, "n_min": 64, "n_max": 128},
}


def figure_2(preset: Preset) -> list[Sweep]:
    # The bins only cut up a normal, so one model can serve every C.
    groups = [(c,) for c in BINS] if preset.training == "paper" else [BINS]
    sweeps = []
    for prior, kind, depth, counts in itertools.product(
        FIGURE_2_PRIORS, ("theory", "learnable"), preset.depths, groups
    ):
        settings = FIGURE_2_PRIORS[prior] | {"depth": depth, "bins": counts[-1]}
        config = preset.config(
            prior=prior, parameterization=kind, normalize=False, **settings
        )
        name = f"{prior}-d{settings['d']}-L{depth}-{kind}-unnormalized"
        name += f"-C{counts[0]}" if len(counts) == 1 else ""
        sweep = preset.sweep(
            name, kind, config, [(config.n_min, config.n_max)], bins=counts
        )
        # One point pools a range of n, so it gets more contexts and fewer queries.
        spread = min(4, sweep.queries)
        sweeps.append(
            dataclasses.replace(
                sweep, contexts=sweep.contexts * spread, queries=sweep.queries // spread
            )
        )
    return sweeps


def _main_model(
    preset: Preset,
    d: int,
    depth: int,
    n_max: int,
    n: Any,
    head: str = "formula",
    **more: Any,
) -> Sweep:
    config = preset.config(d=d, depth=depth, n_max=n_max, head=head)
    name = f"rbf-d{d}-L{depth}-n{n_max}" + ("" if head == "formula" else f"-{head}")
    return preset.sweep(name, NORMALISED, config, n, **more)


def _grid_model(preset: Preset, d: int, depth: int, n_max: int, **more: Any) -> Sweep:
    # At d = 8, under covariate shift, the formula head's τ falls to half of σ².
    head = "bounded" if d == 8 and preset.training != "paper" else "formula"
    return _main_model(preset, d, depth, n_max, WIDE_N, head, **more)


def _fixed(name: str, d: int, depth: int, **more: Any) -> Config:
    return configure(
        d=d, depth=depth, construction=name, parameterization="fixed", **more
    )


def references(
    preset: Preset,
    d: int,
    depth: int,
    n: Any,
    names: tuple[str, ...] = REFERENCES,
    **more: Any,
) -> list[Sweep]:
    return [
        preset.sweep(f"{name}-d{d}-L{depth}", name, _fixed(name, d, depth), n, **more)
        for name in names
    ]


_FIGURE_4_N = range(40, 201, 10)

# Each changes one ingredient of Figure 4's normalised model.
ABLATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "learnable": ("unnormalized", {"normalize": False}),
    "no sink": ("no-sink", {"sink": False}),
    "first layer normalised": ("first-normalized", {"normalize_first": True}),
    "loss: sampled bin": ("sampled-bin", {"loss": "sampled_bin"}),
    "loss: exact bins": ("exact-bins", {"loss": "exact_bins"}),
    "loss: KL": ("kl", {"loss": "kl"}),
    "start: steps of 1": ("unit-steps", {"step": 1.0}),
    "start: the paper's": ("paper-start", {"start": "paper"}),
}


def _variant(preset: Preset, label: str) -> Sweep:
    (suffix, change), depth = ABLATIONS[label], max(preset.depths)
    config = preset.config(d=8, depth=depth, **change)
    return preset.sweep(f"rbf-d8-L{depth}-n128-{suffix}", label, config, _FIGURE_4_N)


def figure_4(preset: Preset) -> list[Sweep]:
    depth = max(preset.depths)
    return [
        _variant(preset, "learnable"),
        _main_model(preset, 8, depth, 128, _FIGURE_4_N),
        *references(preset, 8, depth, _FIGURE_4_N),
    ]


def ablation(preset: Preset) -> list[Sweep]:
    base = _main_model(preset, 8, max(preset.depths), 128, _FIGURE_4_N)
    return [base, *(_variant(preset, label) for label in ABLATIONS)]


def grid(preset: Preset, d: int, inputs: str) -> list[Sweep]:
    """Figures 5 to 14."""
    trained = [
        _grid_model(preset, d, depth, n_max, inputs=inputs)
        for depth in preset.depths
        for n_max in preset.n_maxes
        if depth >= 4
    ]
    return trained + references(preset, d, max(preset.depths), WIDE_N, inputs=inputs)


def softmax(preset: Preset) -> list[Sweep]:
    """Figures 8 and 9 again, with softmax attention on unit-norm inputs."""
    sweeps, settings = [], {"d": 8, "inputs": "unit_norm", "softmax": True}
    for depth, n_max in itertools.product(preset.depths, preset.n_maxes):
        if depth >= 4:
            config = preset.config(depth=depth, n_max=n_max, **settings)
            name = f"softmax-d8-L{depth}-n{n_max}"
            sweeps.append(
                preset.sweep(name, NORMALISED, config, WIDE_N[::2], inputs="unit_norm")
            )
    return sweeps


# Each changes one hyperparameter of the RBF prior.
TABLE_PRIORS = (
    ("noise", 0.1),
    ("noise", 0.4),
    ("lengthscale", 0.4),
    ("lengthscale", 1.6),
)


def tables(preset: Preset) -> list[Sweep]:
    n, sweeps = range(128, 1153, 128), []
    narrow, wide = (min(n_max, max(preset.n_maxes)) for n_max in (256, 512))
    for depth in (depth for depth in preset.depths if depth >= 8):
        sweeps.append(_main_model(preset, 16, depth, narrow, n))
        for setting, value in TABLE_PRIORS:
            config = preset.config(d=16, depth=depth, n_max=narrow, **{setting: value})
            name = f"rbf-d16-L{depth}-n{narrow}-{setting}{value}"
            sweeps.append(preset.sweep(name, NORMALISED, config, n))
        # One head cannot fit every setting, and TV would give up the wide ones' tails.
        loss = None if preset.training == "paper" else "kl"
        config = preset.config(
            prior="mixture", d=16, depth=depth, n_max=wide, loss=loss
        )
        sweeps.append(
            preset.sweep(f"mixture-d16-L{depth}-n{wide}", NORMALISED, config, n)
        )
    return sweeps


# The context size at which error is plotted against cost.
COST_N = 512
_RIVALS = ("richardson", "momentum", "jacobi", "conjugate_gradient")


def shallow(preset: Preset) -> list[Sweep]:
    """Trained solver layers under the calibrated readout, and their rivals."""
    sweeps, n_max, n = [], max(preset.n_maxes), (*WIDE_N, 2048)
    for d, depth in itertools.product((4, 8, 16), preset.depths):
        if depth >= 8:
            config = preset.for_studies.config(
                construction="momentum",
                d=d,
                depth=depth,
                n_max=2 * n_max,
                n_law="log_uniform",
                loss="pinsker",
                batch=None if preset.training == "paper" else 2,
            )
            tied = preset.for_studies.config(
                d=d, depth=depth, n_max=n_max, parameterization="theory"
            )
            name = f"rbf-d{d}-L{depth}-n{n_max}-theory"
            sweeps += [
                preset.sweep(name, "theory normalised", tied, [COST_N]),
                preset.sweep(f"calibrated-d{d}-L{depth}", "calibrated", config, n),
                dataclasses.replace(_grid_model(preset, d, depth, n_max), n=(COST_N,)),
                *references(preset, d, depth, [COST_N], _RIVALS),
            ]
    return sweeps


def mixture(preset: Preset) -> list[Sweep]:
    sweeps = []
    for depth in (10, 18) if preset.is_quick else (18, 34, 66):
        config = _fixed("mixture", 16, depth, prior="mixture")
        contexts = 8 if preset.is_quick else 128
        sweeps.append(
            Sweep(
                f"mixture-heads-L{depth}", "mixture", config, (128, 512), contexts, 16
            )
        )
    return sweeps


DISCOVERY = {"d": 2, "depth": 6, "n_min": 32, "n_max": 64}
DISCOVERY_N = (16, 32, 48, 64, 128, 256, 512)


def discovery(preset: Preset) -> list[Sweep]:
    """Models with no structure given, and the constructions, at one small size."""
    families: dict[str, dict[str, Any]] = {
        "pfn": {"construction": "pfn"},
        "dense": {"parameterization": "dense"},
        NORMALISED: {},
    }
    preset = dataclasses.replace(preset, stride=min(preset.stride, 3))  # Few n.
    sweeps = references(preset, 2, 6, DISCOVERY_N, ("richardson", *REFERENCES))
    for (label, settings), seed in itertools.product(families.items(), range(3)):
        config = preset.for_studies.config(**DISCOVERY, **settings, seed=seed)
        sweeps.append(
            preset.sweep(
                f"discovery-{label.split()[0]}-seed{seed}", label, config, DISCOVERY_N
            )
        )
    return sweeps
