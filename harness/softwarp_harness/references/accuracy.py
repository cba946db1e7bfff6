"""Compares each element of a NumPy or CuPy result with its reference."""

from types import ModuleType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

type Axis = int | tuple[int, ...] | None
type Array = Any

TINY = 1e-30  # below this magnitude, only the absolute error is bounded
RELATIVE_TOLERANCES = {"float16": 2e-5, "bfloat16": 2e-5, "float32": 2e-5, "float64": 1e-13}
# For other libraries' kernels and for matrix products: a fraction of the row's largest magnitude, by input dtype.
LOOSE_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1, "float32": 1e-3, "float64": 1e-9}
_FLOAT32_NORM_TOLERANCE = 1e-6
_FAR_TAIL = 2e-6  # a smaller entropy comes from logit differences above 16, whose rounding shows in their exponential
_ROUNDING_ULPS = 4  # of a 16-bit dtype, for a computation that rounds its intermediate values to it


class Expected(NamedTuple):
    """Holds a reference value, with the information that determines its error bounds."""

    value: Array
    term_magnitude: Array | None = None  # if the value is a difference: the magnitude of the subtracted terms
    tolerance_factor: float = 1.0  # multiplies the bounds
    has_norm_bound: bool = True  # in addition to the bound on each element

    @property
    def magnitude(self) -> Array:
        """Return the magnitude that an error is relative to."""
        if self.term_magnitude is None:
            return abs(self.value)
        return get_namespace(self.value).fmax(abs(self.value), self.term_magnitude)

    def scale_by(self, factor: Array | float) -> "Expected":
        return self._replace(value=self.value * factor, term_magnitude=self.magnitude * abs(factor))

    def exempt_far_tail(self) -> "Expected":
        """Return a copy that has no norm bound if every element's magnitude is below `_FAR_TAIL`."""
        return self._replace(has_norm_bound=bool((self.magnitude >= _FAR_TAIL).any()))

    def add_term(self, other: "Expected") -> "Expected":
        """Return the sum with `other`, whose error is relative to the magnitudes of both terms."""
        return Expected(
            value=self.value + other.value,
            term_magnitude=self.magnitude + other.magnitude,
            tolerance_factor=max(self.tolerance_factor, other.tolerance_factor),
            has_norm_bound=self.has_norm_bound and other.has_norm_bound,
        )


class Comparison(NamedTuple):
    """Holds the outcome of a comparison. `|` combines two into the larger error and the first failure."""

    error: float = 0.0  # the largest relative error
    failure: str | None = None

    def __or__(self, other: "Comparison") -> "Comparison":
        return Comparison(max(self.error, other.error), self.failure or other.failure)


