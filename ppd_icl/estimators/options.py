"""The estimator's arguments, and the one checked value that they become at `fit`."""

import dataclasses
import itertools
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ppd_icl import constructions, kernels, likelihoods
from ppd_icl.constructions.record import Construction
from ppd_icl.errors import InputError, require, require_choice
from ppd_icl.kernels import GP, formula
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.models.model import Model
from ppd_icl.solvers.network import Scaling
from ppd_icl.support import limits
from ppd_icl.training.model_file import load_model
from ppd_icl.transformer.weights import Transformer

# A query's neighbours, where the table is too large for all rows and none were given.
NEIGHBORS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Names are resolved, numbers are checked, and a depth of None is automatic.

    Attributes:
      fallback: under `auto`, the construction for rows that the first does not suit.
      kernel, terms: the first is the whole kernel only where `has_formula` is false.
      estimates_mean: the mean has a flat prior, as in ordinary kriging.
      has_closed_form: the noise is normal, and no label is censored.
      is_auto: the construction was left to us.
      has_bars: error bars have become a feature; see `gp.error_bars`.
      scaling: from standard units to those of a network's prior.
    """

    kernel: kernels.Kernel
    terms: formula.Terms
    period: NDArray | None
    anisotropy: str
    estimates_mean: bool
    has_categories: bool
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
    likelihood: Likelihood
    has_closed_form: bool
    neighbors: int | None
    is_auto: bool
    has_bars: bool = False
    scaling: Scaling | None = None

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
        require(
            not (self.neighbors and self.construction.mixes),
            "the mixture does not work with neighbors, which over "
            f"{limits.DENSE_ROWS:,} rows need; leave one out, or use fewer rows",
        )
        self._check_likelihood()
        self._check_formula()

    @property
    def _formula_parts(self) -> dict[str, bool]:
        return {
            "this kernel": not formula.is_plain(self.terms),
            "a category": self.has_categories,
            "anisotropy=rotated": self.anisotropy == "rotated",
            "prior_mean=estimated": self.estimates_mean,
        }

    @property
    def has_formula(self) -> bool:
        """Whether there is more to the kernel than lengthscales."""
        return any(self._formula_parts.values())

    def _check_formula(self) -> None:
        others = {"the mixture": self.construction.mixes, "a checkpoint": self.model}
        for part, other in itertools.product(self._formula_parts, others):
            require(
                not (self._formula_parts[part] and others[other]),
                f"{part} does not work with {other}; leave one of them out",
            )
        count = sum(bool(each.period) for term in self.terms for each in term)
        require(
            self.period is None or len(self.period) == count,
            f"the kernel has {count} periodic parts; give a period for each, as with "
            "kernel=periodic*rbf, or leave period out",
        )
        require(
            self.amplitude is None or len(self.terms) == 1,
            "each term of a sum has its own amplitude, which is fitted; leave it out",
        )
        require(
            not (self.lonlat and self.anisotropy == "rotated"),
            "anisotropy=rotated does not work with lonlat; use projected coordinates",
        )
        require(
            not self.estimates_mean or (self.has_closed_form and not self.approximates),
            "prior_mean=estimated needs normal noise, no censored label, and not "
            "expectation_propagation; leave it out, and the mean is fitted",
        )

    def _check_likelihood(self) -> None:
        closed = {
            "exact": self.exact,
            "a checkpoint": self.model,
            "this construction": not self.construction.approximates,
        }
        for name, is_used in closed.items():
            require(
                self.has_closed_form or not is_used,
                f"{name} needs normal noise and no censored label; leave it out, and "
                "expectation_propagation is used",
            )
        require(
            not self.log or likelihoods.can_exponentiate(self.likelihood),
            "the log transform needs normal or Student-t noise; leave it out, or take "
            "the logarithm of the target yourself",
        )
        require(
            self.noise is None or self.likelihood.has_noise,
            "this likelihood has no noise to give; leave noise out",
        )

    @property
    def approximates(self) -> bool:
        return self.construction.approximates and not self.exact

    @property
    def has_network(self) -> bool:
        """Whether the checkpoint is a Flax module, with no weights of ours."""
        return bool(self.model and not self.model.architecture.family.construction)

    @property
    def merges_repeats(self) -> bool:
        """Whether neighbours with the same features can be one row, with no loss."""
        if self.approximates:
            return self.likelihood == likelihoods.POISSON
        return not (self.model or self.step)  # Those suit one noise only.

    @property
    def certifies(self) -> bool:
        """Whether answers can be bounded against the exact GP on all the rows."""
        return not (self.approximates or self.neighbors)

    @property
    def is_audited(self) -> bool:
        """Whether all queries share a cache Z, which is audited once."""
        return bool(self.construction.whitens) and not (self.exact or self.neighbors)

    @property
    def depth_varies(self) -> bool:
        """Whether each query takes its own depth, so no one transformer answers all."""
        is_cached = self.construction.whitens or self.construction.approximates
        return not (self.depth or self.exact or self.model or is_cached)

    @property
    def stops(self) -> bool:
        """Whether a query finds that depth inside the forward pass."""
        return self.depth_varies and self.construction.can_stop

    @property
    def deepens(self) -> bool:
        """Whether it finds it by running again, twice as deep."""
        return self.depth_varies and not self.construction.can_stop

    def check_several(self, has_bars: bool) -> None:
        """Refuses what several targets cannot share."""
        lacking = {
            "this likelihood, or censored labels": not self.has_closed_form,
            "expectation_propagation": self.approximates,
            "the mixture": self.construction.mixes,
            "bins": self.bins,
            "a network": self.has_network,
            "error bars under the log transform": has_bars and self.log,
        }
        for name, lacks in lacking.items():
            require(
                not lacks,
                f"several targets do not work with {name}; fit one target at a time",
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
            "neighbors": self.neighbors,
            "this construction": not (
                self.exact
                or construction.calibrated
                or construction.whitens
                or construction.approximates
            ),
        }
        for name, lacks in lacking.items():
            require(
                not lacks,
                f"covariances and joint draws do not work with {name}; leave that out",
            )
        require(
            self.latent or self.likelihood == likelihoods.NORMAL,
            "under this likelihood, covariances and joint draws are of f; use latent",
        )

    def weights(self, gp: GP, depth: int) -> Transformer:
        if self.construction.approximates:
            # A site that moves by less than this leaves about the tolerance unsettled.
            settled = {"tolerance": self.tolerance / 2, "stops": not self.depth}
            return self.construction.build(
                gp, depth, likelihood=self.likelihood, **settled
            )
        return self.construction.build(gp, depth, **self._keywords)


def _is_zero(value: Any) -> bool:
    return isinstance(value, numbers.Real) and value == 0


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Arguments:
    """As the user gave them; scikit-learn wants them untouched until `fit`."""

    kernel: Any = "rbf"
    lengthscale: ArrayLike | None = None
    amplitude: float | None = None
    noise: float | None = None
    prior_mean: float | str | None = None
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
    likelihood: Any = "normal"
    df: float | None = None
    neighbors: int | None = None
    period: ArrayLike | None = None
    anisotropy: str = "axes"
    warm_start: bool = False

    def _options(
        self, rows: int = 0, is_censored: bool = False, has_categories: bool = False
    ) -> Options:
        require_choice("anisotropy", self.anisotropy, ("none", "axes", "rotated"))
        require_choice("precision", self.precision, ("auto", "float32", "float64"))
        require_choice("transform", self.target_transform or "none", ("none", "log"))
        require(self.tolerance is not None, "tolerance is None; give a number")
        likelihood = likelihoods.get(self.likelihood, self._numbers("df"))
        has_closed_form = likelihood == likelihoods.NORMAL and not is_censored
        neighbors = self._count("neighbors", 1, limits.MAX_NEIGHBORS, None)
        chosen = self._constructions(has_closed_form)[0]
        if rows > (
            limits.DENSE_APPROXIMATE_ROWS if chosen.approximates else limits.DENSE_ROWS
        ):
            neighbors = neighbors or NEIGHBORS
        construction, fallback = self._constructions(has_closed_form, bool(neighbors))
        model = self._model()
        depths = construction.least_depth, 16 * limits.MAX_DEPTH, "auto"
        parsed = formula.parse(self.kernel)
        if model and formula.is_plain(parsed):
            parsed = formula.parse(model.gp.kernel)
        estimates = isinstance(self.prior_mean, str) and self.prior_mean == "estimated"
        return Options(
            kernel=parsed[0][0].kernel,
            terms=parsed,
            period=self._numbers("period", many=True),
            anisotropy=self.anisotropy,
            estimates_mean=estimates,
            has_categories=has_categories,
            lengthscale=self._numbers("lengthscale", many=True),
            amplitude=self._numbers("amplitude"),
            noise=0.0 if _is_zero(self.noise) else self._numbers("noise"),
            prior_mean=None if estimates else self._numbers("prior_mean", signed=True),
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
            likelihood=likelihood,
            has_closed_form=has_closed_form,
            neighbors=neighbors,
            is_auto=self.construction == "auto",
        )

    def _functions(self) -> tuple:
        """All that the arguments can name by `module:function`."""
        named = likelihoods.get(self.likelihood), formula.parse(self.kernel)
        return *named, self._constructions()

    def _constructions(
        self, has_closed_form: bool = True, is_local: bool = False
    ) -> tuple[Construction, Construction | None]:
        """The one to try first, and any to fall back on."""
        iterative = Construction.of(constructions.conjugate_gradient)
        if self.construction != "auto":
            chosen = constructions.get(self.construction, "auto")
            if chosen.limit and self.depth == "auto":
                return Construction.of(chosen.limit), None
            return chosen, None
        if not has_closed_form:
            return Construction.of(constructions.expectation_propagation), None
        # A cache is no use where each query has rows of its own.
        if (
            is_local
            or self.depth != "auto"
            or self.checkpoint is not None
            or self.exact
        ):
            return iterative, None
        return Construction.of(constructions.newton_schulz), iterative

    def _numbers(self, name: str, many: bool = False, signed: bool = False) -> Any:
        if (value := getattr(self, name)) is None:
            return None
        try:
            values = np.array(value, float)
        except (TypeError, ValueError):
            other = ", or estimated" * (name == "prior_mean")
            raise InputError(f"{name} is {value!r}; give a number{other}") from None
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
        family, tasks = model.architecture.family, model.architecture.tasks
        require(
            not family.construction
            or (family.is_normal and not model.architecture.softmax),
            "this checkpoint works on its own prior only; use `evaluate`, or train "
            "richardson or momentum with kernel attention, a pfn or a module",
        )
        require(
            (labels := tasks.likelihood_record.labels) == likelihoods.NORMAL.labels,
            f"this checkpoint's labels are {labels.words}, which cannot be rescaled; "
            "use `evaluate`, or train one on real labels",
        )
        require(
            family.construction or not self.latent,
            "a network describes only labels, with their noise; leave latent out",
        )
        require(
            formula.parse(self.kernel)[0][0].kernel in (kernels.rbf, model.gp.kernel),
            "the checkpoint was trained for another kernel; leave the kernel out",
        )
        return model
