"""Provides the log-probabilities of several classes per row, for top-k distillation."""

from softwarp.api import Array
from softwarp.ops.gather import GATHER_LOG_SOFTMAX, GATHER_LOG_SOFTMAX_BACKWARD
from softwarp.runtime.execute import execute


def gather_log_softmax(
    logits: Array,
    indices: Array,
    axis: int = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Array = 1.0,
) -> Array:
    """Compute `take_along_axis(log_softmax(z), indices, axis)` in one pass, without storing the log-softmax.

    Parameters
    ----------
    logits, ignore_index, softcap, temperature
        See `cross_entropy`.
    indices : array of integers
        Class indices, which may repeat. It has the shape of `logits`, with any size up to 1024 on `axis`.
    axis : int
        The axis of the classes.

    Returns
    -------
    array
        The log-probabilities, in the shape of `indices`. They are float32 for 16-bit logits. An index that equals
        `ignore_index` gives 0, and an index on the GPU that is out of range gives NaN.

    Raises
    ------
    IndexError
        If `indices` is on the host and holds an index that is out of range.
    """
    return execute(
        GATHER_LOG_SOFTMAX,
        logits=logits,
        indices=indices,
        axis=axis,
        ignore_index=ignore_index,
        softcap=softcap,
        temperature=temperature,
    )[0]


def gather_log_softmax_backward(
    grad: Array,
    logits: Array,
    indices: Array,
    axis: int = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Array = 1.0,
    out: Array | None = None,
) -> Array:
    """Compute the gradient of `gather_log_softmax` with respect to `logits`, in one pass.

    Parameters
    ----------
    grad : array
        The gradient with respect to the result, in the shape of `indices`. The values of a repeated index are added in
        a fixed order, and those of an ignored index are not used.
    logits, indices, axis, ignore_index, softcap, temperature
        The arguments of the forward call. See `gather_log_softmax`.
    out : array, optional
        The array that receives the result. `out=logits` computes in place.

    Returns
    -------
    array
        The gradient. It is 0 in a row whose indices are all ignored, and NaN in a row that has an index on the GPU
        that is out of range.
    """
    return execute(
        GATHER_LOG_SOFTMAX_BACKWARD,
        logits=logits,
        indices=indices,
        grad=grad,
        axis=axis,
        ignore_index=ignore_index,
        softcap=softcap,
        temperature=temperature,
        out=out,
    )[0]
