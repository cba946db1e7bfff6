"""These instructions convert 16-bit floats. A 32-bit word packs two of them, with the first in its low half.

The Python bodies are hot paths of the simulator, so they upcast with lookup tables and round in a reused buffer.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from numba.cuda.types import UniTuple, float32, uint16, uint32

from softwarp.device.lowering.assembly import lower_to_ptx
from softwarp.device.lowering.calls import DeviceFunction, device, register_fallback
from softwarp.device.primitives.instructions import float_as_uint, select, u32
from softwarp.device.primitives.types import Float
from softwarp.spec.hardware import AMPERE

_BIT_PATTERNS = np.arange(1 << 16, dtype=np.uint16)
with np.errstate(invalid="ignore"):
    _FLOAT16_VALUES = list(_BIT_PATTERNS.view(np.float16).astype(np.float32))
    _BFLOAT16_VALUES = list(_BIT_PATTERNS.view(ml_dtypes.bfloat16).astype(np.float32))
_word = np.zeros(1, np.uint32)  # One buffer is enough, because the simulator runs one launch at a time.
_float16_pair = _word.view(np.float16)
_bfloat16_pair = _word.view(ml_dtypes.bfloat16)
_UNPACK_SIGNATURE = UniTuple(float32, 2)(uint32)


@lower_to_ptx(float32(uint16), "cvt.f32.f16 $0, $1;")
def upcast_float16(bits: int) -> Float:
    return _FLOAT16_VALUES[bits]


@lower_to_ptx(_UNPACK_SIGNATURE, "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}")
def unpack_float16(word: int) -> tuple[Float, Float]:
    return _FLOAT16_VALUES[word & 0xFFFF], _FLOAT16_VALUES[word >> 16]


@lower_to_ptx(uint16(float32), "cvt.rn.f16.f32 $0, $1;")
def _round_to_float16(value: Float) -> int:
    return np.float16(value).view(np.uint16).item()


@register_fallback(AMPERE, lambda low, high: u32(_round_to_float16(low) | _round_to_float16(high) << 16))
@lower_to_ptx(uint32(float32, float32), "cvt.rn.f16x2.f32 $0, $2, $1;")
def pack_float16(low: Float, high: Float) -> int:
    _float16_pair[0] = low
    _float16_pair[1] = high
    return _word.item()


@lower_to_ptx(float32(uint16), "mov.b32 $0, {0, $1};")
def upcast_bfloat16(bits: int) -> Float:
    return _BFLOAT16_VALUES[bits]


@lower_to_ptx(_UNPACK_SIGNATURE, "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;")
def unpack_bfloat16(word: int) -> tuple[Float, Float]:
    return _BFLOAT16_VALUES[word & 0xFFFF], _BFLOAT16_VALUES[word >> 16]


@device
def _round_to_bfloat16(value: Float) -> int:
    """Round to nearest, with ties to even. NaN is a special case, because the carry could turn it into a number."""
    bits = float_as_uint(value)
    return select(value == value, u32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)


@register_fallback(AMPERE, lambda low, high: u32(_round_to_bfloat16(low) | _round_to_bfloat16(high) << 16))
@lower_to_ptx(uint32(float32, float32), "cvt.rn.bf16x2.f32 $0, $2, $1;")
def pack_bfloat16(low: Float, high: Float) -> int:
    _bfloat16_pair[0] = low
    _bfloat16_pair[1] = high
    return _word.item()


class Conversions(NamedTuple):
    upcast: DeviceFunction
    unpack: DeviceFunction
    pack: DeviceFunction


CONVERSIONS = {
    "float16": Conversions(upcast_float16, unpack_float16, pack_float16),
    "bfloat16": Conversions(upcast_bfloat16, unpack_bfloat16, pack_bfloat16),
}
