"""Tests `bench`, `sweep` and the ceiling audit without a GPU."""

import pytest

from softwarp.system import driver
from softwarp_harness import bench, emulator
from softwarp_harness.benchmarking.backends import Backend, choose_backend
from softwarp_harness.benchmarking.runs import Run
from softwarp_harness.costs import scaling
from softwarp_harness.qualifying.audit import find_ceiling_violations
from synthetic_runs import assert_one_line_error, invoke_cli, make_measurement, make_run, make_timed_outcome

needs_emulator = pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="the emulator cannot run here")

USER_SOURCE = """
import cupy

kernel = cupy.RawKernel('''extern "C" __global__ void relu(const float* x, float* y, int offset) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i + offset] = fmaxf(x[i], 0);
}''', "relu")

def launch_once(x, offset=0):
    y = cupy.empty_like(x)
    kernel((x.size // 64,), (64,), (x, y, cupy.int32(offset)))
    return y

def launch_twice(x):
    return launch_once(launch_once(x))

def overruns(x):
    return launch_once(x, 1 << 28)

racing_kernel = cupy.RawKernel('extern "C" __global__ void race(float* y) { y[0] = threadIdx.x; }', "race")

def races(x):
    racing_kernel((1,), (64,), (x,))

def exceeds_block_limit(x):
    racing_kernel((1,), (2048,), (x,))

def on_the_host(x):
    return x.get().clip(0)
"""


@pytest.mark.parametrize(
    ("requested", "unavailable_reason", "expected"),
    [
        ("0", None, Backend(emulated_gpu=emulator.gpus.GPUS["sm_90"])),
        ("0", "No compiler.", Backend(is_simulator=True, emulator_unavailable_reason="No compiler.")),
        ("1", None, Backend(is_simulator=True)),
    ],
)
def test_choose_backend_prefers_the_emulator_to_the_simulator_without_a_gpu(
    requested, unavailable_reason, expected, monkeypatch
):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", requested)
    monkeypatch.setattr(driver, "is_gpu_present", lambda: False)
    monkeypatch.setattr(emulator, "get_unavailable_reason", lambda: unavailable_reason)
    assert choose_backend() == expected


@pytest.mark.parametrize(
    ("arguments", "unavailable_reason", "message"),
    [
        (["bench", "--arch", "sm_90"], "it needs g++", "but it needs g++"),
        (["bench", "--arch", "sm_12"], None, "sm_12"),
        (["sweep", "--arch", "sm_90", "--mebibytes", "999"], None, "too large for the emulator"),
    ],
)
def test_bench_and_sweep_reject_invalid_emulator_options_in_one_line(
    arguments, unavailable_reason, message, monkeypatch
):
    monkeypatch.setattr(emulator, "get_unavailable_reason", lambda: unavailable_reason)
    assert_one_line_error(invoke_cli(*arguments), message)


@needs_emulator
def test_bench_validates_and_counts_each_implementation(tmp_path):
    (tmp_path / "mine.py").write_text(USER_SOURCE)
    functions = [f"--with={tmp_path}/mine.py:{name}" for name in ("overruns", "launch_twice", "on_the_host")]
    options = ["--shape=64x64", "--dtype=f32", "--arch=A100", "--peer=cupy", "--arrays=cupy"]
    result = invoke_cli("bench", "relu", *options, *functions, "--json", tmp_path / "run.json")
    run = Run.load(tmp_path / "run.json")
    softwarp_outcome, overruns, launch_twice, on_the_host, peer = outcomes = run.measurements[0].outcomes.values()

    assert (result.exit_code, run.emulated, run.capability) == (1, True, (8, 0))
    assert not any(outcome.samples or outcome.wall for outcome in outcomes)
    assert [outcome.costs.launches for outcome in (softwarp_outcome, launch_twice, peer)] == [1, 2, 1]
    assert [outcome.costs.distinct_sectors for outcome in (softwarp_outcome, launch_twice, peer)] == [1, 2, 1]
    assert (on_the_host.status, on_the_host.costs, overruns.costs) == ("ok", None, None)
    assert "thread" in overruns.note
    for message in ("relu, float32, Emulated A100", "111% memory", "uncounted", "not times", "1/1 relu float32 64x64"):
        assert message in result.output


@needs_emulator
def test_bench_reports_a_kernel_fault_as_wrong_and_a_rejected_launch_as_refused(tmp_path):
    (tmp_path / "mine.py").write_text(USER_SOURCE)
    functions = [f"{tmp_path}/mine.py:{name}" for name in ("races", "overruns", "exceeds_block_limit")]
    run = bench("relu", *functions, shapes="64x64", dtypes="f32", peers=(), arrays="cupy", arch="A100")
    _, *outcomes = run.measurements[0].outcomes.values()
    assert [outcome.status for outcome in outcomes] == ["wrong", "wrong", "refused"]
    assert "a race" in outcomes[0].note


@needs_emulator
def test_sweep_sorts_cases_by_budget_ratio():
    result = invoke_cli("sweep", "bias_sigmoid", "bfloat16 31", "--arch=sm_90", "--mebibytes=0.1")
    assert result.exit_code == 0, result.output
    rows = [line.split() for line in result.stdout.splitlines() if "bias_sigmoid" in line]
    ratios = [float(row[0]) for row in rows]
    assert len(ratios) == 2
    assert ratios == sorted(ratios, reverse=True)
    assert "budget 128" in result.stdout  # so small an input has too few blocks


@needs_emulator
def test_find_ceiling_violations_reports_a_time_above_its_ceiling(monkeypatch):
    monkeypatch.setattr(scaling, "EMULATED_INPUT_BYTES", 16 << 10)
    outcomes = {
        "softwarp": make_timed_outcome(50, noise=0),
        "CuPy": make_timed_outcome(100, noise=0),
        "copy": make_timed_outcome(100, noise=0),
    }
    small, large = (make_measurement(outcomes, (rows, 4096), "relu") for rows in (16, 16384))
    run = make_run(small, large, compute_capability="80")
    assert find_ceiling_violations(run, 600) == [
        "softwarp on relu float32 16384x4096 runs at 200% of the copy rate, above its ceiling of 111% (memory)"
    ]
    with pytest.raises(RuntimeError, match="counted no case in 0 s"):
        find_ceiling_violations(run, 0)
    with pytest.raises(RuntimeError, match="no GPU like"):
        find_ceiling_violations(make_run(large, compute_capability="87"), 600)
