"""Registers softmax and log_softmax of z = input / temperature + bias."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softwarp.ops import softmax as operations
from softwarp.spec.dtypes import FLOAT_DTYPES
from softwarp.spec.operations import Operation
from softwarp.torch import decompositions
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.rows import (
    apply_mask,
    backpropagate_temperature,
    broadcast_per_row,
    combine_masks,
    compute_bias_gradient,
    is_one,
)
from softwarp.torch.tensors import check_floating_point, is_autocast_enabled_for, is_dtensor

DTYPE_NAMES = {getattr(torch, name): name for name in FLOAT_DTYPES}
OPTIONS_SCHEMA = "Tensor? where, Number temperature, int[] axis, bool? causal, bool? masked"
_OPTION_NAMES = "where", "temperature", "axis", "causal", "masked"


def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: Any = None,
    *,
    temperature: float | Tensor = 1.0,
    where: Tensor | bool | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Compute the softmax of `input / temperature + bias` along `dim`.

    Parameters
    ----------
    input, dim, dtype
        As in `torch.nn.functional.softmax`.
    temperature : float or Tensor
        A positive scalar, or one value for each row. It is differentiable.
    where : Tensor or True, optional
        A boolean mask that broadcasts to `input`. An excluded element, or a row that is all -inf, gives 0.
    bias : Tensor, optional
        It broadcasts to `input`, and is differentiable.
    causal : bool
        Whether to exclude the keys after each query, with queries and keys on the last two axes.

    Returns
    -------
    Tensor
        The probabilities, contiguous and with the shape of `input`.
    """
    return _call_softmax(SOFTMAX, input, dim, dtype, make_logit_arguments(temperature, where, bias, causal))


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: Any = None,
    *,
    temperature: float | Tensor = 1.0,
    where: Tensor | bool | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Compute the logarithm of `softmax`.

    Parameters
    ----------
    input, dim, dtype, temperature, where, bias, causal
        As in `softmax`.

    Returns
    -------
    Tensor
        The log-probabilities, which are -inf for excluded elements.
    """
    return _call_softmax(LOG_SOFTMAX, input, dim, dtype, make_logit_arguments(temperature, where, bias, causal))


def make_logit_arguments(temperature: Any, where: Any, bias: Any, causal: Any) -> Arguments:
    """Return the operator arguments for these options. Unused ones are omitted, since each costs host time."""
    arguments = {"temperature": temperature}
    if where is not None:
        arguments["masked" if where is True else "where"] = where  # `where=True` needs no tensor
    if bias is not None:
        arguments["bias"] = bias
    if causal is not False:
        arguments["causal"] = causal
    return arguments


def get_default_dtype(input: Tensor) -> torch.dtype:
    """Return the dtype of PyTorch's own softmax of `input`."""
    return torch.float32 if input.is_cuda and is_autocast_enabled_for(input) else input.dtype


def _call_softmax(operator: Operator, input: Tensor, dim: Any, dtype: Any, arguments: Arguments) -> Tensor:
    if dtype is not None and not (dtype == torch.float32 and input.dtype in (torch.half, torch.bfloat16)):
        input = input.to(dtype)  # the kernel does only the upcast to float32, which is exact
    check_floating_point("input", input)
    arguments["x"] = input
    arguments["axis"] = int(input.dim() not in (0, 1, 3)) if dim is None else dim  # PyTorch's deprecated default
    if input.dtype != torch.float32 and (dtype or get_default_dtype(input)) == torch.float32:
        arguments["dtype"] = "float32"
    if type(input) is not Tensor and _is_unmasked_and_sharded_along_axis(arguments):
        # Under `loss_parallel()`, PyTorch's `nll_loss` needs the sharded result of its own `log_softmax`.
        return operator.call_decomposition(arguments)[0]
    return operator(arguments)[0]


def _is_unmasked_and_sharded_along_axis(arguments: Arguments) -> bool:
    x = arguments["x"]
    has_tensor_option = any(isinstance(arguments.get(name), Tensor) for name in ("where", "bias", "temperature"))
    if has_tensor_option or arguments.get("causal") or arguments.get("masked") or not is_dtensor(x):
        return False
    return any(placement.is_shard(arguments["axis"] % max(x.dim(), 1)) for placement in x.placements)


