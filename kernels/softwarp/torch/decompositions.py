"""Implements each operation with PyTorch's functions, for tensors that no kernel can read.

A function takes its operator's arguments, with the options already checked, and returns its outputs. Without softwarp's
additional options it makes exactly one call to PyTorch, which is all that some tensor subclasses support.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softwarp.torch.rows import apply_mask, broadcast_per_row, combine_masks, get_reduced_axes, is_one, zero_non_finite
from softwarp.torch.scalars import Scalar, to_python_number
from softwarp.torch.tensors import get_compute_dtype

_MASKED_LOGIT = -torch.inf


def scale_logits(x: Tensor, axis: Any, temperature: Scalar = 1.0, softcap: Scalar | None = None) -> Tensor:
    """Apply `temperature` and `softcap`. A logit of -inf stays -inf, and adds no NaN to the temperature's gradient."""
    if not isinstance(temperature, Tensor) and softcap is None:
        return x if is_one(temperature) else x / temperature
    if isinstance(temperature, Tensor):
        temperature = broadcast_per_row("temperature", apply_mask(temperature > 0, temperature, torch.nan), x, axis)
    is_unmasked = ~x.isneginf()
    z = apply_mask(is_unmasked, x) / temperature
    if softcap is not None:
        z = softcap * (z / softcap).tanh()
    return apply_mask(is_unmasked, z, _MASKED_LOGIT)


