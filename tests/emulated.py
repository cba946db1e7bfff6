"""Provides the marks of the emulator's tests, and a CUDA C kernel that wraps a few statements."""

from pathlib import Path

import pytest
from cuda import pathfinder

from softwarp_harness import emulator

EMULATOR_MARKS = [pytest.mark.needs_gpu, pytest.mark.skipif(not emulator.is_active(), reason="needs the emulator")]
needs_mma_header = pytest.mark.skipif(
    not Path(pathfinder.find_nvidia_header_directory("cudart") or "", "crt/mma.h").exists(),
    reason="needs nvidia-cuda-crt",
)

CLUSTER_SYNC = 'asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");'
READ_NEIGHBOUR = """unsigned a = __cvta_generic_to_shared(s + t);
    asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(a) : "r"(blockIdx.x ^ 1));
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(y[blockIdx.x * 64 + t]) : "r"(a));"""
COPY_ASYNC = """asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
    :: "r"((unsigned)__cvta_generic_to_shared(s + t)), "l"(__cvta_generic_to_global(x + t)) : "memory");"""
WAIT_FOR_MBARRIER = """while (!is_complete) asm volatile(
    "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
    : "=r"(is_complete) : "r"(b) : "memory");"""
MBARRIER = """__shared__ unsigned long long m;
    unsigned b = __cvta_generic_to_shared(&m), a = __cvta_generic_to_shared(s), is_complete = 0;
    if (!t) asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                         "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 256;" :: "r"(b) : "memory");"""
BULK_LOAD = f"""{MBARRIER} __syncthreads();
    if (t == 63) asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
                              :: "r"(a), "l"(x), "r"(b) : "memory");"""


def run_kernel_body(body, blocks=1, cluster=1, options=()):
    """Run the CUDA C statements in `body` with 64 threads per block, and return the output array `y`.

    `body` can use the input `x = arange(128)`, the 64 shared floats `s` and the thread index `t`.
    """
    import cupy
    import numpy as np

    if emulator.get_gpu().max_cluster_size == 1 and ("mbarrier" in body or cluster > 1):
        pytest.skip("needs sm_90")
    if emulator.get_gpu().capability < (8, 0) and "cp.async" in body:
        pytest.skip("needs sm_80")
    attribute = f"__cluster_dims__({cluster})" * (cluster > 1)
    source = f"""extern "C" __global__ void {attribute} kernel_under_test(float* x, float* y) {{
        __shared__ __align__(16) float s[64]; int t = threadIdx.x;
        {body}
    }}"""
    x = cupy.asarray(np.arange(128, dtype="float32"))
    y = cupy.asarray(np.zeros(128, "float32"))
    with emulator.running(order="forward"):
        cupy.RawKernel(source, "kernel_under_test", options)((blocks,), (64,), (x, y))
    return y.get()
