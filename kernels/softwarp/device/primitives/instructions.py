"""These functions compile to single arithmetic instructions.

The simulator runs the Python bodies. The compiler also uses a body for argument types that no decorator lists.
"""

import numpy as np
from numba.cuda.types import float32, float64, int32, int64, uint32, uint64

from softwarp.device.lowering.assembly import lower_to_cast, lower_to_libdevice, lower_to_ptx, lower_to_select
from softwarp.device.lowering.calls import device, register_fallback
from softwarp.device.primitives.types import ONE, Float
from softwarp.spec.hardware import AMPERE

# Numba promotes integer arithmetic to 64 bits. These casts let the compiler narrow an expression to 32 bits.


@lower_to_cast(int32)
def i32(value: int) -> int:
    assert -(2**31) <= value < 2**31, f"value must fit in a signed 32-bit integer: got {value}"
    return value


@lower_to_cast(uint32)
def u32(value: int) -> int:
    return value & 0xFFFFFFFF


@lower_to_cast(int64)
def i64(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


@lower_to_cast(uint64)
def u64(value: int) -> int:
    return value % 2**64


@device
def is_in_bounds(index: int, length: int) -> bool:
    """Test `0 <= index < length` with one unsigned comparison."""
    return u64(index) < u64(length)


@lower_to_select
def select(condition: bool, if_true: Float, if_false: Float) -> Float:
    """Return `if_true` or `if_false` without a branch.

    NVVM would rewrite a branch such as `x[i] if i == index else y` to `x[index]`, and move `x` to local memory.
    """
    return if_true if condition else if_false


@lower_to_ptx(int64(int64), "mov.b64 $0, $1;")
def pin_address(address: int) -> int:
    """Return `address` unchanged. NVVM then computes it once, and folds constant offsets from it into the accesses."""
    return address


@lower_to_ptx(uint32(uint32), "mov.b32 $0, $1;", volatile=True)
@lower_to_ptx(float64(float64), "mov.b64 $0, $1;", volatile=True)
@lower_to_ptx(float32(float32), "mov.b32 $0, $1;", volatile=True)
def pin_value(value: Float) -> Float:
    """Return `value` unchanged. The compiler can neither delay its computation nor hoist its uses out of a branch."""
    return value


@lower_to_ptx(int64(int64, int64), "mul.hi.u64 $0, $1, $2;")
def multiply_high(a: int, b: int) -> int:
    return (a % 2**64) * (b % 2**64) >> 64


@lower_to_ptx(uint32(float32), "mov.b32 $0, $1;")
def float_as_uint(value: Float) -> int:
    return np.float32(value).view(np.uint32).item()


@lower_to_ptx(float32(uint32), "mov.b32 $0, $1;")
def uint_as_float(bits: int) -> Float:
    return np.uint32(bits).view(np.float32)


# Floating-point arithmetic


@lower_to_libdevice(float64(float64), "exp2")
@lower_to_ptx(float32(float32), "ex2.approx.ftz.f32 $0, $1;")
def exp2(x: Float) -> Float:
    return np.exp2(x)


@lower_to_libdevice(float64(float64), "log2")
@lower_to_ptx(float32(float32), "lg2.approx.ftz.f32 $0, $1;")
def log2(x: Float) -> Float:
    return np.log2(x)


@lower_to_libdevice(float64(float64), "tanh")
def tanh(x: Float) -> Float:
    return np.tanh(x)


@lower_to_libdevice(float64(float64, float64), "copysign")
@lower_to_ptx(float32(float32, float32), "copysign.f32 $0, $2, $1;")
def copysign(magnitude: Float, sign: Float) -> Float:
    return np.copysign(magnitude, sign)


@lower_to_ptx(float32(float32), "rcp.approx.ftz.f32 $0, $1;")
def reciprocal(x: Float) -> Float:
    return ONE / x


@lower_to_ptx(float32(float32, float32, float32), "fma.rn.f32 $0, $1, $2, $3;")
def fma(a: Float, b: Float, c: Float) -> Float:
    return a * b + c


@register_fallback(AMPERE, lambda a, b: select((a > b) | (a != a), a, b))
@lower_to_ptx(float32(float32, float32), "max.NaN.f32 $0, $1, $2;")
def maximum(a: Float, b: Float) -> Float:
    """Return the larger of `a` and `b`. Unlike the built-in `max`, it propagates NaN."""
    return a if a > b or a != a else b
