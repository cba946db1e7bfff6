"""Tests `softwarp qualify`, with fake test files and mocks of the steps that need a GPU."""

import math
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from softwarp_harness import Run
from softwarp_harness.benchmarking import isolation
from softwarp_harness.benchmarking.precompilation import precompile_cases
from softwarp_harness.benchmarking.runs import COPY, SOFTWARP_NAME, Measurement, Outcome
from softwarp_harness.cases import OPERATIONS, Case
from softwarp_harness.cli import app
from softwarp_harness.commands import qualify as command
from softwarp_harness.implementations import PEERS, SOFTWARP
from softwarp_harness.qualifying import benchmarking, preflight, schedule, sticky_errors, testing
from softwarp_harness.qualifying.case_order import list_further_cases, list_headline_cases
from softwarp_harness.qualifying.steps import Status, StepResult, run_command

# Like a sticky CUDA error, the fake error persists for the rest of the process.
FAKE_TESTS = """
import time, pytest
from softwarp_harness.qualifying import sticky_errors

pytestmark = pytest.mark.gpu
errors = []
sticky_errors.find_sticky_error = lambda: errors and errors[0]

def test_illegal_address():
    errors.append("CUDA_ERROR_ILLEGAL_ADDRESS")
    assert 1 == 2

def test_hang():
    time.sleep(1000)

@pytest.mark.parametrize("number", range(5))
def test_unaffected(number):
    assert not errors
"""


def run_fake_tests(directory, *options, **limits):
    (directory / "test_fakes.py").write_text(FAKE_TESTS)
    pytest_command = [*testing.build_pytest_command(**limits), "-p", "no:hypothesispytest", "--tb", "short", *options]
    step = testing.run_pytest("tests", [*pytest_command, str(directory)], directory, time.monotonic() + 600)
    return step, (directory / "tests.log").read_text()


def test_sticky_error_or_timeout_fails_only_its_own_test(tmp_path):
    step, log = run_fake_tests(tmp_path, worker_count=1, timeout_seconds=3)
    assert step.status is Status.FAILED
    assert "5 passed, 2 failed" in step.message
    report_log = (tmp_path / "tests.jsonl").read_text()
    assert "assert 1 == 2" in report_log[: report_log.index("test_hang")]
    assert "left the GPU unusable: CUDA_ERROR_ILLEGAL_ADDRESS" in log[: log.index("test_hang")]
    assert "in test_hang" in log  # where it hung


def test_run_without_workers_ends_on_sticky_error_but_not_on_import_error(tmp_path):
    (tmp_path / "test_absent.py").write_text("import a_package_that_the_host_lacks")
    step, log = run_fake_tests(tmp_path, "-k", "not hang")
    assert "0 passed, 2 failed" in step.message
    assert "left the GPU unusable" in log


@pytest.mark.needs_gpu
def test_find_sticky_error_returns_error_of_context_synchronization(monkeypatch):
    sticky_errors.driver.get_gpu(0)
    assert sticky_errors.find_sticky_error() is None
    illegal = sticky_errors.cuda.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    monkeypatch.setattr(sticky_errors.cuda, "cuCtxSynchronize", lambda: (illegal,))
    assert illegal.name in sticky_errors.find_sticky_error()


def test_run_pytest_logs_tracebacks_when_pytest_is_killed(tmp_path):
    """Without workers, a timeout ends the process before pytest prints its summary."""
    (tmp_path / "conftest.py").write_text("def pytest_collection_modifyitems(items): items.insert(0, items.pop())")
    (tmp_path / "test_wrong.py").write_text("import pytest\n@pytest.mark.gpu\ndef test_wrong(): assert 3 == 4")
    step, log = run_fake_tests(tmp_path, "-k", "not illegal", timeout_seconds=3)
    assert step.message.startswith("0 passed, 1 failed")
    assert "assert 3 == 4" in log


def test_run_command_kills_command_at_deadline_and_keeps_its_log(tmp_path):
    script = "trap '' INT; echo $((6 * 7)); sleep 1000"
    step = run_command("tests", ["sh", "-c", script], tmp_path, time.monotonic() + 1)
    assert step.status is Status.FAILED
    assert step.message.startswith("timed out")
    assert (tmp_path / "tests.log").read_text().endswith("42\n")


def test_run_command_reports_sanitizer_summary(tmp_path):
    script = "echo '========= ERROR SUMMARY: 2 errors'; exit 1"
    step = run_command("memcheck", ["sh", "-c", script], tmp_path, time.monotonic() + 600)
    assert step.status is Status.FAILED
    assert step.message.startswith("exit status 1; 2 errors")


