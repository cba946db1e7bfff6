"""Implements the kernels of in_numba.py in CUDA C."""

import cupy
import definitions
from definitions import ROWS_ON_Y

CONSTANTS = [f"-D{name}={value}" for name, value in vars(definitions).items() if name.isupper()]
SOURCE = """
__device__ float compute_block_sum(float value, int fault) {
  __shared__ float partials[32];
  __syncthreads();
  partials[threadIdx.x] = value;
  if (fault != NO_BARRIER) __syncthreads();
  float total = 0;
  for (int other = 0; other < 32; ++other) total += partials[other];
  return total;
}

extern "C" __global__ void norm_kernel(const float* x, const float* weight, float* y, float* scratch,
                                       int rows, int cols, int fault) {
  long long row = blockIdx.x + blockIdx.y;
  x += row * cols;
  y += row * cols;
  float total = 0;
  for (int col = threadIdx.x; col < cols + (fault == READ_OVERRUN); col += 32) total += x[col];
  float mean = compute_block_sum(total, fault) / cols;
  total = 0;
  for (int col = threadIdx.x; col < cols; col += 32)
    total += fault == ONE_PASS_VARIANCE ? __fmul_rn(x[col], x[col]) - mean * mean : (x[col] - mean) * (x[col] - mean);
  total = compute_block_sum(total, fault);
  if (fault == GLOBAL_SCRATCH) {
    if (!threadIdx.x) *scratch = total;
    __syncthreads();
    total = *scratch;
  }
  float scale = rsqrtf(total / cols + float(EPS));
  for (int col = threadIdx.x; col < cols - (fault == SKIP_LAST_COLUMN); col += 32)
    y[col] = (x[col] - mean) * scale * weight[col];
  if (fault == WRITE_OVERRUN && row == rows - 1 && !threadIdx.x) y[cols] = 0;
}

extern "C" __global__ void sum_squares_kernel(const float* x, float* loss, int cols, int fault) {
  float total = 0;
  for (int col = 0; col < cols; ++col) total += x[blockIdx.x * cols + col] * x[blockIdx.x * cols + col];
  if (fault == NON_ATOMIC_SUM) loss[0] += total;
  else atomicAdd(loss, total);
}
"""
module = cupy.RawModule(code=SOURCE, options=tuple(CONSTANTS))
undefined_function_kernel = cupy.RawKernel(
    'extern "C" __global__ void call_undefined_function(float* x) {\n *x = sqroot(*x); }', "call_undefined_function"
)


def layer_norm(x, weight, out, fault=0):
    if x.size:
        grid = (1, len(x)) if fault == ROWS_ON_Y else (len(x),)
        arrays = cupy.ascontiguousarray(x), weight, out, cupy.empty(1, x.dtype)
        module.get_function("norm_kernel")(grid, (32,), (*arrays, *map(cupy.int32, (*x.shape, fault))))


def sum_squares(x, fault=0):
    loss = cupy.zeros(1, x.dtype)
    module.get_function("sum_squares_kernel")((len(x),), (1,), (x, loss, *map(cupy.int32, (x.shape[1], fault))))
    return loss


def call_undefined_function(x):
    undefined_function_kernel((1,), (1,), (x,))
    return x
