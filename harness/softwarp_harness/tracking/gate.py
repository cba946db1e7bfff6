"""Compares measured costs with a cost record."""

from collections.abc import Iterator
from typing import NamedTuple

from softwarp_harness.costs.counts import COST_METRICS, PARALLELISM_COSTS, Tolerance
from softwarp_harness.tracking.cost_record import CostRecord

# These replace the default tolerances when the record was made with another compiler.
_COMPILER_TOLERANCES = {
    "registers": Tolerance(absolute=16),
    "instructions": Tolerance(relative=0.15),
    "sass_instructions": Tolerance(relative=0.15),
    "resident_warps": Tolerance(relative=0.6),  # from 64 warps to 40, when 32 registers become 48
    "active_warps": Tolerance(relative=0.6),
}
_COMPILER_WARNING = "The gate allows 16 more registers, 15% more instructions and 37.5% fewer warps."


class GateMessage(NamedTuple):
    text: str
    is_failure: bool = False


def compare_records(old: CostRecord, new: CostRecord) -> Iterator[GateMessage]:
    """Yield a message for each difference between `old` and `new` that exceeds its tolerance."""
    if old.method != new.method:
        yield GateMessage(f"not recorded: method {new.method}; the record has method {old.method}", is_failure=True)
        return
    tolerances = {name: metric.tolerance for name, metric in COST_METRICS.items()}
    if old.compiler != new.compiler:
        tolerances |= _COMPILER_TOLERANCES
        yield GateMessage(
            f"warning: the compiler is {new.compiler}, and the record's was {old.compiler}. {_COMPILER_WARNING}"
        )
    recorded_names = {name for costs in old.cases.values() for name in costs}
    added_names = dict.fromkeys(name for costs in new.cases.values() for name in costs if name not in recorded_names)
    if added_names and old.cases:
        is_required = not added_names.keys() <= set(PARALLELISM_COSTS)  # records of softwarp 0.2 lack these
        yield GateMessage(f"not recorded: {', '.join(added_names)}, for any case", is_failure=is_required)
    for case, costs in new.cases.items():
        label = _format_case(case)
        if case not in old.cases:
            yield GateMessage(f"not recorded: {label}", is_failure=True)
            continue
        for name, new_value in costs.items():
            old_value = old.cases[case].get(name)
            if old_value is None and name not in added_names:
                yield GateMessage(f"not recorded: {label}: {name}", is_failure=True)
            elif old_value is not None and tolerances[name].is_exceeded(old_value, new_value):
                is_regression = COST_METRICS[name].is_regression(old_value, new_value)
                direction = "regression" if is_regression else "improvement"
                yield GateMessage(f"{direction}: {label}: {name} {old_value:g} -> {new_value:g}", is_regression)
    for case in sorted(old.cases.keys() - new.cases.keys()):
        yield GateMessage(f"no longer counted: {_format_case(case)}")


def _format_case(case: str) -> str:
    """Label the width that ends the name of a library case. Other case names end in a shape."""
    prefix, _, size = case.rpartition(" ")
    return f"{prefix}, {size} columns" if size.isdigit() else case
