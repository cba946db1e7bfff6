"""Presents `DeferredLogits` as a tensor, since Trainer, FSDP and DDP process only the tensors of an output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from softwarp.torch import internals
from softwarp.torch.internals import tree_map_only
from softwarp.transformers.deferred import DeferredLogits, Step, apply_rule

_METADATA_NAMES = {
    *"shape dtype device layout ndim requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested is_sparse".split(),
    *"size dim numel element_size is_floating_point is_complex _base __len__".split(),
}


class LazyLogits(Tensor):
    """Represents logits that have no memory until a function needs their values."""

    deferred: DeferredLogits
    rerouted: Tensor | None = None  # the values, if a custom `autograd.Function` has replaced this tensor's graph

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        logits = args[0] if args else None
        if isinstance(logits, LazyLogits) and logits.deferred.tensor is None:
            deferred = logits.deferred
            if name in _METADATA_NAMES:
                with internals.disable_subclass_functions():
                    return function(*args, **kwargs)
            if name == "register_hook" and internals.is_fsdp_hook(args[1]):
                # FSDP needs only a call before the backward pass of the layers below the head.
                return next(tensor for tensor in deferred.head_call.tensors if tensor.requires_grad).register_hook(
                    args[1]
                )
            if name == "clone" and internals.is_in_autograd_function():  # as DDP does to every output
                return _make_lazy_logits(deferred.append_step(deferred.expression, Step(function, (), kwargs)))
            result = apply_rule(name, function, (unwrap_logits(logits), *args[1:]), kwargs)
            if result is not None:
                return wrap_logits(result) if isinstance(result, DeferredLogits) else result
        get_values = _get_detached_values if internals.is_in_autograd_function() else materialize_logits
        args, kwargs = tree_map_only(LazyLogits, get_values, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(LazyLogits, _get_detached_values, (args, kwargs))
        return operator(*args, **kwargs or {})


def wrap_logits(deferred: DeferredLogits) -> LazyLogits:
    """Return a tensor for `deferred`, whose graph leads to the head's arguments."""
    with torch.set_grad_enabled(deferred.expression.is_differentiable):
        return _AttachHeadGraph.apply(deferred, *deferred.head_call.tensors)


def unwrap_logits(logits: Any) -> Any:
    """Return the `DeferredLogits` of a `LazyLogits`, or its values if a custom function has replaced its graph."""
    if not isinstance(logits, LazyLogits):
        return logits
    with internals.disable_subclass_functions():
        node = logits.grad_fn
    if node is None or getattr(node, "deferred", None) is logits.deferred or internals.is_inert_ddp_node(node):
        return logits.deferred
    if logits.rerouted is None:
        with torch.enable_grad():
            logits.rerouted = _ReadValues.apply(logits)
    return logits.rerouted


def materialize_logits(logits: Any) -> Tensor:
    """Return the values of a `LazyLogits`, a `DeferredLogits` or a tensor."""
    logits = unwrap_logits(logits)
    return logits.materialize_tensor() if isinstance(logits, DeferredLogits) else logits


def _get_detached_values(logits: LazyLogits) -> Tensor:
    return logits.deferred.materialize_tensor().detach()


def _make_lazy_logits(deferred: DeferredLogits) -> LazyLogits:
    logits = internals.make_wrapper_subclass(LazyLogits, deferred.shape, dtype=deferred.dtype, device=deferred.device)
    logits.deferred = deferred
    return logits


class _AttachHeadGraph(torch.autograd.Function):
    """Gives a `LazyLogits` its graph. DDP searches that, but only a custom `autograd.Function` runs it."""

    @staticmethod
    def forward(ctx: Any, deferred: DeferredLogits, *head_arguments: Tensor) -> LazyLogits:
        ctx.deferred = deferred
        ctx.set_materialize_grads(False)
        return _make_lazy_logits(deferred)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        deferred = ctx.deferred
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if deferred.tensor is not None and deferred.tensor.grad_fn is not deferred.first_grad_fn:
            raise RuntimeError(
                "softwarp.transformers.patch cannot differentiate logits that are both modified in place and passed "
                "to a custom autograd.Function: use an out-of-place operation"
            )
        deferred.head_call.check_unchanged()
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in deferred.head_call.tensors]
            return None, *torch.autograd.grad(deferred.compute_from(*inputs), inputs, grad)


class _ReadValues(torch.autograd.Function):
    """Returns the values of a `LazyLogits`, and sends their gradient through its own graph."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        return _get_detached_values(logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
