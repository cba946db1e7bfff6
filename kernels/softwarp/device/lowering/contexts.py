"""These typing and lowering contexts support only numbers, tuples, ranges and registered device functions.

Numba's global contexts take longer to load than a kernel takes to compile, and they try every array and string overload
at each `+`. They are not modified, because the user's own kernels depend on them.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from numba.cuda import cudadecl, cudaimpl, cudamath, intrinsics, libdeviceimpl, mathimpl, types
from numba.cuda.core import callconv, optional
from numba.cuda.cpython import builtins, iterators, numbers, rangeobj, slicing, tupleobj
from numba.cuda.target import CUDATargetContext, CUDATypingContext
from numba.cuda.typing import builtins as builtin_declarations
from numba.cuda.typing import collections as collection_declarations
from numba.cuda.typing.templates import AbstractTemplate

from softwarp.device.lowering.calls import (
    DEVICE_FUNCTIONS,
    ArgTypes,
    DeviceFunction,
    EmitIr,
    Lowerings,
    register_overload,
)
from softwarp.device.lowering.pipeline import compile_function, get_current_target
from softwarp.spec.hardware import Target

_DECLARATIONS = builtin_declarations, collection_declarations, cudadecl, cudamath
_LOWERINGS = cudaimpl, libdeviceimpl, numbers, optional, mathimpl, slicing, iterators, tupleobj, rangeobj, builtins


class _ResolvedCall(NamedTuple):
    signature: Any
    emit_ir: EmitIr


class _TypingContext(CUDATypingContext):
    def __init__(self) -> None:
        super().__init__()
        self.resolve_getattr = cache(super().resolve_getattr)
        for module in _DECLARATIONS:
            self.install_registry(module.registry)

    def refresh(self) -> None:
        """Do nothing, because the constructor installs every supported registry."""

    def resolve_value_type(self, value: Any) -> Any:
        if callable(value) and value in DEVICE_FUNCTIONS:
            return _install_device_function(value)
        return super().resolve_value_type(value)


class _LoweringContext(CUDATargetContext):
    def __init__(self) -> None:
        super().__init__(_TypingContext())
        self.error_model = callconv.create_error_model("numpy", callconv.CUDACallConv(self))
        self.get_abi_sizeof = cache(super().get_abi_sizeof)
        for module in _LOWERINGS:
            self.install_registry(module.registry)

    def refresh(self) -> None:
        """Do nothing, because the constructor installs every supported registry."""

    def resolve_device_call(self, function: DeviceFunction, arg_types: ArgTypes) -> _ResolvedCall:
        """Select the fallback for an older target, else the first overload that matches, else the Python body."""
        lowerings = DEVICE_FUNCTIONS.get(function) or Lowerings()
        target = get_current_target()
        if lowerings.fallback and target < lowerings.fallback[0]:
            return _compile_body(lowerings.fallback[1], arg_types, target)
        for match_signature, emit_ir in lowerings.overloads:
            if signature := match_signature(self, arg_types):
                return _ResolvedCall(signature, emit_ir)
        return _compile_body(function, arg_types, target)

    def emit_device_call(
        self, function: DeviceFunction, builder: Any, arg_types: ArgTypes, arguments: Sequence[Any]
    ) -> Any:
        """Cast `arguments` to the resolved signature of `function`, and emit the call."""
        signature, emit_ir = self.resolve_device_call(function, arg_types)
        casts = zip(arguments, arg_types, signature.args, strict=True)
        return emit_ir(self, builder, signature, [self.cast(builder, *cast) for cast in casts])


@cache
def _compile_body(function: DeviceFunction, arg_types: ArgTypes, target: Target) -> _ResolvedCall:
    """Compile the Python body of `function`. `target` is the current target, and is only part of the cache key."""
    signature, descriptor, library = compile_function(CONTEXT, function, arg_types, inline=True)

    def emit_inline_call(context: Any, builder: Any, _: Any, arguments: Sequence[Any]) -> Any:
        context.add_linking_libs([library])
        return descriptor.call_conv.call_internal_no_propagate(builder, descriptor, signature, arguments)[1]

    return _ResolvedCall(signature, emit_inline_call)


@cache
def _install_device_function(function: DeviceFunction) -> types.Function:
    """Add the lowering of `function` to `CONTEXT`, and return its Numba type."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arg_types: Sequence[Any], keywords: Any) -> Any:
            return CONTEXT.resolve_device_call(function, tuple(map(types.unliteral, arg_types))).signature

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return context.emit_device_call(function, builder, signature.args, arguments)

    CONTEXT.insert_func_defn([(emit_call, function, (types.VarArg(types.Any),))])
    return types.Function(Template)


CONTEXT = _LoweringContext()

# Typing `syncthreads` as an intrinsic would load Numba's global contexts.
_barrier_signature, _emit_barrier = intrinsics.syncthreads._defn(None)
register_overload(lambda context, arg_types: _barrier_signature, _emit_barrier)(intrinsics.syncthreads)
