"""Resolves the names of one PTX function, and generates the C++ that reads or writes an operand.

A register is an unsigned integer that holds raw bits. Each instruction reinterprets them as its own type.
"""

import re
from collections import ChainMap
from collections.abc import Callable
from typing import NamedTuple

from softwarp_harness.emulator.ptx.parsing import (
    FLOAT_TYPES,
    Function,
    Module,
    UnsupportedError,
    Variable,
    get_bit_width,
    make_unique_name,
    split_elements,
)

_SPECIAL_REGISTERS = {
    "WARP_SZ": "32",
    "%smid": "0",
    "%lanemask_eq": "(1u<<self.laneid)",
    "%lanemask_lt": "((1u<<self.laneid)-1)",
    "%lanemask_le": "((2u<<self.laneid)-1)",
    "%lanemask_gt": "(~1u<<self.laneid)",
    "%lanemask_ge": "(~0u<<self.laneid)",
    "%envreg1": "(ptx_get_grid_workspace()>>32)",
    "%envreg2": "(u32)ptx_get_grid_workspace()",
    "%clock": "ptx_clock()",
    "%clock64": "ptx_clock()",
    "%globaltimer": "ptx_clock()",
}


class Register(NamedTuple):
    cpp_name: str
    type: str


def get_integer_type(type_name: str, widening: int = 1) -> str:
    """Return the C++ integer type with the signedness of `type_name` and `widening` times its width."""
    return ("s" if type_name[0] == "s" else "u") + str(get_bit_width(type_name) * widening)


def translate_constant(text: str, type_name: str) -> str:
    """Return the C++ for the bits of the PTX constant `text`, as an operand of type `type_name`."""
    if text[:2].lower() in ("0f", "0d"):
        bits = f"0x{text[2:]}ull"
        literal_type = "f32" if text[1] in "fF" else "f64"
        return f"{type_name}_bits({literal_type}({bits}))" if {type_name, literal_type} == {"f32", "f64"} else bits
    if type_name in ("f32", "f64"):
        return f"{type_name}_bits({text})"
    return f"{int(text.rstrip('U'), 0) % 2**64}ull"


class Scope:
    """Tracks the names that are visible in one function, and the registers, shared variables and callees it uses."""

    def __init__(self, module: Module, function: Function) -> None:
        self.module = module
        self.function = function
        self.names: ChainMap[str, Register | Variable | str | list[str]] = ChainMap(
            {variable.name: variable for variable in (*module.variables, *function.parameters)}
        )  # a str is a label, and a list is a branch table
        self.used_registers: dict[Register, None] = {}
        self.used_shared: dict[Variable, None] = {}
        self.callees: dict[Function, None] = {}
        self.checks_shared_races = True  # False if the function synchronises in a way that the engine does not model

    def declare_registers(self, declaration: str) -> None:
        type_name, register_list = re.findall(r"\.reg\s*\.(\w+)\s*(.*)", declaration)[0]
        for item in split_elements(register_list):
            name, _, count = item.rstrip(">").partition("<")
            for full_name in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                self.names[full_name] = Register(make_unique_name("r"), type_name)

    def find_registers(self, *operands: str) -> list[Register]:
        """Return the registers that `operands` name, including those inside addresses and vectors."""
        symbols = map(self.names.get, re.findall(r"[\w%$]+", " ".join(operands)))
        return [symbol for symbol in symbols if isinstance(symbol, Register)]

    def is_predicate(self, operand: str) -> bool:
        symbol = self.names.get(operand)
        return isinstance(symbol, Register) and symbol.type == "pred"

    def read_bits(self, operand: str, type_name: str = "b64") -> str:
        """Return the C++ for the raw bits of `operand`. For a variable or `[address]`, that is the address."""
        operand = operand.strip("[] ")
        symbol = self.names.get(operand)
        if isinstance(symbol, Register):
            self.used_registers[symbol] = None
            return symbol.cpp_name
        if isinstance(symbol, Variable):
            if symbol.space == "shared":
                self.used_shared[symbol] = None
            return f"(u64){symbol.cpp_name}"
        if "+" in operand:
            return "(" + "+".join(map(self.read_bits, operand.split("+"))) + ")"
        if re.match(r"-?\d", operand):
            return translate_constant(operand, type_name)
        if operand.startswith("generic("):
            return self.read_bits(operand.removeprefix("generic(").removesuffix(")"))
        return _translate_special_register(operand)

    def read_value(self, operand: str, type_name: str, half: int = 0) -> str:
        """Return the C++ for `operand` as a `type_name`. `half` selects one of two packed floats."""
        if type_name == "pred":
            return f"!{self.read_bits(operand[1:])}" if operand[0] == "!" else f"(bool){self.read_bits(operand)}"
        if type_name in FLOAT_TYPES:
            shift = half * get_bit_width(type_name) // 2
            return f"{type_name.removesuffix('x2')}({self.read_bits(operand, type_name)}>>{shift})"
        return f"(({get_integer_type(type_name)}){self.read_bits(operand, type_name)})"

    def assign(self, destination: str, expression: str) -> str:
        """Return the C++ that assigns `expression` to `destination`. The sink operand `_` discards it."""
        return "" if destination == "_" else f"{self.read_bits(destination)}={expression};"

    def assign_pair(self, destinations: str, first: str, second: str) -> str:
        """Return the C++ that assigns to both registers of `a|b`, or only `first` if there is one register."""
        return "".join(map(self.assign, destinations.split("|"), (first, second)))


def _translate_special_register(name: str) -> str:
    if match := re.fullmatch(r"%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.([xyz])", name):
        return f"self.{match[1]}[{'xyz'.index(match[2])}]"
    if re.fullmatch(r"%(laneid|warpid|cluster_n?ctarank|dynamic_smem_size)", name):
        return f"self.{name[1:]}"
    if name not in _SPECIAL_REGISTERS:
        raise UnsupportedError(name)
    return _SPECIAL_REGISTERS[name]


# A handler takes the scope, the instruction and then its operands, and returns C++ statements.
type Handler = Callable[..., str]
