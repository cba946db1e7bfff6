"""Turns a measured layout into a policy entry, and merges it into the user's policy file."""

import json
from dataclasses import asdict
from pathlib import Path

from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.policy import POLICY_FORMAT, PolicyEntry, read_policy_entries
from softwarp.planning.layouts.problem import Problem
from softwarp.spec.integers import next_power_of_two, round_up
from softwarp_harness.common.outputs import FileFormat, check_output_path, write_atomically

_POLICY_FILE = FileFormat("a policy", required_keys=("format", "entries"))
_FULL_GPU_BYTES = 32 << 20  # from here up, the best layout does not depend on the number of rows


def make_entry(problem: Problem, choice: LayoutChoice) -> PolicyEntry:
    """Return an entry for shapes near `problem`: a quarter octave of widths, and an octave of rows if they are few."""
    step = max(next_power_of_two(problem.column_count) // 8, 1)
    max_columns = round_up(problem.column_count, step)
    max_rows = next_power_of_two(problem.row_count)
    return PolicyEntry(
        footprint=problem.footprint,
        columns=(max_columns - step + 1, max_columns),
        rows=None if problem.input_bytes >= _FULL_GPU_BYTES else (max_rows // 2 + 1, max_rows),
        layout=choice,
    )


def read_for_update(path: Path) -> tuple[PolicyEntry, ...]:
    """Return the entries in `path`. Raise ValueError if it cannot be rewritten without losing its content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        entries = read_policy_entries(path)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"cannot update the policy {path}: {error}. Delete it or move it.") from None
    check_output_path(path, _POLICY_FILE)
    return entries


def save_entry(path: Path, entry: PolicyEntry, gpu_name: str) -> None:
    """Add `entry` to the policy in `path`, replacing the one for the same calls."""
    by_key = {(item.footprint, item.columns, item.rows): item for item in (*read_for_update(path), entry)}
    # An entry with a range of rows is more specific, so it comes first.
    entries = sorted(by_key.values(), key=lambda item: (item.rows is None, repr(item.footprint), item.columns))
    lines = ",\n".join(json.dumps(asdict(item)) for item in entries)
    text = f'{{"format": {POLICY_FORMAT}, "gpu": {json.dumps(gpu_name)}, "entries": [\n{lines}\n]}}\n'
    write_atomically(path, text, _POLICY_FILE)
