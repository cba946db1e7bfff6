"""Sorts each tile of 128 columns with CUB's block primitives, which share their temporary storage."""

import cupy
import numpy as np
from definitions import NO_BARRIER

THREAD_COUNT = 32
SORT_SOURCE = f"""
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_store.cuh>

constexpr int ITEMS = 4, TILE = {THREAD_COUNT} * ITEMS;
using Load = cub::BlockLoad<float, {THREAD_COUNT}, ITEMS, cub::BLOCK_LOAD_TRANSPOSE>;
using Sort = cub::BlockRadixSort<float, {THREAD_COUNT}, ITEMS>;
using Store = cub::BlockStore<float, {THREAD_COUNT}, ITEMS, cub::BLOCK_STORE_TRANSPOSE>;

extern "C" __global__ void sort_tiles(const float* x, float* y, int cols, int fault) {{
  __shared__ union {{
    Load::TempStorage load;
    Sort::TempStorage sort;
    Store::TempStorage store;
  }} storage;
  for (int col = 0; col < cols; col += TILE) {{
    long long offset = (long long)blockIdx.x * cols + col;
    float keys[ITEMS];
    Load(storage.load).Load(x + offset, keys, cols - col, __int_as_float(0x7fffffff));
    if (fault != {NO_BARRIER}) __syncthreads();
    Sort(storage.sort).Sort(keys);
    __syncthreads();
    Store(storage.store).Store(y + offset, keys, cols - col);
    __syncthreads();
  }}
}}"""
sort_kernel = cupy.RawKernel(SORT_SOURCE, "sort_tiles", ("-std=c++17",))


def sort_tiles(x, out, fault=0):
    if x.size:
        arguments = cupy.ascontiguousarray(x), out, np.int32(x.shape[1]), np.int32(fault)
        sort_kernel((len(x),), (THREAD_COUNT,), arguments)
