"""Tracks undefined values through a function, so that one is a fault only where it has an effect.

Each register, and each byte of a device function's parameter, has a shadow, which is 0 if its value is defined.
`engine/shadows.cpp` gives the meaning of the bits. Only registers that an undefined value can reach get code.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from softwarp_harness.emulator.ptx import tensor_cores
from softwarp_harness.emulator.ptx.control import EXTERNAL_FUNCTIONS
from softwarp_harness.emulator.ptx.control_flow import ControlFlowGraph
from softwarp_harness.emulator.ptx.memory import get_state_space
from softwarp_harness.emulator.ptx.parsing import FLOAT_TYPES, Instruction, Variable, get_bit_width, split_elements
from softwarp_harness.emulator.ptx.scope import Scope

_SHADOW_NAME = re.compile(r"\b\w+_shadow\b(?!\()")
_EXTERNAL_SHADOW = re.compile(r"ptx_read_shadow|shadows\b|\.shadow\b")  # of memory, another lane or a parameter
_COLLECTIVES = {"shfl", "vote", "elect", "match", "redux"}
_STORES = {"st", "atom", "red"}
_SYNCHRONISATION = {"bar", "barrier", "mbarrier", "cp"}
_BRANCHES = {"bra", "brx"}


class _Update(NamedTuple):
    """Assigns to the shadow `target` in C++. With no target, `expression` is a statement that consumes shadows."""

    target: str | None
    expression: str


@dataclass
class Statement:
    """Holds the C++ of a label or an instruction, and the shadow updates around it."""

    prefix: str = ""  # a label, or the counters
    guard: str = ""
    code: str = ""
    source_line: str = ""
    label: str | None = None
    branch_targets: list[str] = field(default_factory=list)
    falls_through: bool = True
    has_side_effect: bool = False
    condition: str = "0"  # the shadow of what decides whether it runs, or where it branches to
    on_entry: list[_Update] = field(default_factory=list)
    before: list[_Update] = field(default_factory=list)  # these two are under the guard
    after: list[_Update] = field(default_factory=list)
    on_exit: list[_Update] = field(default_factory=list)

    @property
    def assigned_shadows(self) -> list[str]:
        return [update.target for update in self.before + self.after if update.target]


def add_updates(statement: Statement, scope: Scope, instruction: Instruction) -> None:
    """Record in `statement` how `instruction` propagates and consumes undefined values."""
    _InstructionShadows(statement, scope, instruction).add_updates()


def _require_defined(shadow: str, use: str) -> _Update:
    return _Update(None, f'if({shadow})ptx_report_undefined({shadow},"{use}")')


class _InstructionShadows:
    def __init__(self, statement: Statement, scope: Scope, instruction: Instruction) -> None:
        self._statement = statement
        self._scope = scope
        self._instruction = instruction

    def add_updates(self) -> None:
        statement = self._statement
        guard, opcode, _, operands = self._instruction
        statement.condition = self._combine_shadows(guard or "", *operands[: opcode == "brx"])
        if opcode in _SYNCHRONISATION or (opcode == "st" and self._instruction.has_modifier("async")):
            self._add_synchronisation(*operands)
        elif opcode in _STORES:
            self._add_store(*(["_"] * (opcode != "atom") + operands))
        elif opcode in ("ld", "ldu"):
            self._add_load(*operands[:2])
        elif opcode in tensor_cores.HANDLERS:
            self._add_matrix_instruction()
        elif opcode in _COLLECTIVES:
            self._add_collective(*operands)
        elif opcode == "call":
            statement.has_side_effect = any(operand in EXTERNAL_FUNCTIONS for operand in operands)
        elif operands and opcode not in (*_BRANCHES, "nanosleep", "prefetch", "prefetchu"):
            statement.before += self._assign_shadows(operands[0], self._compute_result_shadow(*operands[1:]))
        if statement.has_side_effect:
            statement.on_entry.append(_require_defined(statement.condition, f"the predicate of {opcode}"))
        elif guard:
            statement.on_exit += [_Update(name, f"{name}|{statement.condition}") for name in statement.assigned_shadows]

    def _add_synchronisation(self, *operands: str) -> None:
        has_result = self._instruction.has_modifier("red") or (
            self._instruction.opcode == "mbarrier" and operands[0][0] != "["
        )
        self._statement.has_side_effect = True
        use = f"an operand of {self._instruction.opcode}"
        self._statement.before.append(_require_defined(self._combine_shadows(*operands[has_result:]), use))
        self._statement.after += self._assign_shadows(" ".join(operands[:has_result]), "0")

    def _add_store(self, result: str, address: str, source: str, *extra_sources: str) -> None:
        statement = self._statement
        opcode = self._instruction.opcode
        space = get_state_space(self._instruction)
        size = self._instruction.width // 8
        if space == "param":
            for index, shadow in enumerate(map(self._combine_shadows, split_elements(source))):
                statement.code += (
                    f"fill_shadows({self._locate_parameter_shadows(address)}+{index * size},{size},{shadow});"
                )
            return
        statement.has_side_effect = space != "local"
        statement.before.append(_require_defined(self._combine_shadows(address), "the address of a store"))
        if opcode == "st":
            for index, shadow in enumerate(map(self._combine_shadows, split_elements(source))):
                statement.after.append(_Update(None, f"if({shadow})ptx_write_shadow({index * size},{size},{shadow})"))
        else:
            arguments = (
                f"{size},{self._combine_shadows(source, *extra_sources)},{int(self._instruction.has_modifier('exch'))}"
            )
            statement.code += f"self.shadows[0]=ptx_update_shadow({arguments});"
            statement.after += self._assign_shadows(result, "self.shadows[0]")

    def _add_load(self, results: str, address: str) -> None:
        size = self._instruction.width // 8
        for index, result in enumerate(split_elements(results)):
            shadow = self._combine_shadows(address)
            if get_state_space(self._instruction) in ("shared", "local", "generic"):
                shadow += f"|ptx_read_shadow({index * size},{size})"
            elif parameter_shadows := self._locate_parameter_shadows(address):
                shadow += f"|{parameter_shadows}[{index * size}]"
            self._statement.after += self._assign_shadows(result, shadow)

    def _add_collective(self, results: str, value: str, *selectors: str) -> None:
        result, _, predicate = results.partition("|")
        self._statement.has_side_effect = True
        self._statement.code = f"self.shadows[0]={self._combine_shadows(value)};{self._statement.code}"
        self._statement.after += self._assign_shadows(predicate, self._combine_shadows(*selectors))
        self._statement.after += self._assign_shadows(result, f"self.shadows[0]|{self._combine_shadows(*selectors)}")

    def _add_matrix_instruction(self) -> None:
        results, sources = tensor_cores.split_registers(self._instruction)
        self._statement.has_side_effect = True
        for index, shadow in enumerate(map(self._combine_shadows, sources)):
            self._statement.code = f"matrix.registers[{index}].shadow={shadow};{self._statement.code}"
        for index, result in enumerate(results):
            self._statement.after += self._assign_shadows(result, f"matrix.registers[{index}].shadow")

    def _compute_result_shadow(self, *sources: str) -> str:
        """Return the result's shadow. An operand that cannot change the result does not make it undefined."""
        opcode = self._instruction.opcode
        type_name = self._instruction.type
        if opcode == "selp":
            if_true, if_false, condition = map(self._combine_shadows, sources)
            return f"{condition}|({self._scope.read_value(sources[2], 'pred')}?{if_true}:{if_false})"
        if opcode == "mov" and type_name == "b64" and sources[0][0] == "{":
            # From sm_100 on, a pair of unrelated floats shares a register, and one of them may be discarded.
            return f"({'&&'.join(self._find_shadows(*sources)) or 0}?{self._combine_shadows(*sources)}:0)"
        if opcode in ("setp", "set") and self._instruction.has_modifier("and", "or"):
            return self._combine_absorbing(self._combine_shadows(*sources[:2]), "false", sources[2], "pred")
        if opcode in ("and", "or", "mul", "mad", "mul24", "mad24") and type_name not in FLOAT_TYPES:
            left, right, *addend = sources
            shadow = self._combine_absorbing(
                self._combine_shadows(left), self._render_absorbing_test(left, type_name), right, type_name
            )
            return f"{shadow}|{self._combine_shadows(*addend)}"
        return self._combine_shadows(*sources)

    def _combine_absorbing(self, left_shadow: str, is_left_absorbing: str, right: str, type_name: str) -> str:
        is_right_absorbing = self._render_absorbing_test(right, type_name)
        right_shadow = self._combine_shadows(right)
        return f"combine_absorbing({left_shadow},{is_left_absorbing},{right_shadow},{is_right_absorbing})"

    def _render_absorbing_test(self, operand: str, type_name: str) -> str:
        """Return a C++ test of whether `operand` alone decides the result: all ones for `or`, and otherwise zero."""
        value = self._scope.read_value(operand, type_name)
        if "or" not in (self._instruction.opcode, *self._instruction.modifiers):
            return f"!{value}"
        return value if type_name == "pred" else f"!(u{get_bit_width(type_name)})~{value}"

    def _locate_parameter_shadows(self, address: str) -> str | None:
        """Return a C++ pointer to the shadows at `address`, if that names a parameter of a device function."""
        name, _, offset = address.strip("[] ").partition("+")
        variable = self._scope.names.get(name)
        function = self._scope.function
        if not isinstance(variable, Variable) or variable.space != "param":
            return None
        if function.is_kernel and variable in function.parameters:
            return None
        return f"({variable.cpp_name}_shadows+{offset or 0})"

    def _assign_shadows(self, results: str, expression: str) -> list[_Update]:
        return [_Update(name, expression) for name in self._find_shadows(results)]

    def _combine_shadows(self, *operands: str) -> str:
        return "|".join(self._find_shadows(*operands)) or "0"

    def _find_shadows(self, *operands: str) -> list[str]:
        return [f"{register.cpp_name}_shadow" for register in self._scope.find_registers(*operands)]


