"""Translates the matrix instructions of a warp, which `engine/tensor_cores.cpp` executes.

Each lane copies its source registers, in operand order, into the function's `matrix` structure. The engine overwrites
them with the result registers.
"""

import re

from softwarp_harness.emulator.ptx.memory import get_state_space
from softwarp_harness.emulator.ptx.parsing import Instruction, UnsupportedError, split_elements
from softwarp_harness.emulator.ptx.scope import Handler, Scope

_BYTES_BY_TYPE = {
    **dict.fromkeys(("s8", "u8", "e4m3", "e5m2"), 1),
    **dict.fromkeys(("f16", "bf16"), 2),
    **dict.fromkeys(("tf32", "f32", "s32"), 4),
    "f64": 8,
}
_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")
# Any other modifier selects a variant that is not implemented, such as sparse, scaled or 4-bit operands.
_KNOWN_MODIFIER = re.compile(
    rf"sync|aligned|row|col|rn|satfinite|mma|load|store|[abcd]|global|shared(::cta)?|{_SHAPE.pattern}|"
    + "|".join(_BYTES_BY_TYPE)
)


def split_registers(instruction: Instruction) -> tuple[list[str], list[str]]:
    """Return the result registers and the source operands of a matrix instruction. A store has no results."""
    result_count = int(instruction.operands[0][0] != "[")
    results, sources = instruction.operands[:result_count], instruction.operands[result_count:]
    return split_elements(",".join(results)), [element for operand in sources for element in split_elements(operand)]


def _render_call(scope: Scope, instruction: Instruction, call: str) -> str:
    """Return the C++ that passes the sources of `instruction` to the engine's `call`, and assigns its results."""
    results, sources = split_registers(instruction)
    copies = (f"matrix.registers[{index}].bits={scope.read_bits(source)};" for index, source in enumerate(sources))
    assignments = (scope.assign(result, f"matrix.registers[{index}].bits") for index, result in enumerate(results))
    return "".join([*copies, call, *assignments])


def _parse_modifiers(instruction: Instruction) -> tuple[dict[str, tuple[int, int]], list[str]]:
    """Return the rows and columns of each operand, with B transposed, and the element types."""
    shape = _SHAPE.search(str(instruction))
    if not shape or not all(map(_KNOWN_MODIFIER.fullmatch, instruction.modifiers)):
        raise UnsupportedError
    m, n, k = map(int, shape.groups())
    types = [modifier for modifier in instruction.modifiers if modifier in _BYTES_BY_TYPE]
    return {"a": (m, k), "b": (n, k), "c": (m, n), "d": (m, n)}, types


def _render_layout(operand_name: str, shape: tuple[int, int], type_name: str, registers: str) -> str:
    """Return the C++ initialiser of the `FragmentLayout` that `engine/kernel.h` declares."""
    element_bytes = _BYTES_BY_TYPE[type_name]
    vector_size = max(4 // element_bytes, 1) if operand_name in "ab" else 2
    fields = element_bytes, *shape, vector_size, len(split_elements(registers))
    return f"{{ElementType::{type_name.upper()},{','.join(map(str, fields))}}}"


def _translate_mma(scope: Scope, instruction: Instruction, *operands: str) -> str:
    shapes, types = _parse_modifiers(instruction)
    if len(types) == 2:  # wmma omits the type of f16 factors
        types[1:1] = "f16", "f16"
    saturates = instruction.has_modifier("satfinite")
    # With f16 factors, m8n8k4 is Volta's instruction, which computes four separate products.
    if (instruction.has_modifier("m8n8k4") and types[1] == "f16") or (saturates and types[0] != "s32"):
        raise UnsupportedError
    layouts = ",".join(map(_render_layout, "dabc", map(shapes.__getitem__, "dabc"), types, operands))
    call = f"static const FragmentLayout layouts[]={{{layouts}}};ptx_mma(matrix,layouts,{int(saturates)});"
    return _render_call(scope, instruction, call)


def _translate_wmma(scope: Scope, instruction: Instruction, *operands: str) -> str:
    action, operand_name = instruction.modifiers[:2]
    if action == "mma":
        return _translate_mma(scope, instruction, *operands)
    shapes, (type_name,) = _parse_modifiers(instruction)
    is_store = action == "store"
    is_transposed = instruction.has_modifier("row" if operand_name == "b" else "col")
    layout = _render_layout(operand_name, shapes[operand_name], type_name, operands[is_store])
    call = f"ptx_wmma_transfer(matrix,{layout},{'WRITE' if is_store else 'READ'},{int(is_transposed)});"
    if len(operands) == 2:  # the default stride is that of a contiguous matrix
        stride_index = len(split_registers(instruction)[1])
        call = f"matrix.registers[{stride_index}]={{{shapes[operand_name][not is_transposed]}}};{call}"
    if get_state_space(instruction) == "shared":
        call = f"matrix.registers[0].bits=ptx_shared_to_generic(matrix.registers[0].bits);{call}"
    return _render_call(scope, instruction, call)


def _translate_matrix_transfer(scope: Scope, instruction: Instruction, *operands: str) -> str:
    if not instruction.has_modifier("m8n8"):
        raise UnsupportedError
    is_store = instruction.opcode == "stmatrix"
    matrix_count = len(split_elements(operands[is_store]))
    arguments = f"{matrix_count},{'WRITE' if is_store else 'READ'},{int(instruction.has_modifier('trans'))}"
    return _render_call(scope, instruction, f"ptx_matrix_transfer(matrix,{arguments});")


HANDLERS: dict[str, Handler] = {
    "mma": _translate_mma,
    "wmma": _translate_wmma,
    "ldmatrix": _translate_matrix_transfer,
    "stmatrix": _translate_matrix_transfer,
    "movmatrix": lambda scope, instruction, *_: _render_call(scope, instruction, "ptx_movmatrix(matrix);"),
}
