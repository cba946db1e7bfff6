"""Tests `cp.async.mbarrier.arrive`, which makes an mbarrier wait for a thread's asynchronous copies."""

import numpy as np
import pytest

from emulated import COPY_ASYNC, EMULATOR_MARKS, WAIT_FOR_MBARRIER, run_kernel_body

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

INITIALISE = """__shared__ unsigned long long m; unsigned b = __cvta_generic_to_shared(&m), is_complete = 0;
    if (!t) asm volatile("mbarrier.init.shared.b64 [%0], 64;" :: "r"(b) : "memory");
    s[t] = -1; __syncthreads();"""
ARRIVE = 'asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(b) : "memory");'
TRACK_THEN_ARRIVE = """asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0]; mbarrier.arrive.shared.b64 _, [%0];"
    :: "r"(b) : "memory");"""
WAIT_FOR_OWN_COPIES = 'asm volatile("cp.async.wait_all;" ::: "memory");'
READ_REVERSED = "y[t] = s[63 - t];"


@pytest.mark.parametrize("arrival", [ARRIVE, TRACK_THEN_ARRIVE, ARRIVE + WAIT_FOR_OWN_COPIES])
def test_mbarrier_wait_makes_the_copies_of_other_threads_visible(arrival):
    y = run_kernel_body(INITIALISE + COPY_ASYNC + arrival + WAIT_FOR_MBARRIER + READ_REVERSED)
    np.testing.assert_array_equal(y[:64], np.arange(64)[::-1])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            COPY_ASYNC + ARRIVE + "__syncthreads();" + READ_REVERSED,
            "depends on a cp.async that is read before its wait",
        ),
        (READ_REVERSED + COPY_ASYNC + ARRIVE + WAIT_FOR_MBARRIER, "a race on shared"),
    ],
    ids=["no wait", "no barrier before the copy"],
)
def test_copy_with_an_mbarrier_fails_on_missing_synchronisation(body, message):
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=message):
        run_kernel_body(INITIALISE + body)
