"""What a model knows of its features: their names, their kinds, and any degrees."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl import globe
from ppd_icl.tables.schema import NUMBER, UNKNOWN, Schema


class Features(NamedTuple):
    """`given_names` is None for an array. `lonlat` has the places of those two."""

    width: int
    given_names: list[str] | None
    schema: Schema
    lonlat: tuple[int, int] | None

    @classmethod
    def of(cls, count: int, names: Any, schema: Schema, is_lonlat: bool) -> Self:
        found = cls(count, None if names is None else list(names), schema, None)
        if not is_lonlat:
            return found
        return found._replace(
            lonlat=globe.columns(found.names, found.numeric, names is not None)
        )

    @property
    def names(self) -> list[str]:
        return self.given_names or [f"x{i}" for i in range(self.width)]

    @property
    def numeric(self) -> list[int]:
        """The places of those that are neither times nor categories."""
        return [i for i in range(self.width) if self.schema.kind(i) == NUMBER]

    def table(self, x: NDArray) -> pd.DataFrame:
        return self.schema.decode(x, self.names)

    def describe(self, estimator: Any) -> None:
        """Gives a loaded estimator what scikit-learn's checks would have at `fit`."""
        estimator.n_features_in_ = self.width
        if self.given_names is not None:
            estimator.feature_names_in_ = np.array(self.given_names, object)

    def stored(self) -> dict[str, Any]:
        kept = {"feature_names": self.given_names, "lonlat_columns": self.lonlat}
        return kept | self.schema.stored()

    @classmethod
    def restored(cls, stored: dict[str, Any], count: int) -> Self:
        found = cls(count, stored["feature_names"], Schema((UNKNOWN,) * count), None)
        if "kinds" in stored:
            lonlat = stored["lonlat_columns"] and tuple(stored["lonlat_columns"])
            return found._replace(schema=Schema.restored(stored), lonlat=lonlat)
        if stored["params"].get("lonlat"):
            return found._replace(lonlat=globe.columns_of_old_files(found.names))
        return found
