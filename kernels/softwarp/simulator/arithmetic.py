"""Gives a Python function the arithmetic of a compiled kernel: `math.exp` overflows to infinity, `0.0` is a float64."""

import math
from collections.abc import Callable
from functools import reduce
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray

from softwarp.simulator.arrays import make_kernel_view

_DIVISION_UFUNC_NAMES = {"divide", "floor_divide", "remainder", "divmod"}

# NumPy's functions preserve float32, and return NaN or an infinity where those of `math` raise an exception.
# `np.remainder` is a different function from `math.remainder`.
_UFUNCS = {
    function: getattr(np, name)
    for name, function in vars(math).items()
    if isinstance(getattr(np, name, None), np.ufunc) and name != "remainder"
}


def _make_extremum(integer_function: Callable[..., Any], float_ufunc: np.ufunc) -> Callable[..., Any]:
    def compute_extremum(*values: Any) -> Any:
        values = values if len(values) > 1 else values[0]
        are_integers = all(isinstance(value, int) for value in values)
        return integer_function(values) if are_integers else reduce(float_ufunc, values)

    return compute_extremum


def _round_value(value: Any, digits: int | None = None) -> Any:
    """Round `value` as a GPU does, by scaling in float64. NumPy would scale a float32 in float32."""
    if digits is None or not isinstance(value, np.floating):
        return round(value, digits)
    rounded = np.float64(value).round(digits)
    return type(value)(rounded) if np.isfinite(rounded) else value


def _print_values(*values: object, **options: Any) -> None:
    with np.printoptions(legacy="1.25"):  # prints `3.0` in a tuple, not `np.float64(3.0)`
        print(*values, **options)


_BUILTINS = {
    "max": _make_extremum(max, np.fmax),  # on a GPU, `max` and `min` ignore a NaN
    "min": _make_extremum(min, np.fmin),
    "round": _round_value,
    "print": _print_values,
}


def convert_to_device_value(value: Any) -> Any:
    """Return the object that represents the constant, global or argument `value` in a simulated kernel."""
    if type(value) is float:
        return np.float64(value)
    if type(value) is tuple:
        return tuple(map(convert_to_device_value, value))
    if type(value) is CodeType:
        return value.replace(co_consts=convert_to_device_value(value.co_consts))
    if type(value) is FakeCUDAArray:
        return make_kernel_view(value._ary)
    if issubclass(type(value), np.ndarray | np.void) and value.dtype.names:
        return make_kernel_view(value)
    if value is math:
        return _DEVICE_MATH
    return _UFUNCS.get(value, value) if type(value) is type(math.exp) else value


_DEVICE_MATH = SimpleNamespace(**{name: convert_to_device_value(value) for name, value in vars(math).items()})


def convert_to_device_function(function: FunctionType) -> FunctionType:
    """Return a copy of `function` whose constants, globals, defaults and closure variables are device values."""
    code = convert_to_device_value(function.__code__)
    namespace = _BUILTINS | {name: convert_to_device_value(value) for name, value in function.__globals__.items()}
    cells = tuple(CellType(convert_to_device_value(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(code, namespace, None, convert_to_device_value(function.__defaults__), cells)


class DivisionByZeroError(ZeroDivisionError, FloatingPointError):
    """A kernel divided by zero, for which a GPU raises ZeroDivisionError and Numba's simulator FloatingPointError."""


def trap_division_by_zero() -> None:
    """Make division by zero raise an exception in the current context, as `debug=True` does on a GPU."""

    def handle_warning(warning: str) -> None:
        if warning.split()[-1] in _DIVISION_UFUNC_NAMES:  # NumPy also reports log(0), which a GPU allows
            raise DivisionByZeroError("division by zero")

    np.seterrcall(SimpleNamespace(write=handle_warning))
    np.seterr(divide="log")
