"""Tests the emulator's results for single instructions against NumPy, and their comparison with a GPU's."""

import math

import ml_dtypes
import numpy as np
import pytest

from softwarp_harness import emulator
from softwarp_harness.qualifying.conformance import comparison
from softwarp_harness.qualifying.conformance.__main__ import describe_mismatches, run_emulated_cases
from softwarp_harness.qualifying.conformance.cases import get_cases
from softwarp_harness.qualifying.conformance.operands import FLOAT_DTYPES, decode_elements, generate_operands
from softwarp_harness.qualifying.steps import Status

pytestmark = pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="the emulator cannot run here")


@pytest.fixture(scope="module")
def results():
    return run_emulated_cases()


def extract_field(value, offset, width, sign):
    field = value >> offset & (1 << width) - 1
    return field - (field >> width - 1 << width) if sign == "s" and width else field


def clip_to_int32(value):
    return min(max(value, -(2**31)), 2**31 - 1)


def multiply_24(a, b, sign):
    return extract_field(a, 0, 24, sign) * extract_field(b, 0, 24, sign)


def make_dot_product(a_sign, b_sign, element_count, first_byte=0):
    width = 32 // element_count
    return lambda a, b, c: (
        c
        + np.dot(
            [extract_field(a, width * index, width, a_sign) for index in range(element_count)],
            [extract_field(b, 8 * (first_byte + index), 8, b_sign) for index in range(element_count)],
        )
    )


def make_permutation(get_source_byte):
    """`get_source_byte` maps the selector and a byte's index in the result to its index in the pair `b, a`."""
    return lambda a, b, c: sum(
        extract_field(b << 32 | a, 8 * get_source_byte(c % 4, index), 8, "u") << 8 * index for index in range(4)
    )


def find_nth_set_bit(mask, base, offset):
    positions = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
    set_positions = [position for position in positions if mask >> position & 1] + [-1, -1]
    return set_positions[max(abs(offset) - 1, 0)]


def truncate_to_int(value, dtype, nan_result):
    limits = np.iinfo(dtype)
    return nan_result if math.isnan(value) else int(min(max(value, limits.min), limits.max))


INTEGER_REFERENCES = {
    "add.sat.s32": lambda a, b: clip_to_int32(a + b),
    "sub.sat.s32": lambda a, b: clip_to_int32(a - b),
    "max.relu.s32": lambda a, b: max(a, b, 0),
    "sad.s32": lambda a, b, c: abs(a - b) + c,
    "mad.hi.sat.s32": lambda a, b, c: clip_to_int32((a * b >> 32) + c),
    "mul24.lo.s32": lambda a, b: multiply_24(a, b, "s"),
    "mul24.lo.u32": lambda a, b: multiply_24(a, b, "u"),
    "mul24.hi.s32": lambda a, b: multiply_24(a, b, "s") >> 16,
    "mul24.hi.u32": lambda a, b: multiply_24(a, b, "u") >> 16,
    "mad24.lo.s32": lambda a, b, c: multiply_24(a, b, "s") + c,
    "mad24.hi.sat.s32": lambda a, b, c: clip_to_int32((multiply_24(a, b, "s") >> 16) + c),
    **{f"dp4a.{a}32.{b}32": make_dot_product(a, b, 4) for a in "su" for b in "su"},
    **{f"dp2a.lo.s32.{b}32": make_dot_product("s", b, 2) for b in "su"},
    **{f"dp2a.hi.u32.{b}32": make_dot_product("u", b, 2, first_byte=2) for b in "su"},
    "bmsk.clamp.b32": lambda a, b: sum(1 << bit for bit in range(a, a + b)),
    "bmsk.wrap.b32": lambda a, b: sum(1 << bit for bit in range(a % 32, a % 32 + b % 32)),
    "szext.clamp.s32": lambda a, b: extract_field(a, 0, min(b, 32), "s"),
    "szext.wrap.u32": lambda a, b: extract_field(a, 0, b % 32, "u"),
    "fns.b32": lambda a, b, c: find_nth_set_bit(a, b % 32, c - 2),
    "prmt.b32.f4e": make_permutation(lambda selector, index: selector + index),
    "prmt.b32.b4e": make_permutation(lambda selector, index: (selector - index) % 8),
    "prmt.b32.rc8": make_permutation(lambda selector, index: selector),
    "prmt.b32.ecl": make_permutation(max),
    "prmt.b32.ecr": make_permutation(min),
    "prmt.b32.rc16": make_permutation(lambda selector, index: 2 * (selector % 2) + index % 2),
    "cvt.sat.s16.s32": lambda a: min(max(a, -32768), 32767),
    "cvt.sat.u32.s32": lambda a: max(a, 0),
    "cvt.sat.s64.u64": lambda a: min(a, 2**63 - 1),
    "cvt.rzi.s32.f32": lambda a: truncate_to_int(a, "i4", nan_result=0),
    "cvt.rzi.u32.f64": lambda a: truncate_to_int(a, "u4", nan_result=2**31),
    "cvt.rzi.s64.f32": lambda a: truncate_to_int(a, "i8", nan_result=2**63),
    "elect": lambda a: 1,
    "testp.subnormal.f32": lambda a: 0 < abs(a) < 2**-126,
    "testp.normal.f32": lambda a: a == 0 or 2**-126 <= abs(a) < math.inf,
}


