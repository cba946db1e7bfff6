"""Compiles one function to LLVM IR, with only those passes of Numba's pipeline that device code needs.

A kernel consists of about fifty small functions, so the pipeline's fixed cost per function dominates. The omitted
passes support inner functions, comprehensions, `with`, `raise`, `print`, arrays and reference counting.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

from numba.cuda import compiler, lowering, types, typing, utils
from numba.cuda.core import analysis, bytecode, callconv, funcdesc, ir_utils, ssa, transforms, typed_passes
from numba.cuda.core.compiler import StateDict
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.rewrites import static_binop, static_getitem
from numba.cuda.core.targetconfig import ConfigStack
from numba.cuda.flags import CUDAFlags

from softwarp.device.lowering.calls import ArgTypes, DeviceFunction
from softwarp.spec.hardware import Target

_REWRITES = static_getitem.RewriteConstGetitems, static_binop.DetectStaticBinops


class CompiledFunction(NamedTuple):
    signature: Any
    descriptor: Any
    library: Any


class _ByValueCallConv(callconv.CUDACallConv):
    """This calling convention passes a tuple as one value. Numba's default flattens and rebuilds it in every call."""

    def _get_arg_packer(self, arg_types: Sequence[types.Type]) -> Any:
        return SimpleNamespace(
            argument_types=[self.context.get_value_type(arg_type) for arg_type in arg_types],
            as_arguments=lambda builder, values: list(values),
            from_arguments=lambda builder, values: list(values),
            assign_names=lambda values, names: None,
        )

    def mangler(self, name: str, arg_types: Sequence[types.Type], *, abi_tags: Any = (), uid: Any = None) -> str:
        return super().mangler(name, (), uid=uid)


@contextmanager
def select_target(target: Target) -> Iterator[None]:
    """Hold Numba's compiler lock, and set the compiler flags for the compute capability `target`."""
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    flags.forceinline = True
    flags.compute_capability = target
    with global_compiler_lock, utils.numba_target_override(), ConfigStack().enter(flags):
        yield


def get_current_target() -> Target:
    return ConfigStack().top().compute_capability


def compile_function(context: Any, function: DeviceFunction, arg_types: ArgTypes, *, inline: bool) -> CompiledFunction:
    """Compile `function` for `arg_types`: as a device function if `inline` is true, and otherwise as a kernel."""
    function_ir = _build_ssa_ir(function, arg_types)
    typemap, return_type, call_types, _ = typed_passes.type_inference_stage(
        context.typing_context, context, function_ir, arg_types, None
    )
    function_ir = typed_passes.PreLowerStripPhis()._strip_phi_nodes(function_ir)

    call_conv = (_ByValueCallConv if inline else callconv.CUDACallConv)(context)
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        function_ir, typemap, return_type, call_types, mangler=call_conv.mangler, inline=inline, noalias=False,
        abi_tags=[], call_conv=call_conv, abi_info={},
    )  # fmt: skip
    library = context.codegen().create_library(descriptor.qualname)
    with context.push_code_library(library):
        lowering.Lower(context, library, descriptor, function_ir, metadata={}).lower()
    library.finalize()
    return CompiledFunction(typing.signature(return_type, *arg_types), descriptor, library)


def _build_ssa_ir(function: DeviceFunction, arg_types: ArgTypes) -> Any:
    """Return the Numba IR of `function` in SSA form, without the branches whose conditions are constants."""
    identity = bytecode.FunctionIdentity.from_function(function)
    function_ir = compiler.CUDABytecodeInterpreter(identity).interpret(bytecode.ByteCode(identity))
    _prune_dead_branches(function_ir, arg_types)
    _mark_constant_operands(function_ir)
    function_ir = ssa.reconstruct_ssa(function_ir)
    function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
    _prune_dead_branches(function_ir, arg_types)
    return function_ir


def _prune_dead_branches(function_ir: Any, arg_types: ArgTypes) -> None:
    if len(function_ir.blocks) > 1:
        function_ir.blocks = transforms.canonicalize_cfg(function_ir.blocks)
        analysis.rewrite_semantic_constants(function_ir, arg_types)
        analysis.dead_branch_prune(function_ir, arg_types)


def _mark_constant_operands(function_ir: Any) -> None:
    """Mark the indices and exponents that are constants, so that type inference can use their values."""
    for rewrite_class in _REWRITES:
        rewrite = rewrite_class(StateDict())
        for label in function_ir.blocks:
            while rewrite.match(function_ir, function_ir.blocks[label], None, None):
                function_ir.blocks[label] = rewrite.apply()
