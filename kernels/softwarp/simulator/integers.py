"""Defines integers with a bit width, which `clz`, `popc` and `brev` depend on."""

from typing import Any

import numpy as np


class Int32(int):
    """Represents a 32-bit integer that arithmetic widens to 64 bits, as in a compiled kernel and unlike in NumPy."""

    itemsize = 4

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        # NumPy has no common integer type for uint64 and int64.
        is_unsigned = self >= 0 and any(getattr(operand, "dtype", None) == np.uint64 for operand in operands)
        wide_type = np.uint64 if is_unsigned else np.int64
        wide_operands = (wide_type(operand) if isinstance(operand, Int32) else operand for operand in operands)
        return getattr(ufunc, method)(*wide_operands, **options)


class Int16(Int32):
    itemsize = 2


class Int8(Int32):
    itemsize = 1


def wrap_integer(value: int, dtype: np.dtype[np.integer[Any]]) -> int | np.uint64:
    """Return the low bits of `value` as an integer with the width and signedness of `dtype`."""
    limits = np.iinfo(dtype)
    value = (value - limits.min) % (1 << limits.bits) + limits.min
    return np.uint64(value) if dtype == np.uint64 else {8: Int8, 16: Int16, 32: Int32, 64: int}[limits.bits](value)
