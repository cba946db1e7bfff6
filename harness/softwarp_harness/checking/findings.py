"""Defines the report of `check`, and formats it as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from softwarp_harness.checking.edge_cases import EdgeCase
from softwarp_harness.checking.run_case import Failure, FailureType
from softwarp_harness.references.accuracy import Array

_INDENT = " " * 8


class Finding(NamedTuple):
    """Holds the result of one category of edge cases in one dtype.

    Attributes
    ----------
    kind : str
        The category, such as ``"masks"``.
    dtype, variant : str
        The input's dtype, and the values of the function's parameters, such as ``"block=64"``.
    trial : EdgeCase or None
        The smallest failing case. ``trial.arrays`` holds its inputs.
    failure : Failure or None
        The failure on `trial`, with its ``message`` and the ``actual`` and ``expected`` results.
    note : str
        The inputs that were skipped, or the earlier category that has the same failure.
    """

    kind: str
    dtype: str
    trial: EdgeCase | None = None
    failure: Failure | None = None
    note: str = ""
    cut_short: bool = False  # whether the time limit expired before its last input
    was_run: bool = True  # false if the user's `reference` or `inputs` failed on all of its cases
    variant: str = ""
    input_names: Sequence[str] = ()

    @property
    def status(self) -> str:
        return "FAULT" if self.failure else "short" if self.cut_short else "ok" if self.was_run else "none"

    def __str__(self) -> str:
        heading = f"{self.status:6}  " + " ".join(filter(None, (self.variant, self.dtype, self.kind)))
        if self.note or not (self.trial and self.failure):
            return f"{heading} ({self.note})" if self.note else heading
        details = _format_details(self.trial, self.failure, self.input_names)
        return "\n".join([f"{heading}: {self.failure.message}", *details])


def _format_details(edge_case: EdgeCase, failure: Failure, input_names: Sequence[str]) -> Iterator[str]:
    if failure.type is FailureType.COMPILE_ERROR:
        return
    if failure.autotune_configs:
        yield f"{_INDENT}autotune configuration: {failure.autotune_configs}"
    view = f", as a view {edge_case.view}" if edge_case.view else ""
    yield f"{_INDENT}smallest failing input: {edge_case.shape_text}{view}"
    if failure.emulator_fault:  # such a fault seldom depends on the values
        return
    inputs = zip(chain(input_names, repeat("input")), edge_case.arrays, strict=False)
    for name, array in (*inputs, ("got", failure.actual), ("expected", failure.expected)):
        if array is not None and array.size:
            yield _format_array(f"{_INDENT}{name:8} ", array)


def _format_array(label: str, array: Array) -> str:
    digits = {2: 5, 4: 8}.get(array.itemsize, 9)
    with np.printoptions(threshold=24, linewidth=120, formatter={"all": f"{{:.{digits}g}}".format}):
        return label + np.array2string(array.astype(np.float64), separator=", ", prefix=label)


@dataclass
class Report:
    """Holds the result of `check`. ``str(report)`` gives the text that ``softwarp check`` prints.

    Attributes
    ----------
    name, operation : str
        The function's name, and the operation that it was checked as.
    findings : list of Finding
        One item for each category, dtype and combination of parameter values that was run.
    environment : str
        The device, the array library and the preconditions that were used.
    hints : list of str
        The undeclared preconditions that would explain some of the faults.
    """

    name: str
    operation: str
    findings: list[Finding] = field(default_factory=list)
    planned_count: int = 0  # of findings. After some failures, the remaining categories are skipped
    environment: str = ""
    hints: list[str] = field(default_factory=list)

    def add_finding(self, finding: Finding) -> Finding:
        """Append and return `finding`. If it repeats an earlier failure, its note refers to that one."""
        for earlier in self.faults:
            if str(earlier._replace(kind=finding.kind, variant=finding.variant)) == str(finding):
                suffix = f" with {earlier.variant}" if earlier.variant != finding.variant else ""
                finding = finding._replace(note=f"the same as in {earlier.kind}{suffix}")
                break
        self.findings.append(finding)
        return finding

    @property
    def faults(self) -> list[Finding]:
        """Return the findings in which the function failed."""
        return [finding for finding in self.findings if finding.failure]

    @property
    def cut_short(self) -> list[Finding]:
        """Return the findings whose time limit expired before their last input."""
        return [finding for finding in self.findings if finding.cut_short]

    @property
    def summary(self) -> str:
        run_count = sum(finding.was_run for finding in self.findings)
        parts = [f"{self.name} as {self.operation}: faults in {len(self.faults)} of {run_count} categories"]
        if skipped_count := self.planned_count - run_count:
            parts.append(f"{skipped_count} more skipped")
        if self.cut_short:
            parts.append(f"{len(self.cut_short)} reached the time limit and may hide faults: increase --seconds")
        return "\n".join(["; ".join(parts), *(f"hint: {hint}" for hint in self.hints)])

    def __str__(self) -> str:
        findings = self.cut_short + self.faults if self.faults else self.findings
        return "\n".join([self.summary, self.environment, *map(str, findings)])


class CheckError(AssertionError):
    """`check` found a fault, or a category reached its time limit.

    Attributes
    ----------
    report : Report
        The findings. ``report.faults`` has the failures, and ``report.cut_short`` the incomplete categories.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report