def decode_operands(name):
    input_types = get_cases()[name].input_types
    return list(map(decode_elements, generate_operands(input_types), input_types))


@pytest.mark.parametrize("name", INTEGER_REFERENCES)
def test_instruction_with_integer_result_matches_its_reference(results, name):
    operands = [operand.ravel().tolist() for operand in decode_operands(name)]
    modulus = 256 ** decode_elements(results[name], get_cases()[name].result_type).itemsize
    assert results[name].tolist() == [int(value) % modulus for value in map(INTEGER_REFERENCES[name], *operands)]


def make_saturating_conversion(type_name):
    dtype = FLOAT_DTYPES[type_name]
    limit = float(ml_dtypes.finfo(dtype).max)
    return lambda *operands: np.clip(np.hstack(operands[::-1]).astype("f4"), -limit, limit).astype(dtype)


def round_towards(values, dtype, direction):
    nearest = values.astype(dtype)
    is_on_wrong_side = direction * (values.astype("f8") - nearest.astype("f8")) > 0
    return np.where(is_on_wrong_side, np.nextafter(nearest, dtype(direction * np.inf)), nearest)


def round_away_to_tf32(values):
    """Round ties away from zero. A NaN is truncated, as in the machine code that ptxas generates."""
    unit = np.exp2(np.maximum(np.frexp(values)[1] - 11.0, -136))
    rounded = np.copysign(np.floor(abs(values) / unit + 0.5) * unit, values).astype("f4")
    return np.where(np.isnan(values), (values.view("u4") >> 13 << 13).view("f4"), rounded)


def flush_subnormals(values):
    return np.where(abs(values) < np.finfo(values.dtype).smallest_normal, 0 * values, values)


def add_flushed(a, b):
    return flush_subnormals(flush_subnormals(a) + flush_subnormals(b))


def multiply_add(a, b, c):
    """Return the float32 result with one rounding, by rounding the float64 sum to odd first."""
    product = a.astype("f8") * b
    total = product + c
    error = (product - (total - (total - product))) + (c - (total - product))
    is_inexact_and_even = (abs(error) > 0) & (total.view("u8") % 2 == 0)
    return np.where(is_inexact_and_even, np.nextafter(total, error * np.inf), total).astype("f4")


def select_number(function, a, b):
    """Return `np.fmin` or `np.fmax` of the operands, where -0 is less than +0 and a signalling NaN is also ignored."""
    a, b = np.where(np.isnan(a), b, a), np.where(np.isnan(b), a, b)
    return np.where(a == b, np.where(np.signbit(a) == (function is np.fmin), a, b), function(a, b))


