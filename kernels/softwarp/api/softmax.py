"""Computes softmax, log-softmax, logsumexp and entropy, with optional masks, and the backward functions."""

from softwarp.api import Array
from softwarp.ops import softmax as ops
from softwarp.runtime.execute import execute
from softwarp.spec.options import Axis


def softmax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    where: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute `exp(z) / sum(exp(z))` along `axis`, where `z = x / temperature + bias`.

    Parameters
    ----------
    x : array
        The logits.
    axis : int, tuple of int or None
        The axes that form a row. None selects all axes. The default is the last axis, unlike SciPy's.
    temperature : float or array
        Values from 1e-36 to 1e36. An array has shape `()`, or the shape of `x` with `axis` removed or of size 1.
        A value out of range raises ValueError if it is on the host, and makes its row NaN if it is on the GPU.
    where : array of bool, optional
        A mask that broadcasts to `x`. Elements are excluded where it is false.
    bias : array, optional
        Values of any real dtype that broadcast to `x`. A bias of `-inf` masks a finite logit.
    causal : bool
        If true, and the last two axes have sizes `(Q, K)`, row `i` reads only columns 0 to `i + K - Q`.
        `axis` must be the last axis.
    out : array, optional
        The array that receives the result. `out=x` computes in place.

    Returns
    -------
    array
        The probabilities, with the shape and dtype of `x`. An excluded element gives 0, even if it is NaN.

    Notes
    -----
    `where`, `bias` and `causal` can be combined, and none costs an extra pass. With any of them, a row with no value
    above `-inf` is empty and gives zeros. Otherwise it gives NaN. `where=True` selects zeros without masking anything.
    """
    return execute(
        ops.SOFTMAX, x=x, axis=axis, temperature=temperature, where=where, bias=bias, causal=causal, out=out
    )[0]


def log_softmax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    where: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute the logarithm of `softmax`, accurately even where a probability rounds to 0 or 1.

    Parameters
    ----------
    x, axis, temperature, where, bias, causal, out
        See `softmax`.

    Returns
    -------
    array
        The log-probabilities, with the shape and dtype of `x`. Excluded elements and empty rows give `-inf`.
    """
    return execute(
        ops.LOG_SOFTMAX, x=x, axis=axis, temperature=temperature, where=where, bias=bias, causal=causal, out=out
    )[0]


def logsumexp(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    where: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
    keepdims: bool = False,
) -> Array:
    """Compute `log(sum(exp(z)))` along `axis`, where `z = x / temperature + bias`.

    Parameters
    ----------
    x, axis, temperature, where, bias, causal
        See `softmax`.
    keepdims : bool
        If true, the reduced axes remain in the result with size 1.

    Returns
    -------
    array
        One value per row, in float32 for 16-bit `x`. An empty row gives `-inf`.
    """
    return execute(
        ops.LOGSUMEXP, x=x, axis=axis, temperature=temperature, where=where, bias=bias, causal=causal, keepdims=keepdims
    )[0]


def softmax_entropy(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    where: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
) -> Array:
    """Compute the entropy of `softmax(x)` in nats, without storing the probabilities.

    Parameters
    ----------
    x, axis, temperature, where, bias, causal
        See `softmax`.

    Returns
    -------
    array
        One value per row, in float32 for 16-bit `x`. An empty row gives 0.
    """
    (entropy,) = execute(
        ops.SOFTMAX_ENTROPY, x=x, axis=axis, temperature=temperature, where=where, bias=bias, causal=causal
    )
    return entropy


def softmax_backward(
    grad: Array,
    y: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    where: Array | None = None,
    causal: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute the gradient with respect to `x` of `y = softmax(x)`.

    Parameters
    ----------
    grad : array
        The gradient with respect to `y`.
    y : array
        The result of the forward call, in complete rows. It has the shape and dtype of `grad`.
    axis, temperature, where, causal
        The arguments of the forward call. See `softmax`.
    out : array, optional
        The array that receives the result. `out=grad` computes in place.

    Returns
    -------
    array
        The gradient with respect to `x`, which is 0 for excluded elements.
    """
    return execute(
        ops.SOFTMAX_BACKWARD, grad=grad, y=y, axis=axis, temperature=temperature, where=where, causal=causal, out=out
    )[0]


def log_softmax_backward(
    grad: Array,
    y: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    where: Array | None = None,
    causal: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute the gradient with respect to `x` of `y = log_softmax(x)`.

    Parameters
    ----------
    grad, y, axis, temperature, where, causal, out
        See `softmax_backward`.

    Returns
    -------
    array
        The gradient with respect to `x`, which is 0 for excluded elements.
    """
    return execute(
        ops.LOG_SOFTMAX_BACKWARD,
        grad=grad,
        y=y,
        axis=axis,
        temperature=temperature,
        where=where,
        causal=causal,
        out=out,
    )[0]
