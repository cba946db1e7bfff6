"""Translates integer arithmetic, logic and moves."""

from softwarp_harness.emulator.ptx.parsing import Instruction, split_elements
from softwarp_harness.emulator.ptx.scope import Handler, Scope, get_integer_type

EXPRESSIONS = {
    "and": "{0}&{1}",
    "or": "{0}|{1}",
    "xor": "{0}^{1}",
    "not": "~{0}",
    "cnot": "!{0}",
    "neg": "-{0}",
    "add": "{0}+{1}",
    "sub": "{0}-{1}",
    "abs": "{0}<0?-{0}:{0}",
    "min": "{0}<{1}?{0}:{1}",
    "max": "{0}>{1}?{0}:{1}",
    "div": "{1}?(s128){0}/{1}:-1",  # in 128 bits, so that INT_MIN / -1 does not trap
    "rem": "{1}?(s128){0}%{1}:-1",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0}?__builtin_clzll({0})-64+{width}:{width}",
    "brev": "brev({0},{width})",
    "lop3": "lop3({0},{1},{2},{3})",
    "bfi": "bfi({0},{1},{2}&255,{3}&255,{width})",
    "bfe": "bfe({0},{1}&255,{2}&255,{width},{signed})",
    "sad": "({0}<{1}?{1}-{0}:{0}-{1})+{2}",
    "fns": "fns({0},{1},{2})",
}
# For each mode of `prmt`, the general selector that each value of the lowest two bits stands for.
_PERMUTATION_SELECTORS = {
    "f4e": "0x6543'5432'4321'3210",
    "b4e": "0x0123'7012'6701'5670",
    "rc8": "0x3333'2222'1111'0000",
    "ecl": "0x3333'3222'3211'3210",
    "ecr": "0x3210'2210'1110'0000",
    "rc16": "0x3232'1010'3232'1010",
}


def _translate_expression(scope: Scope, instruction: Instruction, result: str, *sources: str) -> str:
    if instruction.has_modifier("cc"):
        return _translate_with_carry(scope, instruction, result, *sources)
    type_name = instruction.type
    template = EXPRESSIONS["cnot" if (instruction.opcode, type_name) == ("not", "pred") else instruction.opcode]
    values = ("(s64)" * instruction.has_modifier("sat") + scope.read_value(source, type_name) for source in sources)
    value = template.format(*values, width=instruction.width, signed=int(type_name[0] == "s"))
    return scope.assign(result, _apply_clamp(instruction, value))


def _apply_clamp(instruction: Instruction, value: str) -> str:
    if instruction.has_modifier("sat"):
        return f"saturate_to_s32({value})"
    return f"relu({value})" if instruction.has_modifier("relu") else value


def _render_product(scope: Scope, instruction: Instruction, a: str, b: str) -> str:
    type_name = instruction.type
    wide_type = get_integer_type(type_name, widening=2)
    if instruction.opcode.endswith("24"):  # the upper 8 bits of each operand are ignored
        left, right = (f"(({wide_type}){scope.read_bits(factor)}<<40>>40)" for factor in (a, b))
        return f"({left}*{right}>>{16 * instruction.has_modifier('hi')})"
    wide_product = f"({wide_type}){scope.read_value(a, type_name)}*{scope.read_value(b, type_name)}"
    return f"(({wide_product})>>{instruction.width})" if instruction.has_modifier("hi") else f"({wide_product})"


def _translate_mul(scope: Scope, instruction: Instruction, result: str, a: str, b: str) -> str:
    return scope.assign(result, _render_product(scope, instruction, a, b))


def _translate_mad(scope: Scope, instruction: Instruction, result: str, a: str, b: str, c: str) -> str:
    if instruction.has_modifier("cc"):
        return _translate_with_carry(scope, instruction, result, a, b, c)
    addend = scope.read_value(c, "s32") if instruction.has_modifier("sat") else scope.read_bits(c)
    return scope.assign(result, _apply_clamp(instruction, f"{_render_product(scope, instruction, a, b)}+{addend}"))


def _translate_dot_product(scope: Scope, instruction: Instruction, result: str, a: str, b: str, c: str) -> str:
    """Return the C++ of `dp4a` or `dp2a`. `b` holds four bytes, of which `dp2a` uses the lower or upper two."""
    element_count = int(instruction.opcode[2])
    a_width = 32 // element_count
    a_sign, b_sign = (type_name[0] for type_name in instruction.types)
    b_offset = 16 * instruction.has_modifier("hi")
    products = (
        f"({a_sign}{a_width})({scope.read_bits(a)}>>{index * a_width})"
        f"*({b_sign}8)({scope.read_bits(b)}>>{b_offset + 8 * index})"
        for index in range(element_count)
    )
    return scope.assign(result, "+".join([scope.read_bits(c), *products]))


def _render_bit_count(scope: Scope, instruction: Instruction, operand: str) -> str:
    """Return the C++ of a bit count or position, which `.wrap` reduces modulo 32 and `.clamp` limits to 32."""
    value = scope.read_value(operand, "u32")
    return f"({value}&31)" if instruction.has_modifier("wrap") else f"({value}<32?{value}:32)"


