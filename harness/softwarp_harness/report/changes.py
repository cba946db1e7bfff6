"""Finds the differences between two runs that exceed measurement noise."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from softwarp_harness.benchmarking.runs import COPY, Outcome, Run
from softwarp_harness.cases import Case
from softwarp_harness.costs.counts import COST_METRICS, Tolerance
from softwarp_harness.implementations import PEERS
from softwarp_harness.report.table import format_byte_count, format_duration, format_speedup

DEFAULT_THRESHOLD = 0.05
_RESAMPLE_COUNT = 2000
_TAIL_PROBABILITY = 0.005  # a 99% interval
_MEMORY_TOLERANCE = Tolerance(relative=0.1)
_MIN_MEMORY_CHANGE_BYTES = 1 << 20  # PyTorch's allocator may add up to 1 MiB to a block
_MIN_WALL_THRESHOLD = 0.25  # an outcome has only one wall time, so its noise is unknown
_ERROR_TOLERANCE = Tolerance(relative=9)  # a factor of 10


class OutcomePair(NamedTuple):
    """Holds the outcomes of one implementation on one case in two runs."""

    case: Case
    name: str
    old: Outcome
    new: Outcome
    has_costs: bool  # in both runs, from the same emulated GPU

    @property
    def has_times(self) -> bool:
        return bool(self.old.samples and self.new.samples)


class Change(NamedTuple):
    """Describes a change in one quantity, with its values formatted for display."""

    pair: OutcomePair
    quantity: str
    old: str
    new: str
    summary: str
    is_worse: bool = False

    @property
    def is_regression(self) -> bool:
        return self.is_worse and is_under_test(self.pair.name)


def is_under_test(name: str) -> bool:
    """Return whether the implementation `name` is softwarp or a user function, and not a peer or the copy."""
    return name != COPY and name not in PEERS


def index_outcomes(run: Run) -> dict[Case, dict[str, Outcome]]:
    """Return the outcomes of `run` by case, then by implementation name."""
    return {measurement.case: measurement.outcomes for measurement in run.measurements}


def match_outcomes(old: Run, new: Run) -> list[OutcomePair]:
    """Return a pair for each case and implementation that both runs have."""
    old_outcomes = index_outcomes(old)
    is_same_gpu = is_same_emulated_gpu(old, new)
    return [
        OutcomePair(case, name, old_outcome, outcome, bool(is_same_gpu and old_outcome.costs and outcome.costs))
        for case, outcomes in index_outcomes(new).items()
        for name, outcome in outcomes.items()
        if (old_outcome := old_outcomes.get(case, {}).get(name))
    ]


def find_added_failures(old: Run, new: Run) -> list[tuple[Case, str, Outcome]]:
    """Return the failures of softwarp and the user functions for which `old` has no outcome."""
    old_outcomes = index_outcomes(old)
    return [
        (case, name, outcome)
        for case, outcomes in index_outcomes(new).items()
        for name, outcome in outcomes.items()
        if is_under_test(name) and outcome.is_failure(name) and name not in old_outcomes.get(case, {})
    ]


def is_same_emulated_gpu(old: Run, new: Run) -> bool:
    """Return whether the costs of two runs are comparable. Different GPUs get different kernels."""
    keys = "name", "compute_capability", "multiprocessors"
    return old.emulated and new.emulated and all(old.hardware.get(key) == new.hardware.get(key) for key in keys)


def is_significant_change(old: Sequence[float], new: Sequence[float], threshold: float = DEFAULT_THRESHOLD) -> bool:
    """Return whether the medians differ by more than `threshold`, with a bootstrap interval that excludes zero."""
    if not Tolerance(relative=threshold).is_exceeded(float(np.median(old)), float(np.median(new))):
        return False
    rng = np.random.default_rng(0)
    old_medians = np.median(rng.choice(old, (_RESAMPLE_COUNT, len(old))), axis=1)
    new_medians = np.median(rng.choice(new, (_RESAMPLE_COUNT, len(new))), axis=1)
    low, high = np.quantile(new_medians - old_medians, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    return bool(low > 0 or high < 0)


def find_changes(pair: OutcomePair, threshold: float) -> Iterator[Change]:
    """Yield the change in status or, if both outcomes are correct, the changes in their measurements."""
    _, name, old, new, _ = pair
    if old.status != new.status:
        # An implementation that already failed regresses only if it starts to return wrong results.
        is_worse = new.is_failure(name) and (new.status == "wrong" or not old.is_failure(name))
        yield Change(pair, "status", old.status, new.status, new.note, is_worse)
    elif new.status == "ok":
        yield from _find_time_changes(pair, threshold)
        if pair.has_costs:
            yield from _find_cost_changes(pair)
        yield from _find_memory_changes(pair)
        if old.error is not None and new.error is not None and _ERROR_TOLERANCE.is_exceeded(old.error, new.error):
            summary = "less accurate, within its bounds" if new.error > old.error else "more accurate"
            yield Change(pair, "worst error", f"{old.error:.1e}", f"{new.error:.1e}", summary)


def _find_time_changes(pair: OutcomePair, threshold: float) -> Iterator[Change]:
    """Yield a change in device time or, failing that, in wall time, which includes device time."""
    _, name, old, new, _ = pair
    wall_tolerance = Tolerance(relative=max(threshold, _MIN_WALL_THRESHOLD))
    if old.seconds and new.seconds and is_significant_change(old.samples, new.samples, threshold):
        old_text = f"{format_duration(old.seconds)}±{old.spread:.0%}"
        new_text = f"{format_duration(new.seconds)}±{new.spread:.0%}"
        summary = format_speedup(old.seconds, new.seconds)
        yield Change(pair, "time", old_text, new_text, summary, is_worse=new.seconds > old.seconds)
    elif old.wall and new.wall and is_under_test(name) and wall_tolerance.is_exceeded(old.wall, new.wall):
        summary = format_speedup(old.wall, new.wall)
        yield Change(pair, "wall", format_duration(old.wall), format_duration(new.wall), summary)


def _find_cost_changes(pair: OutcomePair) -> Iterator[Change]:
    for name, metric in COST_METRICS.items():
        old = getattr(pair.old.costs, name)
        new = getattr(pair.new.costs, name)
        if old is not None and new is not None and metric.tolerance.is_exceeded(old, new):
            # The metric's own format is too coarse to show the smallest reported change.
            old_text, new_text = (str(cost) if isinstance(cost, int) else f"{cost:.4g}" for cost in (old, new))
            summary = f"{new / old - 1:+.1%}" if old else "from zero"
            yield Change(pair, metric.label, old_text, new_text, summary, metric.is_regression(old, new))


def _find_memory_changes(pair: OutcomePair) -> Iterator[Change]:
    old = pair.old.extra_bytes
    new = pair.new.extra_bytes
    if old is None or new is None:
        return
    if abs(new - old) > _MIN_MEMORY_CHANGE_BYTES and _MEMORY_TOLERANCE.is_exceeded(old, new):
        summary = f"{format_byte_count(abs(new - old))} {'more' if new > old else 'less'}"
        yield Change(pair, "extra memory", format_byte_count(old), format_byte_count(new), summary, is_worse=new > old)