def _mask_logits(
    x: Tensor,
    axis: Any,
    temperature: Scalar,
    where: Any = None,
    bias: Any = None,
    causal: bool = False,
    masked: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return z, the mask of its included elements and the mask of its non-empty rows. A mask may be None.

    An empty row of z is set to 0, so that its gradient is not NaN.
    """
    if where is not None and where.dtype != torch.bool:
        raise TypeError(f"where must be boolean, not {where.dtype}")
    if causal and (x.dim() < 2 or get_reduced_axes(x, axis) != (x.dim() - 1,)):
        raise ValueError(f"causal needs the last axis of at least two, not dim {axis} of shape {tuple(x.shape)}")
    element_mask = combine_masks(x, None if where is None else where.expand(x.shape), causal)
    z = scale_logits(apply_mask(element_mask, x, _MASKED_LOGIT), axis, temperature)
    if bias is not None:
        z = apply_mask(element_mask, z + bias.expand(x.shape), _MASKED_LOGIT)
    has_masking = masked or bias is not None or element_mask is not None
    row_mask = ~z.isneginf().all(axis, keepdim=True) if has_masking else None
    return apply_mask(row_mask, z), element_mask, row_mask


def _normalize_rows(
    function: Callable[..., Tensor], fill_value: float, x: Tensor, axis: int, dtype: str | None = None, **options: Any
) -> tuple[Tensor]:
    output_dtype = getattr(torch, dtype) if dtype else x.dtype
    z, element_mask, row_mask = _mask_logits(x if x.dtype == output_dtype else x.to(output_dtype), axis, **options)
    output = apply_mask(row_mask, apply_mask(element_mask, function(z, axis), fill_value), fill_value)
    return (output if output.dtype == output_dtype else output.to(output_dtype),)


def softmax(**arguments: Any) -> tuple[Tensor]:
    return _normalize_rows(functional.softmax, 0.0, **arguments)


def log_softmax(**arguments: Any) -> tuple[Tensor]:
    return _normalize_rows(functional.log_softmax, _MASKED_LOGIT, **arguments)


def logsumexp(x: Tensor, axis: Any, keepdims: bool, **options: Any) -> tuple[Tensor]:
    z, _, row_mask = _mask_logits(x.to(get_compute_dtype(x)), axis, **options)
    output = apply_mask(row_mask, z.logsumexp(axis, keepdim=True), _MASKED_LOGIT)
    return (output if keepdims else output.squeeze(axis),)


def softmax_entropy(x: Tensor, axis: Any, keepdims: bool, **options: Any) -> tuple[Tensor]:
    z, _, row_mask = _mask_logits(x.to(get_compute_dtype(x)), axis, **options)
    shifted = z - z.detach().amax(axis, keepdim=True)
    output = apply_mask(row_mask, compute_entropy(shifted - shifted.logsumexp(axis, keepdim=True), axis))
    return (output if keepdims else output.squeeze(axis),)


def compute_entropy(log_p: Tensor, axis: Any) -> Tensor:
    return -(log_p.exp() * zero_non_finite(log_p)).sum(axis, keepdim=True)


def token_stats(logits: Tensor, target: Tensor, axis: int, ignore_index: int, **options: Any) -> tuple[Tensor, ...]:
    labels = target.long().unsqueeze(axis)
    is_counted = labels != ignore_index
    z = scale_logits(apply_mask(is_counted, logits.to(get_compute_dtype(logits))), axis, **options)
    log_p = z.log_softmax(axis)
    statistics = (
        log_p.gather(axis, torch.where(is_counted, labels, 0)),
        compute_entropy(log_p, axis),
        z.logsumexp(axis, keepdim=True),
    )
    argmax = torch.where(is_counted, logits.argmax(axis, keepdim=True), -1)
    return *[apply_mask(is_counted, statistic).squeeze(axis) for statistic in statistics], argmax.squeeze(axis)


def gather_log_softmax(logits: Tensor, indices: Tensor, axis: int, ignore_index: int, **scales: Any) -> tuple[Tensor]:
    indices = indices.long()
    is_counted = indices != ignore_index
    x = apply_mask(is_counted.any(axis, keepdim=True), logits.to(get_compute_dtype(logits)))
    log_p = scale_logits(x, axis, **scales).log_softmax(axis)
    return (apply_mask(is_counted, log_p.gather(axis, torch.where(is_counted, indices, 0))),)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    axis: int,
    *,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: Scalar,
    z_loss: Scalar,
    divisor: Scalar | None = None,
    return_stats: bool = False,
    **scales: Any,
) -> tuple[Tensor, ...]:
    reduction = _select_reduction(reduction, divisor)
    z = scale_logits(logits, axis, **scales)
    options: dict[str, Any] = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
    loss = functional.cross_entropy(z, target, label_smoothing=to_python_number(label_smoothing), **options)
    if isinstance(z_loss, Tensor) or z_loss:
        penalty = z_loss * z.logsumexp(axis).square()
        if target.is_floating_point():
            loss = loss + _reduce_losses(penalty, reduction, penalty.numel())
        else:
            loss = loss + functional.nll_loss(-penalty.unsqueeze(axis).expand_as(z), target, **options)
    statistics = token_stats(logits, target, axis, ignore_index, **scales) if return_stats else ()
    return _divide_loss(loss, divisor), *[statistic.detach() for statistic in statistics]


def binary_cross_entropy(logits: Tensor, **arguments: Any) -> tuple[Tensor]:
    return (functional.binary_cross_entropy_with_logits(logits, **arguments),)


def distillation(
    logits: Tensor,
    teacher_logits: Tensor,
    axis: int,
    *,
    beta: Scalar,
    temperature: Scalar,
    row_mask: Tensor | None,
    reduction: str,
    divisor: Scalar | None,
    softcap: Scalar | None = None,
    teacher_softcap: Scalar | None = None,
) -> tuple[Tensor]:
    if teacher_logits.shape != logits.shape:
        raise ValueError(f"teacher_logits must have the shape {tuple(logits.shape)}, not {tuple(teacher_logits.shape)}")
    mask = None if row_mask is None else row_mask.unsqueeze(axis)
    log_q, log_p = (
        scale_logits(apply_mask(mask, x.to(get_compute_dtype(logits))), axis, temperature, cap).log_softmax(axis)
        for x, cap in ((logits, softcap), (teacher_logits, teacher_softcap))
    )
    beta = to_python_number(beta)
    if beta in (0, 1):
        terms = compute_divergence_terms(log_q, log_p) if beta else compute_divergence_terms(log_p, log_q)
    else:
        mixture = beta * log_p.exp() + (1 - beta) * log_q.exp()
        log_m = apply_mask(mixture != 0, mixture, 1.0).log()
        terms = beta * compute_divergence_terms(log_p, log_m) + (1 - beta) * compute_divergence_terms(log_q, log_m)
    losses = terms.sum(axis)
    row_count = losses.numel() if row_mask is None else row_mask.sum()
    loss = _reduce_losses(losses, _select_reduction(reduction, divisor), row_count)
    return (_divide_loss(loss, divisor),)


def compute_divergence_terms(log_a: Tensor, log_b: Tensor) -> Tensor:
    """Return the terms of KL(a || b). A class that only b masks gives inf, even if its probability in a underflows."""
    log_ratio = apply_mask(~log_a.isneginf() | log_b.isnan(), log_a - log_b)
    return apply_mask(~log_ratio.isposinf(), log_a.exp() * log_ratio, torch.inf)


def _divide_loss(loss: Tensor, divisor: Scalar | None) -> Tensor:
    """Divide a summed loss by `divisor`, if there is one. A divisor of 0 gives NaN."""
    if divisor is None:
        return loss
    if isinstance(divisor, Tensor):
        return loss / apply_mask(divisor != 0, divisor, torch.nan)
    return loss / (divisor or torch.nan)


def _select_reduction(reduction: str, divisor: Scalar | None) -> str:
    """Return the reduction to apply before `_divide_loss`."""
    if divisor is not None and reduction != "mean":
        raise ValueError(f"divisor needs the reduction 'mean', not {reduction!r}")
    return reduction if divisor is None else "sum"


def _reduce_losses(losses: Tensor, reduction: str, row_count: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / row_count
