"""Generates the bits of each case's operands: special values first, then pseudorandom ones."""

import hashlib
from collections.abc import Sequence
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np

from softwarp_harness.emulator.ptx import parsing

THREAD_COUNT = 512
MAX_OPERANDS = 3
FLOAT_DTYPES = {
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype(np.float32),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}


def get_bit_width(type_name: str) -> int:
    return 32 if type_name in ("count", "lane", "vote") else parsing.get_bit_width(type_name)


def decode_elements(bits: np.ndarray, type_name: str) -> np.ndarray:
    """Return the values in the uint64 array `bits`, with a column for each element of a packed `type_name`."""
    element_type = type_name.removesuffix("x2")
    integer_dtype = f"{'i' if type_name[0] == 's' else 'u'}{get_bit_width(element_type) // 8}"
    words = bits.astype(f"u{get_bit_width(type_name) // 8}")
    return words.view(FLOAT_DTYPES.get(element_type, integer_dtype)).reshape(len(bits), -1)


def generate_operands(input_types: Sequence[str]) -> np.ndarray:
    """Return a uint64 array with a row for each of the `MAX_OPERANDS` operands, and a column for each thread."""
    operands = np.zeros((MAX_OPERANDS, THREAD_COUNT), np.uint64)
    for index, type_name in enumerate(input_types):
        operands[index] = _generate_operand(type_name, index, len(input_types), seed=0)
    return operands


@cache
def _generate_operand(type_name: str, index: int, arity: int, seed: int) -> np.ndarray:
    if type_name.endswith("x2"):
        low, high = (_generate_operand(type_name[:-2], index, arity, seed=half) for half in (0, 1))
        return low | high[::-1] << get_bit_width(type_name) // 2
    width = get_bit_width(type_name)
    if width == 8:
        return np.arange(THREAD_COUNT, dtype=np.uint64) % 256
    bits = _generate_random_bits(f"{seed} {type_name} {index}")
    if type_name == "lane":
        return bits % 40
    if type_name == "vote":  # the first two warps are uniform
        return np.concatenate([np.repeat(np.arange(2, dtype=np.uint64), 32), bits[64:] % 4])
    values = bits % 70 if type_name == "count" else bits >> 64 - width
    scales = _generate_random_bits(f"{seed} scale {index}")
    if type_name in FLOAT_DTYPES:  # three quarters of the magnitudes are in [2^-6, 2^6)
        limits = ml_dtypes.finfo(FLOAT_DTYPES[type_name])
        sign_and_mantissa = values & np.uint64(1 << width - 1 | (1 << limits.nmant) - 1)
        exponents = scales % 12 + (limits.maxexp - 7)
        values = np.where(np.arange(THREAD_COUNT) % 4, sign_and_mantissa | exponents << limits.nmant, values)
    elif type_name != "count":
        values[1::2] >>= scales[1::2] % width
    special_values = np.array(_list_special_values(type_name), np.uint64)
    if arity == 1:
        values[: len(special_values)] = special_values
    else:
        row, column = np.divmod(np.arange(256), 16)
        values[:256] = special_values[(row, column, (3 * row + 5 * column + row // 4) % 16)[index]]
    return values


def _generate_random_bits(label: str) -> np.ndarray:
    """Return 64 bits for each thread. Unlike NumPy's generators, SHAKE-128 gives the same ones in every version."""
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(8 * THREAD_COUNT), "<u8")


def _list_special_values(type_name: str) -> list[int]:
    """Return bit patterns. A case with several operands uses all pairs of the first 16."""
    if type_name == "count":
        return [0, 1, 4, 7, 8, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 255]
    width = get_bit_width(type_name)
    sign = 1 << width - 1
    if type_name not in FLOAT_DTYPES:
        values = [0, 1, -1, 2, -2, 3, 7, -7, sign, sign - 1, sign + 1, 255, 0x8080, 1 << 23, (1 << 24) + 1, 65520]
        values += [(1 << 24) + (1 << 16) + 1, (1 << 53) + 1, (1 << 60) + (1 << 36) + 1, 2049, 65519, -32769]
        return [value % (1 << width) for value in values]
    limits = ml_dtypes.finfo(FLOAT_DTYPES[type_name])
    unit = 1 << limits.nmant  # the lowest bit of the exponent
    one = (limits.maxexp - 1) * unit
    infinity = sign - unit
    values = [0, sign, one, sign | one, infinity, sign | infinity, infinity + unit // 2, sign | infinity + 1]
    values += [1, sign | unit - 1, unit, infinity - 1, one - 1, one + 1, one - unit, one - (limits.nmant + 1) * unit]
    # These are rounding ties and their neighbours, at the limits of each type that a conversion can produce.
    exponents = -127, -25, -15, -10, -1, 0, 1, 7, 8, 15, 16, 31, 32, 63, 64, 127
    for exponent, fraction in product(exponents, (0, unit // 2, unit >> 2, unit >> 4, unit >> 8, unit >> 11, unit - 1)):
        value = one + exponent * unit + fraction
        if 0 < value < infinity:
            values += [value, sign | value]
    values += [one + (unit >> shift) + 1 for shift in (8, 11, 24)]
    return list(dict.fromkeys(values))
