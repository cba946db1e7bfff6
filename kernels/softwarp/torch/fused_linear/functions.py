"""Defines the public functions of the fused layer."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from softwarp.api.token_stats import TokenStats
from softwarp.ops.losses import IGNORE_INDEX
from softwarp.torch.fused_linear import checks
from softwarp.torch.fused_linear.call import FusedCall
from softwarp.torch.fused_linear.dispatch import dispatch_call
from softwarp.torch.fused_linear.matmul import Layer
from softwarp.torch.losses import check_no_grad, compute_mean_divisor, get_loss_dtype, validate_dtype
from softwarp.torch.ops.cross_entropy import check_probability_options
from softwarp.torch.scalars import to_python_number, to_scalar
from softwarp.torch.tensors import gather_dtensor, get_compute_dtype


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    divisor: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    return_stats: bool = False,
    logits_dtype: torch.dtype | None = None,
    memory_limit: int | None = None,
) -> Any:
    """Compute `cross_entropy(linear(input, linear_weight, linear_bias), target)` in bounded memory.

    Parameters
    ----------
    input : Tensor
        The hidden states, of shape (..., features).
    linear_weight, linear_bias : Tensor
        The layer's weight, of shape (classes, features), and its optional bias, of shape (classes,).
    target : Tensor
        Labels of shape (...), or probabilities of shape (..., classes).
    options : object, optional
        PyTorch's chunking options. Only `batch_chunk_size` is used, as the maximum number of rows in a chunk.
    temperature : float or Tensor
        The divisor of the logits. A tensor is 0-d or has a value for each row, and may require a gradient.
    logits_dtype : torch.dtype, optional
        With `torch.float32`, a 16-bit layer's logits are not rounded, and the loss is float32 by default. The factors
        of all three matrix products stay in 16 bits. It has no effect on a float32 or float64 layer.
    memory_limit : int, optional
        The maximum bytes to allocate beyond the inputs, results and gradients. ValueError is raised if it is too low.
    weight, reduction, ignore_index, label_smoothing, z_loss, softcap, divisor, dtype, return_stats
        As for `cross_entropy`.

    Returns
    -------
    Tensor or tuple of Tensor and TokenStats
        The loss, and with `return_stats` also each row's statistics, which have no gradient.
    """
    layer = checks.validate_layer(Layer(input, linear_weight, linear_bias))
    checks.check_target(layer, target, allows_probabilities=True)
    divisor = checks.validate_divisor(divisor, reduction, is_weighted=weight is not None)
    check_no_grad(weight=weight, target=target)
    if weight is not None and not isinstance(weight, Tensor):
        weight = torch.tensor(weight, device=input.device)  # a copy, since backward reads it
    ignore_index = -100 if ignore_index is None else IGNORE_INDEX.check_value(to_python_number(ignore_index))
    if target.is_floating_point():
        check_probability_options(ignore_index, return_stats)
    dtype = _resolve_loss_dtype(dtype, logits_dtype, input, *((target, weight) if target.is_floating_point() else ()))
    if divisor is None and reduction == "mean":
        if target.is_floating_point():
            divisor = _count_losses(layer)
        else:
            mean = compute_mean_divisor(gather_dtensor(weight), target, input, linear_weight.shape[0], ignore_index)
            weight = mean["weight"]
            divisor = mean["divisor"]
    elif divisor is not None and weight is not None and not target.is_floating_point():
        # A row's weighted loss may overflow although its quotient does not. The new divisor is 1, or NaN for 0.
        weight_scale: Any = _make_divisor_tensor(divisor, input)
        weight = gather_dtensor(weight).to(input.device, get_compute_dtype(input)) / weight_scale
        divisor = weight_scale / weight_scale
    call = FusedCall(
        *layer,
        **checks.validate_temperature(layer, temperature),
        has_float32_logits=checks.requests_float32_logits(layer, logits_dtype),
        target=target,
        weight=weight,
        divisor=_make_divisor_tensor(divisor, input),
        is_summed=reduction != "none",
        return_stats=return_stats,
        ignore_index=ignore_index,
        label_smoothing=to_scalar("label_smoothing", to_python_number(label_smoothing)),
        z_loss=to_scalar("z_loss", z_loss),
        softcap=None if softcap is None else to_scalar("softcap", softcap),
    )
    max_chunk_rows = getattr(options, "batch_chunk_size", None) or None
    loss, *statistics = dispatch_call(call, checks.validate_memory_limit(memory_limit), max_chunk_rows)
    return (loss.to(dtype), TokenStats(*statistics)) if return_stats else loss.to(dtype)


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    logits_dtype: torch.dtype | None = None,
    memory_limit: int | None = None,
) -> TokenStats:
    """Compute `token_stats(linear(input, linear_weight, linear_bias), target)` in bounded memory.

    Parameters
    ----------
    input, linear_weight, linear_bias, temperature, logits_dtype, memory_limit
        As for `linear_cross_entropy`.
    target : Tensor
        The labels, in the shape of `input` without its last axis.
    ignore_index, softcap
        As for `token_stats`.

    Returns
    -------
    TokenStats
        Each row's `log_prob`, `entropy`, `logsumexp` and `argmax`. The first three are differentiable.
    """
    layer = checks.validate_layer(Layer(input, linear_weight, linear_bias))
    checks.check_target(layer, target, allows_probabilities=False)
    call = FusedCall(
        *layer,
        **checks.validate_temperature(layer, temperature),
        has_float32_logits=checks.requests_float32_logits(layer, logits_dtype),
        target=target,
        with_loss=False,
        return_stats=True,
        ignore_index=IGNORE_INDEX.check_value(to_python_number(ignore_index)),
        softcap=None if softcap is None else to_scalar("softcap", softcap),
    )
    return TokenStats(*dispatch_call(call, checks.validate_memory_limit(memory_limit)))


def linear_gather_log_softmax(
    input: Tensor,
    linear_weight: Tensor,
    indices: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    logits_dtype: torch.dtype | None = None,
    memory_limit: int | None = None,
) -> Tensor:
    """Compute `gather_log_softmax(linear(input, linear_weight, linear_bias), indices)` in bounded memory.

    Parameters
    ----------
    input, linear_weight, linear_bias, temperature, logits_dtype, memory_limit
        As for `linear_cross_entropy`.
    indices : Tensor
        Up to 1024 class indices for each row, which may repeat, in the shape of `input` except for its last axis.
    ignore_index, softcap
        As for `gather_log_softmax`. A row is ignored if all its indices are.

    Returns
    -------
    Tensor
        The log-probabilities, in the shape of `indices`. They are float32 for a 16-bit layer.
    """
    layer = checks.validate_layer(Layer(input, linear_weight, linear_bias))
    checks.check_layer_indices(layer, indices)
    call = FusedCall(
        *layer,
        **checks.validate_temperature(layer, temperature),
        has_float32_logits=checks.requests_float32_logits(layer, logits_dtype),
        target=indices,
        with_loss=False,
        has_entries=True,
        ignore_index=IGNORE_INDEX.check_value(to_python_number(ignore_index)),
        softcap=None if softcap is None else to_scalar("softcap", softcap),
    )
    return dispatch_call(call, checks.validate_memory_limit(memory_limit))[0]


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    row_mask: Tensor | None = None,
    reduction: str = "mean",
    divisor: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    logits_dtype: torch.dtype | None = None,
    memory_limit: int | None = None,
) -> Tensor:
    """Compute `distillation_loss` of a student's and a teacher's linear layers in bounded memory.

    Parameters
    ----------
    input, linear_weight, linear_bias, temperature, logits_dtype, memory_limit
        As for `linear_cross_entropy`.
    teacher_input, teacher_weight, teacher_bias : Tensor
        The teacher's layer, which gets no gradient. Its feature count and dtype may differ from the student's.
        `logits_dtype` applies to it too.
    beta, softcap, teacher_softcap, row_mask, reduction, divisor, dtype
        As for `distillation_loss`.

    Returns
    -------
    Tensor
        The loss.
    """
    layer = checks.validate_layer(Layer(input, linear_weight, linear_bias))
    teacher = checks.validate_layer(Layer(teacher_input, teacher_weight, teacher_bias), checks.TEACHER_NAMES)
    checks.check_teacher(layer, teacher, row_mask)
    dtype = _resolve_loss_dtype(dtype, logits_dtype, input)
    divisor = checks.validate_divisor(divisor, reduction)
    if divisor is None and reduction == "mean":
        divisor = _count_losses(layer) if row_mask is None else gather_dtensor(row_mask).sum()
    call = FusedCall(
        *layer,
        **checks.validate_temperature(layer, temperature),
        has_float32_logits=checks.requests_float32_logits(layer, logits_dtype),
        teacher_input=teacher.input.detach(),
        teacher_matrix=teacher.matrix.detach(),
        teacher_bias=None if teacher.bias is None else teacher.bias.detach(),
        row_mask=row_mask,
        divisor=_make_divisor_tensor(divisor, input),
        is_summed=reduction != "none",
        beta=to_scalar("beta", beta),
        softcap=None if softcap is None else to_scalar("softcap", softcap),
        teacher_softcap=None if teacher_softcap is None else to_scalar("teacher_softcap", teacher_softcap),
    )
    return dispatch_call(call, checks.validate_memory_limit(memory_limit))[0].to(dtype)


def _resolve_loss_dtype(dtype: Any, logits_dtype: Any, input: Tensor, *operands: Tensor | None) -> torch.dtype:
    """Return `dtype`, or if that is None the dtype of PyTorch's loss of the logits and `operands`."""
    if dtype is not None:
        return validate_dtype(dtype)
    dtype = get_loss_dtype(input, *operands)
    return torch.promote_types(dtype, torch.float32) if logits_dtype is torch.float32 else dtype


def _make_divisor_tensor(divisor: Any, input: Tensor) -> Tensor | None:
    """Return the divisor of a mean on the device of `input`, with NaN in place of 0."""
    if divisor is None:
        return None
    if not isinstance(divisor, Tensor):
        divisor = torch.full((), divisor, dtype=get_compute_dtype(input), device=input.device)
    divisor = gather_dtensor(divisor).to(input.device, get_compute_dtype(input))
    return torch.where(divisor == 0, torch.nan, divisor)


def _count_losses(layer: Layer) -> int:
    return prod(layer.row_shape) if layer.column_count else 0
