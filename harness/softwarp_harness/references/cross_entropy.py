"""Computes the reference results of cross-entropy. As in the kernels, a label that is out of range gives NaN."""

from typing import Any

from softwarp_harness.references.accuracy import Array, Axis, Expected, get_namespace
from softwarp_harness.references.logits import ClassesLast, make_distribution
from softwarp_harness.references.precision import ignore_float_errors, upcast
from softwarp_harness.references.reduction import backpropagate_reduction, multiply_unless_zero, reduce_losses
from softwarp_harness.references.token_stats import Labels, compute_statistics, encode_labels


def cross_entropy(logits: Array, target: Array, axis: Axis = -1, **options: Any) -> Any:
    loss, _, *stats = cross_entropy_with_grad(logits, target, axis, **options)
    return (loss, *stats) if stats else loss


@ignore_float_errors
def cross_entropy_with_grad(
    logits: Array,
    target: Array,
    axis: Axis = -1,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: Array | float = 1.0,
    divisor: Array | float | None = None,
    return_stats: bool = False,
    grad_output: Array | float = 1.0,
) -> tuple[Any, ...]:
    xp = get_namespace(logits)
    axes = ClassesLast(logits.shape, axis)
    x = axes.merge_axes(logits)
    target = xp.asarray(target)
    class_count = x.shape[-1]
    w = upcast(xp.ones(class_count) if weight is None else weight, like=x)
    is_soft = target.shape == logits.shape
    if is_soft:
        y = axes.merge_axes(target)
        no_rows = xp.zeros((*y.shape[:-1], 1), bool)
        labels = Labels(one_hot=no_rows, is_ignored=no_rows, is_invalid=no_rows)
        row_weight = xp.ones(no_rows.shape, x.dtype)
        default_divisor = no_rows.size if y.size else 0
    else:
        labels = encode_labels(target, x, ignore_index)
        y = labels.one_hot.astype(x.dtype)
        row_weight = xp.where(labels.one_hot, w, 0).sum(-1, keepdims=True)
        default_divisor = row_weight.sum()
    divisor = default_divisor if divisor is None else divisor
    distribution = make_distribution(x, axes.reshape_to_rows(temperature), softcap)
    log_p, logsumexp, slope, tolerance_factor = distribution
    p = xp.exp(log_p)
    smoothing = upcast(label_smoothing, like=x)
    q = w * ((1 - smoothing) * y + smoothing / class_count)

    class_losses = multiply_unless_zero(q, -log_p)
    loss = class_losses.sum(-1, keepdims=True)
    loss_magnitude = abs(class_losses).sum(-1, keepdims=True)
    if is_soft or label_smoothing or z_loss:
        grad = p * q.sum(-1, keepdims=True) - q
        grad_magnitude = p * abs(q).sum(-1, keepdims=True) + abs(q)
    else:  # the error of p - 1 at an unsmoothed label is relative to that difference itself
        grad = row_weight * xp.where(y == 1, xp.expm1(log_p), p)
        grad_magnitude = abs(grad)
    if z_loss:
        z_weight = z_loss * row_weight
        loss = loss + z_weight * logsumexp.value**2
        loss_magnitude = loss_magnitude + abs(z_weight) * logsumexp.magnitude**2
        grad = grad + 2 * z_weight * logsumexp.value * p
        grad_magnitude = grad_magnitude + 2 * abs(z_weight) * logsumexp.magnitude * p

    losses = Expected(labels.mask_rows(loss)[..., 0], labels.mask_rows(loss_magnitude)[..., 0], tolerance_factor)
    factor = backpropagate_reduction(losses, reduction, divisor, grad_output)[..., None] * slope
    grad = axes.restore_axes(labels.mask_rows(grad * factor))
    grad_magnitude = axes.restore_axes(labels.mask_rows(grad_magnitude * abs(factor)))
    results = reduce_losses(losses, reduction, divisor), Expected(grad, grad_magnitude, tolerance_factor)
    return (*results, compute_statistics(x, labels, distribution)) if return_stats else results
