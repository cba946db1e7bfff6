"""Tests that each injected inefficiency gets its own advice, and that an efficient kernel gets none."""

import pytest

from softwarp_harness import bench, emulator
from softwarp_harness.report.advice import format_advice
from synthetic_runs import (
    EMULATED_HARDWARE,
    USER_FUNCTION,
    invoke_cli,
    make_counted_outcome,
    make_measurement,
    make_run,
    save_runs,
)

# Each kernel computes ReLU on 1024 floats per block. `i` is the thread's global index.
KERNEL_SOURCE = r"""
import cupy

def make_launcher(body, launches=1):
    kernel = cupy.RawKernel('''__device__ float bins[256];
    extern "C" __global__ void relu(const float* x, float* y, int zero) {
        int t = threadIdx.x, start = blockIdx.x * 1024, i = start + t, transposed = t % 32 * 32 + t / 32;
        __shared__ float s[1024];''' + body + "}", "relu")

    def launch_kernel(x: cupy.ndarray):
        for _ in range(launches):
            x, source = cupy.empty_like(x), x
            kernel((x.size // 1024,), (1024,), (source, x, cupy.int32(0)))
        return x

    return launch_kernel

efficient = make_launcher("y[i] = fmaxf(x[i], 0);")
staged = make_launcher("s[t] = x[i]; __syncthreads(); y[start + 1023 - t] = fmaxf(s[1023 - t], 0);")
double = make_launcher("y[i] = fmaxf(x[i] * (1.0 + zero), 0);")
spills = make_launcher("volatile float a[8]; a[(t + zero) % 8] = x[i]; y[i] = fmaxf(a[t % 8], 0);")
strided = make_launcher("y[start + transposed] = fmaxf(x[start + transposed], 0);")
conflicts = make_launcher("s[transposed] = x[i]; __syncthreads(); y[i] = fmaxf(s[transposed + zero], 0);")
twice = make_launcher("y[i] = fmaxf(x[i], 0);", launches=2)
rereads = make_launcher("y[i] = x[i + zero] > 0 ? x[i] : 0 * x[i];")
sine = make_launcher("y[i] = fmaxf(x[i], 0) + zero * sinf(x[i]);")
stride_2 = make_launcher(
    "s[t] = x[start + t % 512 * 2 + t / 512]; __syncthreads(); y[i] = fmaxf(s[t / 2 + t % 2 * 512], 0);"
)
misaligned = make_launcher("int j = start + (t + 1) % 1024; y[j] = fmaxf(x[j], 0);")
atomic_sum = make_launcher("y[i] = fmaxf(x[i], 0); atomicAdd(bins, 1.0f);")
histogram = make_launcher("float v = x[i]; y[i] = fmaxf(v, 0); atomicAdd(bins + __float_as_uint(v) % 256, 1.0f);")
shared_histogram = make_launcher(
    "float v = x[i]; s[t] = 0; __syncthreads(); atomicAdd((int*)s + __float_as_uint(v) % 1024, 1); y[i] = fmaxf(v, 0);"
)
"""
EXPECTED_TOPICS = {
    "efficient": [],
    "staged": [],
    "double": ["float64"],
    "spills": ["spills"],
    "strided": ["uncoalesced accesses"],
    "conflicts": ["bank conflicts"],
    "twice": ["an extra pass"],
    "rereads": ["repeated accesses"],
    "sine": [],
    "stride_2": ["uncoalesced accesses"],
    "misaligned": [],
    "atomic_sum": ["contended atomics"],
    "histogram": ["contended atomics"],
    "shared_histogram": [],
}


@pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="the emulator cannot run here")
def test_format_advice_names_the_inefficiency_in_each_kernel(tmp_path):
    (tmp_path / "mine.py").write_text(KERNEL_SOURCE)
    functions = (f"{tmp_path}/mine.py:{name}" for name in EXPECTED_TOPICS)
    run = bench("relu", *functions, shapes="64x64", dtypes="f32", peers=(), arch="sm_80")
    assert not run.list_failures()
    advice = format_advice(run)
    assert {
        name: [topic for function, topic in advice if function == f"mine.py:{name}"] for name in EXPECTED_TOPICS
    } == EXPECTED_TOPICS


def test_format_advice_covers_only_user_functions_on_their_worst_case():
    spilling_outcomes = {name: make_counted_outcome(stack_bytes=8) for name in ("softwarp", "CuPy", USER_FUNCTION)}
    wide = make_measurement(
        {USER_FUNCTION: make_counted_outcome(stack_bytes=96, float64_instructions=1)}, shape=(8, 9), dtype="float64"
    )
    (line,) = format_advice(make_run(wide, make_measurement(spilling_outcomes), **EMULATED_HARDWARE)).values()
    assert line.startswith(f"{USER_FUNCTION}, spills: on float64 8x9, each thread uses 96 bytes")


def test_format_advice_allows_a_tensor_core_kernel_to_reread_its_tiles():
    costs = {"requested_bytes": 8.0, "repeated_atomic_bytes": 1.0, "bank_conflicts": 4.0, "shared_wavefronts": 9.0}
    outcome = make_counted_outcome(tensor_multiply_adds=40.0, **costs)
    (line,) = format_advice(make_run(make_measurement({USER_FUNCTION: outcome}), **EMULATED_HARDWARE)).values()
    assert "bank conflicts" in line
    assert "pad each row of a shared tile by 16 bytes" in line


def test_compare_prints_only_advice_that_is_new(tmp_path):
    old = make_counted_outcome(stack_bytes=8)
    new = make_counted_outcome(stack_bytes=8, float64_instructions=0.9)
    runs = {
        name: make_run(make_measurement({USER_FUNCTION: outcome}), **EMULATED_HARDWARE)
        for name, outcome in {"old": old, "new": new}.items()
    }
    result = invoke_cli("compare", *save_runs(tmp_path, runs))
    assert result.exit_code == 1
    assert "write float32(0)" in result.output
    assert "spills" not in result.output


@pytest.mark.parametrize(
    ("old", "new", "exit_code", "summary"),
    [
        ({}, {"gpu_fences": 1.0}, 0, "nothing changed"),  # a file of format 2 has no such cost
        ({"gpu_fences": 0.0}, {"gpu_fences": 1.0}, 1, "1 regression"),
        ({"bank_conflicts": 1.0}, {"bank_conflicts": 2.0}, 0, "1 other change"),  # with no more wavefronts
    ],
)
def test_compare_fails_only_on_tracked_costs_that_both_runs_have(tmp_path, old, new, exit_code, summary):
    runs = {
        name: make_run(make_measurement({USER_FUNCTION: make_counted_outcome(**costs)}), **EMULATED_HARDWARE)
        for name, costs in {"a": old, "b": new}.items()
    }
    result = invoke_cli("compare", *save_runs(tmp_path, runs))
    assert result.exit_code == exit_code
    assert summary in result.output
