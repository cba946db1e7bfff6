"""Registers the Python functions that kernels can call.

Every decorator returns its function unchanged, so the simulator calls the Python body directly. Unlike
`cuda.jit(device=True)`, none of them needs a CUDA driver. `contexts.py` compiles the calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numba.cuda import types

from softwarp.spec.hardware import Target

type DeviceFunction = Callable[..., Any]
type Decorator[Function: DeviceFunction] = Callable[[Function], Function]
type ArgTypes = tuple[types.Type, ...]
type MatchSignature = Callable[[Any, ArgTypes], Any]  # (context, arg_types) -> a signature, or None for no match
type EmitIr = Callable[[Any, Any, Any, Sequence[Any]], Any]  # (context, builder, signature, arguments) -> an IR value


class Overload(NamedTuple):
    match_signature: MatchSignature
    emit_ir: EmitIr


@dataclass
class Lowerings:
    """Holds the alternatives to compiling the Python body of one device function."""

    overloads: list[Overload] = field(default_factory=list)
    fallback: tuple[Target, DeviceFunction] | None = None  # the function's minimum target, and its substitute below it


DEVICE_FUNCTIONS: dict[DeviceFunction, Lowerings] = {}


def device[Function: DeviceFunction](function: Function) -> Function:
    """Make a function callable from kernels. The compiler inlines it and unrolls its `for` loops.

    Parameters
    ----------
    function : callable
        A Python function that uses only numbers, tuples, `range`, `math`, thread indices and other device functions.

    Returns
    -------
    callable
        `function` itself.
    """
    DEVICE_FUNCTIONS.setdefault(function, Lowerings())
    return function


def register_overload(match_signature: MatchSignature, emit_ir: EmitIr) -> Decorator:
    """Return a decorator that compiles a call with `emit_ir` if `match_signature` accepts its argument types."""

    def add_overload[Function: DeviceFunction](function: Function) -> Function:
        DEVICE_FUNCTIONS[device(function)].overloads.append(Overload(match_signature, emit_ir))
        return function

    return add_overload


def register_fallback(min_target: Target, fallback: DeviceFunction) -> Decorator:
    """Return a decorator that compiles calls as the body of `fallback` for GPUs older than `min_target`."""

    def set_fallback[Function: DeviceFunction](function: Function) -> Function:
        DEVICE_FUNCTIONS[device(function)].fallback = min_target, fallback
        return function

    return set_fallback
