"""Defines the array and record types that simulated kernels access."""

from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.np.numpy_support import as_dtype
from numpy.typing import DTypeLike, NDArray

type Shape = int | tuple[int, ...]
type ElementType = types.Type | DTypeLike


class KernelArray(np.ndarray[Any, Any]):
    """Wraps a stored integer around on overflow, where a NumPy array would raise OverflowError."""

    def __setitem__(self, index: Any, value: Any) -> None:
        try:
            super().__setitem__(index, value)
        except OverflowError:
            super().__setitem__(index, np.array(value).astype(self.dtype))


class RecordArray(KernelArray):
    """Exposes the fields of a structured array as attributes."""

    def __getitem__(self, index: Any) -> Any:
        return make_kernel_view(super().__getitem__(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, _unwrap_record(value))

    def __getattr__(self, name: str) -> Any:
        if name not in (self.dtype.names or ()):
            raise AttributeError(f"an array of {self.dtype} has no field {name!r}")
        return self[name]


class Record:
    """Refers to one element of a `RecordArray`. Unlike `np.record`, it has no attributes that shadow a field."""

    def __init__(self, element: np.void) -> None:
        vars(self)["_element"] = element

    def __getitem__(self, field: str | int) -> Any:
        return make_kernel_view(self._element[field])

    def __setitem__(self, field: str | int, value: Any) -> None:
        try:
            self._element[field] = _unwrap_record(value)
        except OverflowError:
            self._element[field] = np.array(value).astype(self._element.dtype[field])

    def __getattr__(self, name: str) -> Any:
        if name not in self._element.dtype.names:
            raise AttributeError(f"a record of {self._element.dtype} has no field {name!r}")
        return self[name]

    __setattr__ = __setitem__


def _unwrap_record(value: Any) -> Any:
    return value._element if isinstance(value, Record) else value


def make_kernel_view(value: Any) -> Any:
    """Return a view of an array or a record as one of this module's types. Return any other `value` unchanged."""
    if isinstance(value, np.ndarray):
        return value.view(RecordArray if value.dtype.names else KernelArray)
    return Record(value) if isinstance(value, np.void) and value.dtype.names else value


def get_numpy_dtype(element_type: ElementType) -> np.dtype[Any]:
    return as_dtype(element_type) if isinstance(element_type, types.Type) else np.dtype(element_type)


def allocate_poisoned_array(shape: Shape, element_type: ElementType) -> NDArray[Any]:
    """Return an array with all bits set. That is NaN in every float format, which exposes uninitialized reads."""
    array = np.empty(shape, get_numpy_dtype(element_type))
    array.reshape(-1).view(np.uint8).fill(0xFF)
    return make_kernel_view(array)
