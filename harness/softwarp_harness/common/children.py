"""Sets the environment and the signal handling of child processes, so that they exit with their parent."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import resource_tracker

from softwarp_harness.common.patching import update_mapping

_SPAWN_LOCK = threading.RLock()  # reentrant, since on Python 3.14 Ctrl-C can leave it held by the main thread


@contextmanager
def prepare_spawn(environment: Mapping[str, str]) -> Iterator[None]:
    """Start child processes with the variables in `environment`, and with SIGINT blocked until `initialize_child`."""
    resource_tracker.ensure_running()  # starting it unblocks SIGINT on Python 3.12
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with _SPAWN_LOCK, update_mapping(os.environ, environment):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def initialize_child() -> None:
    """Make this child process ignore SIGINT, and exit when its parent does, even by SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=_exit_after_parent, daemon=True).start()


def _exit_after_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Let SIGINT terminate the process, since importing an extension turns KeyboardInterrupt into other errors."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    replaces_handler = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if replaces_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if replaces_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def raise_on_termination() -> Iterator[None]:
    """Raise SystemExit on SIGTERM and SIGHUP, so that a command stops its workers and prints its partial results."""
    signals = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in signals:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
