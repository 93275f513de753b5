"""SIGTERM, with which a scheduler asks a run to save and leave."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from ppd_icl.support import signals

EXIT_STATUS = 128 + signal.SIGTERM


@contextlib.contextmanager
def watched() -> Iterator[Callable[[int], bool]]:
    """Yields whether to stop after a step. Ask it of every step, in order."""
    if jax.distributed.is_initialized():
        # JAX has taken the signal, and finds a step that all processes can stop at.
        yield multihost_utils.reached_preemption_sync_point
        return
    asked = threading.Event()
    before = signal.getsignal(signal.SIGTERM)
    is_free = before in (signal.SIG_DFL, signals.interrupt)
    if not (is_free and threading.current_thread() is threading.main_thread()):
        yield lambda step: False
        return
    signal.signal(signal.SIGTERM, lambda *details: asked.set())
    try:
        yield lambda step: asked.is_set()
    finally:
        signal.signal(signal.SIGTERM, before)
    if asked.is_set():  # It came during the last save.
        raise SystemExit(EXIT_STATUS)
