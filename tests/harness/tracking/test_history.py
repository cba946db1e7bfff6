"""Tests `gate`, `record` and asv on a copy of softwarp's sources. The times are synthetic."""

import json
import math
import os
import shutil
import subprocess
import sys
from ast import literal_eval
from contextlib import chdir
from itertools import product
from pathlib import Path

import pytest
from cuda import pathfinder

from softwarp_harness import emulator
from softwarp_harness.benchmarking.runs import Measurement, Outcome, compute_source_digest
from softwarp_harness.cases import OPERATIONS, Case
from softwarp_harness.cases.presets import make_large_case
from softwarp_harness.tracking.cost_record import TRACKED_COSTS, CostRecord
from softwarp_harness.tracking.migration import migrate_results
from synthetic_runs import assert_one_line_error, invoke_cli, make_run, run_git

asv_results = pytest.importorskip("asv.results")
pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
needs_disassembler = pytest.mark.skipif(
    bool(emulator.get_unavailable_reason()) or not pathfinder.find_nvidia_binary_utility("nvdisasm"),
    reason="needs the emulator and the dev extra",
)

ROOT = Path(__file__).parents[3]
RELEASED = ROOT / "tests/released"  # the files as each release wrote them: never regenerate them
RESULTS = Path("benchmarks/results")
RECORD = Path("softwarp-costs.json")
COST_PREFIX = "kernels.Kernels.track_"
RELU_CASE = "relu bfloat16 4096"
RELU_SETTINGS = '[[tool.softwarp.track]]\nfunction = "softwarp"\noperation = "relu"\ndtypes = ["bfloat16"]\n'
LARGE_CASE = make_large_case("softmax", "bfloat16", 4096)
DECODING_CASE = Case("softmax", "float32", (1, 128256))
GPU_NAME = "Synthetic GPU/80GB"
RENAMED_COSTS = {
    "instructions": "sass_instructions",
    "float64_instructions": "sass_float64_instructions",
    "executed_instructions": "instructions",
    "executed_float64": "float64_instructions",
}

# This writes the same format as the module of that name in softwarp 0.2.
LEGACY_COUNTS_MODULE = """
import json, sys
cases = [["softmax", "float32", 7, {"instructions": 700, "executed_instructions": 4.5}]]
json.dump({"method": "1", "compiler": "CUDA 12.9", "cases": cases}, open(sys.argv[1], "w"))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    for name in ("kernels", "harness", "benchmarks"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", "results"))
    for name in ("asv.conf.json", "pyproject.toml", RECORD):
        shutil.copy(ROOT / name, directory)
    with chdir(directory):
        run_git("init")
        run_git("add", ".")
        run_git("commit", "--message", "Add the sources")
    return directory


@pytest.fixture(autouse=True)
def enter_checkout(repository, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(repository, tmp_path / "checkout"))


def run_asv(*arguments):
    """Run asv as on a machine without a GPU."""
    Path(".asv-machine.json").write_text(json.dumps({"here": {"machine": "here"}, "version": 1}))
    environment = os.environ | {
        "HOME": os.getcwd(),
        "NUMBA_ENABLE_CUDASIM": "1",
        "ASV_PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    return subprocess.run([sys.executable, "-m", "asv", *arguments], env=environment, capture_output=True, text=True)


def publish_series():
    """Run `asv publish`, and return the points of each series on the site."""
    process = run_asv("publish")
    assert process.returncode == 0, process.stdout + process.stderr
    series = {}
    for name, benchmark in json.loads(Path(".asv/html/index.json").read_text())["benchmarks"].items():
        for graph in Path(".asv/html/graphs/branch-HEAD").rglob(f"{name}.json"):
            cases = [" ".join(map(literal_eval, parts)) for parts in product(*benchmark["params"])]
            series[name] = [
                {case: value for case, value in zip(cases, values, strict=True) if value is not None}
                for _, values in json.loads(graph.read_text())
            ]
    return series


def install_released_results(version):
    """Copy a release's results, attributed to HEAD, and return the series that the site is expected to show."""
    shutil.copytree(RELEASED / version / "results", RESULTS)
    (path,) = RESULTS.glob("sm_90/*-recorded.json")
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"commit_hash": run_git("rev-parse", "HEAD")}))
    expected = {}
    for benchmark_name, (values, axes, *_) in content["results"].items():
        name = benchmark_name.removeprefix("counts.Counts.track_")
        cases = (" ".join(str(literal_eval(part)) for part in parts) for parts in product(*axes))
        point = {case: value for case, value in zip(cases, values, strict=True) if not math.isnan(value)}
        expected[COST_PREFIX + RENAMED_COSTS.get(name, name)] = [point]
    return expected


