"""Groups measurements into sweeps over width. Bandwidth also depends on input size, so a sweep holds that fixed."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple

from softwarp_harness.benchmarking.runs import COPY, Measurement
from softwarp_harness.cases import Case

_MIN_WIDTH_COUNT = 3
_MAX_SIZE_RATIO = 1.5


class WidthSweep(NamedTuple):
    caption: str  # what the cases have in common
    measurements: list[Measurement]  # one for each width, in ascending order


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def has_copy_time(measurement: Measurement) -> bool:
    return COPY in measurement.outcomes and bool(measurement.outcomes[COPY].samples)


def find_sweeps(measurements: Sequence[Measurement]) -> tuple[list[WidthSweep], list[Measurement]]:
    """Return one operation's sweeps at a fixed size or row count, and the measurements that are in no sweep."""
    sweeps = []
    swept_cases: set[Case] = set()
    for dtype, same_dtype in group_by(filter(has_copy_time, measurements), lambda result: result.dtype).items():
        candidates = [
            (f"about {format_si(prod(group[len(group) // 2].shape))} elements", group)
            for group in _group_by_similar_size(same_dtype)
        ]
        for row_count, group in group_by(same_dtype, lambda result: prod(result.shape[:-1])).items():
            candidates.append((f"{row_count:,} row{'s' * (row_count != 1)}", group))
        for description, group in candidates:
            by_width = {measurement.shape[-1]: measurement for measurement in group}
            cases = {measurement.case for measurement in by_width.values()}
            if len(by_width) >= _MIN_WIDTH_COUNT and not cases <= swept_cases:
                sweeps.append(WidthSweep(f"{dtype}, {description}", [by_width[width] for width in sorted(by_width)]))
                swept_cases |= cases
    return sweeps, [measurement for measurement in measurements if measurement.case not in swept_cases]


def sort_in_chart_order(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Return the measurements of each sweep, then the remaining ones, each group sorted by width."""
    sweeps, remaining = find_sweeps(sorted(measurements, key=lambda result: (result.dtype, result.shape[::-1])))
    swept = {measurement.case: measurement for sweep in sweeps for measurement in sweep.measurements}
    return [*swept.values(), *remaining]


def _group_by_similar_size(measurements: Sequence[Measurement]) -> list[list[Measurement]]:
    groups: list[list[Measurement]] = []
    for measurement in sorted(measurements, key=lambda result: -prod(result.shape)):
        if not groups or prod(groups[-1][0].shape) > _MAX_SIZE_RATIO * prod(measurement.shape):
            groups.append([])
        groups[-1].append(measurement)
    return groups


def format_si(value: float) -> str:
    """Return `value` with three significant digits and an SI prefix, such as "50.3k"."""
    scale, prefix = next((unit for unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= unit[0]), (1, ""))
    return f"{value / scale:.3g}{prefix}"
