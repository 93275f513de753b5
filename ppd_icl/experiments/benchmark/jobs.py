"""Methods scored on each split of some tables, in a run that can be resumed."""

import functools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping

import pandas as pd

from ppd_icl.experiments.benchmark.rivals import Split
from ppd_icl.experiments.benchmark.timing import Measurement
from ppd_icl.support import files

Method = Callable[[Split], dict[str, float]]


class Jobs:
    """With a `workdir`, each result is kept there, and is not worked out again."""

    def __init__(self, folder: str, workdir: str | None) -> None:
        self.folder, self.workdir = folder, workdir

    def once(self, name: str, work: Callable[[], dict[str, float]]) -> dict[str, float]:
        path = files.at(self.workdir or "") / f"{name}.json"
        if self.workdir and path.exists():
            return json.loads(path.read_text())
        with warnings.catch_warnings(action="ignore"):
            found = work()
        if self.workdir:
            files.write_text(path, json.dumps(found))
        return found

    def scores(
        self,
        kind: str,
        make: Callable[[str, str, int], Split],
        splits: Mapping[str, int],
        methods: Mapping[str, Method],
    ) -> Iterator[Measurement]:
        def work(method: Method, name: str, index: int) -> dict[str, float]:
            return method(make(self.folder, name, index))

        for name, count in splits.items():
            for label, method in methods.items():
                table = pd.DataFrame(
                    self.once(
                        f"{kind}-{name}-{i}-{label}",
                        functools.partial(work, method, name, i),
                    )
                    for i in range(count)
                )
                for score, values in table.items():
                    quantity = f"{label}: {score}"
                    yield f"{kind} {name}", quantity, values.mean(), ""
                    yield f"{kind} {name}", f"{quantity}, s.e.", values.sem(), ""
