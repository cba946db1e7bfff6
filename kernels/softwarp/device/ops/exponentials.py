"""Sums exp(z - max(z)), and computes the logsumexp and the entropy from such sums.

Since 1 + 1e-9 rounds to 1, a sum is stored in two parts: `max_term`, the terms that are exactly 1, and `other_terms`.
Its logarithm is then log1p(max_term - 1 + other_terms).
"""

from functools import cache
from typing import Any

import numpy as np

from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.ops.logits import Scale
from softwarp.device.primitives.functions import LOG1P, compute_half_difference
from softwarp.device.primitives.instructions import exp2, maximum, reciprocal
from softwarp.device.primitives.types import HALF, INFINITY, ONE, ZERO, Float, FloatType, Registers
from softwarp.ops.softmax import EntropyState, LogSumState

# A finite replacement for -inf: its exp2 is 0 in float32 and float64, and its product with 0 is not NaN.
_MIN_EXPONENT = np.float32(-2000)


@device
def compute_exp(x: Float, max_value: Float, scale: Scale) -> Float:
    """Return exp(z - max(z)) for the item `x`."""
    return exp2(compute_half_difference(x, max_value) * scale.log2)


@device
def compute_exponent(x: Float, max_value: Float, scale: Scale) -> Float:
    """Return the base-2 logarithm of `compute_exp`, clamped to a finite value."""
    return maximum(compute_half_difference(x, max_value) * scale.log2, _MIN_EXPONENT)


@cache
def make_thread_max(compute_dtype: FloatType, items_per_thread: int) -> DeviceFunction:
    """Return a device function that computes the maximum of one thread's `items_per_thread` registers."""
    # The initial value is finite, so exp(x - max) is 0, not NaN, when every item is -inf.
    initial_max = np.finfo(compute_dtype).min

    @device
    def compute_thread_max(items: Registers) -> Float:
        max_value = initial_max
        for i in range(items_per_thread):
            max_value = maximum(max_value, items[i])
        return max_value

    return compute_thread_max


@device
def rescale_terms(state: Any, new_max: Float, scale: Scale) -> tuple[Float, Float]:
    """Return the `max_term` and `other_terms` of `state` relative to `new_max`."""
    has_same_max = state.max == new_max
    rescaled_sum = (state.max_term + state.other_terms) * compute_exp(state.max, new_max, scale)
    return state.max_term if has_same_max else ZERO, state.other_terms if has_same_max else rescaled_sum


@device
def rescale_log_sum_state(state: LogSumState, maxima: LogSumState, scale: Scale) -> LogSumState:
    max_term, other_terms = rescale_terms(state, maxima.max, scale)
    return LogSumState(max=maxima.max, max_term=max_term, other_terms=other_terms)


@device
def rescale_entropy_state(state: Any, maxima: Any, scale: Scale) -> EntropyState:
    max_term, other_terms = rescale_terms(state, maxima.max, scale)
    exponent_shift = compute_exponent(state.max, maxima.max, scale)
    moment = state.moment + exponent_shift * (state.max_term + state.other_terms)
    moment *= compute_exp(state.max, maxima.max, scale)
    return EntropyState(max=maxima.max, max_term=max_term, other_terms=other_terms, moment=moment)


@cache
def make_reduce_entropy(compute_dtype: FloatType, items_per_thread: int) -> DeviceFunction:
    """Return a device function that reduces a thread's `z` and stores each exponential in `exps`, which may be `z`."""
    zero = compute_dtype(0)

    @device
    def reduce_entropy(z: Registers, max_value: Float, exps: Registers, scale: Scale) -> EntropyState:
        max_term = zero
        other_terms = zero
        moment = zero
        for i in range(items_per_thread):
            exponent = compute_exponent(z[i], max_value, scale)
            exps[i] = exp2(exponent)
            moment += exps[i] * exponent
            other_terms += min(max_term, exps[i])
            max_term = maximum(max_term, exps[i])
        return EntropyState(max=max_value, max_term=max_term, other_terms=other_terms, moment=moment)

    return reduce_entropy


@cache
def make_compute_log_sum(compute_dtype: FloatType) -> DeviceFunction:
    log1p = LOG1P[compute_dtype]
    return device(lambda total: log1p((total.max_term - ONE) + total.other_terms))


@device
def compute_logsumexp(max_value: Float, log_sum: Float, scale: Scale) -> Float:
    return max_value * scale.ln if max_value == INFINITY else max_value * HALF * scale.ln + log_sum


@cache
def make_compute_entropy(compute_dtype: FloatType) -> DeviceFunction:
    """Return a device function that computes the entropy as log(sum) - sum(d * exp(d)) / sum, with d = z - max(z).

    Both parts are non-negative, so there is no cancellation.
    """
    compute_log_sum = make_compute_log_sum(compute_dtype)
    ln2 = compute_dtype(np.log(2))

    @device
    def compute_entropy(total: Any) -> Float:
        return compute_log_sum(total) - ln2 * total.moment * reciprocal(total.max_term + total.other_terms)

    return compute_entropy
