"""Formats the headline comparison of a run as a Markdown table for the README."""

from collections.abc import Sequence

from softwarp_harness.benchmarking.runs import SOFTWARP_NAME, Measurement
from softwarp_harness.implementations import PEERS
from softwarp_harness.report.metrics import compute_copy_fraction, get_seconds, typeset_duration

_HEADER = """\
| Operation | Shape | Device time | Of the copy rate | Fastest peer | Speed-up | Speed-up in wall time |
|---|---|--:|--:|---|--:|--:|
"""


def format_headline_table(measurements: Sequence[Measurement]) -> str:
    """Return a row for each measurement in which softwarp has a time."""
    return _HEADER + "".join(
        _format_row(measurement) for measurement in measurements if get_seconds(measurement, SOFTWARP_NAME)
    )


def _format_row(measurement: Measurement) -> str:
    outcome = measurement.outcomes[SOFTWARP_NAME]
    assert outcome.seconds
    peer_seconds = {name: seconds for name in PEERS if (seconds := get_seconds(measurement, name))}
    peer_wall_seconds = [wall for name in peer_seconds if (wall := measurement.outcomes[name].wall)]
    fastest_peer = min(peer_seconds, key=peer_seconds.__getitem__, default="")
    copy_fraction = compute_copy_fraction(measurement, SOFTWARP_NAME)
    cells = (
        f"`{measurement.operation}`",
        " x ".join(map(str, measurement.shape)),
        typeset_duration(outcome.seconds),
        f"{copy_fraction:.0%}" if copy_fraction else "",
        fastest_peer,
        f"{peer_seconds[fastest_peer] / outcome.seconds:.2f}x" if fastest_peer else "",
        f"{min(peer_wall_seconds) / outcome.wall:.2f}x" if peer_wall_seconds and outcome.wall else "",
    )
    return f"| {' | '.join(cells)} |\n"
