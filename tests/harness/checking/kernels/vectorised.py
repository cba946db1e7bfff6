"""Implements a softmax that holds a row in registers, and loads it as pairs of 16-byte vectors."""

import cupy

NONE, SKIP_LAST_ITERATION, SKIP_ODD_VECTOR, NO_MAX_SUBTRACTION = range(4)
SOURCE = """
struct __align__(16) Vector { float items[8]; };

extern "C" __global__ void softmax_kernel(const Vector* x, Vector* y, int vector_count, int x_stride, int fault) {
  x += (size_t)blockIdx.x * x_stride;
  y += (size_t)blockIdx.x * vector_count;
  int loaded_count = vector_count;
  if (fault == 1) loaded_count = min(vector_count, 511);
  if (fault == 2 && vector_count > 32) loaded_count &= ~1;
  Vector fragment[16];
  float maximum = __int_as_float(0xff800000), total = 0;
  for (int index = 0; index * 32 + threadIdx.x < loaded_count; ++index) {
    fragment[index] = x[index * 32 + threadIdx.x];
    for (float item : fragment[index].items) maximum = fmaxf(maximum, item);
  }
  for (int mask = 16; mask; mask /= 2) maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, mask));
  if (fault == 3) maximum = 0;
  for (int index = 0; index * 32 + threadIdx.x < loaded_count; ++index)
    for (float& item : fragment[index].items) total += item = expf(item - maximum);
  for (int mask = 16; mask; mask /= 2) total += __shfl_xor_sync(~0u, total, mask);
  for (int index = 0; index * 32 + threadIdx.x < loaded_count; ++index) {
    for (float& item : fragment[index].items) item /= total;
    y[index * 32 + threadIdx.x] = fragment[index];
  }
}
"""
kernel = cupy.RawKernel(SOURCE, "softmax_kernel")


def softmax(x: cupy.ndarray, out, fault=NONE):
    """Require a width of at most 4096, and a width, offset and row stride that are multiples of 8."""
    if x.size:
        x = x if x.strides[1] == x.itemsize else cupy.ascontiguousarray(x)
        scalars = x.shape[1] // 8, x.strides[0] // 32, fault
        kernel((len(x),), (32,), (x, out, *map(cupy.int32, scalars)))
