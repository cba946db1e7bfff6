"""Computes the reference divergence of a student's softmax q from a teacher's softmax p."""

from typing import Any

import numpy as np

from softwarp_harness.references.accuracy import Array, Axis, Expected, get_namespace
from softwarp_harness.references.logits import ClassesLast, make_distribution
from softwarp_harness.references.precision import ignore_float_errors
from softwarp_harness.references.reduction import backpropagate_reduction, reduce_losses

_LOG_SUM_MAGNITUDE = 0.1  # what the two sums' logarithms add to a loss's magnitude: an absolute 2e-6 in float32


def _compute_divergence(log_a: Array, log_b: Array) -> tuple[Array, Expected]:
    """Return KL(a || b) with its axis kept, and its gradient by a's logits. A class where a is 0 adds nothing."""
    xp = get_namespace(log_a)
    a = xp.exp(log_a)
    log_ratio = log_a - log_b
    terms = xp.where(log_ratio == np.inf, log_ratio, a * log_ratio)
    terms = xp.where((log_a == -np.inf) & ~xp.isnan(log_b), 0, terms)
    total = terms.sum(-1, keepdims=True)
    return total, Expected(terms - a * total, abs(terms) + a * (1 + abs(terms).sum(-1, keepdims=True)))


def jensen_shannon_with_grad(logits: Array, teacher_logits: Array) -> tuple[Expected, Expected]:
    return distillation_loss_with_grad(logits, teacher_logits, beta=0.5)


def distillation_loss(logits: Array, teacher_logits: Array, axis: Axis = -1, **options: Any) -> Expected:
    return distillation_loss_with_grad(logits, teacher_logits, axis, **options)[0]


@ignore_float_errors
def distillation_loss_with_grad(
    logits: Array,
    teacher_logits: Array,
    axis: Axis = -1,
    *,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    temperature: Array | float = 1.0,
    row_mask: Array | None = None,
    reduction: str = "mean",
    divisor: Array | float | None = None,
    grad_output: Array | float = 1.0,
) -> tuple[Expected, Expected]:
    xp = get_namespace(logits)
    axes = ClassesLast(logits.shape, axis)
    temperature = axes.reshape_to_rows(temperature)
    student = make_distribution(axes.merge_axes(logits), temperature, softcap)
    teacher = make_distribution(axes.merge_axes(teacher_logits), temperature, teacher_softcap)
    tolerance_factor = max(student.tolerance_factor, teacher.tolerance_factor)
    log_q = student.log_p
    log_p = teacher.log_p
    if beta == 0:
        loss, _ = _compute_divergence(log_p, log_q)
        grad = Expected(xp.exp(log_q)).add_term(Expected(-xp.exp(log_p)))
    elif beta == 1:
        loss, grad = _compute_divergence(log_q, log_p)
    else:
        log_mixture = xp.logaddexp(log_p + float(np.log(beta)), log_q + float(np.log1p(-beta)))
        loss, grad = _compute_divergence(log_q, log_mixture)
        loss = beta * _compute_divergence(log_p, log_mixture)[0] + (1 - beta) * loss
        grad = grad.scale_by(1 - beta)

    is_counted = xp.ones(loss.shape, bool) if row_mask is None else xp.asarray(row_mask)[..., None]
    if divisor is None:
        divisor = int(is_counted.sum()) if logits.size else 0
    loss, magnitude = (xp.where(is_counted, array, 0)[..., 0] for array in (loss, abs(loss) + _LOG_SUM_MAGNITUDE))
    losses = Expected(loss, magnitude, tolerance_factor, has_norm_bound=False)
    grad = grad.scale_by(backpropagate_reduction(losses, reduction, divisor, grad_output)[..., None] * student.slope)
    value, magnitude = (axes.restore_axes(xp.where(is_counted, array, 0)) for array in (grad.value, grad.magnitude))
    return reduce_losses(losses, reduction, divisor), Expected(value, magnitude, tolerance_factor)
