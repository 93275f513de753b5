"""What a run records at each step: as a table, and for TensorBoard."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppd_icl.errors import InputError
from ppd_icl.support import files

Rows = list[dict[str, Any]]


def table(rows: Rows) -> pd.DataFrame:
    steps = pd.RangeIndex(1, len(rows) + 1, name="step")
    return pd.DataFrame(rows, steps, dtype=np.float32)


def require_tensorboard() -> Any:
    try:
        import tensorboardX
    except ImportError:
        raise InputError(
            "TensorBoard needs tensorboardX; run pip install tensorboardX"
        ) from None
    return tensorboardX


def write_events(rows: Rows, first: int, folder: Any) -> None:
    """One file of the steps from `first` on. A bucket's files cannot be added to."""
    with tempfile.TemporaryDirectory() as scratch:
        options = {"purge_step": first + 1, "filename_suffix": f".{first:09}"}
        with require_tensorboard().SummaryWriter(scratch, **options) as writer:
            for step, row in enumerate(rows[first:], first + 1):
                for name in (name for name in row if not np.isnan(row[name])):
                    writer.add_scalar(name, row[name], step)
        files.copy_tree(Path(scratch), folder)
