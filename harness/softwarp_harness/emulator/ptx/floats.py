"""Translates floating-point arithmetic, and the comparisons of every type."""

from functools import reduce

from softwarp_harness.emulator.ptx.parsing import FLOAT_TYPES, Instruction, UnsupportedError
from softwarp_harness.emulator.ptx.scope import Handler, Scope

# `{f}` is the suffix that selects the float32 variant of a C function.
_EXPRESSIONS = {
    "add": "{0}+{1}",
    "sub": "{0}-{1}",
    "mul": "{0}*{1}",
    "div": "{0}/{1}",
    "neg": "-{0}",
    "rcp": "1/{0}",
    "fma": "__builtin_fma{f}({0},{1},{2})",
    "mad": "__builtin_fma{f}({0},{1},{2})",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1},{0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1/__builtin_sqrt({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "ex2": "approximate_ex2({0})",
    "lg2": "approximate_lg2({0})",
    "tanh": "approximate_tanh({0})",
}
ARITHMETIC_OPCODES = {*_EXPRESSIONS, "min", "max"}

DIRECTED_ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RELATIONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_BOOLEAN_OPERATORS = {"and": "&", "or": "|", "xor": "^"}
_CLASSIFIERS = {
    "finite": "__builtin_isfinite",
    "infinite": "!!__builtin_isinf",
    "number": "!__builtin_isnan",
    "notanumber": "__builtin_isnan",
    "normal": "is_normal_or_zero",
    "subnormal": "is_subnormal",
}


def apply_clamp(instruction: Instruction, value: str) -> str:
    """Return the C++ in `value` with the instruction's `.sat` or `.relu` applied, if it has one."""
    if instruction.has_modifier("sat"):
        return f"sat({value})"
    return f"relu({value})" if instruction.has_modifier("relu") else value


def _flush_subnormal(instruction: Instruction, value: str, type_name: str) -> str:
    min_exponent = {"f16": -14, "f16x2": -14, "f64": -1022}.get(type_name, -126)
    return f"ftz({value},0x1p{min_exponent})" if instruction.has_modifier("ftz") else value


def translate_arithmetic(scope: Scope, instruction: Instruction, result: str, *sources: str) -> str:
    """Return the C++ of a floating-point instruction whose opcode is in `ARITHMETIC_OPCODES`."""
    instruction.reject_modifiers("oob")
    if len(instruction.types) > 1:
        raise UnsupportedError
    low = _render_scalar_result(scope, instruction, sources, half=0)
    if instruction.type.endswith("x2"):
        high = _render_scalar_result(scope, instruction, sources, half=1)
        return scope.assign(result, f"{low}|(u{instruction.width}){high}<<{instruction.width // 2}")
    if instruction.type == "f64" and instruction.has_modifier("approx") and instruction.has_modifier("ftz"):
        return scope.assign(result, f"{low}&~0xffffffffull")  # only the upper word is computed
    return scope.assign(result, low)


def _render_scalar_result(scope: Scope, instruction: Instruction, sources: tuple[str, ...], half: int) -> str:
    """Return the C++ of one scalar result. 16-bit floats are computed in float64, so they are rounded only once."""
    opcode = instruction.opcode
    type_name = instruction.type.removesuffix("x2")
    cpp_type = "float" if type_name == "f32" else "double"
    suffix = "f" * (type_name == "f32")
    values = [
        f"({cpp_type})" + _flush_subnormal(instruction, scope.read_value(source, instruction.type, half), type_name)
        for source in sources
    ]
    if opcode in ("min", "max"):
        function = f"{opcode}_{'nan' if instruction.has_modifier('NaN') else 'number'}"
        operands = (
            [f"__builtin_fabs{suffix}({value})" for value in values] if instruction.has_modifier("abs") else values
        )
        value = reduce(lambda a, b: f"{function}({a},{b})", operands)
        if instruction.has_modifier("xorsign"):
            value = f"apply_xorsign({value},{','.join(values)})"
    elif mode := instruction.look_up_modifier(DIRECTED_ROUNDING):
        body = _EXPRESSIONS[opcode].format("a", "b", "c", f=suffix)
        operation = f"[]({cpp_type} a,{cpp_type} b,{cpp_type} c){{return {body};}}"
        value = f"evaluate_rounded<{cpp_type}>({mode},{operation},{','.join(values)})"
    else:
        value = _EXPRESSIONS[opcode].format(*values, f=suffix)
    return f"{type_name}_bits({_flush_subnormal(instruction, apply_clamp(instruction, value), type_name)})"


def _render_comparison(scope: Scope, instruction: Instruction, a: str, b: str, half: int = 0) -> str:
    relation = instruction.modifiers[0]
    type_name = instruction.type
    left = _flush_subnormal(instruction, scope.read_value(a, type_name, half), type_name)
    right = _flush_subnormal(instruction, scope.read_value(b, type_name, half), type_name)
    if type_name not in FLOAT_TYPES:
        return f"({left}{_RELATIONS[relation]}{right})"
    unordered = f"__builtin_isunordered({left},{right})"
    if relation in ("nan", "num"):
        return "!" * (relation == "num") + unordered
    comparison = f"{left}{_RELATIONS[relation[:2]]}{right}"
    return f"({unordered}||{comparison})" if relation.endswith("u") else f"(!{unordered}&&{comparison})"


def _render_boolean_operand(scope: Scope, instruction: Instruction, predicate: str | None) -> str:
    """Return the C++ operator and operand that combine a comparison with the optional `predicate`."""
    return _BOOLEAN_OPERATORS[instruction.modifiers[1]] + scope.read_value(predicate, "pred") if predicate else ""


def _translate_setp(
    scope: Scope, instruction: Instruction, results: str, a: str, b: str, predicate: str | None = None
) -> str:
    boolean_operand = _render_boolean_operand(scope, instruction, predicate)
    first = _render_comparison(scope, instruction, a, b)
    second = _render_comparison(scope, instruction, a, b, half=1) if instruction.type.endswith("x2") else "!x"
    return f"bool x={first},p=x{boolean_operand},q={second}{boolean_operand};" + scope.assign_pair(results, "p", "q")


def _translate_set(
    scope: Scope, instruction: Instruction, result: str, a: str, b: str, predicate: str | None = None
) -> str:
    result_type = instruction.types[0].removesuffix("x2")
    is_packed = instruction.type.endswith("x2")
    boolean_operand = _render_boolean_operand(scope, instruction, predicate)
    true_bits = f"{result_type}_bits(1)" if result_type in FLOAT_TYPES else "0xffff" if is_packed else "-1"
    halves = (
        f"({_render_comparison(scope, instruction, a, b, half)}{boolean_operand}?(u32){true_bits}<<{16 * half}:0)"
        for half in range(1 + is_packed)
    )
    return scope.assign(result, "|".join(halves))


def _translate_testp(scope: Scope, instruction: Instruction, result: str, a: str) -> str:
    return scope.assign(
        result, f"{instruction.look_up_modifier(_CLASSIFIERS)}({scope.read_value(a, instruction.type)})"
    )


HANDLERS: dict[str, Handler] = {
    "setp": _translate_setp,
    "set": _translate_set,
    "testp": _translate_testp,
}