def test_case_order_puts_cases_with_targets_first():
    cases = [*list_headline_cases(), *list_further_cases()]
    assert len(set(cases)) == len(cases)
    assert {case.operation for case in cases} == set(OPERATIONS)
    peer_target_cases = {
        ("cross_entropy_with_grad", 10),
        ("cross_entropy_with_grad", 1000),
        ("cross_entropy_with_grad", 50257),
        ("softmax", 1_000_000),
        ("softmax", 152064),
        ("torch_cross_entropy", 1000),
        ("linear_cross_entropy", 128256),
    }
    assert peer_target_cases <= {(case.operation, case.shape[1]) for case in cases[:30]}
    head_operations = {"linear_cross_entropy_768", "linear_cross_entropy_ignored", "language_model_step"}
    assert head_operations <= {case.operation for case in cases[:35]}
    last = cases[[case.operation for case in cases].index("training_step") :]
    assert {(case.operation, case.dtype) for case in last if case.operation != "training_step"} == {
        (name, "float32") for name in OPERATIONS if name.startswith(("linear_", "language_model_"))
    }


def fake_measure_case(case, implementations, timed=True):
    if case.operation == "relu":
        raise RuntimeError("too large")
    outcomes = {SOFTWARP_NAME: Outcome(samples=[1.0]), "PyTorch": Outcome("missing", "this PyTorch cannot use the GPU")}
    return Measurement(case.operation, case.dtype, list(case.shape), 1, outcomes)


@pytest.fixture
def host(monkeypatch):
    """Replace every step that uses the GPU by an attribute of the returned mock."""
    host = mock.MagicMock()
    host.first_kernel.return_value = Outcome()
    host.run_command.side_effect = lambda name, *rest: StepResult(name, Status.OK, "")
    host.worker.describe_hardware.return_value = {"name": "mock", "memory_bytes": 80 << 30}
    host.worker.measure_case.side_effect = fake_measure_case
    host.find_ceiling_violations.return_value = []
    host.check_instructions.return_value = StepResult("instructions", Status.OK, "")
    monkeypatch.setattr(schedule.comparison, "check_instructions", host.check_instructions)
    monkeypatch.setattr(command, "require_gpu", lambda purpose: None)
    monkeypatch.setattr(preflight.WorkerProcess, "call_function", host.first_kernel)
    for module in (schedule, command):
        monkeypatch.setattr(module, "list_headline_cases", lambda size: [Case("softmax", "float32", (4, 10))])
    monkeypatch.setattr(schedule, "list_further_cases", lambda size: [])
    monkeypatch.setattr(benchmarking, "Worker", lambda *deadline: host.worker)
    monkeypatch.setattr(benchmarking, "find_ceiling_violations", host.find_ceiling_violations)
    for module in (schedule, testing):
        monkeypatch.setattr(module, "run_command", host.run_command)
    return host


def invoke_qualify(directory, *options):
    return CliRunner().invoke(app, ["qualify", str(directory), "--tests", str(Path(__file__).parents[2]), *options])


def get_command_names(host):
    return {call.args[0] for call in host.run_command.call_args_list}


@pytest.mark.parametrize(
    ("options", "commands", "timed"),
    [
        ([], {"tests", "memcheck", "racecheck"}, True),
        (["--only", "tests"], {"tests", "memcheck", "racecheck"}, False),
        (["--only", "bench"], set(), True),
        (["--only", "Tune, sweep"], {"sweep", "tune"}, False),
    ],
)
def test_qualify_runs_only_requested_parts(host, tmp_path, options, commands, timed):
    result = invoke_qualify(tmp_path, *options)
    assert result.exit_code == 0, result.output
    assert get_command_names(host) == commands
    assert host.check_instructions.called == ("tests" in commands)
    assert (tmp_path / "run.json").exists() == host.worker.measure_case.called == timed


def test_qualify_appends_to_summary_and_refuses_to_replace_results(host, tmp_path):
    assert [invoke_qualify(tmp_path, "--only", part).exit_code for part in ("bench", "sweep", "bench")] == [0, 0, 2]
    summary = (tmp_path / "summary.txt").read_text()
    assert all(text in summary for text in ("1 of 1 cases measured", "sweep"))


def test_qualify_outputs_headline_table_chart_and_record_command(host, tmp_path):
    outcomes = {
        SOFTWARP_NAME: Outcome(samples=[100e-6], wall=200e-6),
        "CuPy": Outcome(samples=[400e-6], wall=500e-6),
        "Liger": Outcome(samples=[250e-6], wall=900e-6),
        "quack": Outcome("wrong"),
        COPY: Outcome(samples=[95e-6]),
    }
    host.worker.measure_case.side_effect = [Measurement("softmax", "float32", [4, 10], 320, outcomes)]
    output_directory = tmp_path / "first run"
    result = invoke_qualify(output_directory, "--only", "bench")
    expected_row = "| `softmax` | 4 x 10 | 100.0 µs | 95% | Liger | 2.50x | 2.50x |"
    assert expected_row in result.output
    assert expected_row in (output_directory / "headline.md").read_text()
    assert all(name in (output_directory / "headline.svg").read_text() for name in (SOFTWARP_NAME, "CuPy", "Liger"))
    assert result.output.endswith(f"softwarp record '{output_directory / 'run.json'}'\n")


