"""Tests costs, ceilings and budgets on synthetic launch records."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import fields, replace

from softwarp_harness import emulator
from softwarp_harness.benchmarking.runs import FORMAT_VERSION, Outcome, Run
from softwarp_harness.cases import Case
from softwarp_harness.cases.presets import make_large_case
from softwarp_harness.costs.ceiling import PEAK_RATES, compute_ceiling
from softwarp_harness.costs.counts import COST_METRICS, Costs, summarize_launches
from softwarp_harness.costs.scaling import scale_down_case
from softwarp_harness.emulator import LaunchRecord
from softwarp_harness.emulator.gpus import GPUS
from softwarp_harness.sweeping.budgets import Traffic, compute_budget_ratios, get_budgets
from softwarp_harness.sweeping.sweep_cases import SweepCase, list_sweep_cases
from synthetic_runs import invoke_cli, make_measurement, make_run

H100 = (9, 0)
FUSED = "cross_entropy_with_grad"


def make_launch(**counts):
    return LaunchRecord(
        **dict.fromkeys(LaunchRecord._fields, 0) | {"kernel": "register", "blocks": 1, "threads": 64} | counts
    )


ONE_PASS = make_launch(
    blocks=200,
    blocks_per_sm=4,
    registers=40,
    bytes_read=64000,
    bytes_written=64000,
    sectors_read=2000,
    sectors_written=2000,
    distinct_sectors_read=2000,
    distinct_sectors_written=2000,
    warp_instructions=8000,
)
IDEAL_COSTS = summarize_launches([ONE_PASS], 128000)


def test_summarize_launches_sums_ratios_and_takes_resources_from_the_main_launch():
    secondary = make_launch(bytes_read=32000, sectors_read=6000, distinct_sectors_read=500, registers=99, stack_bytes=8)
    secondary = secondary._replace(special_instructions=64000, float64_instructions=12800, shared_wavefronts=3000)
    secondary = secondary._replace(gpu_fences=9, load_waits=3, ideal_sectors_read=2500, ideal_shared_wavefronts=1500)
    secondary = secondary._replace(
        blocks_per_sm=9, uncoalesced_sectors=2000, repeated_atomic_bytes=16000, used_stack_bytes=4
    )
    main = ONE_PASS._replace(gpu_fences=100, load_waits=1)
    assert summarize_launches([secondary, main._replace(overlaps=True)], 128000).launch_gaps == 0
    assert summarize_launches([secondary._replace(overlaps=True), main], 128000) == Costs(
        launches=2,
        requested_bytes=1.25,
        distinct_sectors=1.125,
        request_sectors=2,
        instructions=2,
        float64_instructions=0.1,
        special_instructions=0.5,
        shared_wavefronts=3,
        registers=40,
        stack_bytes=8,
        shared_bytes=0,
        blocks=200,
        blocks_per_sm=4,
        input_bytes_per_sm=1280,
        gpu_fences=0.25,
        load_waits=1,
        launch_gaps=1,
        coalescing=4,
        bank_conflicts=2,
        resident_warps=8,
        active_sms=1,
        active_warps=2,
        uncoalesced_bytes=0.5,
        repeated_atomic_bytes=0.125,
        used_stack_bytes=4,
        tensor_multiply_adds=0,
    )
    assert list(COST_METRICS) == [field.name for field in fields(Costs)]
    with pytest.raises(ValueError, match="launched no kernel"):
        summarize_launches([], 1)


@pytest.mark.parametrize(
    ("change", "capability", "copy_fraction", "bottleneck"),
    [
        ({}, H100, 1.11, "memory"),
        ({"requested_bytes": 3}, H100, 1.11, "memory"),  # within a launch, L2 may serve them
        ({"distinct_sectors": 3, "launches": 3}, H100, 0.43, "memory"),
        ({"distinct_sectors": 1.17, "launches": 3}, H100, 1.11, "memory"),  # labels that fit in L2
        ({"instructions": 44.4}, H100, 0.5, "issue"),
        ({"special_instructions": 5.55}, H100, 0.5, "special"),
        ({"shared_wavefronts": 44.4}, H100, 0.5, "shared"),
        ({"float64_instructions": 2}, H100, 1.11, "memory"),
        ({"float64_instructions": 2}, (7, 5), 0.5, "float64"),
    ],
)
def test_compute_ceiling_returns_the_fraction_and_the_bottleneck(change, capability, copy_fraction, bottleneck):
    assert compute_ceiling(replace(IDEAL_COSTS, **change), capability) == (
        pytest.approx(copy_fraction, abs=0.01),
        bottleneck,
    )


def test_peak_rates_cover_every_emulated_gpu():
    assert {gpu.capability for gpu in GPUS.values()} == PEAK_RATES.keys()


@pytest.mark.parametrize(
    ("sweep_case", "kernel", "budgets"),
    [
        (
            SweepCase("softmax", "bfloat16", 101),
            "shared_tile",
            {"launches": 1, "requested_bytes": 1.02, "instructions": 6.5},
        ),
        (
            SweepCase("softmax", "bfloat16", 0),
            "softmax_split_finish_bfloat16",
            {"launches": 2, "requested_bytes": 1.52, "instructions": 9},
        ),
        (SweepCase("softmax", "float32", 31, "offset"), "direct", {"instructions": 13, "request_sectors": None}),
        (SweepCase("softmax", "float64", 101), "shared_tile", {"float64_instructions": None, "blocks_per_sm": None}),
        (SweepCase("logsumexp", "bfloat16", 4099), "register", {"instructions": 8, "blocks_per_sm": 3}),
        (SweepCase("cross_entropy", "float32", 101), "shared_tile", {"launches": 2, "instructions": 6.5}),
        (SweepCase(FUSED, "bfloat16", 31), "shared_tile", {"launches": 3, "requested_bytes": 1.13}),
        (SweepCase(FUSED, "bfloat16", 31, option="unreduced"), "shared_tile", {"launches": 1, "requested_bytes": 1.02}),
        (SweepCase(FUSED, "bfloat16", 31, option="divisor"), "shared_tile", {"launches": 2, "launch_gaps": 0}),
        (
            SweepCase(FUSED, "bfloat16", 50261),
            "packed_register",
            {"gpu_fences": 0, "load_waits": 0, "requested_bytes": 1.02},
        ),
        (SweepCase("softmax", "bfloat16", 1000, rows=64), "register", {"blocks": 31, "instructions": None}),
        (SweepCase("softmax", "bfloat16", 128256, rows=1), "a_split_fold_b", {"blocks": 16, "launches": 1}),
        (SweepCase("softmax", "bfloat16", 300000, rows=1), "a_split_fold_b", {"blocks": 128, "launches": 2}),
        (SweepCase("softmax", "bfloat16", 128256, rows=8), "a_split_fold_b", {"blocks": 128, "launches": 1}),
    ],
)
def test_get_budgets_returns_the_limits_for_the_case_and_kernel(sweep_case, kernel, budgets):
    rows = sweep_case.make_case(4 << 20).shape[0]
    traffic = Traffic(ideal_bytes=8 << 20, row_count=rows, input_bytes=4 << 20)
    actual = get_budgets(sweep_case, traffic, [make_launch(kernel=kernel)], GPUS["sm_90"])
    assert {name: actual.get(name) for name in budgets} == budgets


def test_get_budgets_allows_a_second_read_of_long_rows_without_clusters():
    traffic = Traffic(ideal_bytes=8 << 20, row_count=42, input_bytes=4 << 20)
    actual = get_budgets(
        SweepCase("softmax", "bfloat16", 50261), traffic, [make_launch(kernel="a_split_fold_b")], GPUS["sm_80"]
    )
    assert (actual["launches"], actual["requested_bytes"], actual["instructions"], actual["blocks"]) == (1, 1.52, 9, 42)
    assert "launch_gaps" not in actual


def test_every_sweep_case_builds_its_inputs_and_a_finite_reference():
    """Only the narrowest width of each configuration is built, since the sweep itself runs the rest."""
    narrowest_cases = {
        sweep_case._replace(cols=0, rows=0): sweep_case
        for sweep_case in sorted(list_sweep_cases(), key=lambda case: -(case.cols or 1e9))
    }
    for sweep_case in narrowest_cases.values():
        arrays, options = sweep_case.build_arguments(list(sweep_case.make_case(1024).make_inputs()))
        assert all(np.isfinite(result.value).any() for result in sweep_case.compute_expected(arrays, options)), (
            sweep_case
        )


def test_compute_budget_ratios_sorts_the_worst_first():
    budgets = {"instructions": 8, "blocks": 400, "stack_bytes": 0, "launches": 1}
    assert compute_budget_ratios(replace(IDEAL_COSTS, stack_bytes=16), budgets) == [
        (2, "blocks 200, budget 400"),
        (1.25, "stack bytes 16, budget 0"),
        (0.25, "instructions 2, budget 8"),
    ]


def test_scale_down_case_keeps_enough_rows_for_the_same_kernels():
    gpu = GPUS["sm_90"]
    assert scale_down_case(make_large_case("softmax", "bfloat16", 4096), gpu).shape == (512, 4096)
    assert scale_down_case(make_large_case("softmax", "float32", 262144), gpu).shape == (8, 262144)
    assert scale_down_case(Case("softmax", "float32", (3, 10)), gpu).shape == (3, 10)


def test_run_file_round_trips_costs_and_rejects_invalid_values(tmp_path):
    path = tmp_path / "run.json"
    run = make_run(make_measurement({"softwarp": Outcome(costs=IDEAL_COSTS)}), emulated=True, compute_capability="120")
    run.save(path)
    loaded = Run.load(path)
    assert (loaded, loaded.emulated, loaded.capability) == (run, True, (12, 0))
    text = path.read_text()
    for old, new in (('"registers": 40', '"registers": 4.5'), ('"blocks": 200', '"blocks": -1'), ('"120"', '"x"')):
        path.write_text(text.replace(old, new))
        with pytest.raises(ValueError, match="not a valid run file"):
            Run.load(path)


@pytest.mark.parametrize("file_format", range(1, FORMAT_VERSION))
def test_run_load_keeps_every_field_of_a_released_format(file_format, tmp_path):
    """The code that had each format wrote its file. The times in format 1 are synthetic."""
    path = Path(__file__).parents[2] / f"data/run_format_{file_format}.json"
    expected = json.loads(path.read_text())
    assert expected["format"] == file_format
    expected = {"baseline": "softwarp"} | expected | {"format": FORMAT_VERSION}
    for measurement in expected["measurements"]:
        for outcome in measurement["outcomes"].values():
            outcome.setdefault("arrays", None)
            outcome["costs"] = outcome.get("costs") and dict.fromkeys(COST_METRICS) | outcome["costs"]
    Run.load(path).save(tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text()) == expected
    assert invoke_cli("compare", path, tmp_path / "run.json").exit_code == 0


def test_summarize_launches_takes_parallelism_from_launches_that_move_bulk_data():
    final_sum = make_launch(bytes_read=800, blocks_per_sm=1)
    small_grid = ONE_PASS._replace(blocks=8, bytes_written=0)
    costs = summarize_launches([ONE_PASS._replace(blocks=9000), final_sum], 128000)
    assert (costs.resident_warps, costs.active_sms, costs.active_warps) == (8, 132, 8 * 132)
    costs = summarize_launches([small_grid, ONE_PASS], 128000)
    assert (costs.resident_warps, costs.active_sms, costs.active_warps) == (8, 8, 16)


# Scales four floats per thread in three ways, and prints the costs of each kernel.
SCALING_SCRIPT = """
import json, cupy, msgspec
from softwarp_harness import emulator
from softwarp_harness.costs.counts import summarize_launches

