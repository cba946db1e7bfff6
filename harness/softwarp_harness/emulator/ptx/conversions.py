"""Translates `cvt`, which converts between integer and floating-point types."""

from softwarp_harness.emulator.ptx.floats import DIRECTED_ROUNDING, apply_clamp
from softwarp_harness.emulator.ptx.parsing import FLOAT_TYPES, Instruction, get_bit_width
from softwarp_harness.emulator.ptx.scope import Handler, Scope, get_integer_type

_INTEGER_ROUNDING = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FLOAT_ROUNDING = {"rn": "nearbyint", "rz": "trunc", "rm": "floor", "rp": "ceil", "rna": "round"}
_NARROW_FLOAT_TYPES = "f16", "bf16", "tf32", "e4m3", "e5m2"  # each has a `FloatFormat` in `engine/instructions.h`


def _translate_cvt(scope: Scope, instruction: Instruction, result: str, *sources: str) -> str:
    instruction.reject_modifiers("pack", "rs")
    result_type, source_type = instruction.types
    values = [  # the most significant element is first
        scope.read_value(source, source_type, half)
        for source in sources
        for half in reversed(range(1 + source_type.endswith("x2")))
    ]
    elements = [_render_conversion(instruction, value) for value in values]
    if len(elements) == 1:
        return scope.assign(result, elements[0])
    return scope.assign(result, f"(u32){elements[0]}<<{get_bit_width(result_type) // 2}|{elements[1]}")


def _render_conversion(instruction: Instruction, value: str) -> str:
    """Return the C++ for the bits of one converted element."""
    result_type, source_type = instruction.types
    if instruction.has_modifier("ftz") and source_type == "f32":
        value = f"ftz({value})"
    if function := instruction.look_up_modifier(_INTEGER_ROUNDING):
        value = f"__builtin_{function}({value})"
    if result_type in FLOAT_TYPES:
        return _render_float_conversion(instruction, value, result_type.removesuffix("x2"))
    if source_type not in FLOAT_TYPES and not instruction.has_modifier("sat"):
        return f"({get_integer_type(result_type)}){value}"
    width = get_bit_width(result_type)
    is_signed = result_type[0] == "s"
    upper_bound = 2 ** (width - is_signed)
    nan_result = 2 ** (width - 1) if source_type == "f64" or width == 64 else 0
    bounds = f"{-upper_bound * is_signed}.0,{upper_bound}.0,{upper_bound - 1}ull"
    cpp_type = "double" if source_type in FLOAT_TYPES else "s128"
    return f"saturate_to_int<{get_integer_type(result_type)},{cpp_type}>({value},{bounds},{nan_result}ull)"


def _render_float_conversion(instruction: Instruction, value: str, result_type: str) -> str:
    if instruction.has_modifier("rna") and not instruction.has_modifier("satfinite"):
        return f"round_away_to_tf32({value})"
    if result_type in _NARROW_FLOAT_TYPES:
        # `f16_bits` and `bf16_bits` round to nearest themselves, and are faster.
        if instruction.has_modifier("satfinite", "tf32", *DIRECTED_ROUNDING):
            function = instruction.look_up_modifier(_FLOAT_ROUNDING)
            saturates = int(instruction.has_modifier("satfinite"))
            value = f"round_to_format({value},{result_type.upper()},__builtin_{function}l,{saturates})"
    elif mode := instruction.look_up_modifier(DIRECTED_ROUNDING):
        cpp_type = "float" if result_type == "f32" else "double"
        value = f"evaluate_rounded<{cpp_type}>({mode},[](auto a,auto,auto){{return ({cpp_type})a;}},{value})"
    value = apply_clamp(instruction, value)
    if instruction.has_modifier("ftz") and result_type == "f32":
        value = f"ftz((float){value})"
    return f"{'f32' if result_type == 'tf32' else result_type}_bits({value})"


HANDLERS: dict[str, Handler] = {"cvt": _translate_cvt}
