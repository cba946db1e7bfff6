"""Defines kernels that are correct unless `fault` injects a bug. It is an argument, so each compiles once."""

import math

from definitions import (
    EPS,
    GLOBAL_SCRATCH,
    NO_BARRIER,
    NON_ATOMIC_SUM,
    ONE_PASS_VARIANCE,
    READ_OVERRUN,
    ROWS_ON_Y,
    SKIP_LAST_COLUMN,
    WRITE_OVERRUN,
)
from numba import cuda, float32

BLOCK = 32


@cuda.jit(device=True)
def compute_block_sum(value, fault):
    partials = cuda.shared.array(BLOCK, float32)
    cuda.syncthreads()
    partials[cuda.threadIdx.x] = value
    if fault != NO_BARRIER:
        cuda.syncthreads()
    total = float32(0)
    for other in range(BLOCK):
        total += partials[other]
    return total


@cuda.jit
def norm_kernel(x, weight, y, scratch, is_centered, fault):
    row = cuda.blockIdx.x + cuda.blockIdx.y
    cols = x.shape[1]
    total = float32(0)
    for col in range(cuda.threadIdx.x, cols + (fault == READ_OVERRUN), BLOCK):
        total += x[row, col]
    mean = compute_block_sum(total, fault) / float32(cols) if is_centered else float32(0)
    total = float32(0)
    for col in range(cuda.threadIdx.x, cols, BLOCK):
        value = x[row, col]
        total += value * value - mean * mean if fault == ONE_PASS_VARIANCE else (value - mean) * (value - mean)
    total = compute_block_sum(total, fault)
    if fault == GLOBAL_SCRATCH:
        if cuda.threadIdx.x == 0:
            scratch[0] = total
        cuda.syncthreads()
        total = scratch[0]
    scale = float32(1) / math.sqrt(total / float32(cols) + float32(EPS))
    for col in range(cuda.threadIdx.x, cols - (fault == SKIP_LAST_COLUMN), BLOCK):
        y[row, col] = (x[row, col] - mean) * scale * weight[col]
    if fault == WRITE_OVERRUN and row == x.shape[0] - 1 and cuda.threadIdx.x == 0:
        y[row, cols] = 0


@cuda.jit
def sum_squares_kernel(x, loss, fault):
    total = float32(0)
    for col in range(x.shape[1]):
        total += x[cuda.blockIdx.x, col] * x[cuda.blockIdx.x, col]
    if fault == NON_ATOMIC_SUM:
        loss[0] += total
    else:
        cuda.atomic.add(loss, 0, total)


@cuda.jit
def gelu_kernel(x, y):
    value = float32(x[cuda.blockIdx.x, cuda.threadIdx.x])
    inner = float32(0.7978845608) * (value + float32(0.044715) * value * value * value)
    y[cuda.blockIdx.x, cuda.threadIdx.x] = value / (float32(1) + math.exp(float32(-2) * inner))


@cuda.jit
def undefined_function_kernel(x):
    x[0, 0] = math.sqroot(x[0, 0])


def layer_norm(x, weight, out, fault=0, is_centered=True):
    if x.size:
        grid = (1, x.shape[0]) if fault == ROWS_ON_Y else x.shape[0]
        norm_kernel[grid, BLOCK](x, weight, out, cuda.device_array(1, x.dtype), is_centered, fault)


def rms_norm(x, weight):
    y = cuda.device_array(x.shape, x.dtype)
    layer_norm(x, weight, y, is_centered=False)
    return y


def sum_squares(x, fault=0):
    loss = cuda.device_array(1, x.dtype)
    loss[0] = 0
    sum_squares_kernel[x.shape[0], 1](x, loss, fault)
    return loss.copy_to_host()[0]


def gelu(x, out):
    gelu_kernel[x.shape](x, out)


def call_undefined_function(x):
    undefined_function_kernel[1, 1](x)
    return x
