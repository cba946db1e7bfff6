"""Compares an implementation's results with the reference, on the same input that is timed."""

from collections.abc import Sequence
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import ml_dtypes
import numpy as np

from softwarp_harness.benchmarking import hardware
from softwarp_harness.cases import Case, definitions
from softwarp_harness.implementations import SOFTWARP_NAME, Implementation
from softwarp_harness.implementations.arguments import OutputSpec, infer_output_specs
from softwarp_harness.implementations.interchange import to_host, to_library
from softwarp_harness.references.accuracy import (
    LOOSE_TOLERANCES,
    Array,
    Comparison,
    Expected,
    compare_to_reference,
    get_namespace,
)
from softwarp_harness.references.logits import combine_masks

_NUMPY_SAMPLE_ELEMENTS = 1 << 19  # longdouble takes 100 ns for each
_CUPY_SAMPLE_ELEMENTS = 1 << 16  # in the emulator, where CuPy's reference takes dozens of launches
_CHUNK_ELEMENTS = 1 << 24  # bounds the reference's float64 temporaries on the GPU
# Fractions of a row's largest result, for a user-defined operation. The 16-bit ones are 2 to 4 ULPs of it.
_USER_TOLERANCES = LOOSE_TOLERANCES | {dtype: definitions.TIGHT_TOLERANCES[dtype] for dtype in ("float16", "bfloat16")}


class Tolerance(NamedTuple):
    """Bounds the error of a result. The defaults are softwarp's own bounds."""

    row_fraction: float = 0.0  # of the row's largest magnitude
    scalar_fraction: float = 0.0  # replaces it for a result with no axes
    rounding_dtype: str | None = None


_STRICT = Tolerance()


def select_tolerance(case: Case, implementation: Implementation) -> Tolerance:
    """Return the tolerance of `implementation` on one of softwarp's operations."""
    loose_fraction = LOOSE_TOLERANCES[case.dtype]
    if implementation.name == SOFTWARP_NAME and not case.spec.multiplies_matrices:
        return _STRICT
    if not implementation.is_user_function or np.dtype(case.dtype).itemsize > 2:
        return Tolerance(row_fraction=loose_fraction, scalar_fraction=loose_fraction)
    row_fraction = LOOSE_TOLERANCES["float32"]  # the arithmetic is float32, and `rounding_dtype` adds the rounding
    if case.spec.multiplies_matrices:  # rounding the logits changes a gradient by several percent
        row_fraction = loose_fraction
    elif case.spec.is_mean:  # a loss's gradient subtracts 1 from a rounded probability
        row_fraction = max(row_fraction, float(ml_dtypes.finfo(case.dtype).eps) / 2)
    return Tolerance(row_fraction=row_fraction, scalar_fraction=LOOSE_TOLERANCES["float32"], rounding_dtype=case.dtype)


class Validator:
    """Validates the results of all implementations on one case. It evaluates a user's reference only once."""

    def __init__(self, case: Case, arrays: Sequence[Array]) -> None:
        self._case = case
        self._arrays = arrays

    @cached_property
    def _user_expected(self) -> tuple[Expected, ...]:
        assert self._case.definition
        host_arrays = list(map(to_host, self._arrays))
        expected = self._case.definition.compute_expected(host_arrays, self._case.dtype, _USER_TOLERANCES)
        definitions.check_has_finite_values(expected)
        return expected

    def get_output_specs(self) -> list[OutputSpec]:
        case = self._case
        if case.definition:
            return infer_output_specs(case, self._user_expected)
        return infer_output_specs(case, case.compute_expected(*case.select_rows(self._arrays, slice(1))))

    def compare_results(self, results: Sequence[Array], implementation: Implementation) -> Comparison:
        if not self._case.definition:
            return validate_results(self._case, self._arrays, results, select_tolerance(self._case, implementation))
        if len(results) != len(self._user_expected):
            return Comparison(np.inf, f"expected {len(self._user_expected)} results, got {len(results)}")
        comparison = Comparison()
        for result, expected in zip(results, self._user_expected, strict=True):
            host_result = squeeze_scalar(to_host(result), expected)
            comparison |= definitions.compare_user_result(host_result, expected, _USER_TOLERANCES[self._case.dtype])
        return comparison


def squeeze_scalar(result: Array, expected: Expected) -> Array:
    """Reshape `result` from `(1,)` to `()` if `expected` is a scalar, since a kernel stores a loss in an array."""
    return result.reshape(()) if result.shape == (1,) and not expected.value.shape else result


