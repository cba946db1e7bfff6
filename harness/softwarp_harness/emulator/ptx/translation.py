"""Translates a module: its variables, its functions, and the tables of kernels and symbols that the driver reads."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from softwarp_harness.emulator.ptx.functions import Body, lay_out, signature
from softwarp_harness.emulator.ptx.parsing import Function, Module, UnsupportedError, Variable, bit_width, parse
from softwarp_harness.emulator.ptx.scope import constant


class Resources(NamedTuple):
    """What ptxas gave each thread of a kernel."""

    registers: int
    stack_bytes: int


def translate(ptx: str, resources: Mapping[str, Resources]) -> str:
    """`resources` has the kernels that were kept when the module was assembled."""
    module = parse(ptx)
    sites = [""]
    bodies = {function: Body(module, function, sites) for function in module.functions.values()}
    shared = {variable: None for body in bodies.values() for variable in body.scope.used_shared}
    data = [variable for variable in module.variables if variable.space != "shared"]
    kernels = [function for function in bodies if function.is_kernel and function.name in resources]
    rows = "".join(_kernel_row(kernel, bodies, resources[kernel.name], len(sites)) for kernel in kernels)
    symbols = "".join(f'{{"{variable.name}",{variable.cpp_name},{variable.size}}},' for variable in data)
    return "\n".join(
        [
            '#include "instructions.h"',
            *(f"static u32 {variable.cpp_name};" for variable in shared),  # its offset in the running kernel
            *(_definition(variable, module) for variable in data),
            *(f"{signature(function)};" for function in bodies),
            *(body.code for body in bodies.values()),
            f"static const char* const source_lines[]={{{','.join(map(_string, sites))}}};",
            *map(_parameter_table, kernels),
            f'extern "C" const Kernel kernels[]={{{rows}{{}}}};',
            f'extern "C" const Symbol symbols[]={{{symbols}{{}}}};',
        ]
    )


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _definition(variable: Variable, module: Module) -> str:
    word = f"u{bit_width(variable.type)}"
    values = ",".join(f"({word}){_initial_value(text, variable.type, module)}" for text in variable.initial)
    return f"alignas({variable.alignment}) static {word} {variable.cpp_name}[{variable.length or 1}]={{{values}}};"


def _initial_value(text: str, kind: str, module: Module) -> str:
    if re.fullmatch(r"-?\d[\w.+-]*", text):
        return constant(text, kind)
    if text in module.functions:
        return "0"  # a call through it is refused when it is made
    addresses = {variable.name: f"(u64){variable.cpp_name}" for variable in module.variables}
    match = re.fullmatch(r"(?:generic\()?([\w$]+)\)?(\+\d+)?", text)
    if not match or match[1] not in addresses:
        raise UnsupportedError(f"the initial value {text} is not implemented")
    return f"({addresses[match[1]]}{match[2] or ''})"


def _parameter_table(kernel: Function) -> str:
    offsets, _ = lay_out(kernel.parameters)
    rows = "".join(f"{{{offset},{parameter.size}}}," for parameter, offset in offsets.items())
    return f"static const Parameter parameters_{kernel.cpp_name}[]={{{rows}{{}}}};"


def _kernel_row(kernel: Function, bodies: Mapping[Function, Body], resources: Resources, site_count: int) -> str:
    reached = [kernel]
    for function in reached:
        reached += [callee for callee in bodies[function].scope.callees if callee not in reached]
    shared = {variable: None for function in reached for variable in bodies[function].scope.used_shared}
    offsets, static_bytes = lay_out([variable for variable in shared if variable.length])
    dynamic_alignment = max([16, *(variable.alignment for variable in shared if not variable.length)])
    dynamic_offset = static_bytes + -static_bytes % dynamic_alignment
    placing = "".join(f"{variable.cpp_name}={offsets.get(variable, dynamic_offset)};" for variable in shared)
    fields = {
        "name": _string(kernel.name),
        "readable_name": _string(_readable(kernel.name)),
        "body": kernel.cpp_name,
        "place_shared": f"[]{{{placing}}}",
        "parameter_count": len(kernel.parameters),
        "parameters": f"parameters_{kernel.cpp_name}",
        "static_shared": static_bytes,
        "dynamic_shared_offset": dynamic_offset,
        "max_threads": kernel.directive("maxntid") or kernel.directive("reqntid") or 1024,
        "cluster": kernel.directive("reqnctapercluster"),
        "max_cluster": kernel.directive("maxclusterrank"),
        **resources._asdict(),
        "site_count": site_count,
        "source_lines": "source_lines",
        "check_races": int(all(bodies[function].scope.check_races for function in reached)),
    }
    return "{" + ",".join(f".{name}={value}" for name, value in fields.items()) + "},"


def _readable(name: str) -> str:
    """Of a mangled name, the function's own. Numba's are hundreds of characters long."""
    rest = re.sub(r"^_ZN?", "", name)
    while rest != name and (length := re.match(r"\d+", rest)):
        end = length.end() + int(length[0])
        name = rest[length.end() : end]
        rest = rest[end:]
    return name
