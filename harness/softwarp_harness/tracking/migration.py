"""Converts the counts that softwarp 0.1 and 0.2 stored in asv's results to the current series."""

import json
import math
from ast import literal_eval
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from softwarp_harness.common.outputs import FileFormat, write_atomically
from softwarp_harness.tracking.cost_record import CostRecord, format_method

ASV_FILE = FileFormat("an asv results file", required_keys=("version",))

_LEGACY_PREFIX = "counts.Counts.track_"
_CURRENT_PREFIX = "kernels.Kernels.track_"
_LEGACY_ARCHITECTURE = "sm_90"
_RENAMED_COSTS = {
    "instructions": "sass_instructions",
    "float64_instructions": "sass_float64_instructions",
    "executed_instructions": "instructions",
    "executed_float64": "float64_instructions",
}


def read_result_files(results_directory: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path and the JSON content of each results file. This works without asv installed."""
    for path in sorted(results_directory.glob("*/*.json")):
        if path.name != "machine.json":
            try:
                content = json.loads(path.read_bytes())
            except ValueError as error:
                raise ValueError(f"{path} is not {ASV_FILE.name} ({error})") from None
            yield path, content


def migrate_results(results_directory: Path) -> int:
    """Rewrite the files that have legacy series, keeping every value, and return how many were rewritten."""
    file_count = 0
    for path, content in read_result_files(results_directory):
        rows = content["results"]
        legacy_names = [name for name in rows if name.startswith(_LEGACY_PREFIX)]
        for legacy_name in legacy_names:
            cost_name = legacy_name.removeprefix(_LEGACY_PREFIX)
            columns = dict(zip(content["result_columns"], rows.pop(legacy_name), strict=False))
            rows.setdefault(_CURRENT_PREFIX + _RENAMED_COSTS.get(cost_name, cost_name), _migrate_row(columns))
        if legacy_names:
            write_atomically(path, json.dumps(content), ASV_FILE)
            file_count += 1
    return file_count


def _migrate_row(columns: dict[str, Any]) -> list[Any]:
    """Return a results row with one case parameter. Release 0.1 had three: operation, dtype and width."""
    cases = [" ".join(str(literal_eval(part)) for part in parts) for parts in product(*columns["params"])]
    values = columns["result"] or [None] * len(cases)
    # NaN marks a parameter combination that is not a case. None marks a failure, which is kept.
    indices = [index for index, value in enumerate(values) if value is None or not math.isnan(value)]
    migrated = {
        name: [column[index] for index in indices] if name != "params" and isinstance(column, list) else column
        for name, column in columns.items()
    }
    migrated["params"] = [[repr(cases[index]) for index in indices]]
    migrated["version"] = format_method(_LEGACY_ARCHITECTURE, columns["version"])
    return list(migrated.values())


def read_legacy_counts(path: Path) -> CostRecord:
    """Convert the file that `python -m softwarp_harness.counts` writes in a commit before 0.3."""
    content = json.loads(path.read_bytes())
    cases = {
        f"{operation} {dtype} {width}": {_RENAMED_COSTS.get(name, name): value for name, value in counts.items()}
        for operation, dtype, width, counts in content["cases"]
    }
    return CostRecord(format_method(_LEGACY_ARCHITECTURE, content["method"]), content["compiler"], cases)
