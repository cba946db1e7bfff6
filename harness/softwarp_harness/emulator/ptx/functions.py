"""Translates the body of one PTX function into C++, one statement at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from softwarp_harness.emulator.ptx import control, conversions, floats, integers, local_arrays, memory, tensor_cores
from softwarp_harness.emulator.ptx.parsing import (
    FLOAT_TYPES,
    Function,
    Instruction,
    Module,
    UnsupportedError,
    Variable,
    get_bit_width,
    make_unique_name,
    split_elements,
)
from softwarp_harness.emulator.ptx.scope import Scope
from softwarp_harness.emulator.ptx.shadows import FunctionShadows, Statement, add_updates
from softwarp_harness.emulator.ptx.waits import LoadWaits

_HANDLERS = integers.HANDLERS | floats.HANDLERS | conversions.HANDLERS | memory.HANDLERS | control.HANDLERS
_UNSUPPORTED_TYPE = re.compile(r"(?!e4m3x2|e5m2x2)u?e\dm\d|[us]16x2|b128")
_MUFU_OPCODES = {"ex2", "lg2", "rcp", "rsqrt", "sqrt", "tanh", "sin", "cos", "div"}  # the special function unit
_MOVE_OPCODES = {"ld", "st", "mov", "selp"}
_FRAME_ALIGNMENT = 8  # bytes
_ENGINE_CALL = re.compile(r"\b(ptx_|shfl)")


def render_signature(function: Function) -> str:
    """Return the C++ signature of `function`.

    A kernel takes one parameter buffer. A device function takes pointers to each parameter and to its shadows.
    """
    pointers = ",".join(
        f"u8* {parameter.cpp_name},u32* {parameter.cpp_name}_shadows" for parameter in function.parameters
    )
    return f"static void {function.cpp_name}({'u8* parameters' if function.is_kernel else pointers})"


def compute_offsets(variables: Sequence[Variable]) -> tuple[dict[Variable, int], int]:
    """Return the aligned offset of each variable when they are stored consecutively, and their total size."""
    offsets = {}
    end = 0
    for variable in variables:
        offsets[variable] = end + -end % variable.alignment
        end = offsets[variable] + variable.size
    return offsets, end


class TranslatedFunction:
    """Holds the translation of one function, whose C++ is in `code`.

    The source line of each instruction that calls the engine is appended to `sites`, which the whole module shares.
    """

    def __init__(self, module: Module, function: Function, sites: list[str]) -> None:
        self.scope = Scope(module, function)
        self.local_array_bytes = 0
        self._function = function
        self._sites = sites
        self._waits = LoadWaits(self.scope)
        self._source_line = ""
        self._pending_counts = Counter[str]()  # instructions since the last label or branch
        self._array_offsets = local_arrays.find_array_offsets(function.statements)
        self._declarations = ["Registers& self=*ptx_thread;MatrixOperands matrix;"]
        if function.is_kernel:
            offsets, _ = compute_offsets(function.parameters)
            self._declarations += [
                f"u8* {parameter.cpp_name}=parameters+{offset};" for parameter, offset in offsets.items()
            ]

        statements = list(self._translate_statements())
        shadows = FunctionShadows(statements)
        lines = [self._render_statement(statement, shadows) for statement in statements]
        self._declarations += [f"u32 {name}=0;" for name in sorted(shadows.tracked)]
        self._declarations += [f"u32 {timestamp}=-1;" for timestamp in self._waits.timestamps]
        registers = [
            f"u{get_bit_width(register.type)} {register.cpp_name}=-1;" for register in self.scope.used_registers
        ]
        self.code = "\n".join([render_signature(function) + "{", *self._declarations, *registers, *lines, "}"])

    def _render_statement(self, statement: Statement, shadows: FunctionShadows) -> str:
        code = shadows.render_statement(statement)
        if _ENGINE_CALL.search(code):
            code = f"self.site={len(self._sites)};{code}"
            self._sites.append(statement.source_line)
        return statement.prefix + code

    def _translate_statements(self) -> Iterator[Statement]:
        statements = self._function.statements
        self._declare_labels(statements)
        for index, text in enumerate(statements):
            if text == "{":
                self.scope.names = self.scope.names.new_child()
                self._declare_labels(statements[index + 1 :])
            elif text == "}":
                self.scope.names = self.scope.names.parents
            elif text.endswith(":"):
                self._waits.start_basic_block()
                label = str(self.scope.names[_parse_label(text)])
                yield Statement(prefix=f"{self._flush_counters()}{label}:;", label=label)
            elif text.startswith(".branchtargets"):
                targets = split_elements(text[:-1].removeprefix(".branchtargets"))
                self.scope.names[_parse_label(statements[index - 1])] = targets
            elif text.startswith("."):
                self._process_directive(text[:-1])
            else:
                instruction = Instruction.from_text(local_arrays.relocate_arrays(text, self._array_offsets))
                yield self._translate_instruction(instruction)
        yield Statement(prefix=self._flush_counters())

    def _declare_labels(self, statements: Sequence[str]) -> None:
        """Declare the labels of the scope that starts at `statements[0]`, since a branch may precede its label."""
        depth = 0
        for text in statements:
            depth += (text == "{") - (text == "}")
            if depth < 0:
                break
            if depth == 0 and text.endswith(":"):
                self.scope.names[_parse_label(text)] = make_unique_name("L")

    def _process_directive(self, text: str) -> None:
        if text.startswith(".reg"):
            self.scope.declare_registers(text)
        elif text.startswith(".loc "):
            self._source_line = self.scope.module.source_lines[int(text.removeprefix(".loc "))]
        elif not text.startswith(".callprototype"):
            variable = Variable.from_text(text)
            self.scope.names[variable.name] = variable
            if variable.space == "local":
                self.local_array_bytes += variable.size + -variable.size % max(variable.alignment, _FRAME_ALIGNMENT)
                self._declarations.append(local_arrays.declare_local(variable, self._array_offsets))
            elif variable.space == "param":
                self._declarations.append(f"u32 {variable.cpp_name}_shadows[{variable.size}]={{}};")
                self._declarations.append(f"alignas({variable.alignment}) u8 {variable.cpp_name}[{variable.size}];")

    def _translate_instruction(self, instruction: Instruction) -> Statement:
        opcode = instruction.opcode
        self._pending_counts["instructions"] += 1
        self._pending_counts["special_instructions"] += opcode in _MUFU_OPCODES
        is_move = opcode in _MOVE_OPCODES or instruction.has_modifier("load", "store")
        self._pending_counts["float64_instructions"] += instruction.has_modifier("f64") and not is_move
        statement = Statement(source_line=self._source_line)
        try:
            statement.code = _call_handler(self.scope, instruction)
            add_updates(statement, self.scope, instruction)
        except UnsupportedError as error:  # it is a fault only if a thread executes the instruction
            description = f"{instruction} {error}".strip()
            statement.code = f'ptx_report_fault("%s is not implemented","{description}");'
        statement.branch_targets = re.findall(r"\bgoto (\w+)", statement.code)
        is_jump = opcode in ("bra", "brx", "ret", "exit")
        statement.falls_through = bool(instruction.guard) or not is_jump
        statement.guard = f"if({self.scope.read_value(instruction.guard, 'pred')})" if instruction.guard else ""
        wait_code, timestamp_code = self._waits.render_updates(instruction)
        statement.prefix = (self._flush_counters() if is_jump else "") + wait_code
        statement.code += "self.gpu_fences++;" * memory.is_gpu_fence(instruction) + timestamp_code
        return statement

    def _flush_counters(self) -> str:
        """Return the C++ that adds the instructions since the last label or branch to the thread's counters."""
        code = "".join(f"self.{counter}+={count};" for counter, count in self._pending_counts.items() if count)
        self._pending_counts.clear()
        return code


def _parse_label(statement: str) -> str:
    return statement.removesuffix(":").strip()


def _call_handler(scope: Scope, instruction: Instruction) -> str:
    if instruction.opcode in tensor_cores.HANDLERS:  # these handlers validate their own types
        return tensor_cores.HANDLERS[instruction.opcode](scope, instruction, *instruction.operands)
    is_float = instruction.type in FLOAT_TYPES and instruction.opcode in floats.ARITHMETIC_OPCODES
    handler = floats.translate_arithmetic if is_float else _HANDLERS.get(instruction.opcode)
    if not handler or any(map(_UNSUPPORTED_TYPE.match, instruction.modifiers)):
        raise UnsupportedError
    return handler(scope, instruction, *instruction.operands)
