"""Registers the activations that `softwarp.ops.activations` declares, with an optional bias along the last axis."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softwarp.ops.activations import ACTIVATIONS
from softwarp.torch.cpu import get_executor
from softwarp.torch.internals import get_raw_apply, is_view
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.rows import compute_bias_gradient
from softwarp.torch.tensors import (
    DispatchPath,
    check_tensor,
    get_compute_dtype,
    is_eager,
    is_grad_required,
    select_dispatch_path,
)
from softwarp.torch.transforms import make_autograd_function


def sigmoid(input: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """Compute `1 / (1 + exp(-z))` for z = input + bias.

    Parameters
    ----------
    bias : Tensor, optional
        One value for each index of the last axis. It is differentiable.
    """
    return _SIGMOID(input, bias)


def relu(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """Compute `max(z, 0)` for z = input + bias.

    Parameters
    ----------
    inplace : bool
        Whether to overwrite and return `input`.
    bias : Tensor, optional
        One value for each index of the last axis. It is differentiable.
    """
    return _RELU.call_in_place(input, bias) if inplace else _RELU(input, bias)


def silu(input: Tensor, inplace: bool = False, *, bias: Tensor | None = None) -> Tensor:
    """Compute `z * sigmoid(z)` for z = input + bias.

    Parameters
    ----------
    inplace, bias
        As in `relu`.
    """
    return _SILU.call_in_place(input, bias) if inplace else _SILU(input, bias)


def logsigmoid(input: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """Compute `log(sigmoid(z))` for z = input + bias.

    Parameters
    ----------
    bias : Tensor, optional
        As in `sigmoid`.
    """
    return _LOG_SIGMOID(input, bias)


class _Activation:
    """Holds the forward operator and the two backward operators of one activation."""

    def __init__(self, name: str, torch_function: Callable[..., Tensor]) -> None:
        declaration = ACTIVATIONS[name]
        saved_name = declaration.saved_operand
        self._declaration = declaration
        self._torch_function = torch_function
        self._operator = Operator(
            f"{name}(Tensor x, Tensor? bias) -> (Tensor out)",
            declaration.forward,
            forward=make_forward(declaration.forward, out_like="x"),
            fake=lambda arguments: [torch.empty_like(arguments["x"])],
            backward=self._compute_gradients,
            select_saved=self._select_saved,
            decomposition=self._compute_with_torch,
        )
        parameters = "Tensor grad, Tensor x, Tensor? bias" if saved_name == "x" else "Tensor grad, Tensor y"
        run_backward = make_forward(declaration.backward, out_like=saved_name)
        self._backward_operator = Operator(
            f"{name}_backward({parameters}) -> (Tensor out)",
            forward=run_backward,
            fake=lambda arguments: [torch.empty_like(arguments[saved_name])],
            backward=self._compute_second_gradients,
        )
        self._bias_backward_operator = Operator(
            f"bias_{name}_backward({parameters}) -> (Tensor out, Tensor grad_bias)",
            forward=lambda arguments: run_backward(arguments | {"bias_grad_out": _allocate_grad_bias(arguments)}),
            fake=lambda arguments: [torch.empty_like(arguments[saved_name]), _allocate_grad_bias(arguments)],
        )
        self._apply_in_place = get_raw_apply(
            make_autograd_function(f"{name}_in_place", forward=self._forward_in_place, backward=self._operator.backward)
        )

    def __call__(self, input: Tensor, bias: Tensor | None) -> Tensor:
        check_tensor("input", input)
        if not input.is_floating_point():
            return self._compute_with_torch(input, bias)[0]
        return self._operator({"x": input, "bias": bias})[0]

    def call_in_place(self, input: Tensor, bias: Tensor | None) -> Tensor:
        check_tensor("input", input)
        if not input.is_floating_point() or select_dispatch_path(input, bias) is DispatchPath.DECOMPOSITION:
            return self._torch_function(input if bias is None else input.add_(bias), inplace=True)
        is_eager_call = is_eager(input, bias)
        saves_input = self._declaration.saved_operand == "x" and (not is_eager_call or is_grad_required(input, bias))
        x = input.clone() if saves_input else input
        # Autograd may reject a write to a leaf or a view. `copy_` raises that error before the values are lost.
        if not is_eager_call or (is_grad_required(input) and (input.is_leaf or is_view(input))):
            return input.copy_(self(x, bias))
        self._apply_in_place(input, x, bias)
        return input  # `apply` returns an alias if autograd records nothing

    def _compute_with_torch(self, x: Tensor, bias: Tensor | None) -> tuple[Tensor]:
        return (self._torch_function(x if bias is None else x + bias),)

    def _forward_in_place(self, ctx: Any, out: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        ctx.mark_dirty(*get_executor(x)(self._declaration.forward, x=x, bias=bias, out=out))
        self._operator.save_context(ctx, ("out", "x", "bias"), {"x": x, "bias": bias}, (out,))
        return out

    def _select_saved(self, arguments: Arguments, needs_grad: Collection[str], outputs: Sequence[Tensor]) -> Arguments:
        return {"y": outputs[0]} if self._declaration.saved_operand == "y" else arguments

    def _compute_gradients(self, saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
        saved["grad"] = grad_outputs["out"]
        if "bias" in needs_grad and not torch.is_grad_enabled():
            grad_x, grad_bias = self._bias_backward_operator(saved)
            return {"x": grad_x, "bias": grad_bias}
        (grad_x,) = self._backward_operator(saved)
        return {"x": grad_x, "bias": grad_x.sum_to_size(grad_x.shape[-1]) if "bias" in needs_grad else None}

    def _compute_second_gradients(
        self, saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments
    ) -> Arguments:
        """Return the gradients of the backward operator's inputs."""
        saved_name = self._declaration.saved_operand
        bias = saved.get("bias")
        grad_out = grad_outputs["out"]
        operand = saved[saved_name] if bias is None else saved[saved_name] + bias
        grad_operand = grad_out * saved["grad"] * self._declaration.slope_derivative(operand)
        return {
            "grad": self._backward_operator(saved | {"grad": grad_out})[0] if "grad" in needs_grad else None,
            saved_name: grad_operand,
            "bias": compute_bias_gradient(bias, grad_operand) if "bias" in needs_grad else None,
        }


def _allocate_grad_bias(arguments: Arguments) -> Tensor:
    grad = arguments["grad"]
    return grad.new_empty(grad.shape[-1:], dtype=get_compute_dtype(grad))


_SIGMOID = _Activation("sigmoid", torch.sigmoid)
_RELU = _Activation("relu", functional.relu)
_SILU = _Activation("silu", functional.silu)
_LOG_SIGMOID = _Activation("log_sigmoid", functional.logsigmoid)
