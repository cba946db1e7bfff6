"""Computes the reference results of binary cross-entropy."""

from typing import Any

from softwarp_harness.references.accuracy import Array, Expected
from softwarp_harness.references.activations import log_sigmoid, sigmoid
from softwarp_harness.references.precision import ignore_float_errors, upcast
from softwarp_harness.references.reduction import backpropagate_reduction, multiply_unless_zero, reduce_losses


def binary_cross_entropy_with_logits(logits: Array, target: Array, **options: Any) -> Expected:
    return binary_cross_entropy_with_grad(logits, target, **options)[0]


@ignore_float_errors
def binary_cross_entropy_with_grad(
    logits: Array,
    target: Array,
    *,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    reduction: str = "mean",
    grad_output: Array | float = 1.0,
) -> tuple[Expected, Expected]:
    x = upcast(logits)
    y, w, pos_w = (upcast(1 if array is None else array, like=x) for array in (target, weight, pos_weight))
    negative = w * (1 - y)
    positive = w * pos_w * y

    # A target of 0 or 1 leaves one term, so the error is then relative to the result itself.
    negative_losses = Expected(multiply_unless_zero(negative, -log_sigmoid(-x).value))
    losses = negative_losses.add_term(Expected(multiply_unless_zero(positive, -log_sigmoid(x).value)))
    grad = Expected(negative * sigmoid(x).value).add_term(Expected(-positive * sigmoid(-x).value))
    grad_losses = backpropagate_reduction(losses, reduction, x.size, grad_output)
    return reduce_losses(losses, reduction, x.size), grad.scale_by(grad_losses)
