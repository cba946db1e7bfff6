"""This pytest plugin ends a process after a sticky CUDA error, so that one illegal address fails only one test.

CUDA returns a sticky error from every later call, so an xdist worker would fail its tests and then steal more.
"""

import os
import sys
from collections.abc import Generator

import pytest
from cuda.bindings import driver as cuda

from softwarp.system import driver


def find_sticky_error() -> str | None:
    """Synchronize every active primary context, and return the first error message, if there is one."""
    if driver.is_simulator_requested() or not driver.is_gpu_present():
        return None
    # softwarp leaves no context current, so each device's primary context is queried.
    for ordinal in range(driver.check_result(cuda.cuDeviceGetCount())):
        status, _, is_active = cuda.cuDevicePrimaryCtxGetState(ordinal)
        try:
            driver.check_result((status,))
            if is_active:
                with driver.get_gpu(ordinal).make_current():
                    driver.check_result(cuda.cuCtxSynchronize())
        except (MemoryError, RuntimeError) as error:
            return str(error)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    result = yield
    if error := find_sticky_error():
        message = f"{item.nodeid} left the GPU unusable: {error}"
        if hasattr(item.config, "workerinput"):
            print(message, file=sys.stderr, flush=True)
            os._exit(1)  # pytest-xdist fails this test, and assigns the remaining tests to a new worker
        item.session.shouldfail = message
    return result
