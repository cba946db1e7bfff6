"""Calls a registered operator under `torch.func` or forward-mode differentiation.

`torch.func` cannot differentiate a `torch.library` operator, and forward mode would silently drop its tangent. Both
get an `autograd.Function` around the operator. It has no `jvp`, so a tangent raises an error.
"""

from collections.abc import Callable
from typing import Any

import torch

from softwarp.torch.internals import is_only_functionalizing

_AUTOGRAD_FUNCTIONS: dict[str, Any] = {}


def make_autograd_function(name: str, **methods: Callable[..., Any]) -> Any:
    """Return a subclass of `autograd.Function` with these static methods. Its `grad_fn` is named after `name`."""
    class_name = f"Softwarp{name.title().replace('_', '')}"
    return type(class_name, (torch.autograd.Function,), {key: staticmethod(method) for key, method in methods.items()})


def register_for_transforms(name: str, setup_context: Callable[..., None], backward: Callable[..., Any]) -> None:
    overload = getattr(torch.ops.softwarp, name).default
    function_class = make_autograd_function(
        name, forward=lambda *inputs: overload(*inputs), setup_context=setup_context, backward=backward
    )
    function_class.generate_vmap_rule = True
    _AUTOGRAD_FUNCTIONS[name] = function_class


def call_under_transform(name: str, *inputs: Any) -> Any:
    if is_only_functionalizing():  # this transform rejects an `autograd.Function`
        return getattr(torch.ops.softwarp, name).default(*inputs)
    return _AUTOGRAD_FUNCTIONS[name].apply(*inputs)