def _translate_bmsk(scope: Scope, instruction: Instruction, result: str, position: str, length: str) -> str:
    mask = f"(1ull<<{_render_bit_count(scope, instruction, length)})-1"
    return scope.assign(result, f"({mask})<<{_render_bit_count(scope, instruction, position)}")


def _translate_szext(scope: Scope, instruction: Instruction, result: str, a: str, length: str) -> str:
    bit_count = _render_bit_count(scope, instruction, length)
    return scope.assign(result, f"bfe({scope.read_bits(a)},0,{bit_count},32,{int(instruction.type == 's32')})")


def _translate_with_carry(scope: Scope, instruction: Instruction, result: str, *sources: str) -> str:
    """Return the C++ of an addition, subtraction or multiply-add that reads or writes the carry flag."""
    width = instruction.width
    first_term = _render_product(scope, instruction, *sources[:2]) if len(sources) == 3 else scope.read_bits(sources[0])
    terms = [f"(u128)(u{width}){first_term}", f"(u128)(u{width}){scope.read_bits(sources[-1])}"]
    terms += ["self.carry"] * instruction.opcode.endswith("c")
    total = ("-" if instruction.opcode.startswith("sub") else "+").join(terms)
    return f"u128 x={total};" + scope.assign(result, "x") + f"self.carry=x>>{width}&1;" * instruction.has_modifier("cc")


def _translate_shl(scope: Scope, instruction: Instruction, result: str, a: str, b: str) -> str:
    shift = scope.read_value(b, "u32")
    value = scope.read_value(a, instruction.type)
    return scope.assign(result, f"{shift}<{instruction.width}?(u64){value}<<{shift}:0")


def _translate_shr(scope: Scope, instruction: Instruction, result: str, a: str, b: str) -> str:
    shift = scope.read_value(b, "u32")
    value = scope.read_value(a, instruction.type)
    return scope.assign(result, f"{shift}<{instruction.width}?{value}>>{shift}:-({value}<0)")


def _translate_funnel_shift(
    scope: Scope, instruction: Instruction, result: str, low: str, high: str, amount: str
) -> str:
    shift = _render_bit_count(scope, instruction, amount)
    concatenated = f"((u64){scope.read_value(high, 'u32')}<<32|{scope.read_value(low, 'u32')})"
    shifted = f"{concatenated}<<{shift}>>32" if instruction.has_modifier("l") else f"{concatenated}>>{shift}"
    return scope.assign(result, shifted)


def _translate_prmt(scope: Scope, instruction: Instruction, result: str, *sources: str) -> str:
    a, b, selector = (scope.read_value(source, "u32") for source in sources)
    if selectors := instruction.look_up_modifier(_PERMUTATION_SELECTORS):
        selector = f"{selectors}ull>>16*({selector}&3)"
    return scope.assign(result, f"prmt({a},{b},{selector})")


def _translate_bfind(scope: Scope, instruction: Instruction, result: str, a: str) -> str:
    value = scope.read_value(a, instruction.type)
    position = f"{instruction.width - 1}-p" if instruction.has_modifier("shiftamt") else "p"
    declarations = f"u64 x={value}<0?~{value}:{value};u32 p=x?63-__builtin_clzll(x):0;"
    return declarations + scope.assign(result, f"x?{position}:-1")


def _translate_mov(scope: Scope, instruction: Instruction, result: str, source: str) -> str:
    type_name = instruction.type
    instruction.reject_modifiers("v2", "v4")
    if source[0] == "{":
        parts = split_elements(source)
        width = instruction.width // len(parts)
        packed = "|".join(
            f"(u64)(u{width}){scope.read_bits(part)}<<{index * width}" for index, part in enumerate(parts)
        )
        return scope.assign(result, packed)
    if result[0] == "{":
        parts = split_elements(result)
        width = instruction.width // len(parts)
        unpacked = "".join(scope.assign(part, f"x>>{index * width}") for index, part in enumerate(parts))
        return f"u64 x={scope.read_bits(source, type_name)};{unpacked}"
    read_operand = scope.read_value if type_name == "pred" else scope.read_bits
    return scope.assign(result, read_operand(source, type_name))


def _translate_selp(scope: Scope, instruction: Instruction, result: str, a: str, b: str, condition: str) -> str:
    alternatives = f"{scope.read_bits(a, instruction.type)}:{scope.read_bits(b, instruction.type)}"
    return scope.assign(result, f"{scope.read_value(condition, 'pred')}?{alternatives}")


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(EXPRESSIONS, _translate_expression),
    **dict.fromkeys(("addc", "subc", "madc"), _translate_with_carry),
    **dict.fromkeys(("mul", "mul24"), _translate_mul),
    **dict.fromkeys(("mad", "mad24"), _translate_mad),
    **dict.fromkeys(("dp2a", "dp4a"), _translate_dot_product),
    "bmsk": _translate_bmsk,
    "szext": _translate_szext,
    "shl": _translate_shl,
    "shr": _translate_shr,
    "shf": _translate_funnel_shift,
    "prmt": _translate_prmt,
    "bfind": _translate_bfind,
    "mov": _translate_mov,
    "selp": _translate_selp,
}
