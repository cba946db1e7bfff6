"""The table of instructions whose results are compared."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from softwarp.spec.hardware import HOPPER, Target
from softwarp_harness.qualifying.conformance.operands import get_bit_width

BLACKWELL = (10, 0)
_ROUNDING_MODES = "rn", "rz", "rm", "rp"
_SET_PREDICATE = ".reg .pred p, q; setp.ne.u32 p, a, 0;"
_FIND_UPPER_LANES = ".reg .pred upper; .reg .b32 l; mov.u32 l, %laneid; setp.ge.u32 upper, l, 16; mov.b32 d, 0;"


class InstructionCase(NamedTuple):
    """PTX statements that compute the register `d` from `a`, `b` and `c`.

    `[y]` and `[s]` are the thread's own words of global and shared memory. An operand's type is a PTX type, or one of
    the 32-bit types "count" (of bits), "lane" (from 0 to 39) and "vote" (from 0 to 3).
    """

    name: str
    ptx: str
    result_type: str
    input_types: Sequence[str]

    @property
    def min_target(self) -> Target:
        return BLACKWELL if self.name.endswith(".f32x2") else HOPPER

    @property
    def is_approximate(self) -> bool:
        return ".approx" in self.name or ".full" in self.name


@cache
def get_cases() -> dict[str, InstructionCase]:
    """Return all cases by name. There is none for which PTX defines no result, such as shuffling an inactive lane."""
    groups = _list_float_cases, _list_conversions, _list_integer_cases, _list_collectives, _list_atomics
    return {case.name: case for list_cases in groups for case in list_cases()}


def _make_case(name: str, result_type: str, input_types: Sequence[str]) -> InstructionCase:
    return InstructionCase(name, f"{name} {', '.join('dabc'[: len(input_types) + 1])};", result_type, input_types)


def _combine_types(opcodes: str, types: str, arity: int) -> Iterator[InstructionCase]:
    """Yield a case for each opcode with each type, which is the type of the result and of all `arity` inputs."""
    for opcode, type_name in product(opcodes.split(), types.split()):
        yield _make_case(f"{opcode}.{type_name}", type_name, [type_name] * arity)


def _combine_conversions(opcodes: str, type_pairs: str) -> Iterator[InstructionCase]:
    for opcode, type_pair in product(opcodes.split(), type_pairs.split()):
        result_type, source_type = type_pair.split(".")
        arity = 1 + (result_type.endswith("x2") and not source_type.endswith("x2"))
        yield _make_case(f"{opcode}.{type_pair}", result_type, [source_type] * arity)


def _make_predicate_case(name: str, arity: int) -> InstructionCase:
    ptx = f".reg .pred p; {name} p, {', '.join('ab'[:arity])}; selp.u32 d, 1, 0, p;"
    return InstructionCase(name, ptx, "u32", ["f32"] * arity)


def _list_float_cases() -> Iterator[InstructionCase]:
    for mode in _ROUNDING_MODES:
        yield from _combine_types(f"add.{mode} mul.{mode} div.{mode}", "f32", 2)
        yield from _combine_types(f"fma.{mode}", "f32 f64", 3)
        yield from _combine_types(f"sqrt.{mode} rcp.{mode}", "f32", 1)
    yield from _combine_types("add.rn mul.rn div.rn div.rz min max copysign", "f64", 2)
    yield from _combine_types("sqrt.rn rcp.rn abs neg", "f64", 1)
    yield from _combine_types("add.rn.ftz mul.rn.ftz div.rn.ftz add.rn.sat sub.rn copysign", "f32", 2)
    yield from _combine_types("min max min.NaN max.NaN min.ftz max.ftz max.xorsign.abs", "f32", 2)
    yield from _combine_types("fma.rn.ftz fma.rn.sat", "f32", 3)
    yield from _combine_types("abs neg abs.ftz neg.ftz", "f32", 1)
    yield from _combine_types("add.rn sub.rn mul.rn mul.rz add.rn.ftz", "f32x2", 2)
    yield from _combine_types("add.rn sub.rn mul.rn min max max.NaN", "f16x2 bf16x2", 2)
    yield from _combine_types("fma.rn", "f16x2 bf16x2 f32x2", 3)
    yield from _combine_types("fma.rn.relu", "f16x2 bf16x2", 3)
    yield from _combine_types("abs neg", "f16x2 bf16x2", 1)
    yield from _combine_types("add.rn.ftz mul.rn.ftz add.rn.sat", "f16x2", 2)
    yield from _combine_types("add.rn max", "f16 bf16", 2)
    for relation in ("lt", "ne", "geu", "neu", "nan", "eq.ftz"):
        yield _make_predicate_case(f"setp.{relation}.f32", 2)
    for category in ("finite", "infinite", "notanumber", "normal", "subnormal"):
        yield _make_predicate_case(f"testp.{category}.f32", 1)
    yield _make_case("set.lt.u32.f16x2", "u32", ["f16x2"] * 2)
    yield _make_case("set.gtu.bf16x2.bf16x2", "bf16x2", ["bf16x2"] * 2)

    for opcode in ("ex2", "lg2", "rcp", "sqrt", "rsqrt", "sin", "cos"):
        yield from _combine_types(f"{opcode}.approx {opcode}.approx.ftz", "f32", 1)
    yield from _combine_types("div.approx div.approx.ftz div.full", "f32", 2)
    yield from _combine_types("tanh.approx", "f32 f16x2 bf16x2", 1)
    yield from _combine_types("ex2.approx", "f16x2", 1)
    yield from _combine_types("ex2.approx.ftz", "bf16x2", 1)
    yield from _combine_types("rcp.approx.ftz rsqrt.approx rsqrt.approx.ftz", "f64", 1)


def _list_conversions() -> Iterator[InstructionCase]:
    for mode in _ROUNDING_MODES:
        yield from _combine_conversions(f"cvt.{mode}", "f16.f32 bf16.f32 f32.f64 f32.s32 f32.u64 f64.s64 f16.s32")
        yield from _combine_conversions(f"cvt.{mode}i", "s32.f32 u32.f32 s64.f64 f32.f32")
    yield from _combine_conversions("cvt.rn cvt.rz cvt.rn.relu cvt.rn.satfinite", "f16x2.f32 bf16x2.f32")
    yield from _combine_conversions("cvt", "f32.f16 f32.bf16 f64.f32 s32.s16 u16.u32 s64.s32")
    yield from _combine_conversions("cvt.rn", "f16.f64 bf16.f64 bf16.s32 f16x2.e4m3x2 f16x2.e5m2x2")
    yield from _combine_conversions("cvt.rzi", "s16.f32 u16.f32 s64.f32 u64.f32 s32.f64 u32.f64 u64.f64")
    yield from _combine_conversions("cvt.rzi", "s32.f16 s32.bf16")
    yield from _combine_conversions("cvt.sat cvt.ftz", "f32.f32")
    yield from _combine_conversions("cvt.rn.sat cvt.rn.ftz", "f16.f32 f32.f64")
    yield from _combine_conversions("cvt.rpi.ftz", "s32.f32")
    yield from _combine_conversions("cvt.sat", "s16.s32 u32.s32 s64.u64")
    yield from _combine_conversions("cvt.rn.satfinite", "e4m3x2.f32 e5m2x2.f32 e4m3x2.f16x2 e5m2x2.f16x2")
    yield from _combine_conversions("cvt.rna cvt.rn", "tf32.f32")


def _list_integer_cases() -> Iterator[InstructionCase]:
    yield from _combine_types("div rem", "s16 s32 u32 s64 u64", 2)
    yield from _combine_types("mul.hi min", "s32 u32 s64 u64", 2)
    yield from _combine_types("add.sat sub.sat max.relu mul.lo", "s32", 2)
    yield from _combine_types("mul24.lo mul24.hi", "s32 u32", 2)
    yield from _combine_types("mad.lo mad.hi mad.hi.sat mad24.lo mad24.hi.sat sad", "s32", 3)
    yield from _combine_types("dp4a.s32 dp4a.u32 dp2a.lo.s32 dp2a.hi.u32", "s32 u32", 3)
    yield from _combine_types("abs neg", "s32", 1)
    yield from _combine_types("brev", "b32 b64", 1)
    yield _make_case("mul.wide.s32", "s64", ["s32"] * 2)
    for opcode in ("add", "sub"):
        ptx = f".reg .b32 t; {opcode}.cc.u32 t, a, b; {opcode}c.u32 d, c, 0;"
        yield InstructionCase(f"{opcode}c.u32", ptx, "u32", ["u32"] * 3)
    for name in "popc.b32 popc.b64 clz.b32 clz.b64 bfind.s32 bfind.u64 bfind.shiftamt.u32".split():
        yield _make_case(name, "u32", [name[-3:]])
    for name in "shl.b16 shl.b32 shl.b64 shr.s16 shr.s32 shr.u32 shr.s64 shr.u64".split():
        yield _make_case(name, name[-3:], [name[-3:], "count"])
    for mode in ("wrap", "clamp"):
        yield from (_make_case(f"shf.{direction}.{mode}.b32", "b32", ["b32", "b32", "count"]) for direction in "lr")
        yield from (_make_case(f"szext.{mode}.{sign}32", "b32", ["b32", "count"]) for sign in "su")
        yield _make_case(f"bmsk.{mode}.b32", "b32", ["count"] * 2)
    for type_name in ("s32", "u32", "s64", "u64"):
        yield _make_case(f"bfe.{type_name}", type_name, [type_name, "count", "count"])
    yield InstructionCase("bfi.b32", "bfi.b32 d, a, 0x5a5aa5a5, b, c;", "b32", ["b32", "count", "count"])
    ptx = "and.b32 b, b, 31; sub.s32 c, c, 2; fns.b32 d, a, b, c;"
    yield InstructionCase("fns.b32", ptx, "b32", ["b32", "lane", "vote"])
    for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16"):
        yield _make_case(f"prmt.b32{mode}", "b32", ["b32"] * 3)
    for table in ("0x96", "0xe8", "0x1b"):
        yield InstructionCase(f"lop3.b32 {table}", f"lop3.b32 d, a, b, c, {table};", "b32", ["b32"] * 3)


def _list_collectives() -> Iterator[InstructionCase]:
    for mode, width in product(("up", "down", "bfly", "idx"), (32, 8)):
        control = (32 - width) << 8 | (0 if mode == "up" else 31)
        ptx = f".reg .pred p; .reg .b32 v, f; shfl.sync.{mode}.b32 v|p, a, b, {control}, -1;"
        ptx += " selp.b32 f, 1, 0, p; mov.b64 d, {v, f};"
        yield InstructionCase(f"shfl.{mode} width {width}", ptx, "b64", ["b32", "lane"])
    votes = {
        **{f"vote.{mode}": f"vote.sync.{mode}.pred q, p, -1; selp.u32 d, 1, 0, q;" for mode in ("all", "any", "uni")},
        "vote.ballot": "vote.sync.ballot.b32 d, p, -1;",
        "vote.ballot exited lanes": f"{_FIND_UPPER_LANES} @upper exit; vote.sync.ballot.b32 d, p, -1;",
        "elect": "elect.sync _|q, -1; vote.sync.ballot.b32 d, q, -1; popc.b32 d, d;",  # any one lane may be elected
        "bar.red.popc": "bar.red.popc.u32 d, 0, p;",
    }
    yield from (InstructionCase(name, f"{_SET_PREDICATE} {ptx}", "u32", ["vote"]) for name, ptx in votes.items())
    for name, input_type in (("any.sync.b32", "vote"), ("all.sync.b32", "vote"), ("any.sync.b64", "b64")):
        yield InstructionCase(f"match.{name}", f"match.{name} d, a, -1;", "b32", [input_type])
    for operation in "add.s32 min.s32 max.s32 min.u32 max.u32 xor.b32".split():
        yield InstructionCase(f"redux.{operation}", f"redux.sync.{operation} d, a, -1;", "b32", ["b32"])
    for operation, complement in (("or", ""), ("and", "not.b32 a, a;")):  # one bit per lane avoids a constant result
        ptx = f"shl.b32 a, 1, a; {complement} redux.sync.{operation}.b32 d, a, -1;"
        yield InstructionCase(f"redux.{operation}.b32", ptx, "b32", ["lane"])
    ptx = f"{_FIND_UPPER_LANES} @upper bra DONE; redux.sync.add.u32 d, a, 0xffff; DONE:"
    yield InstructionCase("redux.add half warp", ptx, "u32", ["u32"])


def _list_atomics() -> Iterator[InstructionCase]:
    """Yield cases in which each thread updates its own word, whose final value is the result."""
    operations = "add.u32 add.u64 min.s32 max.u32 min.s64 inc.u32 dec.u32 and.b32 or.b32 xor.b32 exch.b32 cas.b32"
    operations += " add.f32 add.f64 add.noftz.f16 add.noftz.bf16 add.noftz.f16x2 add.noftz.bf16x2"
    for space, operation in [*product(["global"], operations.split()), ("shared", "add.f32"), ("shared", "inc.u32")]:
        name = f"atom.{space}.{operation}"
        type_name = operation.split(".")[-1]
        bits = f"b{get_bit_width(type_name)}"
        address = "[y]" if space == "global" else "[s]"
        sources = ["b", "c"] if operation.startswith("cas") else ["b"]
        ptx = f"st.{space}.{bits} {address}, a; {name} d, {address}, {', '.join(sources)};"
        ptx += f" ld.volatile.{space}.{bits} d, {address};"
        yield InstructionCase(name, ptx, type_name, [type_name] * (1 + len(sources)))
    for operation in "add.v2.f32 add.noftz.v2.bf16 min.noftz.v2.f16 max.noftz.v2.bf16".split():
        name = f"red.global.{operation}"
        type_name = f"{operation.split('.')[-1]}x2"
        width = get_bit_width(type_name)
        ptx = f".reg .b{width // 2} low, high; mov.b{width} {{low, high}}, b; st.global.b{width} [y], a;"
        ptx += f" {name} [y], {{low, high}}; ld.volatile.global.b{width} d, [y];"
        yield InstructionCase(name, ptx, type_name, [type_name] * 2)
