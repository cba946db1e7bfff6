"""Reduces a loss, and computes the derivative of the reduction."""

import numpy as np

from softwarp_harness.references.accuracy import Array, Expected, get_namespace
from softwarp_harness.references.precision import upcast


def multiply_unless_zero(factor: Array, values: Array) -> Array:
    """Return the product, in which a `factor` of 0 times an infinite value is 0."""
    xp = get_namespace(values)
    return xp.where((factor == 0) & xp.isinf(values), 0, factor * values)


def reduce_losses(losses: Expected, reduction: str, divisor: Array | float) -> Expected:
    if reduction == "none":
        return losses
    total = losses._replace(value=losses.value.sum(), term_magnitude=losses.magnitude.sum())
    return total.scale_by(_compute_scale(losses, reduction, divisor))


def backpropagate_reduction(
    losses: Expected, reduction: str, divisor: Array | float, grad_output: Array | float
) -> Array:
    """Return the derivative of sum(grad_output * loss) with respect to each unreduced loss."""
    factor = upcast(grad_output, like=losses.value) * _compute_scale(losses, reduction, divisor)
    return get_namespace(losses.value).broadcast_to(factor, losses.value.shape)


def _compute_scale(losses: Expected, reduction: str, divisor: Array | float) -> Array | float:
    if reduction != "mean":
        return 1
    return 1 / upcast(divisor, like=losses.value) if divisor else np.nan
