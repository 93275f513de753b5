"""The plain model of a table: its GP's hyperparameters, and a solver of its rows."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import NDArray
from scipy import special
from sklearn.model_selection import KFold

from ppd_icl.bins import Binned
from ppd_icl.bounds import MomentErrors
from ppd_icl.distributions import Normal
from ppd_icl.errors import require, warn
from ppd_icl.fit.space import role_of
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.kernels.formula import Values
from ppd_icl.likelihoods import survey
from ppd_icl.predictor import runner
from ppd_icl.predictor.diagnostics import warn_if_crowded
from ppd_icl.predictor.joint import Joint
from ppd_icl.predictor.model import Absent, TableModel
from ppd_icl.predictor.plain import (
    answers,
    diagnostics,
    hyperparameters,
    sensitivity,
    solving,
    standard,
)
from ppd_icl.predictor.plain.bin_range import bin_edges
from ppd_icl.predictor.plain.hyperparameters import TableKernel
from ppd_icl.predictor.plain.methods import Factorized
from ppd_icl.predictor.plain.solving import TableSolver
from ppd_icl.predictor.plain.spec import PlainSpec
from ppd_icl.predictor.predictive import Predictive
from ppd_icl.solvers.in_units import InUnits
from ppd_icl.solvers.solver import Solution
from ppd_icl.support import limits, sharding
from ppd_icl.tables.table import Table
from ppd_icl.tables.units import Units
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer

# `held_out` cuts the rows into this many parts, and predicts at most so many of each.
_FOLDS, _HELD = 5, 1000

_covariance = jax.jit(GP.covariance)


def _digits(values: NDArray | float) -> str:
    return ",".join(f"{value:.6g}" for value in np.atleast_1d(values))


def _checked(spec: PlainSpec, table: Table) -> PlainSpec:
    """The spec for this table, in which a user's likelihood has found its support."""
    if not spec.target.likelihood.support and table.y.ndim == 1:
        labels = table.y, spec.given.noise, spec.target.latent
        likelihood = survey.with_support(spec.target.likelihood, *labels)
        target = dataclasses.replace(spec.target, likelihood=likelihood)
        spec = dataclasses.replace(spec, target=target)
    spec.check_table(table)
    return spec


