"""Formats a run as tables for the terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from softwarp_harness.benchmarking.runs import COPY, Measurement, Outcome, Run
from softwarp_harness.costs.table import HEADERS, format_cost_cells
from softwarp_harness.implementations import SOFTWARP_NAME

_TIMING_HEADERS = ("time", "wall", "extra memory", "GB/s", "of copy")


def create_table(title: str, label_headers: Sequence[str], numeric_headers: Sequence[str]) -> Table:
    """Return an empty table with left-aligned label columns, followed by right-aligned numeric columns."""
    table = Table(title=Text(title), box=box.SIMPLE_HEAD, padding=0, pad_edge=False)
    for header in label_headers:
        table.add_column(header, overflow="fold")
    for header in numeric_headers:
        table.add_column(header, justify="right", overflow="fold")
    return table


def build_results_table(run: Run) -> Table:
    """Return a table of the errors in `run`, and of its times if it has any."""
    is_timed = any(outcome.samples for measurement in run.measurements for outcome in measurement.outcomes.values())
    timing_headers = (*_TIMING_HEADERS, f"than {run.baseline}") if is_timed else ()
    label_headers = "operation", "dtype", "shape", "function"
    table = create_table(run.hardware["name"], label_headers, (*timing_headers, "worst error"))
    for measurement in run.measurements:
        case_cells = [measurement.operation, measurement.dtype, format_shape(measurement.shape)]
        for name, outcome in measurement.outcomes.items():
            if name == COPY or outcome.status == "unsupported":
                continue
            cells = [*[""] * len(timing_headers), _format_error(outcome)]
            if outcome.status != "ok":
                cells[0] = outcome.status
            elif outcome.samples:
                cells[:-1] = _format_timing_cells(measurement, name, run.baseline)
            table.add_row(*map(Text, (*case_cells, name, *cells)), style=_select_row_style(name, outcome))
            case_cells = [""] * len(case_cells)
    return table


def build_cost_tables(run: Run) -> Group:
    """Return the costs in an emulated `run`, with one table for each operation and dtype to save width."""
    assert run.capability
    tables = []
    for (operation, dtype), measurements in groupby(run.measurements, lambda result: (result.operation, result.dtype)):
        table = create_table(
            f"{operation}, {dtype}, {run.hardware['name']}", ("shape", "function"), (*HEADERS, "error")
        )
        for measurement in measurements:
            shape = format_shape(measurement.shape)
            for name, outcome in measurement.outcomes.items():
                if outcome.status == "unsupported":
                    continue
                if outcome.costs:
                    cells = format_cost_cells(outcome.costs, run.capability)
                else:
                    cells = ["uncounted" if outcome.status == "ok" else outcome.status, *[""] * (len(HEADERS) - 1)]
                row = shape, name, *cells, _format_error(outcome)
                table.add_row(*map(Text, row), style=_select_row_style(name, outcome))
                shape = ""
        tables.append(table)
    return Group(*tables)


def _format_error(outcome: Outcome) -> str:
    return "" if outcome.error is None else f"{outcome.error:.1e}"


def _select_row_style(name: str, outcome: Outcome) -> str:
    if outcome.status in ("wrong", "crashed"):
        return "red"
    return "bold" if name == SOFTWARP_NAME else "" if outcome.status == "ok" else "dim"


def _format_timing_cells(measurement: Measurement, name: str, baseline: str) -> list[str]:
    outcome = measurement.outcomes[name]
    seconds = outcome.seconds
    baseline_seconds = measurement.outcomes.get(baseline, Outcome()).seconds
    copy_fraction = measurement.get_copy_rate_fraction(name)
    assert seconds
    return [
        f"{format_duration(seconds)}±{outcome.spread:.0%}{'*' if measurement.throttled else ''}",
        format_duration(outcome.wall) if outcome.wall else "",
        "" if outcome.extra_bytes is None else format_byte_count(outcome.extra_bytes),
        f"{measurement.ideal_bytes / seconds / 1e9:.0f}" if copy_fraction else "",
        f"{copy_fraction:.0%}" if copy_fraction else "",
        format_speedup(baseline_seconds, seconds) if baseline_seconds and name != baseline else "",
    ]


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def format_duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}us" if seconds < 1e-3 else f"{seconds * 1e3:.2f}ms"


def format_speedup(old_seconds: float, new_seconds: float) -> str:
    if new_seconds > old_seconds:
        return f"{new_seconds / old_seconds:.2f}x slower"
    return f"{old_seconds / new_seconds:.2f}x faster"


def format_byte_count(byte_count: int) -> str:
    return f"{byte_count / 1e3:.0f}kB" if byte_count < 1e6 else f"{byte_count / 1e6:.0f}MB"
