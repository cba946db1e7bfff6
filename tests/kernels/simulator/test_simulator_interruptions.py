"""Tests that the simulator remains usable after SIGINT or a fork."""

import gc
import multiprocessing
import signal
import sys
import threading

import numpy as np
import pytest

import softwarp as sw
from softwarp import simulator
from softwarp.simulator.launcher import record_simulation
from support import run_python

IS_SIMULATED = simulator.enable()
from numba import cuda  # noqa: E402
from numba.cuda.simulator import kernelapi  # noqa: E402

from softwarp.simulator.memory import GlobalMemory  # noqa: E402
from softwarp.simulator.scheduler import run_grid  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

# Runs `on_import` in the middle of the import of Numba.
DURING_IMPORT = """
import multiprocessing, os, signal, sys, threading, time
import softwarp, softwarp.simulator

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "numba.core.types.containers":
            sys.meta_path.remove(self)
            on_import()

sys.meta_path.insert(0, Finder())
"""


def simulate_softmax():
    with record_simulation():
        assert sw.softmax(np.zeros(2, np.float32)).tolist() == [0.5, 0.5]


def run_in_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode


@pytest.mark.parametrize("call", ["softwarp.softmax([1.0])", "softwarp.simulator.enable()"])
def test_first_call_can_be_retried_after_sigint_during_import(call):
    code = f"""
on_import = lambda: signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    {call}
except KeyboardInterrupt:
    print(bool({call}))
"""
    process = run_python(DURING_IMPORT + code, NUMBA_ENABLE_CUDASIM=1)
    assert process.stdout == "True\n", process.stderr


def test_child_can_simulate_after_fork_during_import():
    code = """
importing = threading.Event()
on_import = lambda: (importing.set(), time.sleep(0.1))
threading.Thread(target=softwarp.softmax, args=[[1.0]]).start()
importing.wait()
child = multiprocessing.get_context("fork").Process(target=softwarp.softmax, args=[[1.0]])
child.start()
child.join(30)
child.kill()
print(child.exitcode)
"""
    process = run_python(DURING_IMPORT + code, NUMBA_ENABLE_CUDASIM=1)
    assert process.stdout == "0\n", process.stderr


def test_run_grid_recovers_from_keyboard_interrupt_at_any_call():
    """Python delivers a signal as a function starts or returns."""
    thread_indices = []

    def launch_grid():
        run_grid(lambda: thread_indices.append(cuda.threadIdx.x), [sys.modules[__name__]], (1, 2, 1), GlobalMemory([]))

    def raise_interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(steps) == 0:
            raise KeyboardInterrupt

    for step in range(1000):
        steps = iter(range(step, -10_000, -1))
        try:
            sys.setprofile(raise_interrupt)
            launch_grid()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        thread_indices.clear()
        other_thread = threading.Thread(target=launch_grid, daemon=True)  # which a lock that is still held would block
        other_thread.start()
        other_thread.join(20)
        assert (thread_indices, cuda) == ([0, 1], sys.modules["numba.cuda"])
        assert gc.isenabled()
    assert 20 < step < 999


@pytest.mark.skipif(not IS_SIMULATED, reason="it interrupts a simulated kernel")
def test_keyboard_interrupt_in_atomic_releases_lock():
    @cuda.jit
    def interrupt_with_lock_held():
        kernelapi.addlock.acquire()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_with_lock_held[1, 1]()
    assert not kernelapi.addlock.locked()


def test_simulated_call_restores_sigint_handler():
    handler = signal.getsignal(signal.SIGINT)
    simulate_softmax()
    assert signal.getsignal(signal.SIGINT) is handler


class Pause:
    """Blocks the thread that calls it, so that the test can fork at that point."""

    def __init__(self):
        self._reached = threading.Event()
        self._released = threading.Event()

    def __call__(self):
        self._reached.set()
        self._released.wait()

    def fork_while_paused(self, paused_function, run_in_child):
        thread = threading.Thread(target=paused_function)
        thread.start()
        try:
            assert self._reached.wait(20)
            return run_in_fork(run_in_child)
        finally:
            self._released.set()
            thread.join()


def test_child_can_simulate_after_fork_during_launch():
    def run_in_child():
        assert cuda is sys.modules["numba.cuda"]
        assert gc.isenabled()
        simulate_softmax()

    simulate_softmax()
    pause = Pause()
    modules = [sys.modules[__name__]]
    assert pause.fork_while_paused(lambda: run_grid(pause, modules, (1, 1, 1), GlobalMemory([])), run_in_child) == 0


@pytest.mark.skipif(not IS_SIMULATED, reason="CUDA does not survive a fork")
def test_child_can_use_atomics_after_fork_during_atomic():
    pause = Pause()

    class BlockingOperand:
        def __radd__(self, other):
            pause()
            return other

    @cuda.jit
    def add_value(out, value):
        cuda.atomic.add(out, 0, value)

    assert (
        pause.fork_while_paused(
            lambda: add_value[1, 1](np.zeros(1), BlockingOperand()), lambda: add_value[1, 1](np.zeros(1), 1)
        )
        == 0
    )
