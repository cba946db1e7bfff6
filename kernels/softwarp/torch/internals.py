"""Isolates the private PyTorch names that softwarp.torch and softwarp.transformers use, each with its reason."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree

# These subclasses define `__torch_dispatch__` but accept custom operators, and no public test identifies them.
# The last one is a module and a class name, because the module is slow to import and some builds lack it.
TRACING_TENSOR_TYPES = FakeTensor, FunctionalTensor
ASYNC_COLLECTIVE_TENSOR = "torch.distributed._functional_collectives", "AsyncCollectiveTensor"

# Zero tensors, sparse tensors and the wrappers of `torch.func` have the type `Tensor`, but no memory for a kernel.
is_zero_tensor = Tensor._is_zerotensor
has_storage = torch._C._has_storage

# Autograd rejects some writes to views, and an in-place kernel must know that before it overwrites the values.
is_view = Tensor._is_view

# It accepts values of any type, and is several times faster than a Python loop.
any_requires_grad = torch._C._any_requires_grad

# PyTorch 2.11 has no public function that maps over nested arguments.
tree_map_only = _pytree.tree_map_only

# A tensor subclass that has a shape but no memory has no public constructor, and no public way to read that shape.
make_wrapper_subclass = Tensor._make_wrapper_subclass
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_are_transforms_active = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_is_compiling = torch.compiler.is_compiling


def is_intercepting_operators() -> bool:
    """Return whether a tracer, a dispatch mode or a transform must see each operator. No public query covers modes."""
    return bool(
        _is_compiling()
        or _count_dispatch_modes()
        or _are_transforms_active()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def is_transforming() -> bool:
    """Return whether `torch.func` or forward-mode differentiation is active. Neither has a public query."""
    # Dynamo in PyTorch 2.11 wraps the result in an object even if it is None, so `is not None` would always hold.
    return isinstance(_functorch.peek_interpreter_stack(), _functorch.CInterpreter) or forward_ad._current_level >= 0


def is_only_functionalizing() -> bool:
    """Return whether `torch.func.functionalize` is the only active transform, which no public function reports."""
    transform_types = {interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()}
    return transform_types == {_functorch.TransformType.Functionalize} and forward_ad._current_level < 0


def has_saved_tensor_hooks() -> bool:
    """Return whether checkpointing or offloading has installed its hooks, which no public function reports."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_in_autograd_function() -> bool:
    """Return whether the forward method of an `autograd.Function` is running. Only a private flag tells."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def list_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks, its own and the global ones, that run when `module` is called. They have no public getter."""
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    tables = [getattr(module, name) for name in names]
    tables += [getattr(torch.nn.modules.module, f"_global{name}") for name in names]
    return [hook for table in tables for hook in table.values()]


def is_fsdp_hook(hook: Callable[..., Any]) -> bool:
    """Return whether FSDP registered `hook`, which is a private function or a `partial` of one."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp.")


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Return whether FSDP shards the parameters of `module`. The public `FSDPModule` marks only a unit's root."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_resharded_after_forward(*modules: Any) -> bool:
    """Return `reshard_after_forward`, which has no getter, of the first FSDP2 unit in `modules`, or True if none."""
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            return any(group is not None and group._reshard_after_forward for group in groups)
    return True


def is_replica(module: torch.nn.Module) -> bool:
    """Return whether `DataParallel` made `module` as a shallow copy, which only a private attribute records."""
    return getattr(module, "_is_replica", False)


def is_inert_ddp_node(node: Any) -> bool:
    """Return whether `node` is DDP's private identity on outputs, whose backward acts only for a static graph."""
    model = node.ddp_weakref() if hasattr(node, "ddp_weakref") else None
    return model is not None and not model.static_graph


def get_raw_apply(function_class: Any) -> Callable[..., Any]:
    """Return the C++ `apply` of an `autograd.Function`. Only `torch.func` needs the slower Python one around it."""
    return super(torch.autograd.Function, function_class).apply


def get_raw_stream(device_index: int) -> int:
    """Return the handle of the current stream. `torch.cuda.current_stream` takes microseconds to build an object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def has_static_value(number: float) -> bool:
    """Return whether `number` is a constant of the traced graph. The module is experimental, and imports SymPy."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.has_static_value(number)


def all_reduce_sum(tensor: Tensor, group_name: str) -> Tensor:
    """Sum `tensor` over a process group. An operator can take a group only by name, and public collectives cannot."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group_name))


def all_gather(tensor: Tensor, rank_count: int, group_name: str) -> Tensor:
    """Concatenate each rank's `tensor` along axis 0, in a group that is named as for `all_reduce_sum`."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor, rank_count, group_name))
