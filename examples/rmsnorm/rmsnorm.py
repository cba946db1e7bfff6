"""Implements RMSNorm in Numba-CUDA, with one warp per row."""

import math
from typing import Any

from numba import cuda, float32
from numba.cuda.cudadrv.devicearray import DeviceNDArray

EPSILON = 1e-6
WARP_SIZE = 32
ROWS_PER_BLOCK = 4
FULL_MASK = 0xFFFFFFFF


@cuda.jit(lineinfo=True)
def rmsnorm_kernel(x: Any, weight: Any, out: Any) -> None:
    row = cuda.blockIdx.x * ROWS_PER_BLOCK + cuda.threadIdx.y
    lane = cuda.threadIdx.x
    rows, cols = x.shape
    if row >= rows:
        return

    total = float32(0)
    for col in range(lane, cols, WARP_SIZE):
        total += x[row, col] * x[row, col]
    for lane_mask in 16, 8, 4, 2, 1:
        total += cuda.shfl_xor_sync(FULL_MASK, total, lane_mask)

    scale = float32(1) / math.sqrt(total / float32(cols) + float32(EPSILON))
    for col in range(lane, cols, WARP_SIZE):
        out[row, col] = x[row, col] * scale * weight[col]


def rmsnorm(x: DeviceNDArray, weight: DeviceNDArray, out: DeviceNDArray) -> None:
    if x.size:
        rmsnorm_kernel[math.ceil(x.shape[0] / ROWS_PER_BLOCK), (WARP_SIZE, ROWS_PER_BLOCK)](x, weight, out)
