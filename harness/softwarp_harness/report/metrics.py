"""Computes the table cells and summary statistics of the HTML report."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from softwarp_harness.benchmarking.runs import COPY, Measurement, Outcome, Run
from softwarp_harness.cases import Case
from softwarp_harness.costs.ceiling import PEAK_RATES, compute_ceiling
from softwarp_harness.costs.counts import Costs
from softwarp_harness.implementations import SOFTWARP_NAME
from softwarp_harness.report.changes import is_significant_change, is_under_test
from softwarp_harness.report.table import format_byte_count, format_duration, format_shape, format_speedup


class Cell(NamedTuple):
    text: str = ""
    detail: str = ""
    css_class: str = ""


class CostRow(NamedTuple):
    name: str
    ceiling: Cell
    costs: Costs


class SummaryStatistics(NamedTuple):
    """Summarizes one implementation over a whole run."""

    name: str
    status_counts: Counter[str]
    timed_count: int
    fastest_count: int
    median_copy_fraction: float | None
    time_ratios: list[float]  # its time divided by the baseline's
    worst_errors: dict[str, float]  # of its correct results, by dtype

    @property
    def mean_time_ratio(self) -> float:
        return geometric_mean(self.time_ratios)


def list_implementations(measurements: Sequence[Measurement]) -> list[str]:
    """Return the names that support at least one case: softwarp, then user functions, then peers."""
    names = dict.fromkeys(
        name
        for measurement in measurements
        for name, outcome in measurement.outcomes.items()
        if name != COPY and outcome.status != "unsupported"
    )
    return sorted(names, key=lambda name: (name != SOFTWARP_NAME, not is_under_test(name)))


def get_seconds(measurement: Measurement, name: str) -> float | None:
    """Return the median device time of the implementation `name`, if it was correct and timed."""
    outcome = measurement.outcomes.get(name)
    return outcome.seconds if outcome and outcome.status == "ok" else None


def compute_time_ratio(measurement: Measurement, numerator: str, denominator: str) -> float | None:
    numerator_seconds = get_seconds(measurement, numerator)
    denominator_seconds = get_seconds(measurement, denominator)
    return numerator_seconds / denominator_seconds if numerator_seconds and denominator_seconds else None


def compute_copy_fraction(measurement: Measurement, name: str) -> float | None:
    return compute_time_ratio(measurement, COPY, name)


def compute_gigabytes_per_second(measurement: Measurement, name: str) -> float | None:
    seconds = get_seconds(measurement, name)
    return measurement.ideal_bytes / seconds / 1e9 if seconds and get_seconds(measurement, COPY) else None


def _is_fastest(measurement: Measurement, name: str) -> bool:
    times = [time for other in measurement.outcomes if other != COPY and (time := get_seconds(measurement, other))]
    return name != COPY and len(times) > 1 and get_seconds(measurement, name) == min(times)


def typeset_duration(seconds: float) -> str:
    """Return a duration such as "12.5 µs", for output that need not be ASCII."""
    return format_duration(seconds).replace("us", " µs").replace("ms", " ms")


def build_view_cells(measurement: Measurement, name: str, baseline: str) -> dict[str, Cell]:
    """Return the cell of the implementation `name` for each table view in which it has a value."""
    outcome = measurement.outcomes.get(name, Outcome("unsupported"))
    cells = {}
    if seconds := get_seconds(measurement, name):
        css_class = "best" if _is_fastest(measurement, name) else ""
        cells["time"] = Cell(typeset_duration(seconds), f"±{outcome.spread:.0%}", css_class)
        if bandwidth := compute_gigabytes_per_second(measurement, name):
            text = f"{bandwidth:,.0f}" if bandwidth >= 100 else f"{bandwidth:.3g}"
            cells["bandwidth"] = Cell(text, f"{compute_copy_fraction(measurement, name):.0%}", css_class)
        if name == baseline:
            cells["speed-up"] = Cell(typeset_duration(seconds))
        elif name != COPY and (ratio := compute_time_ratio(measurement, name, baseline)):
            # A result is favorable if an implementation under test is faster, or if a peer is slower.
            css_class = "good" if (ratio < 1) == is_under_test(name) else "bad"
            is_significant = is_significant_change(measurement.outcomes[baseline].samples, outcome.samples)
            cells["speed-up"] = Cell(format_speedup(1, ratio), css_class=css_class if is_significant else "")
    if outcome.wall:
        cells["wall"] = Cell(typeset_duration(outcome.wall))
    if (byte_count := outcome.extra_bytes) is not None:
        text = format_byte_count(byte_count).replace("kB", " kB").replace("MB", " MB")
        cells["memory"] = Cell(f"{byte_count} B" if byte_count < 1e3 else text)
    if outcome.error is not None:
        cells["error"] = Cell(f"{outcome.error:.1e}")
    return cells


def build_cost_rows(run: Run, measurements: Sequence[Measurement]) -> dict[str, list[CostRow]]:
    """Return a row for each correct outcome that has costs, keyed by the dtype and shape of its case."""
    rows: dict[str, list[CostRow]] = {}
    for measurement in measurements:
        for name in list_implementations([measurement]):
            outcome = measurement.outcomes[name]
            if outcome.status == "ok" and outcome.costs:
                cell = Cell()
                if run.emulated and run.capability in PEAK_RATES:
                    ceiling = compute_ceiling(outcome.costs, run.capability)
                    cell = Cell(f"{ceiling.copy_fraction:.0%}", ceiling.bottleneck) if ceiling else Cell("none")
                label = f"{measurement.dtype} {format_shape(measurement.shape)}"
                rows.setdefault(label, []).append(CostRow(name, cell, outcome.costs))
    return rows


def compute_summary_statistics(run: Run, name: str) -> SummaryStatistics:
    measurements = [measurement for measurement in run.measurements if name in measurement.outcomes]
    copy_fractions = list(filter(None, (compute_copy_fraction(measurement, name) for measurement in measurements)))
    time_ratios = (compute_time_ratio(measurement, name, run.baseline) for measurement in measurements)
    worst_errors: dict[str, float] = {}
    for measurement in measurements:
        outcome = measurement.outcomes[name]
        if outcome.status == "ok" and outcome.error is not None:
            worst_errors[measurement.dtype] = max(outcome.error, worst_errors.get(measurement.dtype, 0))
    return SummaryStatistics(
        name=name,
        status_counts=Counter(measurement.outcomes[name].status for measurement in measurements),
        timed_count=sum(bool(get_seconds(measurement, name)) for measurement in measurements),
        fastest_count=sum(_is_fastest(measurement, name) for measurement in measurements),
        median_copy_fraction=median(copy_fractions) if copy_fractions else None,
        time_ratios=[] if name == run.baseline else list(filter(None, time_ratios)),
        worst_errors=worst_errors,
    )


def group_failures(run: Run) -> dict[tuple[str, str], dict[str, list[Case]]]:
    """Return the failed cases by (implementation, status), then by message. Peers come last."""
    failures: dict[tuple[str, str], dict[str, list[Case]]] = {}
    for name in list_implementations(run.measurements):
        for measurement in run.measurements:
            outcome = measurement.outcomes.get(name)
            if outcome and outcome.status not in ("ok", "unsupported"):
                failures.setdefault((name, outcome.status), {}).setdefault(outcome.note, []).append(measurement.case)
    return failures


def build_comparison_rows(runs: Sequence[Run]) -> dict[tuple[Case, str], list[Cell]]:
    """Return one cell per run for each case and implementation under test that at least two runs have."""
    outcomes_by_key: dict[tuple[Case, str], dict[int, Outcome]] = {}
    for run_index, run in enumerate(runs):
        for measurement in run.measurements:
            for name in filter(is_under_test, measurement.outcomes):
                outcomes_by_key.setdefault((measurement.case, name), {})[run_index] = measurement.outcomes[name]
    rows = {}
    for key, outcomes in outcomes_by_key.items():
        if len(outcomes) > 1:
            first_timed = next((outcome for outcome in outcomes.values() if outcome.samples), None)
            rows[key] = [_build_comparison_cell(first_timed, outcomes.get(index)) for index in range(len(runs))]
    return rows


def _build_comparison_cell(reference: Outcome | None, outcome: Outcome | None) -> Cell:
    if outcome is None:
        return Cell()
    if not (reference and reference.seconds and outcome.seconds):
        return Cell(outcome.status, css_class=f"status {outcome.status}")
    if not is_significant_change(reference.samples, outcome.samples):
        return Cell(typeset_duration(outcome.seconds))
    css_class = "bad" if outcome.seconds > reference.seconds else "good"
    return Cell(typeset_duration(outcome.seconds), format_speedup(reference.seconds, outcome.seconds), css_class)
