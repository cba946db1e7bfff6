"""Fills the implementations' kernel caches on all cores, so that the one process that times them compiles little."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from softwarp_harness.benchmarking.isolation import Worker, map_in_workers
from softwarp_harness.cases import Case
from softwarp_harness.common.processes import DeadlineExceededError
from softwarp_harness.implementations import Implementation

_DEVICE_BYTES_PER_WORKER = 5 << 30  # a 256 MiB input, each implementation's copy and result, and the float64 reference
_WORKER_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # otherwise each worker starts a process for each core


def precompile_cases(
    cases: Sequence[Case], implementations: Sequence[Implementation], device_bytes: int, deadline: float = math.inf
) -> None:
    """Validate `cases` in parallel processes, until `deadline` at the latest. All have exited on return.

    Cases with fixed shapes are omitted, since they take tens of gigabytes and their peers tune matrix products.
    """
    selected_cases = [case for case in cases if not case.spec.timed_shapes]
    worker_count = min(len(os.sched_getaffinity(0)), device_bytes // _DEVICE_BYTES_PER_WORKER, len(selected_cases))
    if worker_count < 2 or not implementations:
        return
    validate = partial(_validate_case, implementations=implementations)
    with suppress(DeadlineExceededError):
        list(map_in_workers(validate, selected_cases, worker_count, _WORKER_ENVIRONMENT, deadline))


def _validate_case(worker: Worker, case: Case, implementations: Sequence[Implementation]) -> None:
    try:
        worker.measure_case(case, implementations, timed=False)
    except DeadlineExceededError:
        raise
    except RuntimeError:  # the process that times this case reports the error
        pass
