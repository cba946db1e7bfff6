"""Tests warp intrinsics, memory and launches in `@cuda.jit` kernels. Those marked `gpu` also run on a GPU."""

import math
import re
from contextlib import nullcontext

import numpy as np
import pytest

from softwarp import simulator
from softwarp.simulator import DivergenceError
from softwarp_harness import emulator
from support import run_python

IS_SIMULATED = simulator.enable()
import numba  # noqa: E402
from numba import cuda, float32, int32  # noqa: E402
from numba.cuda import shfl_xor_sync  # noqa: E402

import softwarp.device.lowering  # noqa: E402, F401  (it lets Numba compile under NumPy 2.5)

pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array used)")
simulated_only = pytest.mark.skipif(not IS_SIMULATED, reason="undefined on a GPU")
FULL_MASK = 0xFFFFFFFF
LANES = np.arange(32)


def launch_kernel(kernel, grid, block, shape, dtype=np.int64, shared=0):
    out = np.zeros(shape, dtype)
    kernel[grid, block, 0, shared](out)
    return out


def make_line_pattern(function, offset):
    return rf"test_warp_simulator.py:{function.py_func.__code__.co_firstlineno + offset}\b"


@pytest.fixture(params=["forward", "reverse"])
def _schedule_order(request, monkeypatch):
    monkeypatch.setenv("SOFTWARP_SIMULATOR_ORDER", request.param)
    with emulator.running(order=request.param) if emulator.is_active() else nullcontext():
        yield


@pytest.mark.gpu
def test_shuffles_read_expected_source_lanes():
    @cuda.jit(launch_bounds=64, lineinfo=True, max_registers=64)
    def shuffle_indices(out):
        thread_index = cuda.threadIdx.x
        out[0, thread_index] = cuda.shfl_sync(FULL_MASK, thread_index, 35)
        out[1, thread_index] = cuda.shfl_up_sync(-1, thread_index, 3)
        out[2, thread_index] = numba.cuda.shfl_down_sync(FULL_MASK, thread_index, 3)
        out[3, thread_index] = shfl_xor_sync(FULL_MASK, thread_index, 5)

    expected = [
        np.full(32, 3),
        np.where(LANES < 3, LANES, LANES - 3),
        np.where(LANES > 28, LANES, LANES + 3),
        LANES ^ 5,
    ]
    np.testing.assert_array_equal(
        launch_kernel(shuffle_indices, 1, 64, (4, 64)), np.hstack([expected, np.add(expected, 32)])
    )


@pytest.mark.gpu
def test_votes_count_only_existing_lanes_in_partial_warp():
    @cuda.jit
    def store_votes(out):
        lane = cuda.laneid
        thread_out = out[cuda.threadIdx.x]
        odd = cuda.ballot_sync(FULL_MASK, lane % 2)
        thread_out[0] = odd
        thread_out[1] = cuda.popc(odd)
        thread_out[2] = cuda.popc(odd & cuda.lanemask_lt())
        thread_out[3] = cuda.all_sync(FULL_MASK, lane < 8)
        thread_out[4] = cuda.any_sync(FULL_MASK, lane > 8)
        thread_out[5] = cuda.eq_sync(FULL_MASK, lane > 8)
        thread_out[6] = cuda.clz(odd)
        thread_out[7] = cuda.ffs(odd)

    out = launch_kernel(store_votes, 1, 40, (40, 8))
    assert out[[5, 39]].tolist() == [[0xAAAAAAAA - 2**32, 16, 2, 0, 1, 0, 0, 2], [0xAA, 4, 3, 1, 0, 1, 24, 2]]


@pytest.mark.gpu
@pytest.mark.usefixtures("_schedule_order")
def test_half_warps_reduce_independently_and_discard_undefined_values():
    @cuda.jit(device=True, forceinline=True)
    def reduce_half_warp(mask, value):
        total = value
        maximum = value
        for delta in 8, 4, 2, 1:
            total += cuda.shfl_down_sync(mask, total, delta)
            maximum = max(maximum, cuda.shfl_down_sync(mask, maximum, delta))
        return total, maximum

    @cuda.jit
    def reduce_half_warps(out):
        half = cuda.laneid // 16
        total, maximum = reduce_half_warp(0xFFFF << 16 * half, float32(cuda.laneid))
        if cuda.laneid % 16 == 0:
            out[half, 0] = total
            out[half, 1] = maximum

    assert launch_kernel(reduce_half_warps, 1, 32, (2, 2), np.float32).tolist() == [[120, 15], [376, 31]]


