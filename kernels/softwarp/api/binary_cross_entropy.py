"""Computes binary cross-entropy on logits, with or without its gradient."""

from softwarp.api import Array
from softwarp.ops.binary_cross_entropy import BINARY_CROSS_ENTROPY
from softwarp.runtime.execute import execute


def binary_cross_entropy_with_logits(
    logits: Array,
    target: Array,
    *,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    reduction: str = "mean",
) -> Array:
    """Compute the binary cross-entropy between `sigmoid(logits)` and `target`.

    The loss of a logit `x` with target `y` is
    `-weight * (pos_weight * y * log(sigmoid(x)) + (1 - y) * log(sigmoid(-x)))`.

    Parameters
    ----------
    logits, target : array
        The logits, and target probabilities of the same shape.
    weight, pos_weight : array, optional
        Factors of the loss and of its positive term. Both broadcast to `logits`.
    reduction : {"mean", "sum", "none"}
        How the losses are reduced. "mean" divides their sum by the number of elements.

    Returns
    -------
    array
        The loss, in float32 for 16-bit `logits`.
    """
    return execute(
        BINARY_CROSS_ENTROPY, logits=logits, target=target, weight=weight, pos_weight=pos_weight, reduction=reduction
    )[0]


def binary_cross_entropy_with_grad(
    logits: Array,
    target: Array,
    *,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    reduction: str = "mean",
    grad_output: float | Array = 1.0,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Compute the binary cross-entropy and its gradient in one pass.

    Parameters
    ----------
    logits, target, weight, pos_weight, reduction
        See `binary_cross_entropy_with_logits`.
    grad_output, out
        See `cross_entropy_with_grad`.

    Returns
    -------
    loss, grad : array
        The loss, and the gradient of `sum(grad_output * loss)` with respect to `logits`.
    """
    loss, grad = execute(
        BINARY_CROSS_ENTROPY,
        logits=logits,
        target=target,
        weight=weight,
        pos_weight=pos_weight,
        reduction=reduction,
        grad_output=grad_output,
        out=out,
        with_grad=True,
    )
    return loss, grad
