"""Reads and writes the cost record, which is softwarp-costs.json by default."""

import json
from pathlib import Path

import msgspec

from softwarp_harness.common.outputs import FileFormat, write_atomically
from softwarp_harness.costs.counts import COST_METRICS, PARALLELISM_COSTS, Costs

METHOD_VERSION = "1"  # increment it when a cost changes its meaning, which starts new asv series
TRACKED_COSTS = tuple(name for name, metric in COST_METRICS.items() if metric.is_tracked)
RECORD_FILE = FileFormat("a record of costs", required_keys=("method", "compiler", "cases"))


class CostRecord(msgspec.Struct):
    """Holds the tracked costs of a project. Records with different methods cannot be compared."""

    method: str
    compiler: str
    cases: dict[str, dict[str, int | float]]  # by case name, then by cost name

    @classmethod
    def load(cls, path: Path) -> "CostRecord":
        if not path.exists():
            raise ValueError(f"the record {path} does not exist: run `softwarp record`, and commit that file")
        try:
            return msgspec.convert(json.loads(path.read_bytes()), cls)  # json accepts a byte order mark
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{path} is not {RECORD_FILE.name} ({error})") from None

    def save(self, path: Path) -> None:
        """Write one cost per line, so that a diff of the file shows the effect of a change."""
        write_atomically(path, json.dumps(msgspec.to_builtins(self), indent=2) + "\n", RECORD_FILE)


def format_method(architecture: str, version: str = METHOD_VERSION) -> str:
    """Return the `method` of a record, which is also the version of its asv series."""
    return f"{version} on {architecture}"


def select_tracked_costs(costs: Costs) -> dict[str, float]:
    """Return the tracked costs that were counted, with floats rounded to five significant digits."""
    values = {name: value for name in TRACKED_COSTS if (value := getattr(costs, name)) is not None}
    return {name: value if isinstance(value, int) else float(f"{value:.5g}") for name, value in values.items()}


def convert_to_asv_value(cost_name: str, value: float) -> float:
    """Return the reciprocal of a cost for which lower is worse, since asv treats an increase as a regression."""
    return 1 / value if cost_name in PARALLELISM_COSTS else value
