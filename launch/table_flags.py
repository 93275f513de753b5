"""The flags that `predict` and `validate` share: the data, and the estimator."""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any, Literal

from ppd_icl.errors import InputError, require
from ppd_icl.launch import cli
from ppd_icl.support import files

if TYPE_CHECKING:  # A command imports JAX only once its flags are sound.
    import pandas as pd

    from ppd_icl.estimators.base import OneModel

logger = logging.getLogger("ppd_icl")

# The adaptive model takes these flags of `EstimatorFlags`.
_SHARED = {"neighbors", "bins", "bin_range"}

# Only the plain GP takes the rest of those, and these.
_PLAIN = {"noise_column", "exposure_column", "draws"}

# These describe a distribution of numbers, which classes do not have.
_FOR_NUMBERS = {"bins", "bin_range", "quantiles", "exceeds", "probabilities"}


@dataclasses.dataclass(frozen=True)
class DataFlags(cli.Flags):
    data: str | None = cli.flag(None, "CSV file with the observed rows.")
    target: str | None = cli.flag(
        None, "The column to predict; or several, such as a,b, which share one kernel."
    )
    features: list[str] | None = cli.flag(
        None,
        "Columns to predict from. By default all that hold numbers which vary, but no"
        " row numbers; for the adaptive model, also dates and text that repeats.",
    )
    categorical: list[str] | None = cli.flag(
        None,
        "Further features, which are categories even if they hold numbers. Name the "
        "target here if its numbers are classes.",
    )
    date_format: str | None = cli.flag(
        None, "Such as %d/%m/%Y. Needed only where a file does not show it."
    )
    decimal: str | None = cli.flag(
        None, "The decimal mark, '.' or ','. Needed only where a file does not show it."
    )
    missing: tuple[float, ...] | None = cli.flag(
        None,
        "Numbers that mean a missing value, such as -999, in the data and the queries; "
        "empty if none does. Needed only where such a number lies far from all others.",
    )
    encoding: str | None = cli.flag(
        None, "The files' encoding, if it is not UTF-8, UTF-16 or Windows-1252."
    )

    noise_column: str | None = cli.flag(
        None, "A column of known error bars: each label's sd, in the target's units."
    )
    exposure_column: str | None = cli.flag(
        None,
        "For counts: a column that the rate is multiplied by, such as a time or an "
        "area.",
    )


@dataclasses.dataclass(frozen=True)
class EstimatorFlags(cli.Flags):
    adaptive: bool | None = cli.flag(
        None,
        "The adaptive model is the default. Its spread and shape follow the table, and "
        "it takes classes, missing cells, dates and text. One plain GP runs "
        "with --noadaptive; with any flag from --kernel to --max_fit_rows, except "
        "--neighbors, --bins and --bin_range; and for error bars, an exposure, joint "
        "draws, several targets or censored cells.",
    )
    kernel: str = cli.flag(
        "rbf",
        "rbf, matern12, matern32, matern52, linear, periodic or module:function; or "
        "sums and products, such as 'linear+periodic(time)*rbf'.",
    )
    period: tuple[float, ...] | None = cli.flag(
        None,
        "One for each periodic in the kernel; for dates, in days. Found if left out.",
    )
    anisotropy: str = cli.flag(
        "axes", "axes (a lengthscale for each feature), none (one for all), or rotated."
    )
    lengthscale: tuple[float, ...] | None = cli.flag(
        None,
        "One, or one for each feature, in the features' units, or in days. Fitted if "
        "left out.",
    )
    amplitude: float | None = cli.flag(
        None, "The function's prior sd, in the target's units. Fitted if left out."
    )
    noise: float | None = cli.flag(
        None,
        "The noise's sd, or Student-t's scale, in the target's units. For the negative "
        "binomial, 1/√size. Fitted if left out. 0 is held at 1e-4 amplitudes, unless "
        "each row has an error bar.",
    )
    prior_mean: float | Literal["estimated"] | None = cli.flag(
        None,
        "The function's: a number, or estimated for ordinary kriging. By default "
        "the target's average, or else fitted.",
    )
    likelihood: str = cli.flag(
        "normal",
        "normal, bernoulli (two classes), poisson or negative_binomial (counts), "
        "student_t (outliers), or module:name.",
    )
    df: float | None = cli.flag(None, "Student-t's degrees of freedom. By default 4.")
    neighbors: int | None = cli.flag(
        None,
        "Each query attends to this many nearest rows only. By default to all, or to "
        "nearby ones if there are too many.",
    )
    transform: str | None = cli.flag(
        None, "log: model the logarithm of a positive target."
    )
    latent: bool = cli.flag(False, "Describe the function without the noise.")
    lonlat: bool = cli.flag(
        False, "Two features are longitude and latitude; their lengthscale is in km."
    )
    construction: str = cli.flag(
        "auto",
        "auto, newton_schulz, conjugate_gradient, momentum, richardson, jacobi, "
        "mixture, expectation_propagation, empirical_bayes, or module:function. auto "
        "chooses between the first two, or takes expectation_propagation where there "
        "is no closed form. empirical_bayes finds the hyperparameters in its layers.",
    )
    depth: str = cli.flag(
        "auto",
        "Kernel-attention layers, or auto for as many as certify the answer. For "
        "empirical_bayes, rounds.",
    )
    tolerance: float = cli.flag(
        0.01, "On the mean's error in sd, and on the variance's relative error."
    )
    precision: str = cli.flag(
        "auto", "float32, float64, or auto for float32 only where it is safe."
    )
    exact: bool = cli.flag(False, "Use the closed form in place of the transformer.")
    bins: int | None = cli.flag(
        None, "Take the summaries from the bin head, with this many bins."
    )
    bin_range: tuple[float, ...] | None = cli.flag(
        None, "LOW,HIGH of the bins. By default it follows from the data."
    )
    step: float | None = cli.flag(
        None, "A constant step for richardson or momentum, in place of the ν schedule."
    )
    normalize: bool = cli.flag(
        True, "Normalised attention, for richardson or momentum."
    )
    checkpoint: str | None = cli.flag(
        None, "A trained model: a workdir, a model file, or a shipped name."
    )
    mixture_lengthscales: tuple[float, ...] | None = cli.flag(
        None, "The mixture's lengthscales. By default three around the fitted ones."
    )
    mixture_noises: tuple[float, ...] | None = cli.flag(
        None, "The mixture's noise sds. By default three around the fitted one."
    )
    max_fit_rows: int = cli.flag(
        1500,
        "The most rows whose joint likelihood the fit works out. Further rows enter by "
        "Vecchia's approximation.",
    )


