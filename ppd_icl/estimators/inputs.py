"""What a user gives `fit` and `predict`, as checked arrays."""

import itertools

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d, validate_data

from ppd_icl.errors import require
from ppd_icl.tables.schema import Features, Schema, familiar
from ppd_icl.tables.table import Table, checked_columns

_AS_NUMBERS = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


def check_order(X: object, **others: object) -> None:
    """Refuses pandas objects that have the same index in different orders."""
    indexed = [
        (name, each.index)
        for name, each in ({"X": X} | others).items()
        if isinstance(each, pd.Series | pd.DataFrame)
    ]
    for (first, own), (name, index) in itertools.combinations(indexed, 2):
        is_shuffled = len(own) == len(index) and not own.equals(index)
        require(
            not (is_shuffled and set(own) == set(index)),
            f"{first} and {name} have the same index in different orders; use "
            f"{name}.loc[{first}.index], or {name}.to_numpy() to pair them by position",
        )


def _in_order(frame: ArrayLike, names: list[str]) -> ArrayLike:
    """A frame's columns in the order of these names, if it has them all."""
    found = familiar(frame)
    is_named = isinstance(found, pd.DataFrame) and set(names) <= set(found.columns)
    return found[names] if is_named else found


def _check_cells(estimator: BaseEstimator, x: NDArray) -> None:
    require(
        get_tags(estimator).input_tags.allow_nan or not np.isnan(x).any(),
        "the features have missing values (NaN, or text such as ? outside a "
        "categorical column); use AdaptiveRegressor, which takes them, or fill them in",
    )


def _target_name(y: object, labels: NDArray) -> str | list[str]:
    """The target's name, or a list of them for several targets."""
    names = list(y) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    given = [name for name in names if isinstance(name, str)]
    if len(set(given)) < len(names):
        return "y" if labels.ndim == 1 else [f"y{j}" for j in range(labels.shape[1])]
    return given[0] if labels.ndim == 1 else given


def classes_of(estimator: str, y: ArrayLike | None) -> tuple[NDArray, ArrayLike]:
    """The sorted classes of labels y, and each label's place among them.

    The places keep a column's name and index. `estimator` is its name, for a message.
    """
    require(
        y is not None,
        f"{estimator} requires y to be passed, but the target y is None; give it",
    )
    # Among text, NumPy would make a level of nan.
    require(
        not pd.isna(np.array(given := familiar(y), object)).any(),
        "some labels are missing (NaN); remove those rows",
    )
    check_classification_targets(labels := column_or_1d(given, warn=True))
    classes, places = np.unique(labels, return_inverse=True)
    if isinstance(given, pd.Series):
        return classes, pd.Series(places, given.index, name=given.name)
    return classes, places


def table_of(
    estimator: BaseEstimator,
    X: ArrayLike,
    y: ArrayLike,
    columns: dict[str, ArrayLike | None],
    earlier: Table | None = None,
) -> Table:
    """The table that `fit` was given. Dates and categories become numbers.

    Args:
      estimator: scikit-learn's checks note the features on it, or compare with those.
      X, y, columns: the arguments of `fit`.
      earlier: the table that these rows are to be added to.
    """
    labels = familiar(y)
    if earlier:
        X = _in_order(X, earlier.features.names)
        if np.shape(labels)[1:] == np.shape(earlier.target_name):
            labels = _in_order(labels, list(earlier.target_name))
    schema = earlier.features.schema.extended(X) if earlier else Schema.of(X)
    check_order(X, y=y, **columns)
    require(not sparse.issparse(y), "the targets are sparse; use y.toarray()")
    is_frame = isinstance(labels, pd.DataFrame)
    dtypes = labels.dtypes if is_frame else [getattr(labels, "dtype", None)]
    require(
        all(getattr(dtype, "kind", "f") not in "mM" for dtype in dtypes),
        "the target holds dates or durations; convert it to numbers, such as days",
    )
    checks = _AS_NUMBERS | {"y_numeric": True, "multi_output": True}
    x, t = validate_data(
        estimator, schema.encode(X), labels, reset=not earlier, **checks
    )
    # In the order that a loaded model has them, so that its sums round alike.
    x = np.array(x, order="C")
    t = np.array(t[:, 0] if t.shape[1:] == (1,) else t, float, order="C")
    assert_all_finite(t, input_name="y")
    _check_cells(estimator, x)
    rows = np.arange(len(x)) + (len(earlier.y) if earlier else 0)
    if is_frame or isinstance(labels, pd.Series):
        rows = labels.index.to_numpy()
    if earlier:
        features = earlier.features._replace(schema=schema)
    else:
        names = getattr(estimator, "feature_names_in_", None)
        is_lonlat = getattr(estimator, "lonlat", False)
        features = Features.of(x.shape[1], names, schema, is_lonlat)
    named = {key: getattr(column, "name", None) for key, column in columns.items()}
    return Table(
        x,
        t,
        rows,
        features,
        checked_columns(rows, **columns),
        _target_name(labels, t),
        {key: name for key, name in named.items() if isinstance(name, str)},
    )


def queries_of(estimator: BaseEstimator, X: ArrayLike, features: Features) -> NDArray:
    """The queries X as the fitted estimator's table has its features, [q, d]."""
    encoded = features.schema.encode(_in_order(X, features.names))
    x = validate_data(estimator, encoded, reset=False, **_AS_NUMBERS)
    _check_cells(estimator, x)
    return x
