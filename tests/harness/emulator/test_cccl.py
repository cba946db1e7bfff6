"""Tests CUB's block and warp primitives, and the asynchronous copies of libcu++, which must run with no fault."""

import numpy as np
import pytest

from emulated import EMULATOR_MARKS

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

X = np.random.default_rng(0).integers(0, 256, 256, dtype=np.int32)
HEADERS = """cub/block/block_histogram.cuh cub/block/block_radix_sort.cuh cub/block/block_reduce.cuh
    cub/block/block_scan.cuh cub/warp/warp_merge_sort.cuh cub/warp/warp_scan.cuh cooperative_groups.h cuda/pipeline"""
PIPELINE = """auto block = cooperative_groups::this_thread_block();
    __shared__ alignas(16) int tile[256];
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 1> state;
    auto pipeline = cuda::make_pipeline(block, &state);
    pipeline.producer_acquire();
    cuda::memcpy_async(block, tile, x, cuda::aligned_size_t<16>(sizeof tile), pipeline);
    pipeline.producer_commit();
    pipeline.consumer_wait();
    for (int i = 0; i < 4; i++) items[i] = tile[255 - 4 * t - i];
    pipeline.consumer_release();"""
# Each body transforms the four `items` of each of 64 threads. `CUB(...)` constructs a primitive with its storage.
KERNELS = {
    "block_reduce": ("CUB(1, BlockReduce<int, 64>); items[0] = primitive.Sum(items);", [X.sum()]),
    "block_scan": ("CUB(1, BlockScan<int, 64>); primitive.InclusiveSum(items, items);", X.cumsum()),
    "block_radix_sort": ("CUB(1, BlockRadixSort<int, 64, 4>); primitive.Sort(items);", np.sort(X)),
    "block_histogram": (
        """CUB(1, BlockHistogram<int, 64, 4, 256>); __shared__ int bins[256]; primitive.Histogram(items, bins);
        __syncthreads(); for (int i = 0; i < 4; i++) items[i] = bins[4 * t + i];""",
        np.bincount(X, minlength=256),
    ),
    "warp_scan": (
        "CUB(2, WarpScan<int>); for (int i = 0; i < 4; i++) primitive.InclusiveSum(items[i], items[i]);",
        X.reshape(2, 32, 4).cumsum(1).ravel(),
    ),
    "warp_merge_sort": (
        "CUB(2, WarpMergeSort<int, 4>); primitive.Sort(items, [](int a, int b) { return a < b; });",
        np.sort(X.reshape(2, 128)).ravel(),
    ),
    "pipelined_copy": (PIPELINE, X[::-1]),
}


@pytest.fixture(scope="module")
def module():
    source = "".join(f"#include <{header}>\n" for header in HEADERS.split())
    source += """#define CUB(count, ...) __shared__ cub::__VA_ARGS__::TempStorage storage[count]; \\
        cub::__VA_ARGS__ primitive(storage[t / (64 / count)])\n"""
    for name, (body, _) in KERNELS.items():
        source += f"""extern "C" __global__ void {name}(const int* x, int* y) {{
            int t = threadIdx.x, items[4];
            for (int i = 0; i < 4; i++) items[i] = x[4 * t + i];
            {body}
            for (int i = 0; i < 4; i++) y[4 * t + i] = items[i];
        }}"""
    return cupy.RawModule(code=source, options=("-std=c++17",))


@pytest.mark.parametrize("name", KERNELS)
def test_cccl_primitive_matches_numpy(module, name):
    expected = KERNELS[name][1]
    y = cupy.empty(256, np.int32)
    module.get_function(name)((1,), (64,), (cupy.asarray(X), y))
    np.testing.assert_array_equal(y.get()[: len(expected)], expected)
