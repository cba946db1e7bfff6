"""Tests grid barriers, which Numba calls in libcudadevrt and the CUDA C headers implement with atomics."""

from functools import cache

import numpy as np
import pytest

from emulated import EMULATOR_MARKS
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

BLOCK_COUNT = 3
STEP_COUNT = 4
NO_FAULT, ONE_BARRIER, EARLY_EXIT = range(3)
SOURCE = f"""#include <cooperative_groups.h>
extern "C" __global__ void rotate(int* x, int fault) {{
  auto grid = cooperative_groups::this_grid();
  if (fault == {EARLY_EXIT} && blockIdx.x == 1) return;
  for (int step = 0; step < {STEP_COUNT}; step++) {{
    int value = x[(grid.thread_rank() + 64) % grid.size()];
    grid.sync();
    x[grid.thread_rank()] = value + 1;
    if (fault != {ONE_BARRIER} || !step) grid.sync();
  }}
}}"""


@cache
def compile_numba_kernel():
    from numba import cuda

    import softwarp.device.lowering  # noqa: F401  (it lets Numba compile under NumPy 2.5)

    @cuda.jit
    def rotate(x, fault):
        grid = cuda.cg.this_grid()
        if fault == EARLY_EXIT and cuda.blockIdx.x == 1:
            return
        for step in range(STEP_COUNT):
            value = x[(cuda.grid(1) + 64) % x.size]
            grid.sync()
            x[cuda.grid(1)] = value + 1
            if fault != ONE_BARRIER or not step:
                grid.sync()

    return rotate


def run_rotation(language, fault=NO_FAULT, cooperative=True):
    x = cupy.asarray(np.arange(64 * BLOCK_COUNT, dtype="int32"))
    if language == "numba":
        compile_numba_kernel()[BLOCK_COUNT, 64](x, fault)
    else:
        kernel = cupy.RawKernel(SOURCE, "rotate", enable_cooperative_groups=cooperative)
        kernel((BLOCK_COUNT,), (64,), (x, np.int32(fault)))
    return x.get()


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("language", ["numba", "cuda_c"])
def test_grid_barrier_orders_all_blocks_and_counts_its_fences(language, order):
    with emulator.running(order=order, races=True), emulator.recording() as launches:
        actual = run_rotation(language)
    np.testing.assert_array_equal(actual, np.roll(np.arange(64 * BLOCK_COUNT), -64 * STEP_COUNT) + STEP_COUNT)
    assert launches[-1].gpu_fences == 2 * STEP_COUNT * BLOCK_COUNT


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("language", ["numba", "cuda_c"])
def test_missing_grid_barrier_is_a_race(language, order):
    with emulator.running(order=order, races=True), pytest.raises(Exception, match="719"):
        run_rotation(language, ONE_BARRIER)
    assert emulator.last_fault().kind == "race"


@pytest.mark.parametrize("language", ["numba", "cuda_c"])
def test_grid_barrier_fails_when_a_block_exits_first(language):
    with pytest.raises(Exception, match="719"):
        run_rotation(language, EARLY_EXIT)
    assert emulator.last_fault().kind == "barrier"


def test_grid_barrier_fails_in_a_launch_that_is_not_cooperative():
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="a grid barrier needs a cooperative launch"):
        run_rotation("cuda_c", cooperative=False)
