"""Ctrl-C and SIGTERM end a command as an exception, so that it can clear up."""

import _thread
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

_received: list[int] = []


def interrupt(number: int, frame: Any = None) -> None:
    _received.append(number)
    raise KeyboardInterrupt


def was_received() -> bool:
    return bool(_received)


def _send_soon(number: int) -> None:
    time.sleep(0.1)
    os.kill(os.getpid(), number)


def _again(unraisable: Any) -> None:
    """Python drops an exception in a collector's callback, of which JAX has one."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt) and _received:
        # `threading` would wait here for the thread, and lose the signal once more.
        _thread.start_new_thread(_send_soon, (_received.pop(),))
    else:
        sys.__unraisablehook__(unraisable)


@contextlib.contextmanager
def ending_the_process() -> Iterator[None]:
    """After a signal, leaves with its status as soon as the block has unwound.

    Python's own way out would free XLA under a thread that still compiles, and abort.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    sys.unraisablehook = _again
    try:
        yield
    finally:  # A library may have turned the interruption into an error of its own.
        if _received:
            try:
                print("interrupted", file=sys.stderr, flush=True)
                sys.stdout.flush()
            finally:
                os._exit(128 + _received[0])
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
