"""Converts loaded logits x into z, by the formulas in `ops/logits.py`.

A temperature alone costs no instruction: the registers hold x, and `Scale` is applied to each difference from the
maximum, so large logits keep their differences. With a bias, the registers hold z * min(temperature, 1) / 2. Its
magnitude is at most (|x| + |bias|) / 2, so it cannot overflow.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from softwarp.device.interface import Fragment
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.primitives.functions import make_exp_and_sigmoid
from softwarp.device.primitives.instructions import copysign, fma, maximum, pin_value, tanh
from softwarp.device.primitives.memory import make_allocate_registers
from softwarp.device.primitives.operands import make_load_number
from softwarp.device.primitives.types import HALF, INFINITY, NAN, ONE, TWO, Float, FloatType, InputFragments, Registers
from softwarp.spec.arguments import RowCall
from softwarp.spec.integers import ceil_div
from softwarp.spec.options import MAX_SCALE, MIN_SCALE

# tanh(a) = a * P(a^2) for |a| < 1, with an error below 6e-8. The coefficient of the highest power is first.
_TANH_COEFFICIENTS = tuple(
    map(np.float32, [0.00105824639, -0.00625928505, 0.020359699, -0.0534986768, 0.133264082, -0.333329867, 1])
)
SOFTCAP_GROUP_SIZE = 8  # items that share one range test


class Scale(NamedTuple):
    log2: Float  # converts `compute_half_difference` of two items into their difference in z, times log2(e)
    ln: Float  # converts it into their difference in z
    inv_temperature: Float
    softcap: Float
    inv_softcap: Float
    x_factor: Float  # with a bias, the registers hold x * x_factor + bias * bias_factor
    bias_factor: Float


def has_mask(fragment: Fragment) -> bool:
    """Return whether the kernel has any mask, in which case a row of only -inf is empty instead of NaN."""
    return any(map(fragment.features.is_enabled, ("masked", "where", "bias", "causal")))


def make_unit_scale(compute_dtype: FloatType) -> Scale:
    """Return the `Scale` of an operation that has no temperature."""
    one = compute_dtype(1)
    return Scale(
        log2=compute_dtype(2 * np.log2(np.e)),
        ln=compute_dtype(2),
        inv_temperature=one,
        softcap=one,
        inv_softcap=one,
        x_factor=one,
        bias_factor=one,
    )


def make_load_scale(fragment: Fragment) -> DeviceFunction:
    """Return a `fetch` step that computes the `Scale` of a row."""
    compute_dtype = fragment.real
    features = fragment.features
    has_softcap = features.is_enabled("softcap")
    has_bias = features.is_enabled("bias")
    has_temperature_array = features.is_enabled("temperature")
    load_temperature = make_load_number(features, "temperature", compute_dtype)
    two = compute_dtype(2)
    two_log2e = compute_dtype(2 * np.log2(np.e))
    min_temperature = compute_dtype(MIN_SCALE)
    max_temperature = compute_dtype(MAX_SCALE)

    @device
    def load_scale(call: RowCall, common: object, row_index: int) -> Scale:
        numbers = call.numbers
        log2 = numbers.scale_log2
        ln = numbers.scale_ln
        inv_temperature = numbers.inv_temperature
        temperature = load_temperature(call, row_index)
        if has_temperature_array:
            temperature = temperature if min_temperature <= temperature <= max_temperature else compute_dtype(NAN)
            log2 = two_log2e / temperature
            inv_temperature = ONE / temperature
            ln = two * inv_temperature
        if has_bias:
            log2 = two * maximum(log2, two_log2e)
            ln = two * maximum(ln, two)
        return Scale(
            log2=two_log2e if has_softcap else log2,
            ln=two if has_softcap else ln,
            inv_temperature=inv_temperature,
            softcap=numbers.softcap if has_softcap else two,
            inv_softcap=numbers.inv_softcap if has_softcap else two,
            x_factor=min(inv_temperature, ONE) * HALF if has_bias else two,
            bias_factor=min(temperature, ONE) * HALF if has_bias else two,
        )

    return load_scale


def make_compute_z(fragment: Fragment, keeps_slope: bool = False) -> DeviceFunction:
    """Return a device function that applies the softcap or the bias to a thread's logits in place.

    With `keeps_slope`, it stores the softcap's derivatives in `regs.slope`.
    """
    items_per_thread = fragment.slots
    group_count = ceil_div(items_per_thread, SOFTCAP_GROUP_SIZE)
    _, cap_group = make_softcap_functions(fragment.real, items_per_thread)
    allocate_registers = make_allocate_registers(fragment.real(0), items_per_thread)

    @device
    def add_bias(x: Registers, regs: InputFragments, scale: Scale) -> None:
        for i in range(items_per_thread):
            x[i] = fma(x[i], scale.x_factor, regs.bias[i] * scale.bias_factor)

    @device
    def apply_softcap(x: Registers, regs: InputFragments, scale: Scale) -> None:
        slopes = regs.slope if keeps_slope else allocate_registers()
        for group in range(group_count):
            cap_group(x, slopes, group * SOFTCAP_GROUP_SIZE, scale)

    if fragment.features.is_enabled("softcap"):
        return apply_softcap
    return add_bias if fragment.features.is_enabled("bias") else do_nothing


@cache
def make_softcap_functions(compute_dtype: FloatType, items_per_thread: int) -> tuple[DeviceFunction, DeviceFunction]:
    """Return device functions that compute z and its slope for one logit, and in place for a group of items.

    float32 uses a polynomial, since `tanh.approx` is not accurate enough. A masked logit remains -inf.
    """
    compute_exp_and_sigmoid = make_exp_and_sigmoid(compute_dtype, 2)
    is_float32 = compute_dtype is np.float32
    coefficient_count = len(_TANH_COEFFICIENTS)
    zero = compute_dtype(0)

    @device
    def cap_small_logit(x: Float, scale: Scale) -> tuple[Float, Float]:
        z = x * scale.inv_temperature
        a = z * scale.inv_softcap
        if is_float32:
            ratio = _TANH_COEFFICIENTS[0]
            for k in range(1, coefficient_count):
                ratio = fma(ratio, a * a, _TANH_COEFFICIENTS[k])
            return z * ratio, ONE - (a * ratio) * (a * ratio)
        tanh_a = tanh(a)
        return scale.softcap * tanh_a if a else z, ONE - tanh_a * tanh_a

    @device
    def cap_logit(x: Float, scale: Scale) -> tuple[Float, Float]:
        if x == -INFINITY:
            return x, zero
        a = x * scale.inv_temperature * scale.inv_softcap
        if not abs(a) >= ONE:
            return cap_small_logit(pin_value(x), scale)
        exp_value, sigmoid = compute_exp_and_sigmoid(pin_value(a))
        complement = TWO * exp_value * sigmoid  # 1 - |tanh(a)|, which gives the slope without cancellation
        return copysign(fma(-scale.softcap, complement, scale.softcap), a), TWO * complement * sigmoid

    @device
    def cap_group(x: Registers, slopes: Registers, start: int, scale: Scale) -> None:
        max_square = zero
        for k in range(SOFTCAP_GROUP_SIZE):
            if start + k < items_per_thread:
                a = x[start + k] * scale.inv_temperature * scale.inv_softcap
                max_square = max(max_square, a * a)
        if max_square < ONE:  # the common case: no logit exceeds the cap, so no item needs its own branch
            for k in range(SOFTCAP_GROUP_SIZE):
                if start + k < items_per_thread:
                    x[start + k], slopes[start + k] = cap_small_logit(x[start + k], scale)
        else:
            for k in range(SOFTCAP_GROUP_SIZE):
                if start + k < items_per_thread:
                    x[start + k], slopes[start + k] = cap_logit(x[start + k], scale)

    return cap_logit, cap_group
