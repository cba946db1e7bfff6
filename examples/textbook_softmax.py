"""Implements a textbook softmax, with one warp per row, an online maximum and sum, and a shuffle reduction.

It is correct for typical inputs. To find the inputs for which it fails, run:

    softwarp check examples/textbook_softmax.py:softmax
"""

import math
from typing import Any

from numba import cuda, float32

WARP_SIZE = 32
ROWS_PER_BLOCK = 4
ALL_LANES = 0xFFFFFFFF


@cuda.jit(device=True)
def merge_states(row_max: float, sum_exp: float, other_max: float, other_sum: float) -> tuple[float, float]:
    """Combine two partial states, each of which is a maximum and the sum of exp(x - maximum)."""
    new_max = max(row_max, other_max)
    return new_max, sum_exp * math.exp(row_max - new_max) + other_sum * math.exp(other_max - new_max)


@cuda.jit(launch_bounds=WARP_SIZE * ROWS_PER_BLOCK)
def softmax_kernel(x: Any, y: Any) -> None:
    row = cuda.blockIdx.x * ROWS_PER_BLOCK + cuda.threadIdx.y
    lane = cuda.threadIdx.x
    if row >= x.shape[0]:
        return

    row_max = float32(-math.inf)
    sum_exp = float32(0)
    for col in range(lane, x.shape[1], WARP_SIZE):
        row_max, sum_exp = merge_states(row_max, sum_exp, x[row, col], float32(1))
    for lane_mask in 16, 8, 4, 2, 1:
        other_max = cuda.shfl_xor_sync(ALL_LANES, row_max, lane_mask)
        other_sum = cuda.shfl_xor_sync(ALL_LANES, sum_exp, lane_mask)
        if other_sum > 0:  # A lane past the end of a short row has an empty sum.
            row_max, sum_exp = merge_states(row_max, sum_exp, other_max, other_sum)

    for col in range(lane, x.shape[1], WARP_SIZE):
        y[row, col] = math.exp(x[row, col] - row_max) / sum_exp


def softmax(x: Any) -> Any:
    """Return the softmax of each row of the two-dimensional Numba device array `x`."""
    y = cuda.device_array(x.shape, x.dtype)
    softmax_kernel[math.ceil(x.shape[0] / ROWS_PER_BLOCK), (WARP_SIZE, ROWS_PER_BLOCK)](x, y)
    return y
