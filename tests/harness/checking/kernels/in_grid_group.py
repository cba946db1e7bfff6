"""Sums squares in Numba with one launch, whose blocks combine their sums between grid barriers."""

import numpy as np
from definitions import NO_BARRIER
from numba import cuda

import softwarp.device.lowering  # noqa: F401  (it lets Numba compile under NumPy 2.5)

BLOCK_COUNT = 4
THREAD_COUNT = 32


@cuda.jit
def sum_squares_kernel(x, partials, loss, fault):
    grid = cuda.cg.this_grid()
    total = 0.0
    for index in range(cuda.grid(1), x.size, partials.size):
        total += np.float64(x[index // x.shape[1], index % x.shape[1]]) ** 2
    partials[cuda.grid(1)] = total
    stride = partials.size // 2
    while stride:
        if fault != NO_BARRIER:
            grid.sync()
        if cuda.grid(1) < stride:
            partials[cuda.grid(1)] += partials[cuda.grid(1) + stride]
        stride //= 2
    if cuda.grid(1) == 0:
        loss[0] = partials[0]


def sum_squares(x, fault=0):
    loss = cuda.device_array(1, x.dtype)
    sum_squares_kernel[BLOCK_COUNT, THREAD_COUNT](x, cuda.device_array(BLOCK_COUNT * THREAD_COUNT), loss, fault)
    return loss
