"""Counts a thread's stalls on global loads, assuming that its instructions issue in program order.

Each load is timestamped with the current `load_waits`. An instruction that uses the result increments `load_waits`
if it still equals that timestamp, so one stall covers all loads in flight.
"""

from collections import defaultdict

from softwarp_harness.emulator.ptx.memory import get_state_space
from softwarp_harness.emulator.ptx.parsing import Instruction, make_unique_name
from softwarp_harness.emulator.ptx.scope import Register, Scope

_LOAD_OPCODES = "ld", "ldu", "atom", "wmma.load"
_OPCODES_WITHOUT_RESULT = "st", "red", "cp", "brx", "stmatrix", "wmma.store"


class LoadWaits:
    """Generates the stall counting for one function. Pass it the labels and instructions in program order."""

    def __init__(self, scope: Scope) -> None:
        self.timestamps: list[str] = []  # a C++ variable for each load
        self._scope = scope
        self._loads_by_register = defaultdict[Register, set[str]](set)
        self._awaited: set[str] = set()  # since the last label

    def start_basic_block(self) -> None:
        self._awaited.clear()

    def render_updates(self, instruction: Instruction) -> tuple[str, str]:
        """Return the C++ that precedes `instruction`, and the C++ that follows it under its guard."""
        opcode = f"wmma.{instruction.modifiers[0]}" if instruction.opcode == "wmma" else instruction.opcode
        result_count = int(opcode not in _OPCODES_WITHOUT_RESULT)
        results = self._scope.find_registers(*instruction.operands[:result_count])
        consumed = self._find_source_loads(*instruction.operands[result_count:])
        produced: set[str] = set()
        timestamp_code = ""
        if instruction.opcode == "mov":  # the assembler eliminates moves, so they do not stall
            produced = consumed
            consumed = set()
        elif opcode in _LOAD_OPCODES and get_state_space(instruction) in ("global", "generic"):
            timestamp = make_unique_name("d")
            self.timestamps.append(timestamp)
            produced = {timestamp}
            timestamp_code = f"{timestamp}=self.load_waits;"
        consumed = (consumed | self._find_source_loads(instruction.guard or "")) - self._awaited
        self._awaited |= consumed
        for register in results:
            self._loads_by_register[register] |= produced
        is_pending = "|".join(f"({timestamp}==self.load_waits)" for timestamp in sorted(consumed))
        return f"self.load_waits+={is_pending};" if consumed else "", timestamp_code

    def _find_source_loads(self, *operands: str) -> set[str]:
        registers = self._scope.find_registers(*operands)
        return {timestamp for register in registers for timestamp in self._loads_by_register[register]}
