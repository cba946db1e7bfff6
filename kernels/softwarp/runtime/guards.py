"""Guards against tracing by torch.compile, and against tensors with no memory. This module does not import torch."""

import sys
from collections.abc import Callable
from typing import Any

# The address of a view of a tensor with no storage is its byte offset, which is always less than this.
MAX_STORAGE_OFFSET = 1 << 40


def is_dynamo_active() -> bool:
    """Return whether `torch.compile` traces this call or would trace the next. `torch._dynamo` must be imported."""
    torch = sys.modules["torch"]
    return torch.compiler.is_dynamo_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def disable_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Break the graph, and return a wrapper of `function` that Dynamo does not trace.

    Dynamo would replace the runtime's NumPy calls by PyTorch's, and the resulting plans would stay in the cache.
    """
    torch = sys.modules["torch"]
    torch._dynamo.graph_break(msg="softwarp's array functions run eagerly: those of softwarp.torch compile")
    return torch.compiler.disable(function)


def check_grad_disabled() -> None:
    """Raise ValueError if autograd is enabled. Call this for a tensor that requires a gradient."""
    if sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "a tensor has requires_grad=True, but softwarp's array functions do not support autograd: "
            "detach it, or use softwarp.torch"
        )


def check_tensor_memory(name: str, tensor: Any) -> None:
    """Raise ValueError if `tensor` has elements but no storage."""
    if tensor.numel() and tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size()):
        raise ValueError(
            f"{name} has elements but no memory of its own (shape {tuple(tensor.shape)}): its storage was freed, "
            "or it is a zero tensor or a wrapper such as DTensor, which only softwarp.torch accepts"
        )
