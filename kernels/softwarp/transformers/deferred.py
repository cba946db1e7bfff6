"""Defines a placeholder for logits, which are computed only if something needs their values.

It records the functions that `RULES` accepts. Any other function materializes the tensor, so results do not change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softwarp.torch.internals import is_in_autograd_function, is_view, tree_map_only
from softwarp.transformers.expression import RULES, Expression

_OPERATORS = "add sub mul truediv floordiv mod pow matmul".split()
_SPECIAL_METHODS = [
    *"getitem setitem len iter bool float neg pos abs lt le gt ge eq ne".split(),
    *(prefix + name for name in _OPERATORS for prefix in ("", "r", "i")),
]


class Step(NamedTuple):
    """Records a call, without its first argument."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply_to(self, logits: Tensor) -> Tensor:
        return self.function(logits, *self.args, **self.kwargs)


class DeferredLogits:
    """Replaces the logits. It is not a Tensor subclass, so `torch.compile` and `torch.func` can trace it."""

    def __init__(
        self, expression: Expression, parent: "DeferredLogits | None" = None, steps: tuple[Step, ...] = ()
    ) -> None:
        self.expression = expression
        self.head_call = expression.head_call
        self.dtype = expression.dtype
        self.device = expression.device
        self.parent = parent  # the input of the last step
        self.steps = steps
        self.tensor: Tensor | None = None
        self.first_grad_fn: Any = None  # of `tensor`, which an in-place operation replaces

    def append_step(self, expression: Expression, step: Step) -> "DeferredLogits":
        return DeferredLogits(expression, self, (*self.steps, step))

    def materialize_tensor(self) -> Tensor:
        """Return the logits as a tensor, which is computed on the first call."""
        if self.tensor is not None:
            return self.tensor
        with torch.inference_mode(False), torch.set_grad_enabled(self.expression.is_differentiable):
            if self.parent is None:
                if self.head_call.warn_unfused is not None and not self.head_call.is_fused:
                    self.head_call.warn_unfused()
                tensor = self._recompute()
            else:
                may_be_modified = self.head_call.is_computed
                source = self.parent.materialize_tensor()
                tensor = self.steps[-1].apply_to(source).to(self.dtype)
                # A view shares later in-place changes of its source, but a copy must not include them.
                if may_be_modified and tensor is not source and not is_view(tensor):
                    tensor = self._recompute()
        self.head_call.is_computed = True
        self.parent = None
        self.tensor = tensor
        self.first_grad_fn = None if torch.compiler.is_compiling() else tensor.grad_fn
        return tensor

    def _recompute(self) -> Tensor:
        self.head_call.check_unchanged()
        return self.compute_from(*self.head_call.tensors)

    def compute_from(self, *head_arguments: Tensor) -> Tensor:
        """Apply the head to `head_arguments`, and then each recorded step."""
        with self.head_call.restore_autocast():
            logits = functional.linear(*head_arguments)
            for step in self.steps:
                logits = step.apply_to(logits)
        return logits.to(self.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.expression.shape if self.tensor is None else self.tensor.shape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in RULES:
            return partial(_make_forwarding_method(name), self)
        return getattr(_materialize_checked(self), name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_function(function.__name__, function, args, kwargs or {})


def apply_rule(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> DeferredLogits | Tensor | None:
    """Return the result of `function` by the rule for `name`, or None if it needs the values of the logits."""
    logits = args[0] if args else None
    if name not in RULES or not isinstance(logits, DeferredLogits) or logits.head_call.is_computed:
        return None
    if is_in_autograd_function():  # a rule would bypass the backward method of that function
        return None
    is_differentiable = logits.expression.is_differentiable and torch.is_grad_enabled()
    with torch.set_grad_enabled(is_differentiable):
        result = RULES[name](logits.expression.replace(is_differentiable=is_differentiable), *args[1:], **kwargs)
    if not isinstance(result, Expression):
        return result
    # The caller may modify an index tensor before the step runs.
    step_args = tree_map_only(Tensor, torch.clone, args[1:]) if name == "__getitem__" else args[1:]
    return logits.append_step(result, Step(function, step_args, kwargs))


def _call_function(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = apply_rule(name, function, args, kwargs)
    if result is not None:
        return result
    args, kwargs = tree_map_only(DeferredLogits, _materialize_checked, (args, kwargs))
    return function(*args, **kwargs)


def _materialize_checked(logits: DeferredLogits) -> Tensor:
    if logits.expression.is_differentiable and is_in_autograd_function():
        raise RuntimeError(
            f"logits of shape {tuple(logits.shape)} from a compiled or transformed model reach a custom "
            "autograd.Function, which would lose their gradient: do not apply softwarp.transformers.patch to it"
        )
    return logits.materialize_tensor()


def _call_method(name: str, logits: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(logits, name)(*args, **kwargs)


def _make_forwarding_method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call_function(name, partial(_call_method, name), args, kwargs)


for _name in (f"__{method}__" for method in _SPECIAL_METHODS):
    if hasattr(Tensor, _name):
        setattr(DeferredLogits, _name, _make_forwarding_method(_name))
