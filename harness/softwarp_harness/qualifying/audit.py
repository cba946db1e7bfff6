"""Compares a GPU's measurements with their ceilings. A violation reveals an error in the timer or in the ceiling."""

import time
from contextlib import suppress
from math import prod

import numpy as np

from softwarp_harness.benchmarking.backends import Backend
from softwarp_harness.benchmarking.isolation import Worker, map_in_workers
from softwarp_harness.benchmarking.runs import Measurement, Run
from softwarp_harness.cases.presets import LARGE_BYTES
from softwarp_harness.common.processes import DeadlineExceededError
from softwarp_harness.costs.ceiling import compute_ceiling
from softwarp_harness.costs.scaling import scale_down_case
from softwarp_harness.emulator.gpus import GPUS
from softwarp_harness.implementations import COUNTED_PEERS, PEERS, SOFTWARP

_IMPLEMENTATIONS = (SOFTWARP, *(PEERS[name] for name in COUNTED_PEERS))


def find_ceiling_violations(run: Run, timeout_seconds: float) -> list[str]:
    """Count the large cases of `run` in the emulator, and return a message for each throughput above its ceiling.

    Cases that are not counted within `timeout_seconds` are skipped. Raise RuntimeError if the emulator cannot run
    here, or counts no case in that time.
    """
    deadline = time.monotonic() + timeout_seconds
    gpu = next((gpu for gpu in GPUS.values() if gpu.capability == run.capability), None)
    if gpu is None:
        raise RuntimeError(f"the emulator has no GPU like the {run.hardware['name']} (capability {run.capability})")

    def audit_measurement(worker: Worker, measurement: Measurement) -> list[str]:
        timed = [candidate for candidate in _IMPLEMENTATIONS if measurement.get_copy_rate_fraction(candidate.name)]
        violations = []
        for name, outcome in worker.measure_case(scale_down_case(measurement.case, gpu), timed).outcomes.items():
            fraction = measurement.get_copy_rate_fraction(name)
            ceiling = compute_ceiling(outcome.costs, gpu.capability) if outcome.costs else None
            if ceiling and fraction and fraction > ceiling.copy_fraction:
                violations.append(
                    f"{name} on {measurement.case} runs at {fraction:.0%} of the copy rate, "
                    f"above its ceiling of {ceiling.copy_fraction:.0%} ({ceiling.bottleneck})"
                )
        return violations

    measurements = list(filter(_has_ceiling, run.measurements))
    backend = Backend(emulated_gpu=gpu)
    case_violations = []
    with suppress(DeadlineExceededError):
        results = map_in_workers(audit_measurement, measurements, backend.worker_count, backend.environment, deadline)
        for violations in results:
            case_violations.append(violations)
    if measurements and not case_violations:
        raise RuntimeError(f"the emulator counted no case in {timeout_seconds:.0f} s")
    return [violation for violations in case_violations for violation in violations]


def _has_ceiling(measurement: Measurement) -> bool:
    is_large = prod(measurement.shape) * np.dtype(measurement.dtype).itemsize >= LARGE_BYTES
    return is_large and any(measurement.get_copy_rate_fraction(candidate.name) for candidate in _IMPLEMENTATIONS)
