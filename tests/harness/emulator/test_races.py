"""Tests race detection on global memory, with racy kernels and with race-free ones that resemble them."""

import numpy as np
import pytest

from emulated import CLUSTER_SYNC, EMULATOR_MARKS, run_kernel_body
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

# Each block stores a partial sum. The block that increments the counter last adds them and resets the counter.
TICKET = """int* count = (int*)y + 9;
    if (!t) { y[blockIdx.x] = x[blockIdx.x]; __threadfence(); s[0] = atomicAdd(count, 1) == gridDim.x - 1; }
    __syncthreads();
    if (s[0]) { __threadfence(); y[64 + t] = y[0] + y[1] + y[2]; if (!t) *count = 0; }"""
WARP_TICKET = """int last = 0; if (t >= 32) return;
    if (!t) { y[blockIdx.x] = x[blockIdx.x]; __threadfence(); last = atomicAdd((int*)y + 9, 1) == gridDim.x - 1; }
    __syncwarp();
    if (__shfl_sync(~0u, last, 0)) { __threadfence(); y[64 + t] = y[0] + y[1] + y[2]; }"""
LOCK = """int* lock = (int*)y + LOCK;
    if (!t) { while (atomicCAS(lock, 0, 1)); __threadfence(); } __syncthreads();
    y[64 + t] += x[blockIdx.x];
    __syncthreads(); if (!t) { __threadfence(); atomicExch(lock, 0); }"""
COMPARE_AND_SWAP = """int* p = (int*)y + 64; int seen, old = *p;
    if (!t) do { seen = old; old = atomicCAS(p, seen, __float_as_int(__int_as_float(seen) + blockIdx.x)); }
    while (old != seen);"""
VOLATILE = "volatile float* cell = y;"
BLOCK_SLICE = "float* own = y + blockIdx.x * 32; if (t >= 32) return;"

# With three blocks, each of these kernels stores 3 in y[64].
RACE_FREE_KERNELS = {
    "ticket": TICKET,
    "ticket with no second fence": TICKET.replace("{ __threadfence(); y[64", "{ y[64"),
    "ticket in a warp": WARP_TICKET,
    "lock": LOCK.replace("LOCK", "0"),
    "atomic sum": "if (!t) atomicAdd(y + 64, 1);",
    "compare and swap": COMPARE_AND_SWAP,
    "one value": "y[64] = x[3]; __syncthreads(); x[64 + t] = y[64 + (int)x[0]];",
    "one volatile value": VOLATILE + "cell[64] = x[3];",
    "volatile sum in block order": VOLATILE
    + "if (!t) { while (*cell != blockIdx.x); cell[64] += 1; __threadfence(); *cell = blockIdx.x + 1; }",
    "volatile sum in warp order": VOLATILE
    + """if (blockIdx.x || t % 32) return;
    while (*cell != t); cell[64] += 1.5f; __threadfence_block(); *cell = t + 32;""",
    "volatile look-back": VOLATILE
    + """if (t) return; int b = 62 + blockIdx.x; cell[b] = -1;
    while (b > 62 && cell[b - 1] <= 0); cell[b] = cell[b - 1] + 1;""",
    "in place": BLOCK_SLICE + "own[t] += 3;",
    "block barrier": BLOCK_SLICE
    + "own[t] = 1; __syncthreads(); float v = own[31 - t]; __syncthreads(); own[t] = v + 2;",
    "neighbouring bytes": "((char*)y)[blockIdx.x * 64 + t] = t; y[64] = 3;",
}
RACY_KERNELS = {
    "non-atomic sum": ("if (!t) y[0] += x[1];", "block 1, thread 0.* reads what was written by block 0, thread 0"),
    "scratch cell": ("if (!t) y[0] = blockIdx.x;", "writes what was written by block 0, thread 0.*no fence and atomic"),
    "volatile scratch cell": (
        VOLATILE + "if (!t) *cell = blockIdx.x; __syncthreads(); y[64 + blockIdx.x] = *cell;",
        "block 1, thread 0.* writes as volatile what was written as volatile by block 0, thread 0",
    ),
    "volatile sum": (VOLATILE + "if (!t) *cell += 1;", "writes as volatile what was written as volatile by block 0"),
    "volatile stores in a block": (VOLATILE + "cell[blockIdx.x] = t;", "block 0, thread 1.*no barrier"),
    "no barrier": (BLOCK_SLICE + "own[t] = 1; x[blockIdx.x * 32 + t] = own[t ^ 1];", "block 0, thread 1.*no barrier"),
    "write after read": ("if (!t) x[blockIdx.x] = x[blockIdx.x + 1];", "writes what was read by block 0"),
    "clearing a sum": ("if (!t && !blockIdx.x) y[0] = 0; __syncthreads(); atomicAdd(y, 1);", "block 1.*atomically"),
    "reading a sum": ("atomicAdd(y, 1); __syncthreads(); if (blockIdx.x == 1 && !t) x[0] = y[0];", "read by block 1"),
    "part of a vector": (
        "if (!t) { if (blockIdx.x) y[64] = ((char*)y)[13]; else *(float4*)y = *(float4*)x; }",
        "reads what was written by block 0",
    ),
    "ticket with no fence": (TICKET.replace("__threadfence();", "", 1), "written by block [01]"),
    "ticket with a block's fence": (TICKET.replace("fence()", "fence_block()", 1), "written by block [01]"),
    "ticket passed by a shuffle": (
        WARP_TICKET.replace("__syncwarp();", ""),
        "block 2, thread 1.*written by block [01]",
    ),
    "a lock for each block": (LOCK.replace("LOCK", "blockIdx.x"), "written by block 0"),
    "lock with no barrier": (LOCK.replace("LOCK", "0").replace("__syncthreads(); if", "if"), "written by block 0"),
}