def save_run(outcomes, gpu=GPU_NAME):
    measurements = (
        Measurement(case.operation, case.dtype, list(case.shape), 1, {"softwarp": outcome})
        for case, outcome in outcomes.items()
    )
    make_run(*measurements, gpu=gpu, digest=compute_source_digest(Path("kernels/softwarp"))).save("run.json")
    return "run.json"


@needs_disassembler
def test_gate_reports_only_the_library_costs_that_are_worse_than_the_record():
    shutil.rmtree(".git")
    Path("pyproject.toml").write_text(RELU_SETTINGS)
    assert invoke_cli("record").exit_code == 0
    record = CostRecord.load(RECORD)
    (costs,) = record.cases.values()
    assert tuple(costs) == TRACKED_COSTS
    assert costs["launches"] == costs["requested_bytes"] == costs["request_sectors"] == 1
    warp_count = costs["resident_warps"]
    assert (costs["active_sms"], costs["active_warps"]) == (132, 132 * warp_count)

    costs.update(requested_bytes=0.5, resident_warps=2 * warp_count)
    record.save(RECORD)
    shutil.copy(ROOT / "pyproject.toml", ".")
    result = invoke_cli("gate", "ReLU")
    assert result.exit_code == 1
    assert result.output.splitlines()[:-1] == [
        "regression: relu bfloat16, 4096 columns: requested_bytes 0.5 -> 1",
        f"regression: relu bfloat16, 4096 columns: resident_warps {2 * warp_count} -> {warp_count}",
    ]


@needs_disassembler
def test_record_with_commit_publishes_the_costs_of_that_commit():
    Path("pyproject.toml").write_text(RELU_SETTINGS)
    Path("kernels/softwarp/__init__.py").write_text("raise ImportError('the working tree was imported')\n")
    result = invoke_cli("record", "--commit", "HEAD")
    assert result.exit_code == 0, result.output
    series = publish_series()
    assert series.keys() == {COST_PREFIX + name for name in TRACKED_COSTS}
    assert series[COST_PREFIX + "active_sms"] == [{RELU_CASE: 1 / 132}]
    assert_one_line_error(invoke_cli("gate"), "the working tree was imported")


def test_record_with_a_commit_before_0_3_renames_its_counts():
    Path("harness/softwarp_harness/counts.py").write_text(LEGACY_COUNTS_MODULE)
    run_git("add", "harness")
    run_git("commit", "--message", "Add the legacy module")
    result = invoke_cli("record", "--commit", "HEAD")
    assert result.exit_code == 0, result.output
    assert publish_series() == {
        COST_PREFIX + "sass_instructions": [{"softmax float32 7": 700}],
        COST_PREFIX + "instructions": [{"softmax float32 7": 4.5}],
    }


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])  # with three parameters, and with one
def test_record_migrate_publishes_every_released_value(version):
    expected = install_released_results(version)
    assert "Migrated 1 " in invoke_cli("record", "--migrate").output
    assert publish_series() == expected
    assert migrate_results(RESULTS) == 0


def test_migrate_results_keeps_failures_metadata_and_other_series():
    install_released_results("0.1.0")
    (path,) = RESULTS.glob("sm_90/*-recorded.json")
    axes = [["'relu'"], ["'float32'"], ["1", "2", "3"]]
    timing_row = [[1e-4], [["'float32'"], ["'10'"]], "2"]
    rows = {
        "counts.Counts.track_registers": [[24, math.nan, None], axes, "1", 123, 4.5],
        "counts.Counts.track_launches": [None, axes, "1"],
        "device_time.DeviceTime.track_relu": timing_row,
    }
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"results": rows}))
    migrate_results(RESULTS)
    cases = [f"'relu float32 {width}'" for width in (1, 2, 3)]
    expected_rows = {
        COST_PREFIX + "registers": [[24, None], [cases[::2]], "1 on sm_90", 123, 4.5],
        COST_PREFIX + "launches": [None, [cases], "1 on sm_90"],
        "device_time.DeviceTime.track_relu": timing_row,
    }
    assert json.loads(path.read_text()) == content | {"results": expected_rows}


