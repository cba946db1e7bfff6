"""A tiled float16 matrix product with `nvcuda::wmma`. `fault` removes one of its barriers."""

import cupy

SOURCE = r"""
#include <mma.h>
using namespace nvcuda::wmma;

// Four warps compute a tile of 32 x 32. The rows of the shared factors have 16 bytes of padding.
extern "C" __global__ void matmul(const half* a, const half* b, half* c, int m, int n, int k, bool skips_barrier) {
    __shared__ __align__(32) half left[32][40], right[32][40];
    __shared__ __align__(32) float result[32][40];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, tile_row = warp / 2 * 16, tile_column = warp % 2 * 16;
    int first_row = blockIdx.x * 32, column = blockIdx.y * 32 + lane;
    fragment<accumulator, 16, 16, 16, float> total;
    fill_fragment(total, 0.0f);
    for (int start = 0; start < k; start += 32) {
        for (int i = warp; i < 32; i += 4) {
            left[i][lane] = first_row + i < m && start + lane < k ? a[(first_row + i) * k + start + lane] : half(0);
            right[i][lane] = start + i < k && column < n ? b[(start + i) * n + column] : half(0);
        }
        __syncthreads();
        for (int inner = 0; inner < 32; inner += 16) {
            fragment<matrix_a, 16, 16, 16, half, row_major> x;
            fragment<matrix_b, 16, 16, 16, half, row_major> y;
            load_matrix_sync(x, &left[tile_row][inner], 40);
            load_matrix_sync(y, &right[inner][tile_column], 40);
            mma_sync(total, x, y, total);
        }
        if (!skips_barrier) __syncthreads();
    }
    store_matrix_sync(&result[tile_row][tile_column], total, 40, mem_row_major);
    __syncthreads();
    for (int i = warp; i < 32; i += 4)
        if (first_row + i < m && column < n) c[(first_row + i) * n + column] = result[i][lane];
}
"""
KERNEL = cupy.RawKernel(SOURCE, "matmul")


def matmul(a: cupy.ndarray, b, fault=None):
    (m, k), n = a.shape, b.shape[1]
    c = cupy.empty((m, n), a.dtype)
    if c.size:
        arguments = cupy.ascontiguousarray(a), cupy.ascontiguousarray(b), c, m, n, k, fault == "missing_barrier"
        KERNEL((-(-m // 32), -(-n // 32)), (128,), arguments)
    return c
