"""Detects faults that a precondition or tf32 products would explain, and suggests the option that declares them."""

import sys
from collections.abc import Callable, Sequence

from softwarp_harness import emulator
from softwarp_harness.cases.preconditions import Preconditions
from softwarp_harness.checking.edge_cases import ORDINARY_WIDTH, EdgeCase
from softwarp_harness.checking.findings import Finding
from softwarp_harness.checking.instrumentation import is_in_emulator
from softwarp_harness.checking.run_case import FailureType, FunctionUnderTest, run_case

_RANDOM_CATEGORIES = "ordinary", "precision", "widths", "long-rows"
_MAX_SUGGESTED_MULTIPLE = 256
_TF32_HINT = (
    "its error is that of tf32 products, which tl.dot uses on float32 unless input_precision='ieee': "
    "if that is intended, pass --product-dtype tf32"
)

type WidthTest = Callable[[int], bool]  # whether the function is correct on ordinary values of that width


def suggest_precondition(declared: Preconditions, passes_width: WidthTest, faults: Sequence[Finding]) -> str | None:
    """Return a hint if a required multiple or a maximum width explains one of `faults`."""
    for finding in faults:
        if finding.kind not in _RANDOM_CATEGORIES or not (finding.trial and finding.failure):
            continue
        if finding.failure.type in (FailureType.HANG, FailureType.COMPILE_ERROR):
            return None
        if finding.kind == "ordinary":
            return suggest_multiple(declared, passes_width, min_multiple=2 * ORDINARY_WIDTH)
        if hint := suggest_multiple(declared, passes_width):
            return hint
        is_rejected = finding.failure.type is FailureType.EXCEPTION or finding.failure.emulator_fault == "limit"
        if is_rejected and (hint := _suggest_max_columns(declared, passes_width, finding.trial.case.shape[1])):
            return hint
    return None


def suggest_multiple(declared: Preconditions, passes_width: WidthTest, min_multiple: int = 1) -> str | None:
    """Return a hint if the function passes on multiples of an even number, and fails on odd multiples of its half."""
    multiple = declared.multiple_of
    while multiple < min_multiple or not passes_width(3 * multiple):
        multiple *= 2
        if multiple > _MAX_SUGGESTED_MULTIPLE or 5 * multiple > declared.max_width:
            return None
    if multiple == declared.multiple_of or not passes_width(5 * multiple):
        return None
    if any(passes_width(factor * multiple // 2) for factor in (3, 5, 7)):
        return None
    return (
        f"it passes only on widths that are multiples of {multiple}: if that is intended, pass --multiple-of {multiple}"
    )


def _suggest_max_columns(declared: Preconditions, passes_width: WidthTest, failing_width: int) -> str | None:
    # The shrinker may have stopped before the smallest failing width, so the preceding power of two is tried too.
    for limit in map(declared.round_down, (failing_width - 1, 1 << (failing_width - 1).bit_length() >> 1)):
        if limit and passes_width(limit) and not any(map(passes_width, (limit + 1, 2 * limit))):
            return f"it rejects widths above {limit}: if that is intended, pass --max-columns {limit}"
    return None


def suggest_product_dtype(function: FunctionUnderTest, edge_case: EdgeCase) -> str | None:
    """Return a hint if tf32 products explain the wrong value on `edge_case`. Call this in the kernels' process."""
    case = edge_case.case
    if not case.definition or case.definition.product_dtype or case.dtype != "float32":
        return None
    relaxed_case = edge_case._replace(case=case._replace(definition=case.definition._replace(product_dtype="tf32")))
    if is_in_emulator():
        with emulator.recording() as launches:
            failure = run_case(function, relaxed_case)
        is_explained = not failure and any(launch.tensor_multiply_adds for launch in launches)
    else:
        is_explained = "triton" in sys.modules and not run_case(function, relaxed_case)
    return _TF32_HINT if is_explained else None
