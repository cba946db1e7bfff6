"""A policy is a JSON file of measured layouts for one GPU architecture. `softwarp tune` writes the user's."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.problem import Footprint, Problem
from softwarp.spec.hardware import Hardware, Target
from softwarp.spec.settings import get_policy_directory

POLICY_FORMAT = 1
SHIPPED_DIRECTORY = Path(__file__).with_name("policies")


@dataclass(frozen=True)
class PolicyEntry:
    """Both ranges are inclusive. Without `rows`, the entry applies to any large input that fills the GPU."""

    footprint: Footprint
    columns: tuple[int, int]
    rows: tuple[int, int] | None
    layout: LayoutChoice

    def applies_to(self, problem: Problem) -> bool:
        return (
            problem.is_contiguous
            and problem.footprint == self.footprint
            and self.columns[0] <= problem.column_count <= self.columns[1]
            and (self.rows is None or self.rows[0] <= problem.row_count <= self.rows[1])
        )


@dataclass(frozen=True)
class Policy:
    format: int
    gpu: str  # the model that was measured
    entries: tuple[PolicyEntry, ...]  # the first that applies is used


def get_policy_path(directory: Path, target: Target) -> Path:
    return directory / "sm_{}{}.json".format(*target)


def read_policy_entries(path: Path) -> tuple[PolicyEntry, ...]:
    """Return the entries in `path`, or none if it does not exist. Raise ValueError or OSError if it is unusable."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return ()
    import msgspec  # only here, since most processes have no policy to read

    document = json.loads(content)  # it detects a byte order mark and UTF-16
    if isinstance(document, dict) and document.get("format") != POLICY_FORMAT:
        raise ValueError(f"its format is {document.get('format')!r}, and this release reads format {POLICY_FORMAT}")
    return msgspec.convert(document, Policy).entries


@cache
def _load_entries(path: Path) -> tuple[PolicyEntry, ...]:
    """Read `path` once per process, so that equal calls get equal layouts and a damaged file warns once."""
    try:
        return read_policy_entries(path)
    except (OSError, RecursionError, ValueError) as error:
        warnings.warn(f"ignoring the policy {path}: {error}. Delete it, and run `softwarp tune`.", stacklevel=2)
        return ()


def find_shipped_entries(problem: Problem, hardware: Hardware) -> Iterable[PolicyEntry]:
    return _find_entries(SHIPPED_DIRECTORY, problem, hardware)


def find_policy_entries(problem: Problem, hardware: Hardware) -> Iterable[PolicyEntry]:
    """Return the entries that apply to `problem`: the user's, then the shipped ones."""
    return *_find_entries(get_policy_directory(), problem, hardware), *find_shipped_entries(problem, hardware)


def _find_entries(directory: Path, problem: Problem, hardware: Hardware) -> list[PolicyEntry]:
    return [entry for entry in _load_entries(get_policy_path(directory, hardware.target)) if entry.applies_to(problem)]
