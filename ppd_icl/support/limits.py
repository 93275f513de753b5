"""What is refused for its size, before the memory is taken."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from ppd_icl.errors import InputError, require

MAX_ROWS = 2_000_000
MAX_CELLS = 20_000_000
# With more rows than these, a query attends to its neighbours only.
DENSE_ROWS, DENSE_APPROXIMATE_ROWS = 40_000, 4_000
# Layers that find the hyperparameters take about 600 n³ multiply-adds.
MAX_IN_CONTEXT_ROWS = 2_000
MAX_NEIGHBORS = 1024
MAX_BINS = 16_384
MAX_DEPTH = 4096
MAX_JOINT = 5_000
MAX_DRAWS = 10_000
MAX_CLASSES = 100
MAX_SETTINGS = 100
MAX_FEATURES = 500
MAX_ROTATED = 8


def check_cells(count: int) -> None:
    """Refuses a table with more cells than the limit."""
    require(
        count <= MAX_CELLS,
        f"the data have more than {MAX_CELLS:,} cells, which is the limit; use fewer "
        "features or rows",
    )


def check_table(rows: int, features: int) -> None:
    require(
        rows <= MAX_ROWS,
        f"the data have more than {MAX_ROWS:,} rows, which is the limit; take a "
        "random sample, or split the table by region",
    )
    check_cells(rows * features)
    require(
        features <= MAX_FEATURES,
        f"{features} features are more than the limit of {MAX_FEATURES}; choose fewer",
    )


def _group_limits(root: Path) -> Iterator[int]:
    """Of this process's control groups, in either version, and of all above them."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # Not mounted, or "max".
                path = root / "sys/fs/cgroup" / controllers / folder / name
                yield int(path.read_text())


def memory_bytes(root: Path = Path("/")) -> float:
    """The host's memory, or its container's or its job's if that is less."""
    return min([psutil.virtual_memory().total, *_group_limits(root)])


def check_memory(rows: int, needed: float) -> float:
    """Refuses rows that need more bytes than there are; returns how many there are."""
    available = 0.9 * memory_bytes()
    if needed > available:
        raise InputError(
            f"{rows:,} rows need {needed / 2**30:.1f} GiB, and this machine has "
            f"{available / 2**30:.1f}; give neighbors, or take a random sample of at "
            f"most {min(rows * (available / needed) ** 0.5, rows):,.0f} rows",
        )
    return available


def check_training(rows: int, batch: int, mesh: Any) -> None:
    """To draw a task and attend over it takes at least three matrices of all pairs."""
    stats = mesh.local_devices[0].memory_stats() or {}
    available = stats.get("bytes_limit") or memory_bytes() / len(mesh.local_devices)
    needed = 3 * 4 * rows**2 * -(-batch // mesh.size)
    require(
        needed <= available,
        f"{batch} tasks of {rows:,} rows need over {needed / 2**30:,.0f} GiB on a "
        f"device, which has {available / 2**30:.0f}; lower n_max or the batch",
    )


def check_joint(queries: int) -> None:
    require(
        queries <= MAX_JOINT,
        f"covariances and joint draws take at most {MAX_JOINT:,} queries, since they "
        "need a matrix over all pairs; use fewer, or a coarser grid",
    )
