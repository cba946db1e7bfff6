"""Registers the operators of `cross_entropy`, on labels or on probabilities."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from softwarp.api.token_stats import TokenStats
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.torch import decompositions
from softwarp.torch.losses import (
    STATISTICS_SCHEMA,
    LossOperator,
    get_loss_dtype,
    make_fake_loss,
    make_fake_statistics,
    resolve_reduction,
    validate_dtype,
)
from softwarp.torch.op_registration import Arguments, Operator, make_forward
from softwarp.torch.ops.softmax import LOG_SOFTMAX
from softwarp.torch.ops.vocab_parallel import CROSS_ENTROPY_PARAMETERS, call_on_class_shard, is_shift_invariant
from softwarp.torch.rows import backpropagate_temperature
from softwarp.torch.scalars import to_python_number
from softwarp.torch.tensors import check_floating_point, check_tensor, get_compute_dtype


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    divisor: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    return_stats: bool = False,
) -> Any:
    """Compute the cross-entropy of logits whose classes lie along axis 1, or along the only axis.

    Parameters
    ----------
    input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        As in `torch.nn.functional.cross_entropy`.
    z_loss : float
        The factor of a penalty on the squared logsumexp of each row.
    softcap : float, optional
        With it, the logits become `softcap * tanh(input / temperature / softcap)`.
    temperature : float or Tensor
        A positive scalar that divides the logits, or one value for each row. It is differentiable.
    divisor : float or Tensor, optional
        A scalar that replaces the divisor of the mean, such as the token count of all accumulated batches.
    dtype : torch.dtype, optional
        The dtype of the loss. The default is that of `input`, or float32 under autocast. `torch.float32` keeps the
        kernel's result, which bfloat16 rounds and a float16 sum may overflow.
    return_stats : bool
        Whether to also return the result of `token_stats`, from the same pass and with no gradient.

    Returns
    -------
    Tensor, or tuple of Tensor and TokenStats
    """
    check_floating_point("input", input)
    check_tensor("target", target)
    ignore_index = to_python_number(ignore_index)
    ndim = input.dim()
    if not ndim:
        raise ValueError("input must have an axis of classes, not shape ()")
    if target.is_floating_point():
        check_probability_options(ignore_index, return_stats)
        default_dtype = get_loss_dtype(input, target, weight)
    else:
        if ndim == 1 and target.shape == (1,):
            target = target[0]
        if target.dim() == ndim and target.shape == input.shape:
            check_floating_point("a target shaped like the input", target)
        default_dtype = get_loss_dtype(input)
    arguments = {
        "logits": input,
        "target": target,
        "weight": weight,
        "axis": 1 if ndim > 1 else 0,
        "ignore_index": ignore_index,
        "reduction": resolve_reduction(size_average, reduce, reduction),
        "label_smoothing": to_python_number(label_smoothing),
        "z_loss": z_loss,
        "softcap": softcap,
        "temperature": temperature,
        "divisor": divisor,
    }
    dtype = default_dtype if dtype is None else validate_dtype(dtype)
    if not return_stats:
        return _LOSS.compute_loss(arguments, dtype)[0]
    loss, *statistics = _LOSS_WITH_STATS.compute_loss(arguments, dtype)
    return loss, TokenStats(*statistics)


def check_probability_options(ignore_index: int, return_stats: bool) -> None:
    """Raise ValueError for the options that a target of probabilities does not support."""
    if ignore_index >= 0:
        raise ValueError(
            f"ignore_index is for labels: it must be negative if target has probabilities, not {ignore_index}"
        )
    if return_stats:
        raise ValueError("return_stats needs labels, but target has a floating-point dtype")


def _compute_gradients(saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
    gradients = {}
    if "logits" in needs_grad or "temperature" in needs_grad:
        (gradients["logits"],) = _BACKWARD(saved | {"grad_output": grad_outputs["loss"]})
    if "temperature" in needs_grad:
        gradients["temperature"] = backpropagate_temperature(
            saved["temperature"], saved["logits"], gradients["logits"], saved["axis"], is_shift_invariant(saved)
        )
    if "target" in needs_grad:
        gradients["target"] = _compute_target_gradient(saved, grad_outputs["loss"])
    return gradients


def _compute_target_gradient(saved: Arguments, grad_loss: Tensor) -> Tensor:
    axis = saved["axis"]
    logits = saved["logits"].to(get_compute_dtype(saved["logits"]))
    temperature = saved["temperature"]
    if saved.get("softcap") is not None:
        logits = decompositions.scale_logits(logits, axis, temperature, saved["softcap"])
        temperature = 1.0
    log_p = LOG_SOFTMAX({"x": logits, "axis": axis, "temperature": temperature})[0].movedim(axis, -1)
    divisor = saved.get("divisor")
    if divisor is None:
        divisor = logits.numel() // max(logits.shape[axis], 1) if saved["reduction"] == "mean" else 1
    gradient = log_p * (grad_loss.to(log_p.dtype).unsqueeze(-1) * (saved["label_smoothing"] - 1) / divisor)
    if saved.get("weight") is not None:
        gradient = gradient * saved["weight"]
    return gradient.movedim(-1, axis)


_LOSS = LossOperator(
    f"cross_entropy({CROSS_ENTROPY_PARAMETERS}) -> (Tensor loss)",
    CROSS_ENTROPY,
    fake=make_fake_loss,
    backward=_compute_gradients,
    decomposition=decompositions.cross_entropy,
    call_on_class_shard=call_on_class_shard,
)
_LOSS_WITH_STATS = LossOperator(
    f"cross_entropy_with_stats({CROSS_ENTROPY_PARAMETERS}) -> (Tensor loss, {STATISTICS_SCHEMA})",
    CROSS_ENTROPY,
    fake=lambda arguments: make_fake_loss(arguments) + make_fake_statistics(arguments),
    backward=_compute_gradients,
    decomposition=decompositions.cross_entropy,
    call_on_class_shard=call_on_class_shard,
    return_stats=True,
)
_BACKWARD = Operator(
    f"cross_entropy_backward({CROSS_ENTROPY_PARAMETERS}, Tensor grad_output) -> (Tensor out)",
    CROSS_ENTROPY,
    forward=make_forward(CROSS_ENTROPY, out_like="logits", with_loss=False, with_grad=True),
    fake=lambda arguments: [torch.empty_like(arguments["logits"])],
)