def _make_fake_output(input_name: str, arguments: Arguments) -> list[Tensor]:
    """Allocate a contiguous output. PyTorch's softmax returns one for any input, and programs rely on that."""
    tensor = arguments[input_name]
    dtype = getattr(torch, arguments["dtype"]) if "dtype" in arguments else tensor.dtype
    return [tensor.new_empty(tensor.shape, dtype=dtype)]


def _select_saved(arguments: Arguments, needs_grad: Collection[str], outputs: Sequence[Tensor]) -> Arguments:
    saved = {name: arguments[name] for name in _OPTION_NAMES if name in arguments}
    saved["y"] = outputs[0]
    if "dtype" in arguments:
        saved["dtype"] = DTYPE_NAMES[arguments["x"].dtype]
    if "temperature" in needs_grad:
        saved["x"] = arguments["x"]
    if "bias" in needs_grad:
        saved["bias"] = arguments["bias"]
    return saved


def _compute_gradients(
    backward_operator: Operator, saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments
) -> Arguments:
    x = saved.pop("x", None)
    bias = saved.pop("bias", None)
    temperature = saved["temperature"]
    saved["grad"] = grad_outputs["out"]
    gradients = {}
    if "x" in needs_grad or "temperature" in needs_grad:
        (gradients["x"],) = backward_operator(saved)
    if "temperature" in needs_grad:
        gradients["temperature"] = backpropagate_temperature(
            temperature, x, gradients["x"], saved["axis"], is_shift_invariant=True
        )
    if "bias" in needs_grad:
        grad_z = gradients.get("x")
        if grad_z is None or not is_one(temperature):  # a rounded gradient is never rescaled
            (grad_z,) = backward_operator(saved | {"temperature": 1.0, "dtype": None})
        gradients["bias"] = compute_bias_gradient(bias, grad_z)
    return gradients


def _compute_second_gradients(
    is_log: bool, saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments
) -> Arguments:
    """Return the gradients of the backward operator's inputs."""
    y = saved["y"]
    axis = saved["axis"]
    temperature = saved["temperature"]
    mask = combine_masks(y, saved.get("where"), saved.get("causal", False))
    grad = apply_mask(mask, saved["grad"])
    grad_out = apply_mask(mask, grad_outputs["out"].to(y.dtype))
    grad_out = grad_out / broadcast_per_row("temperature", temperature, y, axis)
    weighted_grad = grad_out * (y.exp() if is_log else y)
    weighted_sum = weighted_grad.sum(axis, keepdim=True)
    if is_log:
        grad_grad = apply_mask(mask, grad_out - weighted_sum)
        grad_y = -weighted_grad * grad.sum(axis, keepdim=True)
    else:
        grad_grad = weighted_grad - y * weighted_sum
        grad_y = grad_out * (grad - (grad * y).sum(axis, keepdim=True)) - grad * weighted_sum
    gradients = {"grad": grad_grad, "y": grad_y}
    if "temperature" in needs_grad:  # the backward operator divides `grad` by it
        gradients["temperature"] = backpropagate_temperature(
            temperature, grad, grad_grad, axis, is_shift_invariant=False
        )
    return gradients


def _register_operators(
    operation: Operation, backward_operation: Operation, decomposition: Callable[..., Any], is_log: bool
) -> Operator:
    """Register the forward and the backward operator, and return the forward one."""
    backward_operator = Operator(
        f"{backward_operation.name}(Tensor grad, Tensor y, {OPTIONS_SCHEMA}, str? dtype) -> (Tensor out)",
        backward_operation,
        forward=make_forward(backward_operation),
        fake=partial(_make_fake_output, "grad"),
        backward=partial(_compute_second_gradients, is_log),
    )
    return Operator(
        f"{operation.name}(Tensor x, Tensor? bias, {OPTIONS_SCHEMA}, str? dtype) -> (Tensor out)",
        operation,
        forward=make_forward(operation),
        fake=partial(_make_fake_output, "x"),
        backward=partial(_compute_gradients, backward_operator),
        select_saved=_select_saved,
        decomposition=decomposition,
    )


SOFTMAX = _register_operators(operations.SOFTMAX, operations.SOFTMAX_BACKWARD, decompositions.softmax, is_log=False)
LOG_SOFTMAX = _register_operators(
    operations.LOG_SOFTMAX, operations.LOG_SOFTMAX_BACKWARD, decompositions.log_softmax, is_log=True
)
