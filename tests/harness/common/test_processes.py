"""Tests how a worker process reports an exit, and that it is then replaced."""

import os
from contextlib import closing

import pytest

from softwarp_harness.common.processes import CrashError, WorkerProcess, set_active_implementation


def exit_in_implementation(status):
    set_active_implementation("exiting")
    os._exit(status)


@pytest.mark.parametrize("status", [0, 3])
def test_call_function_attributes_an_exit_and_starts_a_new_process(status):
    with closing(WorkerProcess()) as worker:
        first_pid = worker.call_function(os.getpid)
        with pytest.raises(CrashError, match=f"exited with status {status}") as raised:
            worker.call_function(exit_in_implementation, status)
        assert raised.value.active_implementation == "exiting"
        assert worker.call_function(os.getpid) != first_pid
