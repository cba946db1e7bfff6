"""Draws the report's charts. Captions and legends are HTML, so Matplotlib never parses a user's text as math."""

import io
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from math import nan
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from softwarp_harness.benchmarking.runs import COPY, Measurement
from softwarp_harness.implementations import PEERS, SOFTWARP_NAME
from softwarp_harness.report.grouping import WidthSweep, find_sweeps, format_si, group_by, has_copy_time
from softwarp_harness.report.metrics import (
    compute_copy_fraction,
    compute_gigabytes_per_second,
    get_seconds,
    list_implementations,
)
from softwarp_harness.report.table import format_shape

_GREY = "#7b8494"  # like the colors below, it is legible on both light and dark backgrounds
_RC_PARAMS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "softwarp",  # makes the output deterministic
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _GREY),
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.2,
    "ytick.major.size": 0,
}


class PlotStyle(NamedTuple):
    color: str
    marker: str
    glyph: str  # the marker as a character, for HTML legends


class Chart(NamedTuple):
    caption: str
    uri: str
    legend_names: list[str]


_PEER_STYLES = (
    PlotStyle("#1b9e77", "s", "■"),
    PlotStyle("#e6771a", "^", "▲"),
    PlotStyle("#c4a000", "v", "▼"),
    PlotStyle("#9a6fdb", "D", "◆"),
    PlotStyle("#22aec8", "P", "✚"),
    PlotStyle("#7f8fb8", "<", "◀"),
    PlotStyle("#b8474f", ">", "▶"),
    PlotStyle("#d97fd0", "d", "⧫"),
)
_USER_STYLES = (
    PlotStyle("#e0368c", "*", "★"),
    PlotStyle("#a8703c", "X", "✖"),
    PlotStyle("#7aa62b", "p", "⬟"),
    PlotStyle("#d9453a", "h", "⬢"),
)


def assign_plot_styles(names: Iterable[str]) -> dict[str, PlotStyle]:
    """Return a style for each name. softwarp, the copy and each peer get the same style in every report."""
    styles = {SOFTWARP_NAME: PlotStyle("#2f7bf0", "o", "●"), COPY: PlotStyle(_GREY, "", "╌")}
    styles |= dict(zip(PEERS, _PEER_STYLES, strict=True))
    return styles | dict(zip(dict.fromkeys(name for name in names if name not in styles), cycle(_USER_STYLES)))


def build_charts(measurements: Sequence[Measurement], styles: Mapping[str, PlotStyle]) -> list[Chart]:
    """Return a line chart for each width sweep of one operation, and dot charts for its other timed cases."""
    sweeps, remaining = find_sweeps([measurement for measurement in measurements if _list_timed_names([measurement])])
    charts = []
    with style.context(["default", _RC_PARAMS]):
        for sweep in sweeps:
            uri = _encode_data_uri(plot_bandwidth(sweep, styles))
            charts.append(Chart(sweep.caption, uri, [*_list_timed_names(sweep.measurements), COPY]))
        groups = group_by(remaining, lambda measurement: (measurement.dtype, has_copy_time(measurement)))
        for (dtype, has_copy), group in groups.items():
            uri = _encode_data_uri(plot_by_shape(group, styles))
            charts.append(Chart(f"{dtype}, by shape", uri, _list_timed_names(group) + [COPY] * has_copy))
    return charts


def save_headline_chart(measurements: Sequence[Measurement], path: Path) -> None:
    """Write an SVG chart of the fraction of the copy rate that softwarp and each peer reach."""
    measurements = list(filter(has_copy_time, measurements))
    with style.context(["default", _RC_PARAMS]):
        axes = plot_by_shape(measurements, assign_plot_styles(())) if measurements else _create_axes(height=1)
        labels = [f"{measurement.operation} {format_shape(measurement.shape[:2])}" for measurement in measurements]
        axes.set_yticks(range(len(measurements)), labels)
        figure = axes.figure
        assert isinstance(figure, Figure)
        figure.set_size_inches(8.4, figure.get_figheight() + 0.4)
        names = _list_timed_names(measurements)
        figure.legend(
            axes.lines[: len(names)], names, loc="outside upper right", ncols=6, frameon=False, labelcolor=_GREY
        )
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})


