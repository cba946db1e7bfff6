"""Defines the parts of a qualification, their order, and the fraction of the time limit that each receives."""

import os
import sys
import time
from collections.abc import Collection, Generator, Iterator
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from softwarp_harness.common.outputs import FileFormat, check_output_path
from softwarp_harness.qualifying import benchmarking, preflight, testing
from softwarp_harness.qualifying.case_order import list_further_cases, list_headline_cases
from softwarp_harness.qualifying.conformance import comparison
from softwarp_harness.qualifying.steps import Status, StepResult, run_command


class Part(StrEnum):
    TESTS = "tests"
    BENCH = "bench"
    SWEEP = "sweep"
    TUNE = "tune"


DEFAULT_PARTS = (Part.TESTS, Part.BENCH)
RUN_FILE = "run.json"
SUMMARY_FILE = "summary.txt"
HEADLINE_TABLE_FILE = "headline.md"
HEADLINE_CHART_FILE = "headline.svg"
# A later run never replaces these files.
_RESULT_FILES = {
    Part.BENCH: (RUN_FILE, HEADLINE_TABLE_FILE, HEADLINE_CHART_FILE),
    Part.SWEEP: ("sweep.log",),
    Part.TUNE: ("tune.log",),
}
_SUMMARY_FORMAT = FileFormat("a summary of `softwarp qualify`", header_pattern=f"({'|'.join(Status)}) +[^\n]+: ")
_TIME_WEIGHTS = {Part.TESTS: 55, Part.BENCH: 45, Part.SWEEP: 45, Part.TUNE: 45}
_TUNING_FRACTION = 0.8  # of the part's time, which leaves time for its last case to finish


class QualificationOptions(NamedTuple):
    """Holds the options of `softwarp qualify`."""

    parts: Collection[Part]
    output_directory: Path
    tests_directory: Path
    timeout_seconds: float
    mebibytes: float

    @property
    def input_bytes(self) -> int:
        return int(self.mebibytes * 2**20)


def check_options(options: QualificationOptions) -> None:
    """Raise an error if the tests cannot run, or if the qualification would overwrite results or unrelated files."""
    directory = options.output_directory
    if Part.TESTS in options.parts:
        if not (options.tests_directory / testing.SANITIZED_TEST_FILE).is_file():
            raise ValueError(
                f"--tests must name the tests directory of softwarp's sources: got {options.tests_directory}, "
                f"which has no {testing.SANITIZED_TEST_FILE}"
            )
        preflight.require_test_packages()
    for part in options.parts:
        for name in _RESULT_FILES.get(part, ()):
            if (directory / name).exists():
                raise ValueError(f"{directory} contains the {name} of an earlier run: choose another output directory")
    if directory.exists():
        check_output_path(directory / SUMMARY_FILE, _SUMMARY_FORMAT)
        if Part.TESTS in options.parts:
            testing.check_output_paths(directory)
            check_output_path(directory / comparison.RESULTS_FILE, comparison.RESULTS_FORMAT)


def run_qualification(options: QualificationOptions) -> Generator[StepResult, None, None]:
    """Run the parts one at a time, so that timings have exclusive use of the GPU. Unused time goes to later parts."""
    deadline = time.monotonic() + options.timeout_seconds
    yield from preflight.report_missing_packages()
    yield preflight.check_first_kernel(deadline)
    parts = [part for part in Part if part in options.parts]
    for index, part in enumerate(parts):
        fraction = _TIME_WEIGHTS[part] / sum(_TIME_WEIGHTS[remaining_part] for remaining_part in parts[index:])
        yield from _run_part(part, options, fraction * max(deadline - time.monotonic(), 0))


def _run_part(part: Part, options: QualificationOptions, timeout_seconds: float) -> Iterator[StepResult]:
    deadline = time.monotonic() + timeout_seconds
    directory = options.output_directory
    command = [sys.executable, "-m", "softwarp_harness", part, "--mebibytes", str(options.mebibytes)]

    match part:
        case Part.TESTS:
            yield comparison.check_instructions(directory, deadline)
            yield from testing.run_tests(options.tests_directory, len(os.sched_getaffinity(0)), directory, deadline)
        case Part.BENCH:
            groups = list_headline_cases(options.input_bytes), list_further_cases(options.input_bytes)
            yield from benchmarking.time_cases(groups, directory / RUN_FILE, deadline)
        case Part.SWEEP:
            yield run_command(part, command, directory, deadline)
        case Part.TUNE:
            minutes = _TUNING_FRACTION * timeout_seconds / 60
            yield run_command(part, [*command, "--minutes", str(minutes)], directory, deadline)
