"""The estimator's arguments, and the one checked value that they become at `fit`."""

import dataclasses
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ppd_icl import constructions, kernels, limits
from ppd_icl.constructions.record import Construction
from ppd_icl.errors import InputError, require, require_choice
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model
from ppd_icl.training.model_file import load_model
from ppd_icl.transformer.weights import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Names are resolved, numbers are checked, and a depth of None is automatic.

    Attributes:
      fallback: under `auto`, the construction for rows that the first does not suit.
    """

    kernel: kernels.Kernel
    lengthscale: NDArray | None
    amplitude: float | None
    noise: float | None
    prior_mean: float | None
    construction: Construction
    fallback: Construction | None
    depth: int | None
    tolerance: float
    dtype: np.dtype | None
    exact: bool
    bins: int | None
    bin_range: NDArray | None
    log: bool
    latent: bool
    lonlat: bool
    step: float | None
    normalize: bool
    model: Model | None
    mixture_lengthscales: NDArray | None
    mixture_noises: NDArray | None
    max_fit_rows: int

    def __post_init__(self) -> None:
        """Refuses what is wrong only in company."""
        if (ends := self.bin_range) is not None:
            require(self.bins, "a bin range needs bins; give their number")
            require(
                len(ends) == 2 and ends[0] < ends[1], "the bin range must be low,high"
            )
            require(
                not self.log or ends[0] > 0,
                "under the log transform the bin range must be positive; raise it",
            )
        require(
            self.construction.mixes
            or (self.mixture_lengthscales is None and self.mixture_noises is None),
            "a grid of settings needs the mixture; use construction=mixture",
        )
        require(
            all(map(self.construction.takes, self._keywords)),
            "step and normalize need a construction that takes them; choose richardson "
            "or momentum",
        )
        require(
            self.normalize or self.step is not None,
            "without normalisation the step must suit the data; give a step",
        )

    @property
    def _keywords(self) -> dict[str, Any]:
        step = {} if self.step is None else {"step": self.step}
        return step if self.normalize else step | {"normalize": False}

    def check_joint(self) -> None:
        """Refuses covariances and joint draws where there are none."""
        construction = self.construction
        lacking = {
            "bins": self.bins,
            "the mixture": construction.mixes,
            "a checkpoint": self.model,
            "this construction": not (
                self.exact or construction.calibrated or construction.whitens
            ),
        }
        for name, lacks in lacking.items():
            require(
                not lacks,
                f"covariances and joint draws do not work with {name}; leave that out",
            )

    def weights(self, gp: GP, depth: int) -> Transformer:
        return self.construction.build(gp, depth, **self._keywords)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Arguments:
    """As the user gave them; scikit-learn wants them untouched until `fit`."""

    kernel: Any = "rbf"
    lengthscale: ArrayLike | None = None
    amplitude: float | None = None
    noise: float | None = None
    prior_mean: float | None = None
    construction: Any = "auto"
    depth: int | str = "auto"
    tolerance: float = 0.01
    precision: str = "auto"
    exact: bool = False
    bins: int | None = None
    bin_range: tuple[float, float] | None = None
    target_transform: str | None = None
    latent: bool = False
    lonlat: bool = False
    step: float | None = None
    normalize: bool = True
    checkpoint: Any = None
    mixture_lengthscales: ArrayLike | None = None
    mixture_noises: ArrayLike | None = None
    max_fit_rows: int = 1500

    def _options(self) -> Options:
        require_choice("precision", self.precision, ("auto", "float32", "float64"))
        require_choice("transform", self.target_transform or "none", ("none", "log"))
        require(self.tolerance is not None, "tolerance is None; give a number")
        (construction, fallback), model = self._constructions(), self._model()
        depths = construction.least_depth, 16 * limits.MAX_DEPTH, "auto"
        return Options(
            kernel=model.gp.kernel if model else kernels.get(self.kernel),
            lengthscale=self._numbers("lengthscale", many=True),
            amplitude=self._numbers("amplitude"),
            noise=self._numbers("noise"),
            prior_mean=self._numbers("prior_mean", signed=True),
            construction=construction,
            fallback=fallback,
            depth=self._count("depth", *depths),
            tolerance=self._numbers("tolerance"),
            dtype=None if self.precision == "auto" else np.dtype(self.precision),
            exact=bool(self.exact),
            bins=self._count("bins", 2, limits.MAX_BINS, None),
            bin_range=self._numbers("bin_range", many=True, signed=True),
            log=self.target_transform == "log",
            latent=bool(self.latent),
            lonlat=bool(self.lonlat),
            step=self._numbers("step"),
            normalize=bool(self.normalize),
            model=model,
            mixture_lengthscales=self._numbers("mixture_lengthscales", many=True),
            mixture_noises=self._numbers("mixture_noises", many=True),
            max_fit_rows=self._count("max_fit_rows", 2, np.inf),
        )

    def _constructions(self) -> tuple[Construction, Construction | None]:
        """The one to try first, and any to fall back on."""
        iterative = Construction.of(constructions.conjugate_gradient)
        if self.construction != "auto":
            chosen = constructions.get(self.construction, "auto")
            if chosen.limit and self.depth == "auto":
                return Construction.of(chosen.limit), None
            return chosen, None
        if self.depth != "auto" or self.checkpoint is not None or self.exact:
            return iterative, None
        return Construction.of(constructions.newton_schulz), iterative

    def _numbers(self, name: str, many: bool = False, signed: bool = False) -> Any:
        if (value := getattr(self, name)) is None:
            return None
        try:
            values = np.array(value, float)
        except (TypeError, ValueError):
            raise InputError(f"{name} is {value!r}; give a number") from None
        is_finite = values.size and np.isfinite(values).all()
        require(is_finite, f"{name} is {value}; give a finite number")
        require(values.ndim <= many, f"{name} has the wrong shape; give fewer numbers")
        require(
            signed or (values > 0).all(), f"{name} is {value}; use a positive number"
        )
        return np.atleast_1d(values) if many else float(values)

    def _count(self, name: str, low: int, high: float, *unset: Any) -> Any:
        if (value := getattr(self, name)) in unset:
            return None
        word = "auto, or " * ("auto" in unset)
        require(
            isinstance(value, numbers.Integral) and low <= int(value) <= high,
            f"{name} is {value}; use {word}a whole number from {low} to {high}",
        )
        return int(value)

    def _model(self) -> Model | None:
        """The trained model, if it can take a table at all."""
        if (model := self.checkpoint) is None:
            return None
        require(
            self._constructions()[0].build is constructions.conjugate_gradient
            and (self.depth, self.exact) == ("auto", False),
            "a checkpoint has its own layers; leave out construction, depth and exact",
        )
        model = model if isinstance(model, Model) else load_model(model)
        require(
            model.architecture.family.is_normal
            and model.architecture.family.construction
            and not model.architecture.softmax,
            "this checkpoint works on its own prior only; use `evaluate`, or train "
            "richardson or momentum with kernel attention",
        )
        require(
            kernels.get(self.kernel) in (kernels.rbf, model.gp.kernel),
            "the checkpoint was trained for another kernel; leave the kernel out",
        )
        return model
