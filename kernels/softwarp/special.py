"""Replaces `scipy.special` functions for NumPy and CuPy arrays, with SciPy's signatures and result dtypes.

As in SciPy, the default `axis` is None, which selects all axes. In `softwarp` itself the default is the last axis.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from softwarp.api import Array, activations
from softwarp.api import softmax as softmax_api
from softwarp.ops.softmax import SCIPY_LOG_SOFTMAX
from softwarp.ops.weighted_logsumexp import WEIGHTED_LOGSUMEXP
from softwarp.planning.checks import check_dtype
from softwarp.runtime.execute import execute
from softwarp.runtime.host import convert_dtype, convert_to_numpy
from softwarp.spec.dtypes import FLOAT_DTYPES, HALF_DTYPES
from softwarp.spec.options import Axis

__all__ = ["expit", "log_expit", "log_softmax", "logsumexp", "softmax"]

_COMPUTED_IN_FLOAT32 = (*HALF_DTYPES, "float32")


def softmax(x: Array, axis: Axis = None) -> Array:
    """Return `exp(x) / sum(exp(x))` along `axis`.

    Parameters
    ----------
    x : array_like
        Real values.
    axis : int, tuple of int or None
        The axes to normalize over. The default is all axes.
    """
    return softmax_api.softmax(_convert_softmax_input(x), axis)


def log_softmax(x: Array, axis: Axis = None) -> Array:
    """Return the logarithm of `softmax`. As in SciPy, `log_softmax([inf, 1])` is `[nan, -inf]`.

    Parameters
    ----------
    x, axis
        See `softmax`.
    """
    return execute(SCIPY_LOG_SOFTMAX, x=_convert_softmax_input(x), axis=axis)[0]


def logsumexp(
    a: Array, axis: Axis = None, b: Array | None = None, keepdims: bool = False, return_sign: bool = False
) -> Array | tuple[Array, Array]:
    """Compute `log(sum(b * exp(a)))` along `axis`, in one pass.

    Parameters
    ----------
    a : array_like
        Real values.
    axis : int, tuple of int or None
        The axes to reduce. The default is all axes.
    b : array_like, optional
        Weights of either sign that broadcast with `a`. A weight of 0 excludes its element, even if `a` is not finite.
    keepdims : bool
        If true, the reduced axes remain in the result with size 1.
    return_sign : bool
        If true, return the logarithm of the sum's magnitude, and its sign. Otherwise a negative sum gives NaN.

    Returns
    -------
    array or tuple of two arrays
        The logarithm and, with `return_sign`, the sign.
    """
    arguments = {"a": a} if b is None else {"a": a, "b": b}
    arrays = {name: _convert_to_array(name, value) for name, value in arguments.items()}
    # A Python scalar adopts the dtype of the other argument.
    dtype = np.result_type(*(arg if type(arg) in (int, float) else arrays[name] for name, arg in arguments.items()))
    dtype = dtype if dtype.name in FLOAT_DTYPES else np.dtype(np.float64)
    # The kernel takes its compute dtype from `a`, so `a` must have the precision of the result.
    if (arrays["a"].dtype.name in _COMPUTED_IN_FLOAT32) != (dtype.name in _COMPUTED_IN_FLOAT32):
        arrays["a"] = convert_dtype(arrays["a"], dtype)
    arrays["a"] = _broadcast_with_weights(**arrays)

    if b is None and not return_sign:
        results = [softmax_api.logsumexp(arrays["a"], axis, keepdims=keepdims)]
    else:
        results = execute(WEIGHTED_LOGSUMEXP, **arrays, axis=axis, keepdims=keepdims, return_sign=return_sign)
    results = [result.astype(dtype, copy=False) for result in results]
    return tuple(results) if return_sign else results[0]


def expit(x: Array, out: Array | None = None) -> Array:
    """Return `1 / (1 + exp(-x))` elementwise.

    Parameters
    ----------
    x : array_like
        Real values. As in SciPy, float16 input gives a float32 result.
    out : array, optional
        The array that receives the result.
    """
    return activations.sigmoid(_convert_expit_input(x), out=out)


def log_expit(x: Array, out: Array | None = None) -> Array:
    """Return the logarithm of `expit`, accurately in both tails.

    Parameters
    ----------
    x, out
        See `expit`.
    """
    return activations.log_sigmoid(_convert_expit_input(x), out=out)


def _get_array_module(array: Any) -> ModuleType:
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(array, cupy.ndarray) else np


def _convert_to_array(name: str, value: Any) -> Array:
    array = convert_to_numpy(name, value) if _get_array_module(value) is np else value
    check_dtype(name, array.dtype.name)
    return array


def _convert_softmax_input(value: Any) -> Array:
    """Convert 8-bit integers to float16 and 16-bit integers to float32. The kernels read wider integers as float64."""
    x = _convert_to_array("x", value)
    return convert_dtype(x, np.result_type(x, np.float16)) if x.dtype.kind in "biu" and x.itemsize <= 2 else x


def _convert_expit_input(value: Any) -> Array:
    """Convert float16, bool and integers of up to 16 bits to float32. The kernels read wider integers as float64."""
    x = _convert_to_array("x", value)
    return convert_dtype(x, np.float32) if x.dtype.kind in "biuf" and x.itemsize <= 2 else x


def _broadcast_with_weights(a: Array, b: Array | None = None) -> Array:
    """Return `a` broadcast against `b`, with at least one axis."""
    b_shape = () if b is None else b.shape
    try:
        shape = np.broadcast_shapes(a.shape, b_shape, (1,))
    except ValueError:
        raise ValueError(f"a and b must broadcast together: got shapes {a.shape} and {b_shape}") from None
    return a if shape == a.shape else _get_array_module(a).broadcast_to(a, shape)