def test_record_migrate_rejects_a_damaged_results_file():
    install_released_results("0.1.0")
    (RESULTS / "sm_90/12345678-recorded.json").write_text('{"commit_hash": ')
    assert_one_line_error(invoke_cli("record", "--migrate"), "12345678-recorded.json")


def test_asv_run_keeps_retired_cases_and_costs_on_the_site():
    expected = install_released_results("0.1.0")
    migrate_results(RESULTS)
    process = run_asv("run", "--python=same", "--machine=here", "--bench=just-discover")
    benchmarks = json.loads((RESULTS / "benchmarks.json").read_text())
    assert benchmarks.keys() >= {COST_PREFIX + name for name in TRACKED_COSTS}, process.stdout + process.stderr
    assert benchmarks.keys() >= {f"device_time.DeviceTime.track_{operation}" for operation in OPERATIONS}
    assert COST_PREFIX + "bytes_per_element" in expected
    assert publish_series() == expected


def test_record_merges_run_files_with_their_samples():
    outcomes = {
        LARGE_CASE: Outcome(samples=[3e-4, 1e-4, 2e-4]),
        make_large_case("softmax", "float32", 10): Outcome("wrong"),
        Case("softmax", "float32", (3, 3)): Outcome(samples=[1]),
    }
    assert "The other 1 are not tracked" in invoke_cli("record", save_run(outcomes)).output
    assert invoke_cli("record", save_run({DECODING_CASE: Outcome(samples=[5e-6])})).exit_code == 0

    (results,) = asv_results.iter_results("benchmarks/results")
    name = "device_time.DeviceTime.track_softmax"
    sizes = ["'4096'", "'10'", "'1x128256'"]
    assert results.params == {"machine": "Synthetic-GPU-80GB"}
    assert results.get_result_value(name, [["'float32'"], sizes[1:]]) == [None, 5e-6]
    assert results.get_result_value(name, [["'bfloat16'"], sizes[:1]]) == [2e-4]
    assert results.get_result_samples(name, [["'bfloat16'"], sizes[:1]]) == [[3e-4, 1e-4, 2e-4]]
    assert publish_series() == {name: [{"bfloat16 4096": 2e-4, "float32 1x128256": 5e-6}]}
    for path in RESULTS.rglob("*.json"):
        assert os.getcwd() not in path.read_text()
        assert sys.prefix not in path.read_text()


def test_record_keeps_existing_results_when_a_write_fails(monkeypatch):
    assert invoke_cli("record", save_run({LARGE_CASE: Outcome(samples=[1e-4])})).exit_code == 0
    original_contents = {path: path.read_bytes() for path in RESULTS.rglob("*.json")}
    run_path = save_run({DECODING_CASE: Outcome(samples=[5e-6])})

    def raise_disk_full(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(json, "dump", raise_disk_full)
    assert "No space" in invoke_cli("record", run_path).output
    assert {path: path.read_bytes() for path in RESULTS.rglob("*.json")} == original_contents


def test_record_rejects_a_run_file_of_another_commit():
    run_path = save_run({LARGE_CASE: Outcome(samples=[1e-4])})
    Path("kernels/softwarp/added.py").write_text("ADDED = 1\n")
    run_git("add", "kernels")
    run_git("commit", "--message", "Add a module")
    assert_one_line_error(invoke_cli("record", run_path), "does not match commit")
    assert not RESULTS.exists()
    assert invoke_cli("record", run_path, "--commit", "HEAD~").exit_code == 0


@pytest.mark.parametrize(
    ("outcomes", "gpu", "message"),
    [
        ({LARGE_CASE: Outcome()}, "CUDA simulator", "has no timings"),
        ({LARGE_CASE: Outcome(samples=[1.0])}, "A CPU stand-in", "not a real GPU"),
        ({LARGE_CASE: Outcome(samples=[1.0])}, "Emulated H100", "not a real GPU"),
        ({Case("softmax", "float16", (3, 3)): Outcome(samples=[1.0])}, GPU_NAME, "has no tracked case"),
    ],
)
def test_record_rejects_a_run_file_without_tracked_gpu_times(outcomes, gpu, message):
    assert_one_line_error(invoke_cli("record", save_run(outcomes, gpu)), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gate", "training_step"], "training_step"),
        (["record", "--commit", "nonexistent"], "nonexistent"),
        (["record", "absent.json"], "cannot read absent.json"),
    ],
)
def test_gate_and_record_reject_invalid_arguments_in_one_line(arguments, message):
    assert_one_line_error(invoke_cli(*arguments), message)
