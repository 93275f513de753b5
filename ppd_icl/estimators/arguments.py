"""The plain estimator's arguments, and the checks that make a `PlainSpec` of them."""

import dataclasses
import numbers
from collections.abc import Callable

import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from ppd_icl import constructions, likelihoods
from ppd_icl.constructions.record import Build, Construction
from ppd_icl.errors import InputError, require, require_choice, warn
from ppd_icl.kernels import Kernel, formula
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.models.model import Model
from ppd_icl.predictor.model import NEIGHBORS, Target
from ppd_icl.predictor.plain import methods, trained
from ppd_icl.predictor.plain.methods import Method
from ppd_icl.predictor.plain.spec import Given, MixtureGrid, PlainSpec
from ppd_icl.support import files, limits
from ppd_icl.tables.table import Table
from ppd_icl.training.model_file import load_model


def numbers_in(name: str, value: object, is_signed: bool = False) -> NDArray | None:
    """An argument that is one finite number or a list of them, as a vector."""
    if value is None:
        return None
    try:
        values = np.array(value, float, ndmin=1)
    except (TypeError, ValueError):
        other = ", or estimated" * (name == "prior_mean")
        raise InputError(f"{name} is {value!r}; give a number{other}") from None
    is_finite = values.size and np.isfinite(values).all()
    require(is_finite, f"{name} is {value}; give a finite number")
    require(values.ndim == 1, f"{name} has the wrong shape; give fewer numbers")
    require(
        is_signed or (values > 0).all(), f"{name} is {value}; use a positive number"
    )
    return values


def number_in(name: str, value: object, is_signed: bool = False) -> float | None:
    """An argument that is one finite number, which is positive unless `is_signed`."""
    if (values := numbers_in(name, value, is_signed)) is None:
        return None
    require(not np.ndim(value), f"{name} has the wrong shape; give fewer numbers")  # type: ignore[arg-type]
    return float(values[0])


def count_in(
    name: str, value: object, low: int, high: float, unset: object = None
) -> int | None:
    """An argument that is a whole number in this range; or None if it is `unset`."""
    if value is unset or (isinstance(value, str) and value == unset):
        return None
    if isinstance(value, numbers.Integral) and low <= int(value) <= high:
        return int(value)
    word = "auto, or " * (unset == "auto")
    raise InputError(
        f"{name} is {value}; use {word}a whole number from {low} to {high}"
    )


