"""Registers logsumexp and softmax_entropy of z = input / temperature + bias. They share one backward operator."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softwarp.ops.softmax import LOGSUMEXP, SOFTMAX_ENTROPY
from softwarp.ops.token_stats import STATISTICS_BACKWARD
from softwarp.spec.operations import Operation
from softwarp.torch import decompositions
from softwarp.torch.losses import validate_dtype
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.ops.softmax import DTYPE_NAMES, LOG_SOFTMAX, OPTIONS_SCHEMA, get_default_dtype, make_logit_arguments
from softwarp.torch.rows import (
    backpropagate_temperature,
    broadcast_per_row,
    compute_bias_gradient,
    get_row_shape,
    is_one,
    unwrap_single_axis,
    zero_non_finite,
)
from softwarp.torch.tensors import check_floating_point, get_compute_dtype

type Dims = int | tuple[int, ...] | None


def logsumexp(
    input: Tensor,
    dim: Dims = -1,
    keepdim: bool = False,
    *,
    temperature: float | Tensor = 1.0,
    where: Tensor | bool | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute `log(sum(exp(input / temperature + bias)))` along `dim`.

    Parameters
    ----------
    input, dim, keepdim
        As in `torch.logsumexp`. A `dim` of None reduces all axes.
    temperature, where, bias, causal
        As in `softmax`.
    dtype : torch.dtype, optional
        The dtype of the result. The default is that of `softmax`.

    Returns
    -------
    Tensor
        One value for each row, which is -inf if all its elements are excluded.
    """
    return _reduce_rows(_LOGSUMEXP, input, dim, keepdim, dtype, make_logit_arguments(temperature, where, bias, causal))


def softmax_entropy(
    input: Tensor,
    dim: Dims = -1,
    keepdim: bool = False,
    *,
    temperature: float | Tensor = 1.0,
    where: Tensor | bool | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute the entropy of `softmax` along `dim`, in nats.

    Parameters
    ----------
    input, dim, keepdim, temperature, where, bias, causal, dtype
        As in `logsumexp`.

    Returns
    -------
    Tensor
        One value for each row, which is 0 if all its elements are excluded.
    """
    return _reduce_rows(_ENTROPY, input, dim, keepdim, dtype, make_logit_arguments(temperature, where, bias, causal))


def _reduce_rows(operator: Operator, input: Tensor, dim: Any, keepdim: bool, dtype: Any, options: Arguments) -> Tensor:
    check_floating_point("input", input)
    dtype = get_default_dtype(input) if dtype is None else validate_dtype(dtype)
    if isinstance(dim, (list, tuple)):
        dim = unwrap_single_axis(dim)
    if dim is None or dim == ():
        dim = tuple(range(input.dim())) or -1
    (output,) = operator({"x": input, "axis": dim, "keepdims": keepdim, **options})
    return output if output.dtype is dtype else output.to(dtype=dtype)


def _make_fake_output(arguments: Arguments) -> list[Tensor]:
    x = arguments["x"]
    return [x.new_empty(get_row_shape(x, arguments["axis"], arguments["keepdims"]), dtype=get_compute_dtype(x))]


def _compute_gradients(
    grad_name: str, saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments
) -> Arguments:
    """Return the input gradients. `grad_name` is the backward operator's parameter for the upstream gradient."""
    del saved["keepdims"]
    x = saved["x"]
    axis = saved["axis"]
    grad_out = broadcast_per_row(grad_name, grad_outputs["out"], x, axis)
    temperature = broadcast_per_row("temperature", saved["temperature"], x, axis)

    def compute_grad_x(grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _compute_differentiable_grad_z(grad_name, saved, grad / temperature)
        return _BACKWARD(saved | {grad_name: grad})[0]

    gradients = {}
    if "x" in needs_grad or "temperature" in needs_grad:
        gradients["x"] = compute_grad_x(grad_out)
    if "temperature" in needs_grad:
        gradients["temperature"] = backpropagate_temperature(
            saved["temperature"], x, gradients["x"], axis, is_shift_invariant=grad_name == "grad_entropy"
        )
    if "bias" in needs_grad:
        grad_z = gradients["x"] if gradients and is_one(temperature) else compute_grad_x(grad_out * temperature)
        gradients["bias"] = compute_bias_gradient(saved["bias"], grad_z)
    return gradients


def _compute_differentiable_grad_z(grad_name: str, saved: Arguments, grad: Tensor) -> Tensor:
    """Compute the gradient of z from `log_softmax`, which autograd can differentiate again."""
    (log_p,) = LOG_SOFTMAX(saved | {"dtype": DTYPE_NAMES[get_compute_dtype(saved["x"])]})
    p = log_p.exp()
    if grad_name == "grad_logsumexp":
        return grad * p
    log_p = zero_non_finite(log_p)
    return grad * p * ((p * log_p).sum(saved["axis"], keepdim=True) - log_p)


def _register_operator(operation: Operation, decomposition: Callable[..., Any], grad_name: str) -> Operator:
    return Operator(
        f"{operation.name}(Tensor x, Tensor? bias, {OPTIONS_SCHEMA}, bool keepdims) -> (Tensor out)",
        operation,
        forward=make_forward(operation),
        fake=_make_fake_output,
        backward=partial(_compute_gradients, grad_name),
        decomposition=decomposition,
    )


_LOGSUMEXP = _register_operator(LOGSUMEXP, decompositions.logsumexp, "grad_logsumexp")
_ENTROPY = _register_operator(SOFTMAX_ENTROPY, decompositions.softmax_entropy, "grad_entropy")
_BACKWARD = Operator(
    f"statistics_backward(Tensor x, Tensor? bias, Tensor? grad_entropy, Tensor? grad_logsumexp, {OPTIONS_SCHEMA})"
    " -> (Tensor out)",
    STATISTICS_BACKWARD,
    forward=make_forward(STATISTICS_BACKWARD, out_like="x"),
    fake=lambda arguments: [torch.empty_like(arguments["x"])],
)
