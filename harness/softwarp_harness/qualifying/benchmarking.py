"""Times softwarp and all peers on a list of cases, and compares the times with their ceilings."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from softwarp_harness.benchmarking.isolation import Worker
from softwarp_harness.benchmarking.precompilation import precompile_cases
from softwarp_harness.benchmarking.runs import Run
from softwarp_harness.cases import Case
from softwarp_harness.common.processes import DeadlineExceededError
from softwarp_harness.implementations import PEERS, SOFTWARP
from softwarp_harness.qualifying.audit import find_ceiling_violations
from softwarp_harness.qualifying.steps import Status, StepResult

_IMPLEMENTATIONS = (SOFTWARP, *PEERS.values())
_COUNTING_FRACTION = 0.1  # of the total time
_COMPILING_FRACTION = 0.4  # of the time that remains when a group starts


def time_cases(groups: Sequence[Sequence[Case]], run_path: Path, deadline: float) -> Iterator[StepResult]:
    """Compile each group of cases on all cores and then time it. The run is saved to `run_path` after each case."""
    timing_deadline = deadline - _COUNTING_FRACTION * (deadline - time.monotonic())
    with closing(Worker()) as worker, suppress(DeadlineExceededError):
        run = Run(worker.describe_hardware())
        worker.deadline = timing_deadline
        for cases in groups:
            compiling_deadline = time.monotonic() + _COMPILING_FRACTION * (timing_deadline - time.monotonic())
            precompile_cases(cases, _IMPLEMENTATIONS, run.hardware["memory_bytes"], compiling_deadline)
            yield from _time_group(worker, cases, run, run_path)
    for failure in run.list_failures(ignored_names=PEERS):
        yield StepResult("benchmarks", Status.FAILED, failure)
    message = f"{len(run.measurements)} of {sum(map(len, groups))} cases measured: {run_path}"
    yield StepResult("benchmarks", Status.OK if run.measurements else Status.FAILED, message)
    yield from _report_untimed_peers(run)
    if run.measurements:
        yield from _check_ceilings(run, deadline - time.monotonic())


def _time_group(worker: Worker, cases: Sequence[Case], run: Run, run_path: Path) -> Iterator[StepResult]:
    for case in cases:
        try:
            run.measurements.append(worker.measure_case(case, _IMPLEMENTATIONS))
        except DeadlineExceededError:
            raise
        except RuntimeError as error:
            yield StepResult(str(case), Status.FAILED, str(error))
        else:
            run.save(run_path)


def _report_untimed_peers(run: Run) -> Iterator[StepResult]:
    """Report the peers that passed validation on no case. An installed package may be unable to use this GPU."""
    for name in PEERS:
        outcomes = [measurement.outcomes[name] for measurement in run.measurements if name in measurement.outcomes]
        attempts = [outcome for outcome in outcomes if outcome.status != "unsupported"]
        if attempts and not any(outcome.status == "ok" for outcome in attempts):
            yield StepResult(name, Status.MISSING, f"not timed in this run: {attempts[0].note}")


def _check_ceilings(run: Run, timeout_seconds: float) -> list[StepResult]:
    try:
        violations = find_ceiling_violations(run, timeout_seconds)
    except RuntimeError as error:
        return [StepResult("ceilings", Status.MISSING, f"not checked: {error}")]
    if violations:
        return [StepResult("ceilings", Status.FAILED, violation) for violation in violations]
    return [StepResult("ceilings", Status.OK, "no large case that was counted in time is above its ceiling")]
