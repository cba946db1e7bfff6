"""Makes the model's head return placeholders for the duration of one call.

The head is inspected in every call, so an adapter, a hook or FSDP may be added after `patch`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from softwarp.torch import internals
from softwarp.torch.fused_linear.matmul import get_matmul_dtype
from softwarp.torch.tensors import is_autocast_enabled_for
from softwarp.transformers.deferred import DeferredLogits
from softwarp.transformers.expression import Expression, HeadCall
from softwarp.transformers.lazy_tensor import wrap_logits


def find_unfusable_reason(head: nn.Module) -> str | None:
    """Return why the logits of `head` cannot be computed later from its input, weight and bias, or None."""
    layers = _list_layers(head)
    for layer in layers:
        if type(layer).forward is not nn.Linear.forward:
            return f"its head is a {type(layer).__module__}.{type(layer).__name__}, not torch.nn.Linear"
        forward = layer.__dict__.get(_get_forward_name(layer))
        function = forward.func if isinstance(forward, partial) else getattr(forward, "__func__", None)
        if forward is not None and function is not nn.Linear.forward:
            return "its head's forward has been replaced"
    if any(not internals.is_fsdp_hook(hook) for module in (head, *layers) for hook in internals.list_hooks(module)):
        return "its head has hooks"
    return None


def prepare_for_compile(head: nn.Module) -> None:
    """Make `forward` an instance attribute. Compiled code would replay a `delattr` without the `setattr` before it."""
    for layer in _list_layers(head) if torch.compiler.is_compiling() else ():
        if type(layer).forward is nn.Linear.forward and "forward" not in layer.__dict__:
            layer.forward = partial(nn.Linear.forward, layer)


def is_tracing() -> bool:
    """Return whether `torch.compile` or `torch.func` is active. Neither can trace a `LazyLogits`."""
    return torch.compiler.is_compiling() or internals.is_transforming()


class DeferringHead:
    """Replaces the `forward` method of the head's linear layers in a `with` block, and records their calls."""

    def __init__(self, model: Any, memory_limit: int | None) -> None:
        self.model = model
        self.head = model.get_output_embeddings()
        self.memory_limit = memory_limit
        self.head_calls: list[HeadCall] = []
        self.replaced: list[tuple[nn.Module, str, Any]] = []

    def __enter__(self) -> list[HeadCall]:
        prepare_for_compile(self.head)
        for layer in _list_layers(self.head):
            name = _get_forward_name(layer)
            self.replaced.append((layer, name, layer.__dict__.get(name)))
            forward = _DeferringForward(self, layer)
            # FSDP's hooks must see a tensor. They break the graph anyway.
            setattr(layer, name, forward.call_eagerly if internals.is_fsdp_managed(layer) else forward)
        return self.head_calls

    def __exit__(self, *exception_info: Any) -> None:
        for layer, name, forward in self.replaced:
            if forward is None:
                delattr(layer, name)
            else:
                setattr(layer, name, forward)


class _DeferringForward:
    def __init__(self, context: DeferringHead, layer: nn.Module) -> None:
        self.context = context
        self.layer = layer

    def __call__(self, input: Any) -> Any:
        context = self.context
        tensors = input, self.layer.weight, self.layer.bias
        has_builtin_types = all(tensor is None or type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
        if not has_builtin_types or input.is_nested or internals.is_in_autograd_function():
            return nn.functional.linear(*tensors)
        weight, bias = tensors[1:]
        if internals.is_fsdp_managed(self.layer):
            # Resharding frees the parameters before the loss reads them. A view gives FSDP's hook a per-call tensor.
            is_resharded = internals.is_resharded_after_forward(self.layer, context.head, context.model)
            weight, bias = (
                tensor if tensor is None else tensor.clone() if is_resharded else tensor[:] for tensor in (weight, bias)
            )
        dtype = get_matmul_dtype(input)
        is_autocast = is_autocast_enabled_for(input)
        head_call = HeadCall(input, weight, bias, dtype, is_autocast, context.memory_limit)
        context.head_calls.append(head_call)
        logits = DeferredLogits(Expression(head_call, input, dtype, input.device, torch.is_grad_enabled()))
        return logits if is_tracing() else wrap_logits(logits)

    call_eagerly = torch.compiler.disable(__call__)


def _list_layers(head: Any) -> list[nn.Module]:
    """Return `head`, or the layers between which PEFT's wrapper for `modules_to_save` selects."""
    if type(head).__name__.endswith("ModulesToSaveWrapper"):  # FSDP adds a prefix
        return [head.original_module, *head.modules_to_save.values()]
    return [head]


def _get_forward_name(layer: nn.Module) -> str:
    """Return the name of the innermost `forward`. Accelerate's dispatch hook moves tensors, and then calls that."""
    is_dispatched = type(layer.__dict__.get("_hf_hook")).__name__ == "AlignDevicesHook"
    return "_old_forward" if is_dispatched else "forward"
