"""Calls functions in a worker process, and attributes a crash or a timeout to the implementation that was running."""

import math
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from softwarp_harness.common.children import initialize_child, prepare_spawn
from softwarp_harness.common.patching import update_mapping

_HARNESS_TIMEOUT_SECONDS = 86400  # while no implementation is active. `poll` rejects an infinite timeout
_parent_pipe: Connection | None = None  # set only in a worker process


class DeadlineExceededError(RuntimeError):
    """The worker's `deadline` passed during a call."""


class CallError(RuntimeError):
    """A call failed in the worker process while `active_implementation` was running."""

    def __init__(self, active_implementation: str, message: str) -> None:
        super().__init__(message)
        self.active_implementation = active_implementation


class CrashError(CallError):
    """The worker process exited during a call."""


class CallTimeoutError(CallError):
    """An implementation ran for longer than the worker's `timeout_seconds`."""


def summarize_exception(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def set_active_implementation(name: str) -> None:
    """Restart the timeout, and attribute later failures to `name`. The empty name denotes the harness."""
    if _parent_pipe:
        _parent_pipe.send(("active", name))


class WorkerProcess:
    """Runs one call at a time in a process, and replaces it after any failure, which may break its CUDA context.

    A process pool cannot replace it: a pool's timeout covers a task, but here one task interleaves several
    implementations, and each has its own timeout.
    """

    timeout_seconds: float = 600  # for one implementation, including its compilation
    _process: BaseProcess | None = None

    def __init__(self, deadline: float = math.inf, environment: Mapping[str, str] = {}) -> None:
        self.deadline = deadline  # a value of `time.monotonic`
        self._environment = environment

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)` from the worker process, or raise CallError or DeadlineExceededError."""
        process = self._process or self._start_process()
        active_name = ""
        error_type: type[CallError] = CallTimeoutError
        message = f"the call timed out after {self.timeout_seconds:.0f} s"
        try:
            self._pipe.send((function, arguments))
            while self._pipe.poll(self._get_poll_timeout(active_name)):
                tag, payload = self._pipe.recv()
                if tag == "result":
                    return payload
                if tag == "error":
                    error_type = CallError
                    message = payload
                    break
                active_name = payload
        except (EOFError, ConnectionError):
            process.join()
            exit_code = process.exitcode or 0
            cause = signal.Signals(-exit_code).name if exit_code < 0 else f"status {exit_code}"
            error_type = CrashError
            message = f"the worker process exited with {cause}"
        self.close()
        if time.monotonic() >= self.deadline:
            raise DeadlineExceededError("the deadline passed before the worker process returned a result")
        raise error_type(active_name, message)

    def cancel_calls(self) -> None:
        """Make the current call, and every later one, raise DeadlineExceededError. Any thread may call this."""
        self.deadline = 0
        if process := self._process:
            process.kill()

    def close(self) -> None:
        """Kill the process. The next call starts a new one."""
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
        self._process = None

    def _get_poll_timeout(self, active_name: str) -> float:
        return min(self.timeout_seconds if active_name else _HARNESS_TIMEOUT_SECONDS, self.deadline - time.monotonic())

    def _start_process(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")  # a CUDA context is invalid after a fork
        self._pipe, child_pipe = context.Pipe()
        process = context.Process(target=_serve_calls, args=(child_pipe,))
        # A spawned process would run `__main__` again, and a user's script may have no guard against that.
        with prepare_spawn(self._environment), update_mapping(sys.modules, {"__main__": ModuleType("__main__")}):
            process.start()
            self._process = process  # before a pending SIGINT is delivered, so that `close` kills the process
        child_pipe.close()
        return process


def _serve_calls(pipe: Connection) -> None:
    global _parent_pipe
    _parent_pipe = pipe
    initialize_child()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                result = function(*arguments)
            except Exception as error:
                is_input_error = type(error) in (MemoryError, ValueError)
                pipe.send(("error", str(error) if is_input_error else summarize_exception(error)))
            else:
                pipe.send(("result", result))
