"""Parses the text of a PTX module into variables and functions."""

import re
from dataclasses import dataclass, field
from itertools import count
from math import prod
from pathlib import PurePath
from typing import NamedTuple

FLOAT_TYPES = {"f16", "bf16", "tf32", "f32", "f64", "e4m3x2", "e5m2x2", "f16x2", "bf16x2", "f32x2"}

_STATE_SPACES = "param", "local", "shared", "const", "global"
_TYPE = re.compile("|".join(["pred", "[busf](8|16|32|64|128)", *FLOAT_TYPES]))
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]+;)")
_INSTRUCTION = re.compile(r"(?:@(!?[\w%$]+)\s+)?([\w.:]+)\s*(.*);")
_OPERAND = re.compile(r"(?:\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,])+")
_LOCATION = re.compile(r"^\s*\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?.*$", re.MULTILINE)

_name_counter = count()


class UnsupportedError(Exception):
    """The PTX is valid, but the emulator does not implement it."""


def make_unique_name(prefix: str) -> str:
    """Return a new C++ identifier. PTX names may be illegal in C++, and nested PTX scopes are flattened."""
    return f"{prefix}{next(_name_counter)}"


def get_bit_width(type_name: str) -> int:
    if type_name.endswith("x2"):
        return 2 * get_bit_width(type_name.removesuffix("x2"))
    return 8 if type_name in ("pred", "e4m3", "e5m2") else int(re.sub(r"\D", "", type_name))


def split_elements(text: str) -> list[str]:
    """Return the comma-separated elements of a vector operand or an argument list."""
    return [element.strip() for element in text.strip().strip("{}").split(",") if element.strip()]


class Instruction(NamedTuple):
    guard: str | None  # a predicate
    opcode: str
    modifiers: list[str]
    operands: list[str]

    @classmethod
    def from_text(cls, text: str) -> "Instruction":
        match = _INSTRUCTION.match(text)
        if not match:
            raise UnsupportedError(f"the instruction {text[:80]!r} is not understood")
        opcode, *modifiers = match[2].split(".")
        operands = [operand.strip() for operand in _OPERAND.findall(match[3]) if operand.strip()]
        return cls(guard=match[1], opcode=opcode, modifiers=modifiers, operands=operands)

    @property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if _TYPE.fullmatch(modifier)]

    @property
    def type(self) -> str:
        """Return the last type modifier, which is the source type if the result has a different one."""
        return next(reversed(self.types), "")

    @property
    def width(self) -> int:
        """Return the number of bits in `type`."""
        return get_bit_width(self.type)

    def has_modifier(self, *modifiers: str) -> bool:
        """Return whether the instruction has any of `modifiers`."""
        return any(modifier in self.modifiers for modifier in modifiers)

    def reject_modifiers(self, *modifiers: str) -> None:
        """Raise UnsupportedError if the instruction has any of `modifiers`, which its handler would ignore."""
        if self.has_modifier(*modifiers):
            raise UnsupportedError

    def look_up_modifier(self, table: dict[str, str]) -> str:
        """Return the value in `table` of the first modifier that is one of its keys, or "" if there is none."""
        return next((table[modifier] for modifier in self.modifiers if modifier in table), "")

    def __str__(self) -> str:
        return ".".join([self.opcode, *self.modifiers])


@dataclass(eq=False)
class Variable:
    name: str
    space: str  # one of _STATE_SPACES
    type: str
    length: int  # 0 for dynamic shared memory
    alignment: int
    initial_values: list[str]
    cpp_name: str = field(default_factory=lambda: make_unique_name("v"))

    @classmethod
    def from_text(cls, text: str) -> "Variable":
        declaration, _, initialiser = text.partition("=")
        qualifiers = re.findall(r"\.(\w+)", declaration)
        type_name = next(filter(_TYPE.fullmatch, qualifiers), None)
        name_match = re.search(r"([\w$%]+)\s*(\[\d*\])?\s*$", declaration)
        if not type_name or not name_match:
            raise UnsupportedError(f"the declaration {declaration.strip()[:80]!r} is not understood")
        # The `.align` of a pointer applies to its pointee.
        alignment_match = None if "ptr" in qualifiers else re.search(r"\.align\s+(\d+)", declaration)
        return cls(
            name=name_match[1],
            space=next(qualifier for qualifier in qualifiers if qualifier in _STATE_SPACES),
            type=type_name,
            length=int(name_match[2][1:-1] or len(split_elements(initialiser))) if name_match[2] else 1,
            alignment=int(alignment_match[1]) if alignment_match else get_bit_width(type_name) // 8,
            initial_values=split_elements(initialiser),
        )

    @property
    def size(self) -> int:
        return self.length * get_bit_width(self.type) // 8


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]  # results first
    directives: str
    statements: list[str]  # includes labels, braces, and `.loc N;` for `Module.source_lines[N]`
    cpp_name: str = field(default_factory=lambda: make_unique_name("f"))

    def get_directive(self, name: str) -> int:
        """Return the product of the arguments of the directive `name`, or 0 if the function does not have it."""
        match = re.search(rf"\.{name}\s+([\d,\s]+)", self.directives)
        return prod(map(int, match[1].split(","))) if match else 0


class Module(NamedTuple):
    variables: list[Variable]
    functions: dict[str, Function]
    source_lines: list[str]


def parse_module(text: str) -> Module:
    text, source_lines = _number_source_lines(text)
    text = re.sub(r"^\s*\.(version|target|address_size|file)\b.*$", "", text, flags=re.MULTILINE)
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
    text = re.sub(r"\.section[^{]*\{[^}]*\}|\.pragma[^;]*;", "", text)

    top_level = []
    functions = {}
    position = 0
    while header := _HEADER.search(text, position):
        top_level += text[position : header.start()].split(";")
        keyword, results, name, parameters, directives, delimiter = header.groups("")
        position = header.end()
        if delimiter == "{":
            statements, position = _parse_body(text, position)
            parsed_parameters = list(map(Variable.from_text, split_elements(f"{results},{parameters}")))
            functions[name] = Function(name, keyword == "entry", parsed_parameters, directives, statements)
    top_level += text[position:].split(";")
    declarations = [statement for statement in top_level if re.search(r"\.(global|const|shared)\b", statement)]
    declarations.sort(key=lambda declaration: ".extern" not in declaration)  # a definition overrides an extern
    return Module(list(map(Variable.from_text, declarations)), functions, source_lines)


def _parse_body(text: str, position: int) -> tuple[list[str], int]:
    """Return the statements from `position` to the function's closing brace, and the position after that brace."""
    statements = []
    depth = 1
    while depth and (match := _STATEMENT.match(text, position)):
        position = match.end()
        statements.append(" ".join(match[1].split()))
        depth += (match[1] == "{") - (match[1] == "}")
    return statements[:-1], position


def _number_source_lines(text: str) -> tuple[str, list[str]]:
    """Replace each `.loc` in `text` with an index, and return the new text and the source line of each index.

    A line of an inlined function also names the line of the outermost caller.
    """
    files = {number: PurePath(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
    source_lines: list[str] = []
    outermost_callers: dict[tuple[str, ...], str] = {}

    def replace_location(match: re.Match[str]) -> str:
        line = f"{files.get(match[1], 'unknown')}:{match[2]}"
        caller = outermost_callers.get(match.groups()[3:], line)
        outermost_callers[match.groups()[:3]] = caller
        if match[2] == "0":  # line 0 marks compiler-generated code
            return ""
        source_lines.append(line if caller == line else f"{line}, called from {caller}")
        return f".loc {len(source_lines) - 1};"

    return _LOCATION.sub(replace_location, text), source_lines
