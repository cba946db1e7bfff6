"""Runs a command as a qualification step, and records the step's result."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from threading import Event
from typing import NamedTuple

from softwarp_harness.common.outputs import FileFormat, write_atomically

_LOG_HEADER = "softwarp qualify ran: "
LOG_FORMAT = FileFormat("a log of `softwarp qualify`", header_pattern=_LOG_HEADER)
_SANITIZER_SUMMARY_PATTERN = re.compile(r"^=+ \w+ SUMMARY: (.+)$", re.MULTILINE)
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # between SIGINT and SIGKILL, for a command to write its partial results


class Status(StrEnum):
    OK = "ok"
    FAILED = "NOT OK"
    MISSING = "missing"  # an optional dependency is absent, which is not a failure


class StepResult(NamedTuple):
    """Holds one line of the qualification's summary."""

    name: str
    status: Status
    message: str

    def __str__(self) -> str:
        return f"{self.status:7} {self.name}: {self.message}"


def run_command(
    name: str, command: Sequence[str], output_directory: Path, deadline: float, stop_event: Event | None = None
) -> StepResult:
    """Run `command`, and write its output to `name`.log in `output_directory`.

    Its whole process group is terminated at `deadline`, a value of `time.monotonic`, or when `stop_event` is set.
    """
    log_path = output_directory / f"{name}.log"
    if not shutil.which(command[0]):
        return StepResult(name, Status.FAILED, f"not run: {command[0]} is not on the PATH")
    write_atomically(log_path, f"{_LOG_HEADER}{shlex.join(command)}\n", LOG_FORMAT)
    with log_path.open("a") as log_file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        exit_status = _wait_for_exit(process, deadline, stop_event or Event())
    details = ["timed out" if exit_status is None else f"exit status {exit_status}"]
    details += _SANITIZER_SUMMARY_PATTERN.findall(log_path.read_text(errors="replace"))
    return StepResult(name, Status.OK if exit_status == 0 else Status.FAILED, f"{'; '.join(details)}: {log_path}")


def _wait_for_exit(process: subprocess.Popen[bytes], deadline: float, stop_event: Event) -> int | None:
    """Return the exit status of `process`, or None if it had to be terminated."""
    grace_seconds = min(_GRACE_SECONDS, (deadline - time.monotonic()) / 2)
    try:
        while not stop_event.is_set() and (remaining_seconds := deadline - grace_seconds - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(remaining_seconds, _POLL_SECONDS))
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
