"""Tests `gate`, `record`, pytest and asv in a user's project, which is a copy of examples/rmsnorm."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from softwarp_harness import asv_benchmarks, emulator
from softwarp_harness.benchmarking.runs import Outcome
from softwarp_harness.tracking import asv_suite, measurement
from softwarp_harness.tracking.cost_record import CostRecord
from synthetic_runs import (
    EMULATED_HARDWARE,
    assert_one_line_error,
    invoke_cli,
    make_counted_outcome,
    make_measurement,
    make_run,
    make_timed_outcome,
    run_git,
)

needs_emulator = pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="needs the emulator")
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

EXAMPLE = Path(__file__).parents[3] / "examples/rmsnorm"
RELEASED_RECORD = Path(__file__).parents[2] / "released/0.2.0/softwarp-costs.json"  # never regenerate it
RECORD = Path("softwarp-costs.json")
FUNCTION = "rmsnorm.py:rmsnorm"
CASE = f"{FUNCTION} float32 256x1024"
USER_TABLE = '[[tool.softwarp.track]]\nfunction = "mine.py:relu"\n'
LIBRARY_TABLE = '[[tool.softwarp.track]]\nfunction = "softwarp"\n'


@pytest.fixture(autouse=True)
def enter_example_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "mine", ignore=shutil.ignore_patterns(".asv", "__pycache__")))


@pytest.fixture
def fake_bench(monkeypatch):
    """Replace `bench` with a stub that returns the `counted` or `timed` outcome, and logs its working directory."""
    stub = SimpleNamespace(counted=make_counted_outcome(), timed=make_timed_outcome(100), directories=set())

    def run_stub(operation, function, shapes, arch, **options):
        stub.directories.add(Path.cwd())
        outcomes = {FUNCTION: stub.counted if arch else stub.timed}
        return make_run(*(make_measurement(outcomes, shape) for shape in shapes), **EMULATED_HARDWARE)

    monkeypatch.setattr(measurement, "bench", run_stub)
    monkeypatch.setattr(measurement, "_describe_compilers", lambda includes_nvrtc: "Synthetic")
    return stub


def run_module(*arguments):
    """Run `python -m` without NUMBA_ENABLE_CUDASIM, as in a user's shell, and return its output."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_ENABLE_CUDASIM"}
    environment["ASV_PYTHONPATH"] = environment.get("PYTHONPATH", "")
    process = subprocess.run([sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def commit_example():
    run_git("init")
    run_git("add", ".")
    run_git("commit", "--message", "Add the example")


def shrink_grid():
    source = Path("rmsnorm.py")
    source.write_text(source.read_text().replace("ROWS_PER_BLOCK = 4", "ROWS_PER_BLOCK = 32"))


@needs_emulator
def test_gate_passes_the_unchanged_example():
    result = invoke_cli("gate")
    assert result.exit_code == 0, result.output
    assert result.output.endswith("1 case is no worse than in softwarp-costs.json.\n")


@needs_emulator
def test_gate_passes_an_unchanged_kernel_with_a_released_record():
    shutil.copy(RELEASED_RECORD, RECORD)
    assert msgspec.to_builtins(CostRecord.load(RECORD)) == json.loads(RECORD.read_text())
    result = invoke_cli("gate")
    assert result.exit_code == 0, result.output


@needs_emulator
def test_gate_fails_when_the_grid_shrinks():
    shrink_grid()
    result = invoke_cli("gate")
    assert result.exit_code == 1
    assert f"regression: {CASE}: active_sms 64 -> 8" in result.output


def test_gate_fails_when_resident_warps_halve(fake_bench):
    invoke_cli("record")
    fake_bench.counted = make_counted_outcome(resident_warps=16)
    result = invoke_cli("gate")
    assert (result.exit_code, result.output.splitlines()[0]) == (1, f"regression: {CASE}: resident_warps 32 -> 16")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_gate_reads_files_with_a_byte_order_mark(fake_bench, encoding):
    invoke_cli("record")
    for path in (Path("pyproject.toml"), RECORD):
        path.write_text(path.read_text(), encoding)
    assert [invoke_cli(*command).exit_code for command in (["gate", f"rmsnorm,{FUNCTION}"], ["record"])] == [0, 0]


@needs_emulator
def test_pytest_passes_in_the_example():
    assert "1 passed" in run_module("pytest", "-q")


@needs_emulator
@needs_git
def test_asv_run_stores_the_costs_of_the_example(tmp_path, monkeypatch):
    pytest.importorskip("asv")
    commit_example()
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".asv-machine.json").write_text(json.dumps({"here": {"machine": "here"}, "version": 1}))
    run_module("asv", "run", "--machine=here", "--set-commit-hash=HEAD", "--bench=requested_bytes")
    (path,) = Path(".asv/results/here").glob("*-existing*.json")
    (requested_bytes,), *_ = json.loads(path.read_text())["results"]["kernels.Kernels.track_requested_bytes"]
    assert requested_bytes == pytest.approx(2, abs=0.01)  # the row twice, the weights and the result


@needs_emulator
@needs_git
def test_record_with_commit_measures_the_commit_and_keeps_the_record():
    pytest.importorskip("asv")
    commit_example()
    shrink_grid()
    result = invoke_cli("record", "--commit", "HEAD")
    assert result.exit_code == 0, result.output
    (path,) = Path(".asv/results/sm_90").glob("*-recorded.json")
    assert json.loads(path.read_text())["results"]["kernels.Kernels.track_active_sms"][0] == [1 / 64]
    assert RECORD.read_bytes() == (EXAMPLE / RECORD).read_bytes()


def test_gate_fails_on_a_worse_cost_until_it_is_recorded(fake_bench, monkeypatch):
    monkeypatch.chdir("benchmarks")
    assert invoke_cli("record").exit_code == 0
    fake_bench.counted = make_counted_outcome(float64_instructions=0.9)
    result = invoke_cli("gate", "rmsnorm")
    regression, advice, summary = result.output.splitlines()
    assert (result.exit_code, regression) == (1, f"regression: {CASE}: float64_instructions 0 -> 0.9")
    assert "float32(0)" in advice
    assert "softwarp record" in summary
    assert [invoke_cli(command).exit_code for command in ("record", "gate")] == [0, 0]
    assert fake_bench.directories == {Path.cwd().parent}


@pytest.mark.parametrize(
    ("outcome", "message"), [(Outcome("wrong", "large error"), "wrong: large error"), (Outcome(), "no kernel")]
)
def test_gate_and_record_fail_for_a_function_without_costs(fake_bench, outcome, message):
    invoke_cli("record")
    original_content = RECORD.read_bytes()
    fake_bench.counted = outcome
    for command in ("gate", "record"):
        result = invoke_cli(command)
        assert result.exit_code == 1
        assert message in result.output.splitlines()[0]
    assert RECORD.read_bytes() == original_content


def test_gate_fails_for_a_record_of_another_architecture(fake_bench):
    invoke_cli("record")
    Path("pyproject.toml").write_text('[tool.softwarp]\narch = "A100"\n' + Path("pyproject.toml").read_text())
    result = invoke_cli("gate")
    assert result.exit_code == 1
    assert "sm_80; the record has method 1 on sm_90" in result.output


@pytest.mark.parametrize("has_gpu", [False, True])
def test_asv_benchmarks_report_seconds_only_with_a_gpu(fake_bench, monkeypatch, tmp_path, has_gpu):
    monkeypatch.setattr(asv_suite, "can_measure_time", lambda: has_gpu)
    monkeypatch.setenv("ASV_ENV_DIR", str(tmp_path))
    (tmp_path / "project").mkdir()
    suite = asv_benchmarks("benchmarks/kernels.py")()
    cache = suite.setup_cache()
    ((timed_case,),) = suite.track_seconds.params
    skipped = pytest.approx(float("nan"), nan_ok=True)
    expected = {"samples": fake_bench.timed.samples, "number": 1} if has_gpu else skipped
    assert suite.track_seconds(cache, timed_case) == expected
    assert suite.track_registers(cache, CASE) == 64
    assert suite.track_resident_warps(cache, CASE) == 1 / 32
    assert fake_bench.directories == {tmp_path / "project"}  # asv's checkout of the commit


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("[project]", "[[tool.softwarp.track]]"),
        ("[tool.softwarp", "cannot read [tool.softwarp]"),
        ("[tool.softwarp]", "track"),
        (USER_TABLE, "either an operation or a reference"),
        (USER_TABLE + 'operation = "rleu"', "rleu"),
        (USER_TABLE + 'operation = "relu"\nshape = "8x8"', "unknown field `shape`"),
        (USER_TABLE + 'operation = "relu"\nshapes = ["8 by 8"]', "8 by 8"),
        ((USER_TABLE + 'operation = "relu"\n') * 2, "listed twice"),
        ('[tool.softwarp]\narch = "sm_12"\n' + USER_TABLE + 'operation = "relu"', "sm_12"),
        ('[tool.softwarp]\nrecord = "rmsnorm.py"\n' + USER_TABLE + 'operation = "relu"', "is not a record of costs"),
        (LIBRARY_TABLE + 'operation = "training_step"', "kernels of its own: got 'training_step'"),
        (LIBRARY_TABLE + 'operation = "soft max"', "kernels of its own: got 'soft max'"),
        (LIBRARY_TABLE + 'operation = "relu"\nwidths = [0]', "widths"),
    ],
)
@pytest.mark.parametrize("command", ["gate", "record"])
def test_gate_and_record_reject_invalid_settings_in_one_line(command, settings, message):
    Path("pyproject.toml").write_text(settings)
    assert_one_line_error(invoke_cli(command), message)


def test_gate_and_record_reject_invalid_arguments_in_one_line():
    assert_one_line_error(invoke_cli("gate", "gelu"), FUNCTION)
    assert_one_line_error(invoke_cli("record", "run.json"), "asv run")
    RECORD.unlink()
    assert_one_line_error(invoke_cli("gate"), "run `softwarp record`")


def test_gate_outside_a_project_shows_example_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_one_line_error(invoke_cli("gate"), "[[tool.softwarp.track]]")
