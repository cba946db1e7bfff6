"""Computes cross-entropy over classes, with or without its gradient."""

from softwarp.api import Array
from softwarp.api.token_stats import TokenStats
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.runtime.execute import execute
from softwarp.spec.options import Axis


def cross_entropy(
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
    temperature: float | Array = 1.0,
    divisor: float | Array | None = None,
    return_stats: bool = False,
) -> Array | tuple[Array, TokenStats]:
    """Compute the cross-entropy between `softmax(logits)` and labels or probabilities.

    With `C` classes and one-hot or soft targets `y`, the loss of a row is::

        z = logits / temperature
        q = weight * ((1 - label_smoothing) * y + label_smoothing / C)
        loss = -sum(q * log_softmax(z)) + z_loss * logsumexp(z) ** 2

    Parameters
    ----------
    logits : array
        The logits. A value of `-inf` masks its class, also with `softcap`.
    target : array
        Probabilities with the shape of `logits`, or labels of any integer dtype with that shape without `axis`.
    axis : int, tuple of int or None
        The class axes. Classes on several axes are numbered in C order.
    weight : array, optional
        Class weights of shape `(C,)`. With labels, `weight[label]` also multiplies the z-loss.
    ignore_index : int
        Rows with this label have loss 0 and gradient 0, whatever their logits.
    reduction : {"mean", "sum", "none"}
        How the row losses are reduced. As in PyTorch, "mean" divides by the sum of `weight[label]` over the rows that
        are not ignored, or for probabilities by the number of rows. A divisor of 0 gives NaN.
    label_smoothing, z_loss : float
        The coefficients in the formula above. `label_smoothing` is from 0 to 1.
    softcap : float, optional
        If set, `z` is replaced by `softcap * tanh(z / softcap)`.
    temperature : float or array
        See `softmax`.
    divisor : float or array of shape (), optional
        A replacement for the divisor of "mean". With the token count of a batch, the losses and gradients of its
        micro-batches sum to those of the batch.
    return_stats : bool
        If true, also compute `token_stats` in the same pass. It requires labels, and ignores weights and smoothing.

    Returns
    -------
    loss : array
        The loss, in float32 for 16-bit `logits`.
    stats : TokenStats
        The statistics of each row, only with `return_stats`.

    Raises
    ------
    IndexError
        If a label on the host is out of range. Checking labels on the GPU would synchronize, so there the row's loss
        and gradient are NaN instead, as is a sum or mean.
    """
    results = execute(
        CROSS_ENTROPY,
        logits=logits,
        target=target,
        axis=axis,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        temperature=temperature,
        divisor=divisor,
        return_stats=return_stats,
    )
    return (results[0], TokenStats(*results[1:])) if return_stats else results[0]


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
    temperature: float | Array = 1.0,
    divisor: float | Array | None = None,
    return_stats: bool = False,
    grad_output: float | Array = 1.0,
    out: Array | None = None,
) -> tuple[Array, ...]:
    """Compute the cross-entropy and its gradient in one pass.

    Parameters
    ----------
    logits, target, axis, weight, ignore_index, reduction, label_smoothing, z_loss, softcap, temperature, divisor
        See `cross_entropy`.
    return_stats : bool
        If true, also return a `TokenStats`, as the third result.
    grad_output : float or array
        The gradient with respect to the loss: a number, or an array with the shape of the loss. It is applied before
        the gradient is rounded, so loss scaling works in float16.
    out : array, optional
        The array that receives the gradient. `out=logits` computes in place.

    Returns
    -------
    loss, grad : array
        The loss, and the gradient of `sum(grad_output * loss)` with respect to `logits`.
    """
    loss, grad, *stats = execute(
        CROSS_ENTROPY,
        logits=logits,
        target=target,
        axis=axis,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        temperature=temperature,
        divisor=divisor,
        return_stats=return_stats,
        grad_output=grad_output,
        out=out,
        with_grad=True,
    )
    return (loss, grad, TokenStats(*stats)) if stats else (loss, grad)