@dataclasses.dataclass(frozen=True)
class TableFlags(cli.AllowFlags, EstimatorFlags, DataFlags):
    """The flags that choose a table and an estimator, and that choice."""

    def _plain_flags(self) -> str:
        """The flags on the command line that ask for the plain GP."""
        names = {*self.given(EstimatorFlags), *self.present & _PLAIN} - _SHARED
        flags = [f"--{name}" for name in sorted(names - {"adaptive"})]
        return ", ".join(["--noadaptive"] * (self.adaptive is False) + flags)

    def _number_flags(self) -> str:
        """The flags on the command line that only a target of numbers can take."""
        return ", ".join(f"--{name}" for name in sorted(self.present & _FOR_NUMBERS))

    def _choice(
        self, is_adaptive: bool, has_classes: bool = False
    ) -> tuple[type["OneModel"], dict[str, Any]]:
        """An estimator's class, and its arguments from the command line."""
        from ppd_icl import (
            AdaptiveClassifier,
            AdaptiveRegressor,
            PPDRegressor,
            load_model,
        )

        arguments = self.given(EstimatorFlags)
        arguments.pop("adaptive", None)
        if is_adaptive:
            require(
                not self._plain_flags(),
                f"the adaptive model takes no {self._plain_flags()}; leave that out, "
                "or fit a plain GP",
            )
            require(
                not (has_classes and self._number_flags()),
                f"the target has classes, which take no {self._number_flags()}; leave "
                "that out, since each class's probability is written anyway",
            )
            return AdaptiveClassifier if has_classes else AdaptiveRegressor, arguments
        if "transform" in arguments:
            arguments["target_transform"] = arguments.pop("transform")
        if self.depth.isdecimal():
            arguments["depth"] = int(self.depth)
        if self.checkpoint:
            arguments["checkpoint"] = load_model(self.checkpoint, allow=self.allow)
        return PPDRegressor, arguments

    def loaded(self, path: str) -> "OneModel":
        """The estimator in a file, of whichever class that holds."""
        from ppd_icl.estimators import storage

        has_classes = files.holds(path, storage.ADAPTIVE_CLASSIFIER.name)
        is_adaptive = (
            self.adaptive or has_classes or files.holds(path, storage.ADAPTIVE.name)
        )
        kind, arguments = self._choice(is_adaptive, has_classes)
        found = kind.load(path, allow=self.allow, **arguments)
        name = "the adaptive model" if is_adaptive else "the plain GP"
        logger.info(f"running {name} in {path}")
        return found

    def _classes(self, y: "pd.Series") -> "pd.Series | None":
        """The target as classes if it is text, or 0 and 1 with no flag for numbers."""
        from ppd_icl.tables.schema import Schema

        if y.dtype == "category":
            Schema.of(y.to_frame())  # It warns of two spellings of one class.
            return y.astype(object)
        return y.astype(int) if set(y) == {0, 1} and not self._number_flags() else None

    def estimator_and_table(
        self, seed: int, **more: str | None
    ) -> tuple["OneModel", "pd.DataFrame", Any, dict[str, "pd.Series"]]:
        """The estimator that the flags and the data ask for, and X, y and its keywords.

        One line of the log says which it is, and why.

        Args:
          seed: of the adaptive model's fit.
          more: further columns for `read_observations` to read.
        """
        if not (self.data and self.target):
            raise InputError(
                "the data and the target are needed; give --data=FILE --target=COLUMN"
            )
        from ppd_icl import read_observations

        reason = self._plain_flags()
        kind, arguments = self._choice(is_adaptive := self.adaptive or not reason)
        estimator = kind(**arguments, **{"random_state": seed} if is_adaptive else {})
        X, y, keywords = read_observations(
            self.data,
            self.target,
            self.features,
            self.decimal,
            self.encoding,
            categorical=self.categorical or (),
            date_format=self.date_format,
            missing=self.missing,
            **more,
            noise_column=self.noise_column,
            exposure_column=self.exposure_column,
            adaptive=is_adaptive,
            classes=estimator.spec_for().target.likelihood.labels.is_binary,
        )
        if is_adaptive and (y.ndim > 1 or "censored" in keywords):
            reason = "several targets" if y.ndim > 1 else "censored labels"
            require(
                not self.adaptive,
                f"the adaptive model takes one target with no censored cell, and the "
                f"data have {reason}; leave --adaptive out",
            )
            estimator = self._choice(False)[0](**arguments)
        line = "the adaptive model; --noadaptive runs one plain GP"
        if reason:
            line = f"one plain GP, because of {reason}"
        elif (classes := self._classes(y)) is not None:
            kind, arguments = self._choice(True, has_classes=True)
            estimator, y = kind(**arguments, random_state=seed), classes
            line = "the adaptive classifier, because the target holds classes"
        logger.info(f"running {line}")
        return estimator, X, y, keywords
