"""Casts arguments and results to the types that a signature such as `"void(int32[:], int32)"` declares."""

import inspect
from collections.abc import Callable, Sequence
from numbers import Integral, Number
from typing import Any, Final, NamedTuple

import numpy as np
from numba.cuda import types
from numba.cuda.core.sigutils import is_signature, normalize_signature
from numba.cuda.np.numpy_support import as_dtype

from softwarp.simulator.integers import Int32, wrap_integer

_NUMBA_SCALAR_TYPES = types.Number, types.Boolean
_PYTHON_SCALAR_TYPES = Number, np.bool_
_CASTINGS: Final = "no", "safe", "same_kind", "unsafe"  # the index of a casting is its cost
_INCOMPATIBLE_COST = len(_CASTINGS)


class Signature(NamedTuple):
    arg_types: tuple[types.Type, ...]
    return_type: types.Type | None


def parse_signatures(func_or_sig: object) -> list[Signature]:
    """Return the signatures in the first argument of `cuda.jit`: a function, a signature or a list of signatures."""
    candidates = func_or_sig if isinstance(func_or_sig, list) else [func_or_sig]
    return [Signature(*normalize_signature(candidate)) for candidate in candidates if is_signature(candidate)]


def cast_kernel_arguments(signatures: Sequence[Signature], values: Sequence[Any]) -> Sequence[Any]:
    """Return `values` cast to the best matching of a kernel's `signatures`, if it has any."""
    if not signatures:
        return values
    arg_types = _select_signature(signatures, values).arg_types
    for value, arg_type in zip(values, arg_types, strict=True):
        if isinstance(arg_type, types.Integer) and not isinstance(value, Integral | np.bool_):
            raise TypeError(f"a kernel's {arg_type} argument must be an integer, not {_format_type(value)}")
    return list(map(_cast_value, values, arg_types))


def apply_signatures(signatures: Sequence[Signature], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a device `function` so that its arguments and result are cast to the best matching of `signatures`."""
    if not signatures:
        return function
    python_signature = inspect.signature(function)

    def call_with_casts(*arguments: Any, **keywords: Any) -> Any:
        bound = python_signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        signature = _select_signature(signatures, bound.args)
        return _cast_value(function(*map(_cast_value, bound.args, signature.arg_types)), signature.return_type)

    return call_with_casts


def _select_signature(signatures: Sequence[Signature], values: Sequence[Any]) -> Signature:
    """Return the signature with the lowest casting costs for `values`, or raise TypeError if none is compatible.

    On a GPU, Numba does not check arrays against a single signature, and the kernel reinterprets their memory.
    """
    best = min(signatures, key=lambda signature: _list_costs(values, signature.arg_types))
    if _INCOMPATIBLE_COST in _list_costs(values, best.arg_types):
        expected = " or ".join(f"({', '.join(map(str, signature.arg_types))})" for signature in signatures)
        raise TypeError(f"No matching definition for ({', '.join(map(_format_type, values))}): expected {expected}")
    return best


def _list_costs(values: Sequence[Any], arg_types: Sequence[types.Type]) -> list[int]:
    """Return the cost of casting each value to its type, in descending order."""
    if len(values) != len(arg_types):
        return [_INCOMPATIBLE_COST]
    return sorted(map(_compute_cost, values, arg_types), reverse=True)


def _compute_cost(value: Any, arg_type: types.Type) -> int:
    if isinstance(arg_type, types.BaseTuple):
        return max(_list_costs(value, arg_type.types), default=0) if isinstance(value, tuple) else _INCOMPATIBLE_COST
    if isinstance(arg_type, types.Array):
        return _compute_array_cost(value, arg_type) if isinstance(value, np.ndarray) else _INCOMPATIBLE_COST
    if isinstance(arg_type, _NUMBA_SCALAR_TYPES) and isinstance(value, _PYTHON_SCALAR_TYPES):
        return [np.can_cast(_get_scalar_dtype(value), as_dtype(arg_type), casting) for casting in _CASTINGS].index(True)
    return 0


def _compute_array_cost(array: np.ndarray[Any, Any], array_type: types.Array) -> int:
    has_layout = {"C": array.flags.c_contiguous, "F": array.flags.f_contiguous, "A": True}[array_type.layout]
    if array.ndim != array_type.ndim or not has_layout:
        return _INCOMPATIBLE_COST
    if not isinstance(array_type.dtype, _NUMBA_SCALAR_TYPES) or array.dtype == (dtype := as_dtype(array_type.dtype)):
        return 0
    differs_only_in_sign = {array.dtype.kind, dtype.kind} == {"i", "u"} and array.itemsize == dtype.itemsize
    return _CASTINGS.index("unsafe") if differs_only_in_sign else _INCOMPATIBLE_COST


def _get_scalar_dtype(scalar: Any) -> np.dtype[Any]:
    return np.dtype(f"i{scalar.itemsize}") if isinstance(scalar, Int32) else np.result_type(scalar)


def _format_type(value: Any) -> str:
    if isinstance(value, np.ndarray):
        layout = "C" if value.flags.c_contiguous else "F" if value.flags.f_contiguous else "A"
        return f"array({value.dtype}, {value.ndim}d, {layout})"
    return str(_get_scalar_dtype(value)) if isinstance(value, _PYTHON_SCALAR_TYPES) else type(value).__name__


def _cast_value(value: Any, numba_type: types.Type | None) -> Any:
    if isinstance(numba_type, types.BaseTuple) and isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_cast_value, value, numba_type.types))
    if isinstance(numba_type, types.Array) and isinstance(numba_type.dtype, types.Integer):
        return value.view(as_dtype(numba_type.dtype))
    if isinstance(numba_type, _NUMBA_SCALAR_TYPES) and np.isscalar(value):
        dtype = as_dtype(numba_type)
        scalar: Any = value
        return wrap_integer(int(scalar), dtype) if isinstance(numba_type, types.Integer) else dtype.type(scalar)
    return value