def test_precompile_cases_validates_each_case_once_within_device_memory(monkeypatch):
    workers = []

    def make_worker(deadline, environment):
        workers.append(mock.Mock(**{"measure_case.side_effect": fake_measure_case}))
        return workers[-1]

    monkeypatch.setattr(isolation, "Worker", make_worker)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    cases = [Case(name, "float32", (4, columns)) for name in ("relu", "softmax") for columns in range(1, 5)]
    precompile_cases([*cases, Case("linear_cross_entropy", "float32", (4, 10))], [SOFTWARP], device_bytes=16 << 30)
    assert len(workers) == 3
    assert sorted(call.args[0] for worker in workers for call in worker.measure_case.call_args_list) == cases
    assert all(worker.close.called for worker in workers)


def test_qualify_runs_no_step_when_first_kernel_fails(host, tmp_path):
    host.first_kernel.return_value = Outcome("refused", "compiling a kernel needs CUDA's nvvm")
    result = invoke_qualify(tmp_path)
    assert (result.exit_code, get_command_names(host), host.worker.measure_case.called) == (2, set(), False)
    assert "needs CUDA's nvvm" in result.output


@pytest.mark.needs_gpu
def test_check_first_kernel_passes_on_gpu():
    assert preflight.check_first_kernel(math.inf).status is Status.OK


def test_qualify_lists_missing_optional_dependencies_in_summary(host, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "find_spec", lambda module: module not in ("expecttest", "liger_kernel"))
    host.find_ceiling_violations.side_effect = RuntimeError("the emulator needs a C++ compiler")
    result = invoke_qualify(tmp_path)
    assert result.exit_code == 0, result.output
    missing = [
        line.split()[1] for line in result.output.partition("Summary")[2].splitlines() if line.startswith("miss")
    ]
    assert missing == ["liger-kernel:", "expecttest:", "PyTorch:", "ceilings:"]


def test_qualify_exits_immediately_when_test_package_is_missing(host, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "find_spec", lambda module: module != "pytest_timeout")
    result = invoke_qualify(tmp_path)
    assert (result.exit_code, host.first_kernel.called) == (2, False)
    assert "pip install pytest-timeout" in result.output


def test_qualify_fails_when_measurement_exceeds_ceiling(host, tmp_path):
    host.find_ceiling_violations.return_value = ["softmax is at 120% of the copy rate"]
    result = invoke_qualify(tmp_path, "--only", "bench")
    assert result.exit_code == 1
    assert "NOT OK  ceilings: softmax is at 120%" in result.output


def test_time_cases_reports_failed_case_and_times_the_others(host, tmp_path):
    host.worker.describe_hardware.return_value["memory_bytes"] = 0  # too little for a process that compiles
    cases = [Case(name, "float32", (4, 10)) for name in ("relu", "softmax")]
    steps = list(benchmarking.time_cases([cases], tmp_path / "run.json", time.monotonic() + 600))
    assert steps[0] == StepResult(str(cases[0]), Status.FAILED, "too large")
    assert [measurement.case for measurement in Run.load(tmp_path / "run.json").measurements] == cases[1:]


def test_torch_compile_uses_max_autotune_and_caches_no_launch_configuration(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", mock.Mock())
    monkeypatch.setattr(torch.compiler, "reset", mock.Mock())
    PEERS["torch.compile"].get_function("softmax").prepare_call()
    options = torch.compile.call_args.kwargs["options"]
    assert options.items() >= torch._inductor.list_mode_options("max-autotune-no-cudagraphs").items()
    assert options["autotune_local_cache"] is False


@pytest.mark.parametrize("operation", ["cross_entropy", "cross_entropy_with_grad", "linear_cross_entropy"])
def test_liger_never_waits_for_the_device_in_a_timed_call(operation, monkeypatch):
    """A tensor on PyTorch's meta device has no values, so any attempt to read one raises."""
    pytest.importorskip("liger_kernel")
    import torch

    function = PEERS["Liger"].get_function(operation)
    kernel = mock.MagicMock()
    for module in ("softwarp_harness.implementations.peers.liger", "liger_kernel.ops.fused_linear_cross_entropy"):
        monkeypatch.setattr(sys.modules[module], "liger_cross_entropy_kernel", kernel)
    monkeypatch.setattr("softwarp_harness.implementations.peers.liger._count_labels", len)
    *floats, labels = (
        torch.tensor(array, device="meta") for array in Case(operation, "float32", (6, 10)).make_inputs()
    )
    function.prepare_call(*floats, labels)()
    (launch,) = kernel.__getitem__.return_value.call_args_list
    assert launch.kwargs["n_non_ignore"] == 6