@pytest.mark.gpu
def test_warps_follow_linear_thread_order_in_3d_blocks():
    @cuda.jit
    def shuffle_coordinates(out):
        x, y, z = cuda.grid(3)
        out[z, y, x] = cuda.shfl_xor_sync(FULL_MASK, x + 10 * y + 100 * z, 0b10101) + 1000 * cuda.laneid

    z, y, x = np.indices((8, 12, 8))
    expected = (x ^ 1) + 10 * (y ^ 1) + 100 * (z ^ 1) + 1000 * (x % 4 + y % 4 * 4 + z % 2 * 16)
    np.testing.assert_array_equal(launch_kernel(shuffle_coordinates, (2, 3, 2), (4, 4, 4), z.shape), expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("_schedule_order")
def test_shared_arrays_local_arrays_and_atomics_work_in_either_order():
    @cuda.jit
    def access_each_memory_space(out):
        ones = cuda.shared.array(64, int32)
        tens = cuda.shared.array(64, int32, alignment=16)
        dynamic = cuda.shared.array(0, float32)
        local = cuda.local.array(2, int32)
        thread_index = cuda.threadIdx.x
        ones[thread_index] = thread_index
        tens[thread_index] = 10 * thread_index
        dynamic[thread_index] = cuda.blockIdx.x
        local[thread_index % 2] = 1000
        cuda.syncwarp()
        neighbor = ones[thread_index ^ 1]
        cuda.syncthreads()
        out[cuda.blockIdx.x, thread_index] = (
            neighbor + tens[63 - thread_index] + dynamic[63 - thread_index] + local[thread_index % 2]
        )
        cuda.atomic.add(out, (2, thread_index % 2), dynamic.size)

    out = launch_kernel(access_each_memory_space, 2, 64, (3, 64), shared=260)
    thread_index = np.arange(64)
    np.testing.assert_array_equal(out[:2], (thread_index ^ 1) + 10 * (63 - thread_index) + np.c_[:2] + 1000)
    assert out[2, :3].tolist() == [64 * 65, 64 * 65, 0]


@pytest.mark.gpu
@pytest.mark.usefixtures("_schedule_order")
def test_barriers_and_votes_ignore_returned_threads():
    @cuda.jit
    def vote_after_early_exit(out):
        thread_index = cuda.threadIdx.x
        if thread_index >= 36:
            return
        out[thread_index, 0] = cuda.ballot_sync(FULL_MASK, True)
        out[thread_index, 1] = cuda.syncthreads_count(int32(thread_index % 3 == 0))
        out[thread_index, 2] = cuda.syncthreads_and(35 - thread_index)
        out[thread_index, 3] = cuda.syncthreads_or(thread_index // 35)

    assert launch_kernel(vote_after_early_exit, 2, 96, (36, 4))[[0, 35]].tolist() == [[-1, 12, 0, 1], [15, 12, 0, 1]]


@pytest.mark.gpu
def test_arithmetic_matches_compiled_kernel():
    @cuda.jit
    def evaluate_special_values(x, out, word):
        out[0] = math.exp(x[0])
        out[1] = math.log(x[1])
        out[2] = math.sqrt(-x[0])
        out[3] = max(x[2], x[0])
        out[4] = 1.0 / x[1]
        out[5] = x[0] * 0.1
        word[0] = -x.shape[-1]

    out = np.zeros(6)
    word = np.zeros(1, np.uint32)
    evaluate_special_values[1, 1](np.float32([101, 0, np.nan]), out, word)
    np.testing.assert_array_equal([*out, *word], [np.inf, -np.inf, np.nan, 101, np.inf, 101 * 0.1, 2**32 - 3])


@pytest.mark.gpu
def test_launch_configurations_stay_independent_when_stored():
    @cuda.jit("void(int64[::1])")
    def increment_elements(out):
        if cuda.grid(1) < out.size:
            out[cuda.grid(1)] += 1

    out = cuda.to_device(np.zeros(300, np.int64))
    first = increment_elements[1, 1]
    second = increment_elements[1, 2]
    for launch in first, second, increment_elements.forall(out.shape[-1]):
        launch(out)
    assert out.copy_to_host().tolist() == [3, 2] + [1] * 298


@simulated_only
@pytest.mark.usefixtures("_schedule_order")
def test_match_and_activemask_return_expected_masks():
    @cuda.jit
    def store_lane_masks(out):
        lane = cuda.laneid
        thread_out = out[cuda.laneid]
        if lane % 4 == 1:
            active = cuda.activemask()
            thread_out[0] = active
            thread_out[1], thread_out[2] = cuda.match_all_sync(active, lane % 4)
        thread_out[3] = cuda.activemask()
        thread_out[4] = cuda.match_any_sync(FULL_MASK, lane // 4)
        thread_out[5], thread_out[6] = cuda.match_all_sync(FULL_MASK, -0.0 if lane else 0.0)

    assert launch_kernel(store_lane_masks, 1, 32, (32, 7))[5].tolist() == [
        0x22222222,
        0x22222222,
        1,
        FULL_MASK,
        0xF0,
        0,
        0,
    ]


@simulated_only
@pytest.mark.usefixtures("_schedule_order")
def test_spinning_on_atomic_yields_to_other_threads():
    @cuda.jit
    def spin_on_atomic(out):
        while cuda.atomic.cas(out, 0, 3 - cuda.threadIdx.x, 4 - cuda.threadIdx.x) != 3 - cuda.threadIdx.x:
            pass

    assert launch_kernel(spin_on_atomic, 1, 4, 1)[0] == 4


@cuda.jit
def skip_barrier(out):
    if cuda.threadIdx.x < 48:
        cuda.syncthreads()
    out[0] = 1


@cuda.jit(device=True)
def wait_at_barrier():
    cuda.syncthreads()


@cuda.jit
def reach_different_barriers(out):
    if cuda.threadIdx.x < 32:
        wait_at_barrier()
    else:
        wait_at_barrier()


@cuda.jit
def skip_shuffle(out):
    if cuda.threadIdx.x != 3:
        out[0] = cuda.shfl_sync(FULL_MASK, 1, 0)


@cuda.jit
def reach_different_shuffles(out):
    if cuda.laneid < 16:
        out[0] = cuda.shfl_up_sync(FULL_MASK, 1, 1)
    else:
        out[0] = cuda.shfl_down_sync(FULL_MASK, 1, 1)


@cuda.jit
def vote_outside_mask(out):
    out[0] = cuda.any_sync(0xFFFF, True)


@cuda.jit
def read_returned_lane(out):
    if cuda.laneid >= 20:
        return
    out[0] = float32(1) + cuda.shfl_xor_sync(FULL_MASK, float32(1), 16)


@simulated_only
@pytest.mark.parametrize(
    ("kernel", "message", "lines"),
    [
        (skip_barrier, "48 threads wait in syncthreads at .*{}", [3]),
        (reach_different_barriers, "32 threads wait in syncthreads .* called from .*{} and 32 .*{}", [3, 5]),
        (skip_shuffle, "31 threads wait in shfl_sync at .*{}", [3]),
        (reach_different_shuffles, "shfl_up_sync at .*{} and .* shfl_down_sync at .*{}", [3, 5]),
        (vote_outside_mask, "lane 16 is not in its own mask, 0x0000ffff, at .*{}", [2]),
        (read_returned_lane, "{} read lane 20, which did not participate", [4]),
    ],
)
def test_divergence_error_reports_source_lines(kernel, message, lines):
    with pytest.raises(DivergenceError, match=message.format(*(make_line_pattern(kernel, line) for line in lines))):
        launch_kernel(kernel, 1, 64, 1, np.float32)


@simulated_only
def test_uninitialized_memory_reads_as_nan():
    @cuda.jit
    def read_uninitialized_memory(out):
        shared = cuda.shared.array(1, float32)
        out[cuda.blockIdx.x] = shared[0]
        out[2] = cuda.local.array(1, float32)[0]
        shared[0] = 1

    out = cuda.device_array_like(np.zeros(4))
    read_uninitialized_memory[2, 1](out)
    assert np.isnan(out.copy_to_host()).all()


@simulated_only
@pytest.mark.parametrize(
    ("grid", "block", "message"),
    [(0, 32, "grid of (0, 1, 1)"), ((1, 65536), 1, "grid of"), (1, 1025, "block of"), (1, (16, 9), "128 threads")],
)
def test_launch_rejects_dimensions_above_gpu_limits(grid, block, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        cuda.jit(lambda: None, launch_bounds=(128, 2))[grid, block]()


@simulated_only
def test_out_of_bounds_error_names_thread_and_block():
    @cuda.jit
    def store_without_bounds_check(out):
        out[cuda.grid(1)] = 1

    with pytest.raises(IndexError, match=re.escape("in thread (8, 0, 0) of block (1, 0, 0)")):
        launch_kernel(store_without_bounds_check, 2, 32, 40)


@simulated_only
def test_enable_raises_after_numba_cuda_is_imported():
    code = """
import sys, softwarp.simulator
print({"numba", "greenlet"} & set(sys.modules))
softwarp.system.driver.is_gpu_present = lambda: False
import numba.cuda
softwarp.simulator.enable()
"""
    process = run_python(code, NUMBA_ENABLE_CUDASIM=None)
    assert process.stdout == "set()\n"
    assert "call softwarp.simulator.enable() before that" in process.stderr