class FunctionShadows:
    """Finds the shadows of a function that can be nonzero, and generates code only for those."""

    def __init__(self, statements: list[Statement]) -> None:
        _add_control_dependences(statements)
        dependents = defaultdict[str, list[str]](list)
        pending = []
        for statement in statements:
            for target, expression in statement.on_entry + statement.before + statement.after + statement.on_exit:
                if target:
                    pending += [target] * bool(_EXTERNAL_SHADOW.search(expression))
                    for source in _SHADOW_NAME.findall(expression):
                        dependents[source].append(target)
        self.tracked: set[str] = set()
        while pending:
            name = pending.pop()
            self.tracked.add(name)
            pending += dependents.pop(name, [])

    def render_statement(self, statement: Statement) -> str:
        """Return the statement's C++ after its prefix, with the updates of the tracked shadows."""
        guarded = self._render_updates(statement.before) + statement.code + self._render_updates(statement.after)
        code = f"{statement.guard}{{{guarded}}}"
        code = self._render_updates(statement.on_entry) + code + self._render_updates(statement.on_exit)
        return _SHADOW_NAME.sub(lambda match: match[0] if match[0] in self.tracked else "0", code)

    def _render_updates(self, updates: Iterable[_Update]) -> str:
        return "".join(
            f"{target}={expression};" if target else f"{expression};"
            for target, expression in updates
            if self.tracked.intersection([target] if target else _SHADOW_NAME.findall(expression))
        )


def _add_control_dependences(statements: list[Statement]) -> None:
    """Make a branch on an undefined condition a fault if it controls a side effect.

    Otherwise every register that it controls becomes undefined at its join, whichever path was taken.
    """
    label_indices = {statement.label: index for index, statement in enumerate(statements)}
    graph = ControlFlowGraph(
        [
            [label_indices[label] for label in statement.branch_targets] + [index + 1] * statement.falls_through
            or [len(statements)]
            for index, statement in enumerate(statements)
        ]
    )
    for index, branch in enumerate(statements):
        if not branch.branch_targets or branch.condition == "0":
            continue
        controlled: dict[str, None] = {}
        for node in graph.iterate_controlled_nodes(index):
            if statements[node].has_side_effect:
                branch.on_entry.append(_require_defined(branch.condition, "the condition of a branch"))
                break
            controlled |= dict.fromkeys(statements[node].assigned_shadows)
        else:
            if (join := graph.find_join(index)) != graph.exit_node:
                pending = f"branch{index}_shadow"
                branch.on_entry.append(_Update(pending, f"{pending}|{branch.condition}"))
                updates = [_Update(name, f"{name}|{pending}") for name in controlled]
                statements[join].on_entry[:0] = [*updates, _Update(pending, "0")]
