"""Tests that correct kernels compute correct results in the emulator."""

import numpy as np
import pytest
from cuda.bindings import driver as cuda

from emulated import (
    BULK_LOAD,
    CLUSTER_SYNC,
    COPY_ASYNC,
    EMULATOR_MARKS,
    MBARRIER,
    READ_NEIGHBOUR,
    WAIT_FOR_MBARRIER,
    run_kernel_body,
)
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS
cupy = pytest.importorskip("cupy")

THREAD_INDICES = np.arange(64)
LOAD_MATRIX = """s[t] = x[t]; __syncthreads();
    unsigned w, a = __cvta_generic_to_shared(s + t % 8 * 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(w) : "r"(a));
    y[t] = __uint_as_float(w);"""
STORE_ASYNC = f"""{MBARRIER} {CLUSTER_SYNC} unsigned remote; a += 4 * t;
    asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(a) : "r"(blockIdx.x ^ 1));
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(b), "r"(blockIdx.x ^ 1));
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                 :: "r"(a), "f"(x[blockIdx.x * 64 + t]), "r"(remote) : "memory");
    {WAIT_FOR_MBARRIER} y[blockIdx.x * 64 + t] = s[t];"""
KERNELS = {
    "shuffle": ("s[t] = x[t]; __syncthreads(); y[t] = __shfl_xor_sync(~0u, s[63 - t], 1);", 63 - (THREAD_INDICES ^ 1)),
    "one value from many lanes": (
        "s[t / 32] = x[t / 32 + 5]; __syncthreads(); y[t] = s[1 - t / 32];",
        6 - THREAD_INDICES // 32,
    ),
    "copy": (COPY_ASYNC + 'asm volatile("cp.async.wait_all;" ::: "memory"); y[t] = s[t];', THREAD_INDICES),
    "bulk copy": (BULK_LOAD + WAIT_FOR_MBARRIER + "y[t] = s[t];", THREAD_INDICES),
    "active mask": ("if (t % 32 < 5) y[t] = __activemask();", 31 * (THREAD_INDICES % 32 < 5)),
    "match": ("y[t] = __popc(__match_any_sync(~0u, t % 32 < 3));", np.where(THREAD_INDICES % 32 < 3, 3, 29)),
    "matrix": (LOAD_MATRIX, THREAD_INDICES % 32),
}


@pytest.mark.parametrize("name", KERNELS)
def test_emulator_matches_expected_values_for_block_level_instructions(name):
    body, expected = KERNELS[name]
    np.testing.assert_array_equal(run_kernel_body(body)[:64], expected)


@pytest.mark.parametrize(
    "body",
    ["s[t] = x[blockIdx.x * 64 + t];" + CLUSTER_SYNC + READ_NEIGHBOUR + CLUSTER_SYNC, STORE_ASYNC],
    ids=["barrier", "st.async"],
)
def test_cluster_exchange_returns_the_other_blocks_values(body):
    np.testing.assert_array_equal(run_kernel_body(body, blocks=2, cluster=2), np.arange(128) ^ 64)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_device_math_functions_match_numpy(dtype):
    names = "exp", "log", "log1p", "expm1", "tanh", "sqrt", "sin", "rint"
    results = ", ".join(f"T {name}_result" for name in names)
    kernel = cupy.ElementwiseKernel("T x", results, "".join(f"{name}_result = {name}(x);" for name in names))
    x = np.random.default_rng(0).uniform(0.01, 10, 4096).astype(dtype)
    for name, result in zip(names, kernel(cupy.asarray(x)), strict=True):
        np.testing.assert_allclose(result.get(), getattr(np, name)(x.astype("f8")), rtol=4 * np.finfo(dtype).eps)


def test_running_order_selects_the_last_writer_of_a_race():
    kernel = cupy.RawKernel('extern "C" __global__ void k(int* y) { *y = blockIdx.x * 64 + threadIdx.x; }', "k")
    y = cupy.asarray(np.int32([-1]))
    for options, expected in ({"execute": False}, -1), ({"order": "forward"}, 127), ({"order": "reverse"}, 0):
        with emulator.running(**options, races=False):
            kernel((2,), (64,), (y,))
        assert y.get()[0] == expected


def test_graph_capture_defers_work_until_graph_launch():
    x = cupy.asarray(np.ones(4, "float32"))
    x *= 2
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        x *= 2
        assert cuda.cuCtxSynchronize()[0] == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        graph = stream.end_capture()
    assert x.get()[0] == 2
    graph.launch(stream)
    assert x.get()[0] == 4