def bins_in(bins: object, bin_range: object) -> tuple[int | None, NDArray | None]:
    """The arguments `bins` and `bin_range`, which are a `Target`'s first two."""
    count = count_in("bins", bins, 2, limits.MAX_BINS)
    return count, numbers_in("bin_range", bin_range, is_signed=True)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Arguments:
    """`PPDRegressor`'s arguments. scikit-learn wants them untouched until `fit`."""

    kernel: str | Kernel = "rbf"
    lengthscale: ArrayLike | None = None
    amplitude: float | None = None
    noise: float | None = None
    prior_mean: float | str | None = None
    construction: str | Build = "auto"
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
    checkpoint: Model | files.PathLike | None = None
    mixture_lengthscales: ArrayLike | None = None
    mixture_noises: ArrayLike | None = None
    max_fit_rows: int = 1500
    likelihood: str | Likelihood | Callable[..., Array] = "normal"
    df: float | None = None
    neighbors: int | None = None
    period: ArrayLike | None = None
    anisotropy: str = "axes"
    warm_start: bool = False

    def spec_for(self, table: Table | None = None) -> PlainSpec:
        require_choice("precision", self.precision, ("auto", "float32", "float64"))
        require_choice("transform", self.target_transform or "none", ("none", "log"))
        tolerance = number_in("tolerance", self.tolerance) or 0.0
        require(tolerance, "tolerance is None; give a number")
        target = Target(
            *bins_in(self.bins, self.bin_range),
            likelihood=likelihoods.get(self.likelihood, number_in("df", self.df)),
            is_censored=bool(table and table.is_censored),
            log=self.target_transform == "log",
            latent=bool(self.latent),
        )
        construction = self._construction(target)
        neighbors = self._neighbors(construction, table)
        ways = self._methods(construction, bool(neighbors))
        if self.checkpoint is not None:
            ways = (self._trained(self.checkpoint, construction),)
        return PlainSpec(
            target=target,
            given=self._given(construction, ways[0].model, table),
            methods=ways,
            neighbors=neighbors,
            tolerance=tolerance,
            dtype=None if self.precision == "auto" else np.dtype(self.precision),
        )

    def _construction(self, target: Target) -> Construction:
        """The construction that was named; or the one that `auto` can always run."""
        if self.construction != "auto":
            chosen = constructions.get(self.construction, "auto")
            limit = chosen.limit if self.depth == "auto" else None
            return Construction.of(limit) if limit else chosen
        if target.has_closed_form:
            return Construction.of(constructions.conjugate_gradient)
        return Construction.of(constructions.expectation_propagation)

    def _neighbors(self, construction: Construction, table: Table | None) -> int | None:
        count = count_in("neighbors", self.neighbors, 1, limits.MAX_NEIGHBORS)
        if table is None:
            return count
        limits.check_table(*table.x.shape)
        approximates, n = construction.approximates, len(table.y)
        most = limits.DENSE_APPROXIMATE_ROWS if approximates else limits.DENSE_ROWS
        if count or n <= most or construction.fits:
            return count
        warn(
            f"{n:,} rows are too many for attention over all pairs, so each query "
            f"attends to its {NEIGHBORS} nearest, and no answer is certified; give "
            "neighbors to choose their number"
        )
        return NEIGHBORS

    def _keywords(self, construction: Construction) -> dict[str, float]:
        """The `step` and `normalize` that the construction is to get."""
        step = number_in("step", self.step)
        keywords = {} if step is None else {"step": step}
        keywords |= {} if self.normalize else {"normalize": False}
        require(
            all(map(construction.takes, keywords)),
            "step and normalize need a construction that takes them; choose richardson "
            "or momentum",
        )
        require(
            self.normalize or step,
            "without normalisation the step must suit the data; give a step",
        )
        return keywords

    def _methods(
        self, construction: Construction, is_local: bool
    ) -> tuple[Method, ...]:
        """The ways to solve the table, in the order to try them."""
        depths = construction.least_depth, 16 * limits.MAX_DEPTH, "auto"
        depth = count_in("depth", self.depth, *depths)
        kind = methods.method_for(construction, is_local)
        require(
            not (self.exact and kind.fits),
            f"exact does not work with {kind.words}, whose layers answer as they fit; "
            "leave one of them out, or call exact_twin",
        )
        method = (methods.Factorized if self.exact else kind)(
            construction, depth, self._keywords(construction)
        )
        if self.construction != "auto" or not method.depth_varies:
            return (method,)
        whitening = Construction.of(constructions.newton_schulz)
        cached = methods.method_for(whitening, is_local)(whitening)
        method = dataclasses.replace(method, stand_in=cached)
        return (method,) if is_local else (cached, method)

    def _trained(self, source: Model | files.PathLike, named: Construction) -> Method:
        model = source if isinstance(source, Model) else load_model(source)
        method = trained.method_of(model, self.latent)
        # The construction that referees the checkpoint may be named, to no effect.
        require(
            (self.construction == "auto" or named == method.construction)
            and (self.depth, self.exact) == ("auto", False),
            "a checkpoint has its own layers; leave out construction, depth and exact",
        )
        return method

    def _given(
        self, construction: Construction, model: Model | None, table: Table | None
    ) -> Given:
        require_choice("anisotropy", self.anisotropy, ("none", "axes", "rotated"))
        terms = formula.parse(self.kernel)
        if model and formula.is_plain(terms):
            allowed = formula.parse(Arguments.kernel)[0][0].kernel, model.gp.kernel
            require(
                terms[0][0].kernel in allowed,
                "the checkpoint was trained for another kernel; leave the kernel out",
            )
            terms = formula.parse(model.gp.kernel)
        grid = MixtureGrid(
            numbers_in("mixture_lengthscales", self.mixture_lengthscales),
            numbers_in("mixture_noises", self.mixture_noises),
        )
        require(
            construction.mixes or all(axis is None for axis in grid),
            "a grid of settings needs the mixture; use construction=mixture",
        )
        estimates = isinstance(self.prior_mean, str) and self.prior_mean == "estimated"
        is_quiet = isinstance(self.noise, numbers.Real) and self.noise == 0
        return Given(
            terms=terms,
            anisotropy=self.anisotropy,
            lonlat=bool(self.lonlat),
            has_categories=bool(table and table.features.schema.levels),
            lengthscale=numbers_in("lengthscale", self.lengthscale),
            period=numbers_in("period", self.period),
            amplitude=number_in("amplitude", self.amplitude),
            noise=0.0 if is_quiet else number_in("noise", self.noise),
            prior_mean=None
            if estimates
            else number_in("prior_mean", self.prior_mean, True),
            estimates_mean=estimates,
            grid=grid if construction.mixes else None,
            max_fit_rows=count_in("max_fit_rows", self.max_fit_rows, 2, np.inf, ())
            or 0,
        )
