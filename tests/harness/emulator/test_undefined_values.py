"""Tests that a value from an inactive lane or from unwritten memory is a fault only where it has an effect."""

import numpy as np
import pytest

from emulated import EMULATOR_MARKS, run_kernel_body
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

INACTIVE_LANE = "a shuffle from a lane that is inactive or outside the mask"
UNWRITTEN_SHARED = "shared memory that is read before any write"
STORED_VALUE = "the value that it stores in global memory"
# Lanes 4 to 15 get an undefined `other`.
SHUFFLE = "if (t >= 20) return; float v = x[t + 1], other = __shfl_xor_sync(~0u, v, 16); bool valid = (t ^ 16) < 20;"
NOINLINE_SHUFFLE = """struct Helper {
    static __device__ __noinline__ float exchange(float v) { return __shfl_xor_sync(~0u, v, 16); }
    static __device__ __noinline__ float twice(float v) { return 2 * v; }
};"""

# Each entry has the kernel's body, the use of the undefined value, and its origin.
UNDEFINED_USES = {
    "minimum": (SHUFFLE + "y[t] = fminf(v, other);", STORED_VALUE, INACTIVE_LANE),
    "lane outside the mask": ("if (t < 16) y[t] = __shfl_down_sync(0xffff, x[t], 8);", STORED_VALUE, INACTIVE_LANE),
    "second shuffle": (SHUFFLE + "v = __shfl_sync(~0u, other, 5); if (!t) *y = v;", STORED_VALUE, INACTIVE_LANE),
    "vote": (SHUFFLE + "v = __any_sync(~0u, other < 0); if (!t) *y = v;", STORED_VALUE, INACTIVE_LANE),
    "through shared memory": (
        SHUFFLE + "s[t] = other; __syncthreads(); if (!t) *y = s[5];",
        STORED_VALUE,
        INACTIVE_LANE,
    ),
    "through calls": (
        NOINLINE_SHUFFLE + "if (t < 20) y[t] = Helper::twice(Helper::exchange(x[t]));",
        STORED_VALUE,
        INACTIVE_LANE,
    ),
    "branch that is not taken": (SHUFFLE + "if (other < 0) v = sinf(x[t + 2]); y[t] = v;", STORED_VALUE, INACTIVE_LANE),
    "branch around a store": (SHUFFLE + "if (other < 0) y[t] = 1;", "the condition of a branch", INACTIVE_LANE),
    "address": (SHUFFLE + "y[2 * t + (other < 0)] = 1;", "the address of a store", INACTIVE_LANE),
    "global atomic": (SHUFFLE + "atomicMin((int*)y, __float_as_int(other));", STORED_VALUE, INACTIVE_LANE),
    "shared atomic": ("atomicAdd((int*)s, 1); __syncthreads(); y[t] = *(int*)s;", STORED_VALUE, UNWRITTEN_SHARED),
    "element of a vector": (
        "if (t < 2) s[t] = x[t]; __syncthreads(); if (!t) *(float4*)y = *(float4*)s;",
        STORED_VALUE,
        UNWRITTEN_SHARED,
    ),
    "local array": (
        "float a[64]; for (int i = 0; i < t; i++) a[i] = x[i]; y[t] = a[(int)x[t]];",
        STORED_VALUE,
        "local memory that is read before any write",
    ),
}
# Each entry has the kernel's body and the expected `y[0]`.
DISCARDED_VALUES = {
    "select": (SHUFFLE + "y[t] = valid ? fmaxf(v, other) : v;", 17),
    "conjunction": (SHUFFLE + "if (other > v & valid) y[t] = other;", 17),
    "integer mask": (SHUFFLE + "y[t] = (int)other * (int)x[valid] + ((int)other & -(int)x[valid]);", 34),
    "overwritten in shared memory": (SHUFFLE + "s[t] = other; __syncthreads(); if (!valid) s[t] = 0; y[t] = s[t];", 17),
    "field of a returned struct": (
        """struct Helper {
            static __device__ __noinline__ float2 exchange(float v) { return {v + 1, __shfl_xor_sync(~0u, v, 16)}; }
        };
        if (t < 20) { float2 pair = Helper::exchange(x[t]); y[t] = t < 4 ? pair.y : pair.x; }""",
        16,
    ),
    "branches in unused lanes": (
        """if (t >= 16) return; float v = x[t];
        for (int offset = 8; offset; offset /= 2) {
            float other = __shfl_down_sync(~0u, v, offset);
            if (sinf(other) < 2) v += other;
        }
        if (!t) *y = v;""",
        120,
    ),
    "unwritten shared memory in unused lanes": (
        """if (t < 2) s[t] = x[t + 1]; __syncthreads();
        float v = s[t]; v += __shfl_down_sync(~0u, v, 1); if (!t) *y = v;""",
        3,
    ),
}


@pytest.mark.parametrize("name", UNDEFINED_USES)
def test_launch_fails_when_undefined_value_is_used(name):
    body, use, origin = UNDEFINED_USES[name]
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=f"{use} is undefined: it depends on {origin}"):
        run_kernel_body(body)
    assert emulator.last_fault().kind == "uninitialised"


@pytest.mark.parametrize("name", DISCARDED_VALUES)
def test_launch_succeeds_when_undefined_value_is_discarded(name):
    body, expected = DISCARDED_VALUES[name]
    assert run_kernel_body(body)[0] == expected


def test_debug_build_discards_undefined_value():
    body, expected = DISCARDED_VALUES["field of a returned struct"]
    assert run_kernel_body(body, options=("-G",))[0] == expected


def test_fault_names_source_lines_of_shuffle_and_store():
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=r"thread 4, at \S+:4: .*mask, at .*\S+:3\b"):
        run_kernel_body(SHUFFLE + "\ny[t] = fminf(v, other);", options=("-lineinfo",))


def test_cub_block_merge_sort_raises_no_fault():
    source = """#include <cub/block/block_merge_sort.cuh>
    struct Less { __device__ bool operator()(float a, float b) const { return a < b; } };
    extern "C" __global__ void sort_keys(float* x) {
        using Sort = cub::BlockMergeSort<float, 32, 4>;
        __shared__ Sort::TempStorage temp_storage;
        float keys[4];
        for (int i = 0; i < 4; i++) keys[i] = x[4 * threadIdx.x + i];
        Sort(temp_storage).Sort(keys, Less());
        for (int i = 0; i < 4; i++) x[4 * threadIdx.x + i] = keys[i];
    }"""
    keys = cupy.asarray(np.random.default_rng(0).permutation(128).astype("float32"))
    cupy.RawKernel(source, "sort_keys", ("--std=c++17",))((1,), (32,), (keys,))
    np.testing.assert_array_equal(keys.get(), np.arange(128))
