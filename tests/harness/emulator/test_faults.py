"""Tests that the emulator reports each category of fault, using small kernels with deliberate bugs."""

import numpy as np
import pytest

from emulated import (
    BULK_LOAD,
    CLUSTER_SYNC,
    COPY_ASYNC,
    EMULATOR_MARKS,
    READ_NEIGHBOUR,
    WAIT_FOR_MBARRIER,
    run_kernel_body,
)
from softwarp_harness import emulator
from softwarp_harness.emulator.environment import REHEARSAL_VARIABLE

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

EXCHANGE = "s[t] = x[t];" + CLUSTER_SYNC + READ_NEIGHBOUR
FAULTS = {
    "misaligned": ("*(float4*)y = *(float4*)(x + 1);", "misaligned 16-byte"),
    "overrun by one": ("y[t] = x[t + 65];", "thread 63: a 4-byte read at .* is outside every allocation"),
    "read after write": ("s[t] = x[t]; y[t] = s[t ? t - 1 : 0];", "race on shared.*written by block 0, thread 0"),
    "write after read": ("s[t] = x[t]; __syncthreads(); y[t] = s[t | 1]; s[t] = y[t] + 1;", "race on shared.*read by"),
    "two values": ("s[t / 2] = x[t]; __syncthreads(); y[t] = s[t / 2];", "race on shared"),
    "one value, then another": (
        "volatile float* v = s; v[0] = x[1]; if (t == 63) v[0] = x[2]; __syncthreads(); y[t] = v[0];",
        "race on shared",
    ),
    "never written": ("if (t) s[t] = x[t]; __syncthreads(); y[t] = s[63 - t];", "before any write"),
    "shared overrun": ("s[t + (int)x[1]] = 1; __syncthreads(); y[t] = s[t];", "outside its shared array"),
    "dynamic shared overrun": (
        "extern __shared__ float d[]; d[t] = 1; __syncthreads(); y[t] = d[0];",
        "past the block",
    ),
    "overrun into another shared array": (
        "__shared__ float a[64]; s[t] = 0; a[t] = 0; __syncthreads(); y[t] = s[t + (int)x[1]] + a[63 - t];",
        "thread 63: an access at offset 256 is outside its shared array of 256 bytes",
    ),
    "deadlock": ("if (t & 1) y[t] = __shfl_xor_sync(~0u, x[t], 1); __syncthreads();", "block 0, thread 0: deadlock"),
    "two barriers": (
        "if (t & 1) { y[t] = 1; __syncthreads(); } else { __syncthreads(); x[t] = 2; }",
        "different barrier",
    ),
    "no wait for a copy": (COPY_ASYNC + "y[t] = s[t];", "before any write"),
    "no wait for a bulk copy": (BULK_LOAD + "y[t] = s[t];", "before any write"),
    "race after a bulk copy": (BULK_LOAD + WAIT_FOR_MBARRIER + "y[t] = s[63 - t]; s[t] = y[t] + 1;", "race on shared"),
    "assertion": ("assert(x[t] < 7);", r"thread 7: the assertion x\[t\] < 7 fails"),
    "trap": ("__trap();", "it executes trap"),
    "uninitialised mbarrier": (
        "unsigned b = __cvta_generic_to_shared(s), is_complete = 0;" + WAIT_FOR_MBARRIER,
        "the mbarrier at shared byte 0 is used before mbarrier.init",
    ),
    "missing instruction": ('asm volatile("pmevent 1;");', "pmevent is not implemented"),
    "missing function": ("*(void**)y = malloc(4);", "malloc is not implemented"),
}
CLUSTER_FAULTS = {
    "no closing barrier": (EXCHANGE, "has exited"),
    "relaxed arrival": ((EXCHANGE + CLUSTER_SYNC).replace("arrive;", "arrive.relaxed;"), "race on shared"),
    "wrong space": (EXCHANGE.replace("ld.shared::cluster", "ld.shared") + CLUSTER_SYNC, "needs .shared::cluster"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_launch_fails_on_a_bug_within_a_block(name):
    body, message = FAULTS[name]
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=f"kernel_under_test, .*{message}"):
        run_kernel_body(body)


@pytest.mark.parametrize("name", CLUSTER_FAULTS)
def test_launch_fails_on_a_bug_within_a_cluster(name):
    body, message = CLUSTER_FAULTS[name]
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=message):
        run_kernel_body(body, blocks=2, cluster=2)


def test_shared_race_message_names_both_source_lines():
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=r"thread 1, at \S+:4: .* thread 0, at \S+:3, with"):
        run_kernel_body("s[t] = x[t];\ny[t] = s[t ? t - 1 : 0];", options=("-lineinfo",))


