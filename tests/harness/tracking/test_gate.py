"""Tests the comparison of cost records, and the cases that softwarp's own gate covers."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from softwarp_harness.cases import KERNEL_OPERATIONS
from softwarp_harness.costs.machine_code import MachineCode
from softwarp_harness.implementations.warmup import plan_case_launches
from softwarp_harness.tracking.cost_record import TRACKED_COSTS, CostRecord
from softwarp_harness.tracking.gate import compare_records
from softwarp_harness.tracking.library_costs import parse_case_name
from softwarp_harness.tracking.project import find_project

CASE = "softmax bfloat16 4096"
COSTS = {
    "launches": 1,
    "registers": 80,
    "shared_bytes": 1056,
    "stack_bytes": 0,
    "sass_instructions": 700,
    "sass_float64_instructions": 0,
    "requested_bytes": 1.0,
    "distinct_sectors": 1.0,
    "request_sectors": 1.0,
    "instructions": 4.0,
    "float64_instructions": 0.0,
    "special_instructions": 0.25,
    "shared_wavefronts": 0.5,
    "gpu_fences": 0.0,
    "load_waits": 0,
    "launch_gaps": 0,
    "resident_warps": 24,
    "active_sms": 64,
    "active_warps": 256,
}
RECORD = CostRecord("1 on sm_90", "CUDA 12.9", {CASE: COSTS})


def run_comparison(new, old=RECORD):
    """Return whether the gate fails, and its output."""
    messages = list(compare_records(old, new))
    return any(message.is_failure for message in messages), "\n".join(message.text for message in messages)


def make_record(**costs):
    return replace(RECORD, cases={CASE: COSTS | costs})


def omit_costs(*names):
    return replace(RECORD, cases={CASE: {name: value for name, value in COSTS.items() if name not in names}})


@pytest.mark.parametrize(
    ("name", "accepted", "rejected"),
    [
        ("launches", 1, 2),
        ("registers", 82, 83),
        ("shared_bytes", 1056, 1072),
        ("stack_bytes", 0, 8),
        ("sass_instructions", 713, 715),
        ("sass_float64_instructions", 0, 1),
        ("requested_bytes", 1.004, 1.006),
        ("distinct_sectors", 1.004, 1.006),
        ("request_sectors", 1.004, 1.006),
        ("instructions", 4.07, 4.09),
        ("float64_instructions", 0, 0.001),
        ("special_instructions", 0.254, 0.256),
        ("shared_wavefronts", 0.509, 0.511),
        ("gpu_fences", 0, 0.125),
        ("load_waits", 0, 1),
        ("launch_gaps", 0, 1),
        ("resident_warps", 24, 12),
        ("active_sms", 64, 8),
        ("active_warps", 256, 128),
    ],
)
def test_compare_records_fails_only_beyond_the_tolerance(name, accepted, rejected):
    assert run_comparison(make_record(**{name: accepted})) == (False, "")
    expected = f"regression: softmax bfloat16, 4096 columns: {name} {COSTS[name]:g} -> {rejected}"
    assert run_comparison(make_record(**{name: rejected})) == (True, expected)


def test_compare_records_reports_an_improvement_and_passes():
    prefix = "improvement: softmax bfloat16, 4096 columns:"
    assert run_comparison(make_record(registers=64)) == (False, f"{prefix} registers 80 -> 64")
    assert run_comparison(make_record(active_sms=99)) == (False, f"{prefix} active_sms 64 -> 99")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (RECORD, replace(RECORD, cases={CASE: COSTS, "relu float32 10": COSTS})),
        (omit_costs("load_waits"), RECORD),
        (replace(RECORD, cases={CASE: {"launches": 1}, "relu float32 10": COSTS}), RECORD),
        (RECORD, replace(RECORD, method="2 on sm_90")),
    ],
    ids=["case", "cost", "cost of one case", "method"],
)
def test_compare_records_fails_if_the_record_lacks_an_entry(old, new):
    is_failure, output = run_comparison(new, old)
    assert is_failure
    assert output.startswith("not recorded")


def test_compare_records_passes_a_record_without_parallelism_costs():
    old = omit_costs("resident_warps", "active_sms", "active_warps")
    assert run_comparison(RECORD, old) == (
        False,
        "not recorded: resident_warps, active_sms, active_warps, for any case",
    )
    assert run_comparison(make_record(launches=2), old)[0]


def test_compare_records_reports_a_removed_case_and_passes():
    assert run_comparison(replace(RECORD, cases={})) == (False, "no longer counted: softmax bfloat16, 4096 columns")


@pytest.mark.parametrize(
    ("costs", "should_fail"),
    [
        ({"registers": 96, "sass_instructions": 800, "instructions": 4.5}, False),
        ({"sass_instructions": 810}, True),
        ({"stack_bytes": 8}, True),
        ({"resident_warps": 20, "active_warps": 200}, False),
        ({"resident_warps": 12}, True),
        ({"active_sms": 63}, True),
        ({"requested_bytes": 1.01}, True),
    ],
)
def test_compare_records_relaxes_only_compiler_dependent_costs_for_another_compiler(costs, should_fail):
    is_failure, output = run_comparison(replace(make_record(**costs), compiler="CUDA 13.0"))
    assert is_failure == should_fail
    assert "the compiler is CUDA 13.0, and the record's was CUDA 12.9" in output


def test_softwarp_settings_cover_every_operation_and_layout():
    cases = list(map(parse_case_name, find_project(Path(__file__).parent).library_cases))
    layouts = [launch.variant.layout for case in cases for launch in plan_case_launches(case)]
    assert {case.operation for case in cases} == set(KERNEL_OPERATIONS), "update [tool.softwarp] in pyproject.toml"
    expected_names = {"shared_tile", "register", "packed_register", "split_fold", "split_finish", "elementwise"}
    assert {layout.name for layout in layouts} >= expected_names
    assert any(layout.cluster_size > 1 for layout in layouts)


def test_softwarp_record_has_every_tracked_cost_of_every_case():
    project = find_project(Path(__file__).parent)
    cases = CostRecord.load(project.record_path).cases
    assert {case: tuple(costs) for case, costs in cases.items()} == dict.fromkeys(project.library_cases, TRACKED_COSTS)


def test_opcodes_skips_predicates_labels_and_padding():
    lines = "@!P0 LDG.E.64 R2, [R4]", "F2F.F64.F32 R2, R2", "@UP1 DFMA.RM R2, R2, R4, R6", "DEPBAR.LE SB0, 0x0", "NOP"
    sass = "".join(f".L_x_{index}:\n    /*00{index}0*/    {line} ;\n" for index, line in enumerate(lines))
    kernel = MachineCode(sass, registers=8, stack_bytes=0, shared_bytes=0)
    assert kernel.opcodes == ["LDG.E.64", "F2F.F64.F32", "DFMA.RM", "DEPBAR.LE"]
    assert kernel.float64_opcodes == ["F2F.F64.F32", "DFMA.RM"]