FLOAT_REFERENCES = {
    **{f"cvt.rn.satfinite.{name}x2.f32": make_saturating_conversion(name) for name in ("f16", "bf16", "e4m3", "e5m2")},
    **{f"cvt.rn.satfinite.{name}x2.f16x2": make_saturating_conversion(name) for name in ("e4m3", "e5m2")},
    **{f"cvt.rn.f16x2.{name}x2": lambda a: a.astype("f4") for name in ("e4m3", "e5m2")},
    "cvt.rm.bf16.f32": lambda a: round_towards(a, ml_dtypes.bfloat16, -1),
    "cvt.rp.bf16.f32": lambda a: round_towards(a, ml_dtypes.bfloat16, 1),
    "cvt.rm.f16.s32": lambda a: round_towards(a, np.float16, -1),
    "cvt.rz.f16.f32": lambda a: np.copysign(round_towards(abs(a), np.float16, -1), a),
    "cvt.rna.tf32.f32": round_away_to_tf32,
    "max.xorsign.abs.f32": lambda a, b: select_number(np.fmax, abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b),
    "add.rn.f32x2": np.add,
    "sub.rn.f32x2": np.subtract,
    "mul.rn.f32x2": np.multiply,
    "mul.rz.f32x2": lambda a, b: np.copysign(round_towards(abs(a.astype("f8") * b), np.float32, -1), a * b),
    "fma.rn.f32x2": multiply_add,
    "add.rn.ftz.f32x2": add_flushed,
    "add.rn.ftz.f16x2": add_flushed,
    "atom.global.add.f32": add_flushed,
    "atom.shared.add.f32": np.add,
    "atom.global.add.noftz.f16x2": np.add,
    "atom.global.add.noftz.bf16x2": np.add,
    "red.global.add.v2.f32": add_flushed,
    "red.global.add.noftz.v2.bf16": np.add,
    "red.global.min.noftz.v2.f16": lambda a, b: select_number(np.fmin, a, b),
    "red.global.max.noftz.v2.bf16": lambda a, b: select_number(np.fmax, a, b),
}


@pytest.mark.parametrize("name", FLOAT_REFERENCES)
def test_instruction_with_float_result_matches_numpy(results, name):
    with np.errstate(all="ignore"):
        expected = FLOAT_REFERENCES[name](*decode_operands(name)).astype("f8")
        actual = decode_elements(results[name], get_cases()[name].result_type).astype("f8")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_emulator_matches_the_stored_digests_and_the_error_bounds(results):
    assert results.keys() == get_cases().keys()
    hint = "if the change is intended, run `python -m softwarp_harness.qualifying.conformance --update`"
    assert comparison.find_mismatches(results) == [], hint


def flip_bits(results, name, thread, mask):
    bits = results[name].copy()
    bits[thread] ^= np.uint64(mask)
    return results | {name: bits}


@pytest.mark.parametrize(
    ("name", "thread", "mask", "is_mismatch"),
    [
        ("add.rn.f32", 300, 1, True),
        ("add.rn.f32", 0, 1 << 31, True),  # the sign of zero
        ("add.rn.f32", 6, 1 << 31 | 1, False),  # the sign and payload of a NaN
        ("div.s32", 17, 1, True),
        ("div.s32", 16, 1, False),  # a division by zero
        ("ex2.approx.f32", 301, 1, False),
        ("ex2.approx.f32", 301, 8, True),
        ("lg2.approx.f32", 0, 1 << 31, True),  # the sign of an infinity
        ("sin.approx.f32", 11, 1 << 20, False),  # an operand for which there is no bound
    ],
)
def test_find_mismatches_reports_only_specified_bits(results, name, thread, mask, is_mismatch):
    assert comparison.find_mismatches(flip_bits(results, name, thread, mask)) == [name] * is_mismatch


def run_step(monkeypatch, directory, gpu_results):
    monkeypatch.setattr(comparison.WorkerProcess, "call_function", lambda *_: gpu_results)
    return comparison.check_instructions(directory, math.inf)


def test_check_instructions_saves_a_mismatch_whose_operands_can_be_listed(results, monkeypatch, tmp_path):
    assert run_step(monkeypatch, tmp_path, results).status is Status.OK
    step = run_step(monkeypatch, tmp_path, flip_bits(results, "mul.lo.s32", 3 * 16 + 5, 1))
    assert step.status is Status.FAILED
    assert step.message.startswith(f"1 of {len(results)} differ from the emulator or exceed their bound (mul.lo.s32)")
    assert describe_mismatches(comparison.load_results(tmp_path / "instructions.json"), results) == [
        "mul.lo.s32: 1 of 512 results",
        "  0x2, 0x3: GPU 0x7, emulator 0x6",
    ]


def test_check_instructions_reports_missing_when_the_gpu_supports_no_case(monkeypatch, tmp_path):
    assert run_step(monkeypatch, tmp_path, {}).status is Status.MISSING