def plot_bandwidth(sweep: WidthSweep, styles: Mapping[str, PlotStyle]) -> Axes:
    """Plot bandwidth against width for each implementation and for the copy."""
    axes = _create_axes(height=2.9)
    widths = [measurement.shape[-1] for measurement in sweep.measurements]
    copy_rates = _compute_series(compute_gigabytes_per_second, sweep.measurements, COPY)
    axes.plot(widths, copy_rates, color=_GREY, linestyle="--", linewidth=1.2)
    axes.fill_between(widths, copy_rates, color=_GREY, alpha=0.06, linewidth=0)
    for name in _list_timed_names(sweep.measurements):
        rates = _compute_series(compute_gigabytes_per_second, sweep.measurements, name)
        axes.plot(widths, rates, linewidth=2.2 if name == SOFTWARP_NAME else 1.2, **_get_marker_options(name, styles))
    axes.set(xlabel="width (columns)", ylabel="GB/s", ylim=(0, 1.05 * axes.dataLim.y1))
    _set_log_x_axis(axes)
    return axes


def plot_by_shape(measurements: Sequence[Measurement], styles: Mapping[str, PlotStyle]) -> Axes:
    """Plot a row of dots for each shape: the fraction of the copy rate if the copy was timed, or else the time."""
    axes = _create_axes(height=0.75 + 0.3 * len(measurements))
    positions = range(len(measurements))
    has_copy = has_copy_time(measurements[0])
    for name in _list_timed_names(measurements):
        values = _compute_series(compute_copy_fraction if has_copy else _get_microseconds, measurements, name)
        axes.plot(values, positions, linestyle="", **_get_marker_options(name, styles))
    axes.set_yticks(positions, [format_shape(measurement.shape) for measurement in measurements])
    axes.set_ylim(len(measurements) - 0.5, -0.5)
    if has_copy:
        axes.axvline(1, color=_GREY, linestyle="--", linewidth=1.2)
        axes.set(xlabel="bandwidth relative to a copy", xlim=(0, 1.05 * max(axes.dataLim.x1, 1)))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        axes.set(xlabel="device time in µs: lower is better")
        _set_log_x_axis(axes)
    return axes


def _get_microseconds(measurement: Measurement, name: str) -> float | None:
    seconds = get_seconds(measurement, name)
    return seconds and seconds * 1e6


def _compute_series(
    compute_value: Callable[[Measurement, str], float | None], measurements: Sequence[Measurement], name: str
) -> list[float]:
    """Return one value per measurement. A missing value is NaN, which leaves a gap in a line."""
    return [compute_value(measurement, name) or nan for measurement in measurements]


def _list_timed_names(measurements: Sequence[Measurement]) -> list[str]:
    names = list_implementations(measurements)
    return [name for name in names if any(get_seconds(measurement, name) for measurement in measurements)]


def _get_marker_options(name: str, styles: Mapping[str, PlotStyle]) -> dict[str, Any]:
    color, marker, _ = styles[name]
    size = 8 if marker == "*" else 6 if name == SOFTWARP_NAME else 4.5
    return {"color": color, "marker": marker, "markersize": size, "markeredgewidth": 0}


def _create_axes(height: float) -> Axes:
    return Figure(figsize=(4.6, height), layout="constrained").subplots()


def _set_log_x_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    axes.xaxis.set_major_formatter(lambda value, _: format_si(value))
    axes.xaxis.set_minor_locator(NullLocator())


def _encode_data_uri(axes: Axes) -> str:
    """Return the figure as a data URI. Unlike inline SVG, an image keeps its ids and styles out of the page."""
    svg = io.BytesIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