module = cupy.RawModule(code='''
extern "C" __global__ void vector(const float4* x, float4* y) {
    float4 v = x[threadIdx.x];
    y[threadIdx.x] = make_float4(1.1f * v.x, 1.1f * v.y, 1.1f * v.z, 1.1f * v.w);
}
extern "C" __global__ void scalar(const float* x, float* y) {
    for (int i = 4 * threadIdx.x; i < 4 * threadIdx.x + 4; i++) y[i] = 1.1f * x[i];
}
extern "C" __global__ void float64(const float4* x, float4* y) {
    float4 v = x[threadIdx.x];
    y[threadIdx.x] = make_float4(1.1 * v.x, 1.1 * v.y, 1.1 * v.z, 1.1 * v.w);
}''')
x = cupy.empty(1024, "float32")
y = cupy.empty(1024, "float32")
for name in ("vector", "scalar", "float64"):
    with emulator.recording() as launches:
        module.get_function(name)((1,), (256,), (x, y))
    print(json.dumps(msgspec.to_builtins(summarize_launches(launches, x.nbytes + y.nbytes))))
"""


@pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="needs the emulator")
def test_summarize_launches_detects_scalar_loads_and_float64_in_compiled_kernels():
    output = subprocess.check_output(
        [sys.executable, "-c", SCALING_SCRIPT], env=os.environ | emulator.build_environment()
    )
    vector, scalar, float64 = map(json.loads, output.splitlines())
    assert vector["requested_bytes"] == scalar["requested_bytes"] == 1
    assert (vector["request_sectors"], scalar["request_sectors"]) == (1, 4)
    assert vector["float64_instructions"] == 0 < float64["float64_instructions"]
