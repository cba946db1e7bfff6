"""Runs the GPU tests and compute-sanitizer concurrently, and reads their results from pytest-reportlog's files."""

import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event
from typing import Any

from softwarp_harness.common.outputs import FileFormat, check_output_path, write_atomically
from softwarp_harness.qualifying.steps import LOG_FORMAT, StepResult, run_command

SANITIZED_TEST_FILE = "kernels/device/test_each_layout.py"
_SANITIZER_TOOLS = ("memcheck", "racecheck")
_REPORT_FORMAT = FileFormat("a pytest report log", header_pattern=r'\{"pytest_version"')
_TEST_TIMEOUT_SECONDS = 180  # a property test compiles about 30 kernels
_MAX_WORKER_RESTARTS = 200


def check_output_paths(output_directory: Path) -> None:
    """Raise ValueError if `run_tests` could not write its files, or would replace unrelated ones."""
    for name in ("tests", *_SANITIZER_TOOLS):
        check_output_path(output_directory / f"{name}.log", LOG_FORMAT)
        check_output_path(output_directory / f"{name}.jsonl", _REPORT_FORMAT)


def build_pytest_command(worker_count: int = 0, timeout_seconds: float = _TEST_TIMEOUT_SECONDS) -> list[str]:
    """Return the command that runs the GPU tests, with a limit of `timeout_seconds` for each test.

    A timeout or a sticky error restarts the worker. If `worker_count` is 0, it ends the run instead.
    """
    command = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "--color", "no", "-p", "no:cacheprovider"]
    command += ["--continue-on-collection-errors"]  # a module that this host cannot import must not stop the others
    command += ["-p", f"{__package__}.sticky_errors"]
    # No signal interrupts a wait for the GPU, so a thread ends the process. In a worker, pytest-timeout's own stack
    # dump is lost, so faulthandler writes one first.
    command += ["--timeout", str(timeout_seconds), "--timeout-method", "thread"]
    command += ["-o", f"faulthandler_timeout={0.9 * timeout_seconds}"]
    if worker_count:
        command += ["-n", str(worker_count), "--dist", "worksteal", "--max-worker-restart", str(_MAX_WORKER_RESTARTS)]
    return command


def run_tests(
    tests_directory: Path, worker_count: int, output_directory: Path, deadline: float
) -> Iterator[StepResult]:
    """Run the GPU tests and each sanitizer tool, and yield their results as they finish."""
    commands = {"tests": [*build_pytest_command(worker_count), str(tests_directory)]}
    for tool in _SANITIZER_TOOLS:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        commands[tool] = [*sanitizer, *build_pytest_command(), str(tests_directory / SANITIZED_TEST_FILE)]
    stop_event = Event()
    with ThreadPoolExecutor(len(commands)) as pool:
        try:
            futures = [
                pool.submit(run_pytest, name, command, output_directory, deadline, stop_event)
                for name, command in commands.items()
            ]
            for future in as_completed(futures):
                yield future.result()
        finally:
            stop_event.set()


def run_pytest(
    name: str, command: Sequence[str], output_directory: Path, deadline: float, stop_event: Event | None = None
) -> StepResult:
    """Call `run_command` for a pytest `command`, and add the test counts from `name`.jsonl to its message.

    pytest prints tracebacks only when its session finishes. If it was killed earlier, they are appended to the log.
    """
    import pytest

    report_path = output_directory / f"{name}.jsonl"
    write_atomically(report_path, "", _REPORT_FORMAT)  # discards an earlier run's results
    result = run_command(name, [*command, f"--report-log={report_path}"], output_directory, deadline, stop_event)
    *lines, _incomplete_line = report_path.read_text(encoding="utf-8").split("\n")
    records = list(map(json.loads, lines))
    report_types: dict[str, Any] = {"TestReport": pytest.TestReport, "CollectReport": pytest.CollectReport}
    reports = [
        report_type._from_json(record)
        for record in records
        if (report_type := report_types.get(record["$report_type"]))
    ]
    if not reports:
        return result
    failures = [report for report in reports if report.failed]
    if not any(record["$report_type"] == "SessionFinish" for record in records):
        with (output_directory / f"{name}.log").open("a", encoding="utf-8", errors="backslashreplace") as log_file:
            for report in failures:
                captured_output = (f"--- {title} ---\n{text}" for title, text in report.sections)
                print(f"\n___ {report.nodeid} ___", report.longreprtext, *captured_output, sep="\n", file=log_file)
    # A test has a report for each phase, and one more if it crashes its worker.
    failed = {report.nodeid for report in failures}
    passed = {report.nodeid for report in reports if report.passed and report.when == "call"} - failed
    skipped = {report.nodeid for report in reports if report.skipped}
    return result._replace(
        message=f"{len(passed)} passed, {len(failed)} failed and {len(skipped)} skipped; {result.message}"
    )