@dataclasses.dataclass(frozen=True, eq=False)
class PlainModel(TableModel):
    """One member with the user's kernel and likelihood; or a grid of them, mixed.

    Attributes:
      values: the hyperparameters by name, in the table's units and its first target's.
      units, rows, gps: the standard units, and the table and the GP in them. Only a
        mixture has several GPs.
      fitted_rows: how many of the table's first rows those were fitted to.
      edges: of the bins, in the target's units after any log; or None.
    """

    spec: PlainSpec
    values: Values
    units: Units
    rows: Context
    gps: list[GP]
    fitted_rows: int
    edges: NDArray | None = None

    @classmethod
    def fit(
        cls,
        spec: PlainSpec,
        table: Table,
        earlier: Self | None = None,
        report: Callable[[str], object] = warn,
    ) -> Self:
        """As `TableModel.fit`. `report` gets the warnings about the hyperparameters."""
        spec = _checked(spec, table)
        spec.method.warn_if_depth_is_ignored()
        kernel = TableKernel.of(table, spec)
        start = earlier.values if earlier else {}
        rows = standard.rows_of(table, kernel.units, spec.target)
        values, doubts = hyperparameters.find(kernel, rows, spec, start)
        # A wild cell is the cause of what the fit then finds.
        for words in list(diagnostics.doubts_of_cells(table)) or doubts:
            report(words)
        model = cls._at(spec, table, kernel, values)
        if spec.target.has_closed_form:
            diagnostics.warn_about_labels(table, model.gps[0], model.rows, spec)
        if spec.neighbors and not spec.method.merges_repeats(spec.target.likelihood):
            warn_if_crowded(table.x, spec.neighbors)
        if (weights := model._row_weights) is not None:
            sensitivity.warn_if_clustered(weights, model.gps[0], model.rows.x)
        return model

    @classmethod
    def read(cls, spec: PlainSpec, table: Table, values: Values) -> Self:
        """The model that an earlier `fit` of this table found, with no new search."""
        spec = _checked(spec, table)
        kernel = TableKernel.of(table, spec)
        hyperparameters.check(kernel, values, spec)
        return cls._at(spec, table, kernel, values)

    @classmethod
    def _at(
        cls, spec: PlainSpec, table: Table, kernel: TableKernel, values: Values
    ) -> Self:
        units, gps = kernel.gps(values, spec.given, len(table.y))
        rows = standard.rows_of(table, units, spec.target)
        spec.method.warn_if_unsuited(gps[0], rows, spec.neighbors)
        return cls(spec, table, values, units, rows, gps, len(table.y))._settled()

    def _found(self) -> Self:
        """Where the layers fit the GP, the model with what they find in these rows."""
        if not self.spec.method.fits:
            return self
        solver = self._read(None)
        with sharding.working(solver.job.dtype, solver.job.mesh):
            found = jax.device_get(solver.solver.hyperparameters())  # type: ignore[attr-defined]
        gp = sharding.cast(GP(*found, self.gps[0].kernel), np.float64)  # type: ignore[call-arg]
        model = dataclasses.replace(self, values=self.units.own(gp), gps=[gp])
        vars(model)["solver"] = solver
        return model

    def _settled(self) -> Self:
        """The model with its bins, and with methods that suit its standard units."""
        self = self._found()
        spec, rows = self.spec, self.rows
        first = self.gps[0], rows.take(slice(self.fitted_rows)), self.units.y_scale
        methods = tuple(method.on_table(*first) for method in spec.methods)
        edges = bin_edges(spec, self.units, rows, self.gps)
        spec = dataclasses.replace(spec, methods=methods)
        model = dataclasses.replace(self, spec=spec, edges=edges)
        if spec.method.fits:
            vars(model)["solver"] = self.solver
        return model

    def extended(self, spec: PlainSpec, table: Table) -> Self:
        """The model of a table that begins with this one, at the same hyperparameters.

        Layers that find the hyperparameters find them again, in all the rows.

        Args:
          spec: for all the rows, which may now be censored, or need neighbours.
          table: all the rows.
        """
        target = dataclasses.replace(
            spec.target, likelihood=self.spec.target.likelihood
        )
        spec = _checked(dataclasses.replace(spec, target=target), table)
        require(
            self.gps[0].noise or np.all(table.columns.get("noise_sd", 0) > 0),
            "noise is 0, and some new rows have no error bar above 0; give each one, "
            "or fit all the rows again",
        )
        rows = standard.rows_of(table, self.units, spec.target)
        longer = dataclasses.replace(self, spec=spec, table=table, rows=rows)._settled()
        if not spec.method.fits:
            vars(longer)["solver"] = longer._read(self.solver)
        return longer

    def twin(self) -> Self:
        """The closed form in float64, with no bins, at the same hyperparameters."""
        spec, own = self.spec, self.spec.method
        require(
            spec.target.has_closed_form,
            "there is no closed form under this likelihood, or with censored labels; "
            "`validate` checks such a model",
        )
        spec = dataclasses.replace(
            spec,
            target=dataclasses.replace(spec.target, bins=None, bin_range=None),
            methods=(Factorized(own.construction, keywords=own.keywords),),
            dtype=np.dtype(np.float64),
        )
        return dataclasses.replace(self, spec=spec, edges=None)

    def _with(self, **changes: object) -> Self:
        spec = dataclasses.replace(self.spec, **changes)  # type: ignore[arg-type]
        return dataclasses.replace(self, spec=spec)

    def _read(self, earlier: TableSolver | None) -> TableSolver:
        spec, gp = self.spec, self.gps[0]
        if not (spec.method.approximates or spec.method.fits):
            sd = np.max(self.units.y_scales) * np.hypot(gp.amplitude, gp.noise)
            share = answers.share_of_tolerance(sd, spec.target, len(self.gps) > 1)
            spec = dataclasses.replace(spec, tolerance=share * spec.tolerance)
        return solving.read(spec, self.gps, self.rows, earlier)

    @functools.cached_property
    def solver(self) -> TableSolver:
        """The solver that has read the rows."""
        return self._read(None)

    def _in_units(self, found: Solution) -> Solution:
        """A solution in the targets' units, with no axis for them if there is one."""
        centre, scale = (
            np.c_[np.ravel(a)] for a in (self.units.y_centre, self.units.y_scales)
        )
        in_mean, in_variance = found.errors
        with np.errstate(all="ignore"):
            errors = MomentErrors(scale * in_mean, scale**2 * in_variance)
            own = centre + scale * found.mean, scale**2 * found.variance, errors
        if self.table.y.ndim == 1:
            own = jax.tree.map(lambda a: a[:, 0], own)
        return found._replace(mean=own[0], variance=own[1], errors=own[2])

    def predict(
        self, x: NDArray, advance: runner.Advance = runner.unwatched, **columns: NDArray
    ) -> Predictive:
        found = self.solver.solve(self.units.features(x), advance)
        return self._marked(self._predictive(found, **columns), x)

    def _marked(self, found: Predictive, x: NDArray) -> Predictive:
        """The answers at the features x, which now say if they lie beyond the rows."""
        beyond = diagnostics.lie_beyond(self.table, self.spec.given, x)
        beyond = np.broadcast_to(beyond, self.table.y.shape[1:] + beyond.shape).T
        return dataclasses.replace(found, beyond=beyond)

    def predict_joint(self, x: NDArray) -> Joint:
        limits.check_joint(len(x))
        self.spec.check_joint()
        given, x, [gp] = x, self.units.features(x), self.gps
        found = self.solver.solve(x, joint=True)
        require(found.factors, "this solver gives no `factors`, and so no covariance")
        with sharding.float64_on_host():
            prior = np.asarray(_covariance(gp, x, x))
        left, right = (factor.astype(float) for factor in found.factors or ())
        with np.errstate(all="ignore"):  # A query with no answer is NaN already.
            latent = np.multiply.outer(prior - left @ right.T, self.units.y_scales**2)
        marginals = self._marked(self._predictive(found), given)
        return Joint.of(marginals, latent, self.spec.tolerance)

    def _predictive(
        self,
        found: Solution,
        noise_sd: NDArray | float = 0.0,
        exposure: NDArray | float = 1.0,
    ) -> Predictive:
        found, kept, units = self._in_units(found), self.solver.kept, self.units
        each_query = (-1,) + (1,) * self.table.y.ndim
        with np.errstate(all="ignore"):
            offset = np.log(np.reshape(exposure, each_query))
            found = found._replace(mean=found.mean + offset)
        noises = np.multiply.outer(units.y_scales, [self.gps[h].noise for h in kept])
        bars, own = np.reshape(noise_sd, each_query), None
        if self.spec.target.log and bars.any():
            bars = standard.log_bars(bars, np.exp(found.mean))
        if found.log_probabilities is not None:
            edges = units.y_centre + units.y_scale * self.spec.method.own_edges()
            log_p = special.log_softmax(found.log_probabilities.astype(float), 1)
            own = Binned(edges, log_p, np.zeros(len(log_p)))
        shares = jax.tree.map(lambda a: a[kept], self.solver.shares)
        noises = np.hypot(noises, bars)
        return answers.predictive(found, noises, shares, self.edges, self.spec, own)

    @property
    def verdict(self) -> str | None:
        if self.spec.method.is_exact:
            return None
        return "certified" if self.spec.certifies else "converged"

    @property
    def _size_of_an_answer(self) -> int:
        return super()._size_of_an_answer * len(self.gps)

    def held_out(self) -> tuple[pd.DataFrame, str]:
        n, parts, rng = len(self.table.y), [], np.random.default_rng(0)
        require(n > 1, "one row cannot be held out; add rows, or leave the plot out")
        folds = KFold(min(_FOLDS, n), shuffle=True, random_state=0)
        for train, test in folds.split(self.table.y):
            held = self.table.take(np.sort(rng.permutation(test)[:_HELD]))
            others = dataclasses.replace(self, rows=self.rows.take(train))._found()
            found = others.predict(held.x, **held.query_columns)  # type: ignore[arg-type]
            parts.append(found.summary().assign(observed=held.y))
        return pd.concat(parts), "each fifth held out in turn"

    def scored(self) -> dict[str, TableModel]:
        models: dict[str, TableModel] = {}
        if not self.spec.method.is_exact:
            models["transformer"] = self
        if self.spec.target.has_closed_form:
            models["exact"] = self.twin()
        return models

    @functools.cached_property
    def _stand_in(self) -> Self:
        return self._with(methods=(self.solver.method.stand_in,))

    def _at_one_depth(self, name: str) -> Self:
        """A model with one transformer for all queries, which reverse mode can pass."""
        if not self.solver.method.depth_varies:
            return self
        if not self.solver.method.stand_in:
            raise Absent(
                f"there is no {name} at an automatic depth of this construction, since "
                "each query takes its own; give a depth, or use the default "
                "construction"
            )
        return self._stand_in

    def _added(self) -> NDArray:
        """Each kept setting's noise variance, if `posterior` describes a label."""
        target = self.spec.target
        noises = np.array([self.gps[h].noise for h in self.solver.kept])
        return noises**2 * (target.is_normal and not target.latent)

    def _function(self, dtype: np.dtype) -> tuple[Callable[[Array], object], bool]:
        source = self._at_one_depth("posterior_")
        solver, job = source.solver.solver, source.solver.job
        if dtype < job.dtype:
            solver = jax.device_put(sharding.cast(solver, dtype))
        units, added = sharding.cast((self.units, source._added()), dtype)
        inner = error_bars.has_bars(job.gp), min(dtype, job.dtype)
        return InUnits(solver, units, added, *inner), source is self

    def _moments(self, x: NDArray) -> Normal:
        f = self.solver.solve(self.units.features(x))
        return Normal(
            *self._in_units(f._replace(variance=f.variance + self._added()))[:2]
        )

    def _rounds(self) -> int | None:
        """How many rounds the layers took to find the hyperparameters, if they did."""
        if not (method := self.spec.method).fits:
            return None
        steps = self.solver.solver.posterior.cache.steps  # type: ignore[attr-defined]
        given = method.model.architecture.depth if method.model else method.depth
        return given or int(steps)

    def transformer(self, name: str) -> tuple[Transformer, Context]:
        """The weights that `posterior` runs and the rows that they read, on the host.

        Args:
          name: what a refusal calls the attribute that was asked for.
        """
        if words := self.spec.method.no_weights:
            raise Absent(f"{words[0]} has no {name}; {words[1]}")
        if self.spec.given.grid:
            raise Absent(
                f"the mixture has no one {name}, but one for each setting; build them "
                "with `mixture_head`, from `mixture_`"
            )
        with jax.core.eval_context():  # The first use may be inside a user's `jit`.
            own = self._at_one_depth(name).solver
            gp, weights = own.job.gp, own.weights(own.depth)
            if rounds := self._rounds():  # At a fixed depth, `trace` can follow them.
                fixed = dataclasses.replace(own.method, depth=rounds)
                weights = fixed.weights(own.job, rounds)
            rows = dataclasses.replace(own.rows, y=own.method.gain(gp) * own.rows.y)
            with sharding.float64_on_host():
                return jax.device_get((weights, error_bars.scaled(gp, rows)[0]))

    @property
    def prior_mean(self) -> NDArray | float:
        """The prior mean of f; or its estimate, where one is made for all queries."""
        if not self.spec.given.estimates_mean or self.spec.neighbors:
            return self.units.y_centre
        x, kernel = self.rows.x[:1], self.gps[0].kernel
        alone = kernel.last_alone(x.shape[1])  # type: ignore[attr-defined]
        return self._in_units(self.solver.solve(x * alone)).mean[0, ..., 0][()]

    def shown(self, name: str, value: NDArray | float) -> Any:
        """A hyperparameter for display: an array for lengthscales or several values."""
        if role_of(name) in ("amplitude", "noise"):
            value = self.units.ratios * np.ravel(value)[0]
        is_vector = "lengthscale" in name or np.size(value) > 1
        return np.array(value) if is_vector else np.ravel(value).item()

    def mixture_table(self) -> pd.DataFrame | None:
        """A mixture's settings in the table's own units, and their weights."""
        if len(self.gps) == 1:
            return None
        settings = pd.DataFrame([self.units.own(gp) for gp in self.gps])
        return settings.assign(weight=self.solver.shares.weights)

    def row_weights(self) -> pd.DataFrame:
        """Each row's `observed` label, f's `fitted` mean there, and its `weight`."""
        require(
            self.spec.target.likelihood.weight,
            "this likelihood discounts no row; use likelihood=student_t",
        )
        found = self._in_units(self.solver.solve(self.rows.x))
        f = Normal(found.mean[:, 0], found.variance[:, 0])
        return sensitivity.weights(
            self.table, f, self.values["noise"], self.spec.target
        )

    @functools.cached_property
    def _row_weights(self) -> pd.DataFrame | None:
        """`row_weights` if they are cheap. With neighbours, a row costs a query."""
        has_weights = self.spec.target.likelihood.weight and not self.spec.neighbors
        return self.row_weights() if has_weights else None

    def doubled(self, x: NDArray, sample: int) -> pd.DataFrame:
        """How far a sample of the answers at x move with twice the neighbours."""
        count = self.spec.neighbors or 0
        require(
            count, "every query attends to all rows; there are no neighbors to check"
        )
        require(sample >= 1, f"sample is {sample}; use at least 1")
        x = x[np.random.default_rng(0).permutation(len(x))[:sample]]
        return sensitivity.gaps(
            self.predict(x), self._with(neighbors=2 * count).predict(x)
        )

    def describe(self) -> list[str]:
        lines, words = [], collections.defaultdict(list)
        if (sides := self.table.columns.get("censored")) is not None:
            low, high = np.sum(sides < 0), np.sum(sides > 0)
            lines.append(f"censored: {low:,} at most, {high:,} at least")
        values = {name: self.shown(name, v) for name, v in self.values.items()}
        for name, value in (values | {"prior_mean": self.prior_mean}).items():
            owner, _, role = name.rpartition(".")
            words[owner and f"{owner}: "].append(f"{role}={_digits(value)}")
        lines += [owner + " ".join(own) for owner, own in words.items()]
        count, solver = self.spec.neighbors, self.solver
        among = f", on each query's {count} nearest rows" * bool(count)
        lines.append(f"solved by {solver.method.name} in {solver.job.dtype}{among}")
        if (settings := self.mixture_table()) is not None:
            lines += [
                f"mixture weight {row.weight:.4f}: "
                f"lengthscale={_digits(row.lengthscale)} noise={row.noise:.6g}"  # type: ignore[arg-type]
                for row in settings.itertuples()
            ]
        if self._row_weights is not None:
            lines += sensitivity.in_words(self._row_weights)
        return lines

    def remarks(self, x: NDArray, has_converged: bool) -> list[str]:
        lines = []
        if self.spec.neighbors:
            (_, mean), (_, sd) = self.doubled(x, 256).items()
            lines.append(
                "with twice the neighbours, on a sample of the queries, the mean moves "
                f"by {mean['median']:.2g} sd (95% under {mean.q95:.2g}) and the sd by "
                f"{sd['median']:.1%} (95% under {sd.q95:.1%})"
            )
        verb = "converged" if has_converged else "did not converge"
        if self.spec.method.approximates:
            lines.append(f"the sites {verb}")
        if rounds := self._rounds():
            lines.append(f"the fit, which ran in the layers, {verb} in {rounds} rounds")
        return lines
