"""Shrinks a failing input to a smaller and simpler one that fails in the same way."""

import time
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from softwarp_harness.cases.definitions import is_float
from softwarp_harness.checking.edge_cases import CaseFactory, EdgeCase
from softwarp_harness.checking.run_case import Failure, compute_expected
from softwarp_harness.references.accuracy import Array

_TIMEOUT_SECONDS = 5
_MAX_RANGES_PER_LENGTH = 4
_ZEROED_CHUNK_COUNT = 8


def shrink_case(
    edge_case: EdgeCase, failure: Failure, run_case: Callable[[EdgeCase], Failure | None], factory: CaseFactory
) -> tuple[EdgeCase, Failure]:
    """Return the simplest case found on which `run_case` reports the same type of `failure`, and that failure."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    # Otherwise a mask would shrink to a row of -inf, which is another category. A user's NaN is never compared.
    must_avoid_nan = not edge_case.case.definition and not _expects_nan(edge_case)
    while True:
        for candidate in _generate_candidates(edge_case, factory):
            if time.monotonic() > deadline:
                return edge_case, failure
            if must_avoid_nan and _expects_nan(candidate):
                continue
            result = run_case(candidate)
            if result and (result.type, result.emulator_fault) == (failure.type, failure.emulator_fault):
                edge_case = candidate
                failure = result
                break
        else:
            return edge_case, failure


def _expects_nan(edge_case: EdgeCase) -> bool:
    return any(np.isnan(expected.value).any() for expected in compute_expected(edge_case))


def _generate_candidates(edge_case: EdgeCase, factory: CaseFactory) -> Iterator[EdgeCase]:
    rows, cols = edge_case.case.shape
    fewer_rows = (factory.select_submatrix(edge_case, subset, np.arange(cols)) for subset in _generate_subsets(rows))
    vectors = np.arange(cols).reshape(-1, factory.preconditions.multiple_of)  # columns are removed in whole vectors
    fewer_cols = (
        factory.select_submatrix(edge_case, np.arange(rows), vectors[subset].ravel())
        for subset in _generate_subsets(len(vectors))
    )
    # The shorter axis takes few steps, and makes the steps of the other axis cheaper.
    yield from chain(fewer_rows, fewer_cols) if rows <= cols else chain(fewer_cols, fewer_rows)
    for index, array in enumerate(edge_case.arrays):
        for simpler in _simplify_values(array):
            if simpler.tobytes() != array.tobytes():
                yield edge_case._replace(arrays=(*edge_case.arrays[:index], simpler, *edge_case.arrays[index + 1 :]))


def _generate_subsets(size: int) -> Iterator[Array]:
    """Yield subsets of `range(size)`: its ends, then all indices except a range whose length halves down to 1."""
    indices = np.arange(size)
    if size > 2:
        yield from (indices[:1], indices[-1:], indices[[0, -1]])
    length = size // 2
    while length:
        starts = np.linspace(size - length, 0, min(size // length, _MAX_RANGES_PER_LENGTH)).astype(int)
        yield from (np.delete(indices, slice(start, start + length)) for start in starts)
        length //= 2


def _simplify_values(array: Array) -> Iterator[Array]:
    """Yield copies of `array` that are all zero, rounded to integers, or zero in one chunk."""
    if not array.ndim:  # a scalar, such as an epsilon
        return
    yield np.zeros_like(array)
    if is_float(array):
        yield (np.rint(array.astype(np.float64)) + 0).astype(array.dtype)  # adding 0 turns -0 into 0
    for chunk in np.array_split(np.arange(array.size), _ZEROED_CHUNK_COUNT):
        simpler = array.copy()
        simpler.flat[chunk] = 0
        yield simpler
