"""Tracks the device time of each operation. Without a GPU, the values come only from `softwarp record RUN.json`."""

from collections.abc import Callable

from softwarp_harness import bench
from softwarp_harness.benchmarking.runs import Outcome
from softwarp_harness.cases import OPERATIONS, Case
from softwarp_harness.implementations import SOFTWARP_NAME
from softwarp_harness.tracking import asv_suite
from softwarp_harness.tracking.timed_cases import TIMER_VERSION, list_timed_series


class DeviceTime:
    param_names = ("dtype", "size")
    unit = "seconds"
    version = TIMER_VERSION
    timeout = 1200

    def setup_cache(self) -> dict[Case, Outcome]:
        """Time the default cases once. The presets' times come from run files."""
        runs = [bench(operation, peers=()) for operation in OPERATIONS] if asv_suite.can_measure_time() else []
        outcomes = {result.case: result.outcomes[SOFTWARP_NAME] for run in runs for result in run.measurements}
        return {case: outcome for case, outcome in outcomes.items() if outcome.status != "missing"}


def _make_benchmark(operation: str) -> Callable[..., object]:
    cases = list_timed_series(operation)

    def track_seconds(self: DeviceTime, outcomes: dict[Case, Outcome], dtype: str, size: str) -> object:
        return asv_suite.get_timing_result(outcomes.get(cases[dtype, size]))

    axes = [list(dict.fromkeys(axis)) for axis in zip(*cases, strict=True)]
    vars(track_seconds).update(params=axes, pretty_name=operation)
    return track_seconds


for _operation in OPERATIONS:
    setattr(DeviceTime, f"track_{_operation}", _make_benchmark(_operation))
