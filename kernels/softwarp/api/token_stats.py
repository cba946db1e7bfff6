"""Computes per-token statistics of logits, for policy-gradient and preference training."""

from typing import NamedTuple

from softwarp.api import Array
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.ops.token_stats import TOKEN_STATS_BACKWARD
from softwarp.runtime.execute import execute
from softwarp.spec.options import Axis


class TokenStats(NamedTuple):
    """Holds statistics with one value per row of logits, as a named tuple.

    Attributes
    ----------
    log_prob, entropy, logsumexp : array
        The label's log-probability, the entropy in nats and the logsumexp. They are float32 for 16-bit logits, and 0
        in an ignored row.
    argmax : array of int64
        The class of the first NaN, or else of the first maximum. It is -1 in an ignored row.
    """

    log_prob: Array
    entropy: Array
    logsumexp: Array
    argmax: Array


def token_stats(
    logits: Array,
    target: Array,
    axis: Axis = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Array = 1.0,
) -> TokenStats:
    """Compute the label's log-probability, the entropy, logsumexp and argmax of each row in one pass.

    Parameters
    ----------
    logits, target, axis, ignore_index, softcap, temperature
        See `cross_entropy`. `target` must hold labels, and there must be fewer than 2**30 classes.

    Returns
    -------
    TokenStats
        The statistics. A label on the GPU that is out of range makes `log_prob` NaN.
    """
    return TokenStats(
        *execute(
            CROSS_ENTROPY,
            logits=logits,
            target=target,
            axis=axis,
            ignore_index=ignore_index,
            softcap=softcap,
            temperature=temperature,
            reduction="none",
            with_loss=False,
            return_stats=True,
        )
    )


def token_stats_backward(
    logits: Array,
    target: Array,
    axis: Axis = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Array = 1.0,
    grad_log_prob: float | Array | None = None,
    grad_entropy: float | Array | None = None,
    grad_logsumexp: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """Compute the gradient of `token_stats` with respect to `logits`.

    Parameters
    ----------
    logits, target, axis, ignore_index, softcap, temperature
        The arguments of the forward call. See `token_stats`.
    grad_log_prob, grad_entropy, grad_logsumexp : float or array, optional
        The gradient with respect to each statistic: a number, or one value per row. None counts as 0.
    out : array, optional
        The array that receives the result. `out=logits` computes in place.

    Returns
    -------
    array
        The gradient, which is 0 in an ignored row. With `grad_log_prob`, it is NaN in a row whose label is on the GPU
        and out of range.
    """
    return execute(
        TOKEN_STATS_BACKWARD,
        logits=logits,
        target=target,
        axis=axis,
        ignore_index=ignore_index,
        softcap=softcap,
        temperature=temperature,
        grad_log_prob=grad_log_prob,
        grad_entropy=grad_entropy,
        grad_logsumexp=grad_logsumexp,
        out=out,
    )[0]
