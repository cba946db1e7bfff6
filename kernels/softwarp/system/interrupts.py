"""Defers SIGINT and forks during imports, since a partly imported Numba is unusable."""

import logging  # noqa: F401  (its fork hook takes a lock that imports need, so it must be registered first, and run last)
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FORK_LOCK = threading.RLock()
os.register_at_fork(before=_FORK_LOCK.acquire, after_in_parent=_FORK_LOCK.release, after_in_child=_FORK_LOCK.release)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT, and a fork in another thread, until the block ends."""
    with _defer_sigint(), _FORK_LOCK:
        yield


@contextmanager
def _defer_sigint() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # SIGINT raises no exception in this thread
        return
    pending_signals: list[int] = []
    signal.signal(signal.SIGINT, lambda signal_number, frame: pending_signals.append(signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending_signals:
            handler(signal.SIGINT, None)
