import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from softwarp_harness.benchmarking.runs import COPY, Run
from softwarp_harness.report.advice import format_advice
from softwarp_harness.report.changes import (
    DEFAULT_THRESHOLD,
    Change,
    OutcomePair,
    find_added_failures,
    find_changes,
    index_outcomes,
    is_same_emulated_gpu,
    is_under_test,
    match_outcomes,
)
from softwarp_harness.terminal import exit_on_error, print_message, print_renderable


def compare(
    old: Annotated[Path, Argument(help="A run file from `softwarp bench --json`.", metavar="OLD", readable=False)],
    new: Annotated[Path, Argument(help="The run file to compare with OLD.", metavar="NEW", readable=False)],
    threshold: Annotated[
        str, Option(help="The smallest change in time to report.", metavar="PERCENT")
    ] = f"{DEFAULT_THRESHOLD:.0%}",
) -> None:
    """List the changes between two runs. Exit with 1 if softwarp or one of your functions regressed."""
    with exit_on_error():
        time_threshold = _parse_percentage(threshold)
        old_run = Run.load(old)
        new_run = Run.load(new)
        pairs = match_outcomes(old_run, new_run)
        if not pairs:
            raise ValueError(
                f"{old} and {new} have nothing in common: measure the same operations, dtypes and shapes in both"
            )
    changes = [change for pair in pairs for change in find_changes(pair, time_threshold)]
    added_failures = find_added_failures(old_run, new_run)
    regression_count = len(added_failures) + sum(change.is_regression for change in changes)
    if changes:
        print_renderable(_build_change_table(changes))
    # The notes and the summary come last, where a long table cannot push them off the screen.
    for line in (
        *_describe_unmatched("OLD", old_run, new_run),
        *_describe_unmatched("NEW", new_run, old_run),
        *(f"REGRESSION: {name} {outcome.status} on {case}: {outcome.note}" for case, name, outcome in added_failures),
        *_describe_persistent_failures(pairs),
        *_list_new_advice(old_run, new_run, changes),
        *_describe_environment_changes(old_run, new_run, changes),
        _describe_coverage(pairs, time_threshold),
        _format_summary(regression_count, sum(not change.is_regression for change in changes)),
    ):
        print_message(line)
    if regression_count:
        raise typer.Exit(1)


def _parse_percentage(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise ValueError(f"--threshold must be a percentage, such as 5 or 2.5%: got {text!r}")
    return percent / 100


def _build_change_table(changes: list[Change]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0, pad_edge=False)
    for header in ("", "case", "function", "quantity", "old", "new", "change"):
        table.add_column(header, overflow="fold", justify="right" if header in ("old", "new") else "left")
    for change in sorted(changes, key=lambda change: (not change.is_regression, not is_under_test(change.pair.name))):
        cells = str(change.pair.case), change.pair.name, change.quantity, change.old, change.new, change.summary
        style = "red" if change.is_regression else "" if is_under_test(change.pair.name) else "dim"
        table.add_row("REGRESSION" if change.is_regression else "", *map(Text, cells), style=style)
    return table


def _describe_unmatched(label: str, run: Run, other_run: Run) -> Iterator[str]:
    """Yield a line for each case and implementation that `run` has and `other_run` lacks."""
    other_outcomes = index_outcomes(other_run)
    case_counts = Counter[str]()
    for case, outcomes in index_outcomes(run).items():
        if case in other_outcomes:
            case_counts.update(name for name in outcomes if name != COPY and name not in other_outcomes[case])
        else:
            statuses = {name: outcome.status for name, outcome in outcomes.items() if is_under_test(name)}
            failures = "".join(f" ({name} {status})" for name, status in statuses.items() if status != "ok")
            yield f"Only in {label}: {case}{failures}"
    for name, case_count in case_counts.items():
        yield f"Only in {label}: {name}, on {_format_count(case_count, 'case')}"


def _describe_persistent_failures(pairs: list[OutcomePair]) -> Iterator[str]:
    for case, name, old, new, _ in pairs:
        if is_under_test(name) and old.status == new.status and new.status not in ("ok", "unsupported"):
            yield f"In both runs: {name} {new.status} on {case}"


def _list_new_advice(old: Run, new: Run, changes: list[Change]) -> list[str]:
    """Return the advice that only `new` gets, for the functions that have costs and regressed."""
    regressed_names = {change.pair.name for change in changes if change.is_regression and change.pair.has_costs}
    old_advice = format_advice(old)
    return [line for key, line in format_advice(new).items() if key[0] in regressed_names and key not in old_advice]


def _describe_environment_changes(old: Run, new: Run, changes: list[Change]) -> Iterator[str]:
    """Yield the differences in software and hardware that could explain a change."""
    if versions := _format_differences(old.software, new.software):
        yield f"The software differs: {versions}."
    if old.source_digest == new.source_digest:
        yield "softwarp's sources are the same in both runs."
    for label, run in ("OLD", old), ("NEW", new):
        if throttled := [measurement.throttled for measurement in run.measurements if measurement.throttled]:
            reasons = ", ".join(sorted(set().union(*throttled)))
            yield f"{label} was throttled on {_format_count(len(throttled), 'case')}: {reasons}."
    if (old.emulated or new.emulated) and not is_same_emulated_gpu(old, new):
        yield "Costs are not compared: that needs two runs on the same emulated GPU."
    if old.hardware["name"] != new.hardware["name"]:
        yield f"The hardware differs: {old.hardware['name']} -> {new.hardware['name']}. This can change times."
    elif details := _format_differences(old.hardware, new.hardware):
        yield f"The hardware differs: {details}. This can change times."
    elif copy_count := sum(change.pair.name == COPY for change in changes):
        yield f"The copy's time changed on {_format_count(copy_count, 'case')}: the GPU's state or load differed."


def _format_differences(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    changed_keys = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return ", ".join(f"{key} {old.get(key, 'none')} -> {new.get(key, 'none')}" for key in changed_keys)


def _describe_coverage(pairs: list[OutcomePair], threshold: float) -> str:
    prefix = f"Compared {_format_count(len({pair.case for pair in pairs}), 'case')}"
    if counted_cases := {pair.case for pair in pairs if pair.has_costs}:
        return f"{prefix}, {len(counted_cases)} with costs. The emulator counts costs and measures no times."
    if timed_cases := {pair.case for pair in pairs if pair.has_times}:
        return f"{prefix}, {len(timed_cases)} with times. Listed changes exceed the noise and {threshold * 100:g}%."
    return f"{prefix} by status and error only: none has times in both runs."


def _format_summary(regression_count: int, other_count: int) -> str:
    if not regression_count and not other_count:
        return "No regression: nothing changed."
    regressions = _format_count(regression_count, "regression") if regression_count else "No regression"
    return f"{regressions}, {_format_count(other_count, 'other change')}."


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
