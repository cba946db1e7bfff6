"""Renders the HTML report from its Jinja templates."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from softwarp_harness.benchmarking.hardware import SIMULATOR_NAME
from softwarp_harness.benchmarking.runs import COPY, Run
from softwarp_harness.costs.counts import COST_METRICS
from softwarp_harness.report import charts, metrics
from softwarp_harness.report.advice import collect_advice
from softwarp_harness.report.changes import is_under_test
from softwarp_harness.report.grouping import group_by, has_copy_time, sort_in_chart_order
from softwarp_harness.report.table import format_speedup

# The label and the description of each table view. The keys are those of `metrics.build_view_cells`.
_VIEWS = {
    "time": ("Device time", "Median device time, ± half the interquartile range. The fastest is highlighted."),
    "bandwidth": ("Bandwidth", "Ideal bytes per second in GB/s, and relative to a copy of as many bytes."),
    "speed-up": ("Speed-up", "Time relative to the baseline, whose own time is shown. Ties are not colored."),
    "wall": ("Wall time", "Host time per call, for back-to-back calls."),
    "memory": ("Extra memory", "Peak device memory, excluding the inputs and the results."),
    "error": ("Error", "The worst relative error against the reference."),
}
# The costs take two tables, since one would be wider than the page.
_RATIOS_CAPTION = (
    "Costs. Bytes, distinct sectors, instructions and wavefronts are per ideal byte: one read of each input and one "
    "write of each result. Sectors requested are per requested byte, and fences are per warp of the main launch."
)
_COUNTS_CAPTION = (
    "Launches and resources. Registers through load waits describe the main launch. "
    "Resident warps, active SMs and active warps are better when higher."
)


def render_report(labels: Sequence[str], runs: Sequence[Run]) -> str:
    """Return a self-contained HTML page with one section per run, titled by the corresponding label."""
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    styles = charts.assign_plot_styles(
        name for run in runs for measurement in run.measurements for name in measurement.outcomes
    )
    # Run files have no SASS counts: only the gate measures those.
    cost_metrics = {name: metric for name, metric in COST_METRICS.items() if not name.startswith(("sass_", "tensor_"))}
    return environment.get_template("page.html").render(
        sections=[_build_section(label, run, styles) for label, run in zip(labels, runs, strict=True)],
        comparison_rows=metrics.build_comparison_rows(runs),
        hardware_differs=any(run.hardware != runs[0].hardware for run in runs),
        styles=styles,
        build_view_cells=metrics.build_view_cells,
        format_speedup=format_speedup,
        is_under_test=is_under_test,
        all_views=_VIEWS,
        cost_tables={
            _RATIOS_CAPTION: {name: metric for name, metric in cost_metrics.items() if metric.format_spec != "d"},
            _COUNTS_CAPTION: {name: metric for name, metric in cost_metrics.items() if metric.format_spec == "d"},
        },
    )


def _build_section(label: str, run: Run, styles: dict[str, charts.PlotStyle]) -> dict[str, Any]:
    summaries = [
        metrics.compute_summary_statistics(run, name) for name in metrics.list_implementations(run.measurements)
    ]
    is_timed = any(summary.timed_count for summary in summaries)
    unavailable = {summary.name for summary in summaries if summary.status_counts.keys() <= {"missing", "unsupported"}}
    operations = []
    for operation, group in group_by(run.measurements, lambda measurement: measurement.operation).items():
        measurements = sort_in_chart_order(group)
        names = [name for name in metrics.list_implementations(measurements) if name not in unavailable]
        operations.append(
            {
                "name": operation,
                "by_dtype": group_by(measurements, lambda measurement: measurement.dtype),
                "implementations": names + [COPY] * any(map(has_copy_time, measurements)),
                "charts": charts.build_charts(measurements, styles),
                "cost_rows": metrics.build_cost_rows(run, measurements),
            }
        )
    return {
        "label": label,
        "run": run,
        "is_simulated": run.hardware["name"] == SIMULATOR_NAME,
        "is_timed": is_timed,
        "views": _VIEWS if is_timed else {"error": _VIEWS["error"]},
        "environment": _describe_environment(run),
        "throttled": [measurement.throttled for measurement in run.measurements if measurement.throttled],
        "dtypes": sorted({measurement.dtype for measurement in run.measurements}),
        "summaries": summaries,
        "failures": metrics.group_failures(run),
        "advice": collect_advice(run),
        "operations": operations,
    }


def _describe_environment(run: Run) -> dict[str, Any]:
    """Return the hardware properties and software versions of `run`, formatted for display."""
    properties = {}
    for key, value in run.hardware.items():
        if key in ("name", "emulated"):  # the section's heading shows both
            continue
        if key.endswith("_bytes") and isinstance(value, int):
            key = key.removesuffix("_bytes")
            value = f"{value / 2**30:.3g} GiB" if value >= 2**30 else f"{value / 2**20:.4g} MiB"
        properties[key.replace("_", " ")] = value
    if clocks := sorted({measurement.sm_clock_mhz for measurement in run.measurements if measurement.sm_clock_mhz}):
        properties["SM clock"] = f"{clocks[0]} MHz" if len(clocks) == 1 else f"{clocks[0]} to {clocks[-1]} MHz"
    return properties | run.software | {"sources": run.source_digest[:12]}
