"""These mathematical functions have a small relative error in both float32 and float64."""

from functools import cache

import numpy as np
from numba.cuda.types import float32, float64

from softwarp.device.lowering.assembly import lower_to_libdevice
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.instructions import exp2, fma, log2, reciprocal
from softwarp.device.primitives.types import HALF, ONE, TWO, Float, FloatType

_LN2 = np.float32(np.log(2))
# log1p(x) = s * P(s^2) with s = x / (2 + x). P is a minimax fit for 0 <= x <= 1 with an error below 2e-7.
_LOG1P = tuple(map(np.float32, (1.99999967, 0.666760044, 0.395894169, 0.342263711)))  # in ascending powers


@device
def compute_half_difference(x: Float, maximum: Float) -> Float:
    """Return `(x - maximum) / 2`, which costs one instruction like `x - maximum`, but cannot overflow."""
    return fma(x, HALF, maximum * -HALF)


@lower_to_libdevice(float64(float64), "log")
@lower_to_libdevice(float32(float32), "logf")
def precise_log(x: Float) -> Float:
    """Return the natural logarithm of `x`. It is slower than `log2`, but supports subnormal numbers."""
    return np.log(x)


@lower_to_libdevice(float64(float64), "exp")
def _exp_float64(x: Float) -> Float:
    return np.exp(x)


@lower_to_libdevice(float64(float64), "log1p")
def _log1p_float64(x: Float) -> Float:
    return np.log1p(x)


@device
def _evaluate_log1p_polynomial(x: Float) -> Float:
    s = x * reciprocal(TWO + x)
    square = s * s
    return s * (_LOG1P[0] + square * (_LOG1P[1] + square * (_LOG1P[2] + square * _LOG1P[3])))


@device
def _log1p_float32(x: Float) -> Float:
    approximation = _evaluate_log1p_polynomial(x)
    return approximation if abs(x) < ONE else log2(ONE + x) * _LN2


# The keys are compute types. libdevice's log1pf would take twice as many instructions.
LOG1P = {np.float32: _log1p_float32, np.float64: _log1p_float64}  # valid for x >= -1/2 and for x = -1
LOG1P_OF_FRACTION = {np.float32: _evaluate_log1p_polynomial, np.float64: _log1p_float64}  # valid for 0 <= x <= 1


@cache
def make_exp_and_sigmoid(compute_type: FloatType, rate: float) -> DeviceFunction:
    """Return a device function that computes `exp(-rate * |x|)` and `sigmoid(rate * |x|)`. Neither can overflow."""
    scale_log2 = compute_type(-rate * np.log2(np.e))
    scale_ln = compute_type(-rate)
    is_float32 = compute_type is np.float32  # In float64, base e is equally fast and avoids rounding the exponent.

    @device
    def compute_exp_and_sigmoid(x: Float) -> tuple[Float, Float]:
        exponential = exp2(abs(x) * scale_log2) if is_float32 else _exp_float64(abs(x) * scale_ln)
        return exponential, reciprocal(ONE + exponential)

    return compute_exp_and_sigmoid
