"""What every model of a table is asked for, and what it can do."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import struct
from jax import Array
from numpy.typing import ArrayLike, NDArray

from ppd_icl import likelihoods
from ppd_icl.distributions import Normal
from ppd_icl.errors import InputError, require
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.likelihoods.supports import SUPPORTS, Support
from ppd_icl.predictor.explanation import Explanation
from ppd_icl.predictor.joint import Joint
from ppd_icl.predictor.predictive import Predictive
from ppd_icl.predictor.runner import Advance, unwatched
from ppd_icl.tables.table import Table
from ppd_icl.transformer.weights import static

# A query's neighbours, where the table is too large for all rows and none were given.
NEIGHBORS = 64

# The most queries whose distributions are held at once, and the most of their bins.
BATCH, _BINS_HELD = 16_384, 2**22

# Rows at which a JAX function is compared with the model's own answers.
_TRIALS = 32


class Absent(InputError, AttributeError):
    """This model has no such attribute, and `hasattr` says so."""


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """How labels come from the function f, and what an answer describes.

    Attributes:
      bins, bin_range: how many bins an answer has, and their two ends; or None.
      is_censored: some labels are only limits.
      log: the model is of log y.
      latent: answers describe f, without the noise.
    """

    bins: int | None = None
    bin_range: NDArray | None = None
    likelihood: Likelihood = likelihoods.NORMAL
    is_censored: bool = False
    log: bool = False
    latent: bool = False

    def __post_init__(self) -> None:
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
            not self.log or likelihoods.can_exponentiate(self.likelihood),
            "the log transform needs normal or Student-t noise; leave it out, or take "
            "the logarithm of the target yourself",
        )

    @property
    def has_closed_form(self) -> bool:
        """Whether the noise is normal, and no label is censored."""
        return likelihoods.has_closed_form(self.likelihood, self.is_censored)

    @property
    def is_normal(self) -> bool:
        """Whether a normal f gives a normal answer, before any log is undone."""
        return self.latent or likelihoods.traits(self.likelihood).is_conjugate

    @property
    def support(self) -> Support:
        """The values that an answer can take."""
        return SUPPORTS["real"] if self.latent else self.likelihood.labels

    def check_columns(self, columns: dict[str, NDArray]) -> None:
        """Refuses a column of `table.COLUMNS` that the likelihood has no use for."""
        own = self.likelihood
        needs = {
            "noise_sd": (own.additive, "error bars need normal or Student-t noise"),
            "censored": (own.log_cdf, "censored labels need normal noise"),
            "exposure": (own.takes_exposure, "an exposure needs counts"),
        }
        for name in columns:
            require(
                needs[name][0],
                f"{needs[name][1]}; change the likelihood, or leave {name} out",
            )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Spec:
    """What an estimator's arguments ask of its model, once they are checked.

    Attributes:
      neighbors: each query attends to this many nearest rows, or to all if None.
      tolerance: on the mean's error in sd, and on the variance's relative error.
    """

    target: Target
    neighbors: int | None = None
    tolerance: float = 0.01

    def check_columns(self, columns: dict[str, NDArray]) -> None:
        """Refuses those of `table.COLUMNS` that the model cannot use."""
        self.target.check_columns(columns)

    def check_explain(self) -> None:
        """Refuses `explain`, unless the model has it."""
        raise InputError("only the adaptive model explains its answers; use --adaptive")

    def check_joint(self) -> None:
        """Refuses covariances and joint draws, unless the model has them."""
        raise InputError("this model has no joint draws; use the plain GP")


@struct.dataclass(eq=False)
class TablePosterior:
    """A model as a JAX function. Call it on features [q, d], in the table's units.

    Attributes:
      function: a pytree, from those features to a distribution for each query.
      width, dtype: d, and the precision that it works in.
    """

    function: Callable[[Array], Any]
    width: int = static()
    dtype: np.dtype = static()

    def __call__(self, x: ArrayLike) -> Any:
        require(
            self.dtype <= jnp.result_type(float),
            "this posterior is in float64; call it under `with jax.enable_x64(True)`",
        )
        require(
            not hasattr(x, "columns") and np.shape(x)[1:] == (self.width,),
            f"the posterior takes an array [queries, {self.width}], with the features "
            "as `X_train_` has them; use predict_distribution for a DataFrame",
        )
        return self._answer(jnp.asarray(x, self.dtype))

    @jax.jit
    def _answer(self, x: Array) -> Any:
        return self.function(x)


@dataclasses.dataclass(frozen=True, eq=False)
class TableModel(abc.ABC):
    """A model that is fitted to a table, and answers in that table's units.

    Its fields are on the host. What lies on a device is a cached property, which a
    pickle leaves out and the next query makes again.

    Attributes:
      takes_missing: a query may have a missing cell.
    """

    spec: Spec
    table: Table

    takes_missing: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def fit(cls, spec: Any, table: Table, earlier: Self | None = None) -> Self:
        """The model of a table. It warns of what casts doubt on its answers.

        Args:
          spec: of this class's own kind.
          table: the rows.
          earlier: a model whose hyperparameters the search may start from.
        """

    @abc.abstractmethod
    def predict(
        self, x: NDArray, advance: Advance = unwatched, **columns: NDArray
    ) -> Predictive:
        """The distribution at each query. The caller warns of its `doubts`.

        Args:
          x: the queries' features, [q, d], as the table has its own.
          advance: is told how many more queries are done.
          columns: any `noise_sd` and `exposure` of the labels to be predicted, [q].
        """

    @abc.abstractmethod
    def describe(self) -> list[str]:
        """What the fit found, as lines for a reader."""

    @abc.abstractmethod
    def held_out(self) -> tuple[pd.DataFrame, str]:
        """Rows as other rows predict them, with no new fit; and how, in words.

        The frame has the columns of `Predictive.summary`, and `observed`.
        """

    @abc.abstractmethod
    def scored(self) -> dict[str, "TableModel"]:
        """This model and any reference for it, under their names in `validate`."""

    @abc.abstractmethod
    def _function(self, dtype: np.dtype) -> tuple[Callable[[Array], Any], bool]:
        """The JAX function for `posterior`, and whether `predict` has its solver."""

    @abc.abstractmethod
    def _moments(self, x: NDArray) -> Normal:
        """The means and variances that `posterior` should give at features x."""

    def predict_joint(self, x: NDArray) -> Joint:
        """The queries x together, with their covariance, if the spec allows that."""
        raise NotImplementedError

    def explain(self, x: NDArray, count: int) -> Explanation:
        """The `count` rows and the features behind each answer, if it can say."""
        raise NotImplementedError

    def remarks(self, x: NDArray, has_converged: bool) -> list[str]:
        """Lines for a reader on the answers to many queries, of which x is a sample."""
        return []

    @property
    def verdict(self) -> str | None:
        """The field of a `Predictive` that says whether to trust the solver, if any."""
        return None

    @property
    def batch(self) -> int:
        """How many queries' distributions to hold in memory at a time."""
        return min(BATCH, max(256, _BINS_HELD // self._size_of_an_answer))

    @property
    def _size_of_an_answer(self) -> int:
        return (self.spec.target.bins or 1) * self.table.y[0].size

    @functools.cached_property
    def _posteriors(self) -> dict[np.dtype, TablePosterior]:
        return {}

    def posterior(self) -> TablePosterior:
        """The model as a JAX function, in the precision that JAX is in now.

        It is refused if its answers are not those of `predict`, within the tolerance.
        """
        if (dtype := np.dtype(jnp.result_type(float))) not in self._posteriors:
            with jax.core.eval_context():  # The first use may be inside a user's `jit`.
                function, is_own = self._function(dtype)
                found = TablePosterior(function, self.table.features.width, dtype)
                if dtype == np.float32 or not is_own:
                    self._require_close(found)
            self._posteriors[dtype] = found
        return self._posteriors[dtype]

    def _trials(self) -> NDArray:
        """Some rows, filled in and moved, so that no two neighbours tie."""
        x, middle = self.table.x, pd.DataFrame(self.table.x).mean().to_numpy()
        rows = x[np.arange(_TRIALS) * len(x) // _TRIALS]
        moved = np.where(np.isnan(rows), middle, rows)
        moved += np.random.default_rng(0).uniform(0, 0.01, rows.shape) * (
            middle - moved
        )
        is_level = np.isin(range(x.shape[1]), list(self.table.features.schema.levels))
        return np.where(is_level, rows, moved)

    def _require_close(self, posterior: TablePosterior) -> None:
        x = self._trials()
        found, own = jax.device_get(posterior(x)), self._moments(x)
        found = getattr(found, "parts", found)  # Each of a mixture's must be right.
        mean, variance = (a.reshape(found.mean.shape) for a in (own.mean, own.variance))
        with np.errstate(all="ignore"):
            shift = abs(found.mean - mean) / np.sqrt(variance)
            gaps = np.maximum(shift, abs(found.variance / variance - 1))
        worst = np.nan_to_num(gaps, nan=np.inf)[variance > 0].max(initial=0)
        if worst > 2 * self.spec.tolerance:  # Each of the two may use the tolerance.
            cure = (
                "use it under `with jax.enable_x64(True)`"
                if posterior.dtype == np.float32
                else "give a larger noise or tolerance"
            )
            raise Absent(
                f"in {posterior.dtype}, posterior_ is not within the tolerance of this "
                f"model's answers; {cure}"
            )

    def __getstate__(self) -> dict[str, object]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
