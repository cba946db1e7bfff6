"""The error bounds of the approximate instructions, which apply to a GPU and to the emulator."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from softwarp_harness.qualifying.conformance.cases import InstructionCase
from softwarp_harness.qualifying.conformance.operands import FLOAT_DTYPES, decode_elements, generate_operands


class _ErrorBound(NamedTuple):
    """The error may be the larger of `relative` and `absolute`, where the last operand is within `domain` in size."""

    relative: float = 0
    absolute: float = 0
    domain: tuple[float, float] = (0, np.inf)


_ULP = 2**-23  # the largest relative size of a unit in the last place of a float32
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "div": np.divide,
}
# These are from the PTX manual. It gives none for float64, where only 20 bits of the mantissa need be computed.
_BOUNDS = {
    "ex2.approx.f32": _ErrorBound(relative=2.5 * _ULP),  # 2 ulp from the correctly rounded result
    "lg2.approx.f32": _ErrorBound(relative=2**-22, absolute=2**-22),
    "rcp.approx.f32": _ErrorBound(relative=_ULP),
    "sqrt.approx.f32": _ErrorBound(relative=2**-23),
    "rsqrt.approx.f32": _ErrorBound(relative=2**-22.9),
    "sin.approx.f32": _ErrorBound(absolute=2**-20.5, domain=(0, 2 * np.pi)),
    "cos.approx.f32": _ErrorBound(absolute=2**-20.5, domain=(0, 2 * np.pi)),
    "div.approx.f32": _ErrorBound(relative=2 * _ULP, domain=(2**-126, 2**126)),
    "div.full.f32": _ErrorBound(relative=2 * _ULP),
    "tanh.approx.f32": _ErrorBound(relative=2**-11),
    "tanh.approx.f16x2": _ErrorBound(absolute=2**-10.987),
    "tanh.approx.bf16x2": _ErrorBound(absolute=2**-8),
    "ex2.approx.f16x2": _ErrorBound(relative=2**-9.9),
    "ex2.approx.bf16x2": _ErrorBound(relative=2**-7),
    "rcp.approx.f64": _ErrorBound(relative=2**-18),
    "rsqrt.approx.f64": _ErrorBound(relative=2**-18),
}


@np.errstate(all="ignore")
def find_bound_violations(case: InstructionCase, bits: np.ndarray) -> np.ndarray:
    """Return whether each thread's result in `bits` is further from NumPy's float64 result than its bound allows."""
    bound = _BOUNDS[case.name.replace(".ftz", "")]
    limits = ml_dtypes.finfo(FLOAT_DTYPES[case.result_type.removesuffix("x2")])
    min_magnitude = float(limits.smallest_normal if ".ftz" in case.name else limits.smallest_subnormal)
    max_magnitude = float(limits.max)
    actual, *operands = (
        decode_elements(row, case.result_type).astype(np.float64)
        for row in (bits, *generate_operands(case.input_types)[: len(case.input_types)])
    )
    operands = [np.where(abs(operand) < min_magnitude, 0 * operand, operand) for operand in operands]
    expected = _FUNCTIONS[case.name.partition(".")[0]](*operands)
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    actual, clipped_expected = np.clip([actual, expected], -max_magnitude, max_magnitude)  # either may overflow
    tolerance = np.maximum(bound.relative * abs(clipped_expected), max(bound.absolute, min_magnitude))
    is_close = np.isfinite(expected) & (abs(actual - clipped_expected) <= tolerance)
    is_outside_domain = (abs(operands[-1]) < bound.domain[0]) | (abs(operands[-1]) > bound.domain[1])
    return ~(is_equal | is_close | is_outside_domain).all(axis=1)