def get_namespace(array: Array) -> ModuleType:
    """Return the module `numpy` or `cupy`, whichever `array` belongs to."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    import cupy

    return cupy


def compare_to_reference(
    result: Array,
    expected: Expected,
    row_tolerance: float = 0.0,
    by_row: bool = True,
    rounding_dtype: str | None = None,
) -> Comparison:
    """Compare `result` with `expected`, by default within the bounds of its dtype in `docs/accuracy.md`.

    Parameters
    ----------
    row_tolerance
        If nonzero, it replaces those bounds: each element may differ by this fraction of its row's largest magnitude.
    by_row
        If false, `row_tolerance` treats the whole result as one row.
    rounding_dtype
        Each element may also differ by `_ROUNDING_ULPS` units in the last place of this dtype, or by one unit of the
        terms that it subtracts.
    """
    xp = get_namespace(expected.value)
    dtype = result.dtype.name
    if result.shape != expected.value.shape:
        return Comparison(np.inf, f"the shape is {result.shape}, not {expected.value.shape}")
    if expected.value.dtype.kind == "i":
        return _compare_indices(result, expected.value)
    if dtype not in RELATIVE_TOLERANCES:
        return Comparison(np.inf, f"the dtype is {dtype}, not a floating-point one")
    limits = ml_dtypes.finfo(result.dtype)
    with np.errstate(all="ignore"):
        reference = expected.value.reshape(-1)
        actual = result.astype(np.float64).astype(reference.dtype).reshape(-1)
        magnitude = expected.magnitude.reshape(-1)
        if row_tolerance and reference.size:
            row_length = result.shape[-1] if by_row and result.ndim else reference.size
            rows = xp.where(xp.isfinite(magnitude), magnitude, 0).reshape(-1, row_length)
            row_bounds = row_tolerance * rows.max(-1, keepdims=True) + max(float(limits.smallest_subnormal), TINY)
            bound = xp.broadcast_to(row_bounds, rows.shape).reshape(-1)
        else:
            bound = RELATIVE_TOLERANCES[dtype] * expected.tolerance_factor * magnitude
            if result.dtype.itemsize == 2:
                bound = xp.maximum(bound, _compute_ulp(reference, result.dtype))
            bound = xp.where(magnitude > TINY, bound, xp.where(magnitude > 0, TINY, 0))
        if rounding_dtype:
            value_ulp = _compute_ulp(reference, np.dtype(rounding_dtype))
            term_ulp = _compute_ulp(xp.where(xp.isfinite(magnitude), magnitude, 0), np.dtype(rounding_dtype))
            bound = bound + xp.maximum(_ROUNDING_ULPS * value_ulp, term_ulp)

        difference = abs(actual - reference)
        is_valid_overflow = xp.isinf(actual) & (xp.sign(actual) * reference + bound > float(limits.max))
        is_identical = (actual == reference) | (xp.isnan(actual) & xp.isnan(reference))
        is_wrong = ~xp.where(xp.isfinite(reference), (difference <= bound) | is_valid_overflow, is_identical)
        is_measured = xp.isfinite(difference) & xp.isfinite(magnitude) & (magnitude > max(TINY, float(limits.tiny)))
        difference = xp.where(is_measured, difference, 0)
        magnitude = xp.where(is_measured, magnitude, 0)
        error = float(xp.where(is_measured, difference / magnitude, 0).max()) if reference.size else 0.0

        if bool(is_wrong.any()):
            first = int(is_wrong.argmax())
            index = list(map(int, np.unravel_index(first, result.shape)))
            failure = f"element {index} is {float(actual[first]):.9g}, not {float(reference[first]):.9g}"
            return Comparison(error, failure)
        if dtype == "float32" and error and not row_tolerance and expected.has_norm_bound:
            norm_error = float(xp.sqrt((difference * difference).sum() / (magnitude * magnitude).sum()))
            if norm_error > _FLOAT32_NORM_TOLERANCE * expected.tolerance_factor:
                return Comparison(error, f"the relative error in norm is {norm_error:.2g}")
    return Comparison(error)


def _compare_indices(result: Array, expected: Array) -> Comparison:
    if result.dtype.kind != "i":
        return Comparison(np.inf, f"the dtype is {result.dtype.name}, not an integer one")
    is_wrong = (result != expected).reshape(-1)
    if not bool(is_wrong.any()):
        return Comparison()
    index = tuple(map(int, np.unravel_index(int(is_wrong.argmax()), result.shape)))
    return Comparison(np.inf, f"element {list(index)} is {int(result[index])}, not {int(expected[index])}")


def _compute_ulp(value: Array, dtype: np.dtype[Any]) -> Array:
    """Return one unit in the last place of `dtype` at each element of `value`."""
    xp = get_namespace(value)
    limits = ml_dtypes.finfo(dtype)
    return xp.exp2(xp.floor(xp.log2(xp.maximum(abs(value), float(limits.tiny))))) * float(limits.eps)


def assert_within_tolerance(result: Array, expected: Expected) -> None:
    if failure := compare_to_reference(result, expected).failure:
        raise AssertionError(failure)