def validate_results(
    case: Case, arrays: Sequence[Array], results: Sequence[Array], tolerance: Tolerance = _STRICT
) -> Comparison:
    """Compare all rows with the reference in the library of `arrays`: CuPy in float64, or NumPy in longdouble.

    With the default `tolerance`, also compare a sample of rows with the reference in the other library.
    """
    if case.spec.is_causal:
        return _validate_causal(case, arrays, results, tolerance)
    if case.spec.select_compared:
        results = case.spec.select_compared(results)
    comparison = _compare_all_rows(case, arrays, results, tolerance)
    has_only_sums = len(results) == len(case.spec.summed_results)  # a sample of rows cannot validate a sum
    if tolerance != _STRICT or comparison.failure or has_only_sums:
        return comparison
    if get_namespace(arrays[0]) is not np:
        return comparison | _compare_sampled_rows(case, arrays, results, "numpy", _NUMPY_SAMPLE_ELEMENTS)
    if hardware.is_emulating():
        return comparison | _compare_sampled_rows(case, arrays, results, "cupy", _CUPY_SAMPLE_ELEMENTS)
    return comparison


def _validate_causal(case: Case, arrays: Sequence[Array], results: Sequence[Array], tolerance: Tolerance) -> Comparison:
    """Validate a causal operation as a masked one, whose rows are independent of their index."""
    if wrong_shapes := [result.shape for result in results if result.shape != case.shape]:
        return Comparison(np.inf, f"expected shape {case.shape}, got {wrong_shapes[0]}")
    where = get_namespace(arrays[0]).broadcast_to(combine_masks(arrays[0], None, causal=True), case.shape)
    shape = prod(case.shape[:-1]), case.shape[-1]
    masked_case = Case(case.operation.replace("causal", "masked"), case.dtype, shape)
    masked_arrays = [array.reshape(shape) for array in (*arrays, where)]
    return validate_results(masked_case, masked_arrays, [result.reshape(shape) for result in results], tolerance)


def _compare_all_rows(
    case: Case, arrays: Sequence[Array], results: Sequence[Array], tolerance: Tolerance
) -> Comparison:
    """Compare `results` with the reference one chunk of rows at a time, and sums over rows after the last chunk."""
    compare_result = partial(compare_to_reference, rounding_dtype=tolerance.rounding_dtype)
    comparison = Comparison()
    rows_per_chunk = max(_CHUNK_ELEMENTS // prod(case.shape[1:]), 1)
    expected_sums: dict[int, Expected] = {}
    for start in range(0, case.shape[0], rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        expected_results = case.compute_expected(*case.select_rows(arrays, rows))
        if len(results) != len(expected_results):
            return Comparison(np.inf, f"expected {len(expected_results)} results, got {len(results)}")
        for index, (result, expected) in enumerate(zip(results, expected_results, strict=True)):
            if index in case.spec.summed_results:
                expected_sums[index] = expected_sums[index].add_term(expected) if start else expected
            elif result.shape != (shape := (case.shape[0], *expected.value.shape[1:])):
                return Comparison(np.inf, f"expected shape {shape}, got {result.shape}")
            else:
                # Where p is near 1, no peer resolves a loss's gradient 1 - p, so all rows set the scale.
                by_row = not case.spec.is_mean
                comparison |= compare_result(result[rows], expected, tolerance.row_fraction, by_row=by_row)
    for index, expected in expected_sums.items():
        fraction = tolerance.row_fraction if expected.value.ndim else tolerance.scalar_fraction
        comparison |= compare_result(squeeze_scalar(results[index], expected), expected, fraction)
    return comparison


def _compare_sampled_rows(
    case: Case, arrays: Sequence[Array], results: Sequence[Array], library: str, element_count: int
) -> Comparison:
    """Compare the first row, the last, and random rows with about `element_count` elements, in `library`."""
    row_count = case.shape[0]
    random_rows = np.random.default_rng(0).integers(row_count, size=element_count // prod(case.shape[1:]))
    rows = np.unique([0, row_count - 1, *random_rows])
    expected_results = case.compute_expected(*(to_library(array, library) for array in case.select_rows(arrays, rows)))
    comparison = Comparison()
    for index, (result, expected) in enumerate(zip(results, expected_results, strict=True)):
        if index not in case.spec.summed_results:
            magnitude = None if expected.term_magnitude is None else to_host(expected.term_magnitude)
            host_expected = expected._replace(value=to_host(expected.value), term_magnitude=magnitude)
            comparison |= compare_to_reference(to_host(result[rows]), host_expected)
    return comparison
