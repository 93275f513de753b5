"""Several processes, on one host or on many, as one run of `train`."""

import os
import re

import jax

from ppd_icl.errors import require


def join(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Makes several processes one program. Call it before any other use of JAX."""
    if coordinator in (None, "auto"):
        require(
            processes is None and process_id is None,
            "--processes and --process_id need --coordinator=HOST:PORT; give it",
        )
        if coordinator:
            jax.distributed.initialize()
        return
    require(
        re.fullmatch(r".+:\d+", str(coordinator))
        and process_id in range(processes or 0),
        "several hosts need --coordinator=HOST:PORT, --processes=N and a --process_id "
        "from 0 to N − 1",
    )
    # Left alone, the coordinator listens on every interface. Under Slurm it must, since
    # a node may know its own name by an address that no other node reaches.
    is_local = str(coordinator).startswith(("127.", "localhost:", "[::1]:"))
    is_slurm = "SLURM_JOB_ID" in os.environ and not is_local
    is_chosen = is_slurm or "JAX_COORDINATOR_BIND_ADDRESS" in os.environ
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=None if is_chosen else coordinator,
        cluster_detection_method=None if is_slurm else "deactivate",
    )