def test_fault_in_numba_kernel_prints_its_name_and_source_line(capfd):
    from numba import cuda

    import softwarp.device.lowering  # noqa: F401  (it lets Numba compile under NumPy 2.5)

    @cuda.jit(lineinfo=True)
    def write_out_of_bounds(x):
        x[cuda.blockIdx.y, cuda.threadIdx.x] = 1

    with emulator.running(order="forward"), pytest.raises(Exception, match="719"):
        write_out_of_bounds[(200, 3), 4](cuda.device_array((2, 4), np.float32))
    line = write_out_of_bounds.py_func.__code__.co_firstlineno + 2
    assert (
        f"emulator: write_out_of_bounds, block (0, 2, 0), thread 0, at test_faults.py:{line}: "
        in capfd.readouterr().err
    )
    assert emulator.last_fault().endswith("is outside every allocation")


@pytest.mark.parametrize("library", ["cupy", "numba"])
@pytest.mark.parametrize("size", [5, 512])
def test_exact_bounds_detects_a_one_byte_overrun(library, size):
    from numba import cuda

    kernel = cupy.RawKernel('extern "C" __global__ void k(char* x, int i) { x[i] = 1; }', "k")
    allocator = cupy.cuda.get_allocator()
    with emulator.exact_bounds():
        arrays = [(cupy.empty if library == "cupy" else cuda.device_array)(size, "int8") for _ in range(3)]
    assert cupy.cuda.get_allocator() == allocator
    x = cupy.asarray(arrays[1])
    kernel((1,), (1,), (x, np.int32(size - 1)))
    for index in -1, size:
        with pytest.raises(cupy.cuda.driver.CUDADriverError):
            kernel((1,), (1,), (x, np.int32(index)))
        assert emulator.last_fault().kind == "bounds"


@pytest.mark.parametrize(
    ("grid", "block", "shared_bytes", "message"),
    [
        ((1, 65536), (1,), 0, r"the grid is \(1, 65536, 1\), and its y must be from 1 to 65535"),
        ((1,), (1, 1, 65), 0, "the block is .* its z must be from 1 to 64"),
        ((1,), (33, 32), 0, "the block has 1056 threads, and the kernel takes at most 1024"),
        ((1,), (1,), 48 * 1024 + 1, "the dynamic shared memory of 49153 bytes exceeds .* of 49152"),
    ],
)
def test_launch_is_rejected_when_it_exceeds_a_device_limit(grid, block, shared_bytes, message):
    kernel = cupy.RawKernel('extern "C" __global__ void k() {}', "k")
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=f"error 1: .*{message}"):
        kernel(grid, block, (), shared_mem=shared_bytes)
    assert emulator.last_fault().kind == "limit"


@pytest.mark.parametrize(
    ("name", "expected_kind"),
    [
        ("misaligned", "alignment"),
        ("shared overrun", "bounds"),
        ("overrun into another shared array", "bounds"),
        ("two values", "race"),
        ("never written", "uninitialised"),
        ("deadlock", "barrier"),
        ("two barriers", "barrier"),
        ("assertion", "assertion"),
        ("trap", "assertion"),
        ("uninitialised mbarrier", "uninitialised"),
        ("missing instruction", "unsupported"),
    ],
)
def test_fault_kind_matches_the_category_of_the_bug(name, expected_kind):
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        run_kernel_body(FAULTS[name][0])
    assert emulator.last_fault().kind == expected_kind


def test_launch_fails_when_it_accesses_another_devices_memory():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs --devices 2")
    with cupy.cuda.Device(1):
        x = cupy.empty(4, "float32")
    kernel = cupy.RawKernel('extern "C" __global__ void k(float* x) { *x = 1; }', "k")
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="device 0 accesses memory of device 1"):
        kernel((1,), (1,), (np.uint64(x.data.ptr),))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ x, "cuBLAS"),
        (lambda x: cupy.random.rand(3), "cupy.random"),
        (lambda x: cupy.random.default_rng(0).random(3), "cupy.random"),
        (lambda x: cupy.sort(x), "sorting"),
        (lambda x: cupy.linalg.inv(x), "cuSOLVER"),
    ],
)
def test_precompiled_cupy_function_raises_not_implemented_error(call, message):
    with pytest.raises(NotImplementedError, match=message):
        call(cupy.asarray(np.ones((4, 4), "float32")))


def test_get_elapsed_time_fails_until_the_end_event_is_synchronised(monkeypatch):
    start = cupy.cuda.Event()
    end = cupy.cuda.Event()
    start.record()
    end.record()
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="must be synchronised"):
        cupy.cuda.get_elapsed_time(start, end)
    end.synchronize()
    monkeypatch.setenv(REHEARSAL_VARIABLE, "1")
    assert cupy.cuda.get_elapsed_time(start, end) > 0
    monkeypatch.setenv(REHEARSAL_VARIABLE, "0")
    assert np.isnan(cupy.cuda.get_elapsed_time(start, end))