@pytest.fixture(autouse=True)
def enable_race_detection():
    with emulator.running(races=True):
        yield


@pytest.mark.parametrize("name", RACE_FREE_KERNELS)
def test_race_free_kernel_runs_without_fault(name):
    assert run_kernel_body(RACE_FREE_KERNELS[name], blocks=3)[64] == 3


@pytest.mark.parametrize("name", RACY_KERNELS)
def test_racy_kernel_fails_and_names_both_accesses(name):
    body, message = RACY_KERNELS[name]
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=message):
        run_kernel_body(body, blocks=3)
    assert "a race on global memory" in emulator.last_fault()
    assert emulator.last_fault(clear=True).kind == "race"
    assert emulator.last_fault().kind is None


def test_cluster_barrier_orders_global_accesses_unless_relaxed():
    body = "x[blockIdx.x * 64 + t] = t;" + CLUSTER_SYNC + "y[blockIdx.x * 64 + t] = x[(blockIdx.x ^ 1) * 64 + t];"
    np.testing.assert_array_equal(run_kernel_body(body, blocks=2, cluster=2), np.arange(128) % 64)
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="a race on global memory"):
        run_kernel_body(body.replace("arrive;", "arrive.relaxed;"), blocks=2, cluster=2)


def test_race_is_detected_after_the_history_overflows():
    source = """extern "C" __global__ void k(char* x) {
        if (blockIdx.x) x[1] = blockIdx.x;
        else for (int page = 0; page < 12000; page++) x[512 * page] = 1;
    }"""
    with emulator.running(order="forward"), pytest.raises(cupy.cuda.driver.CUDADriverError, match=r"block 2.*block 1"):
        cupy.RawKernel(source, "k")((3,), (1,), (cupy.empty(512 * 12000, "int8"),))


def test_race_in_numba_kernel_names_both_source_lines():
    from numba import cuda

    import softwarp.device.lowering  # noqa: F401  (it lets Numba compile under NumPy 2.5)

    @cuda.jit(lineinfo=True)
    def increment_loss(loss):
        total = loss[0] + np.float32(1)
        loss[0] = total

    line = increment_loss.py_func.__code__.co_firstlineno + 2
    with emulator.running(order="forward"), pytest.raises(Exception, match="719"):
        increment_loss[(1, 2), 1](cuda.to_device(np.zeros(1, np.float32)))
    assert emulator.last_fault() == (
        f"increment_loss, block (0, 1, 0), thread 0, at test_races.py:{line}: a race on global memory: "
        f"it reads what was written by block (0, 0, 0), thread 0, at test_races.py:{line + 1}, "
        "with no fence and atomic in between"
    )
