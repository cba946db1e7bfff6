"""Provides elementwise activations with a fused bias, and their backward functions."""

from softwarp.api import Array
from softwarp.ops.activations import ACTIVATIONS
from softwarp.runtime.execute import execute


def sigmoid(x: Array, *, bias: Array | None = None, out: Array | None = None) -> Array:
    """Compute `1 / (1 + exp(-(x + bias)))` elementwise.

    Parameters
    ----------
    x : array
        The input, of any shape.
    bias : array, optional
        Values of shape `(x.shape[-1],)` that are added along the last axis.
    out : array, optional
        The array that receives the result. `out=x` computes in place.

    Returns
    -------
    array
        The activations, with the shape and dtype of `x`.
    """
    return execute(ACTIVATIONS["sigmoid"].forward, x=x, bias=bias, out=out)[0]


def relu(x: Array, *, bias: Array | None = None, out: Array | None = None) -> Array:
    """Return `max(x + bias, 0)` elementwise. A NaN input gives NaN.

    Parameters
    ----------
    x, bias, out
        See `sigmoid`.
    """
    return execute(ACTIVATIONS["relu"].forward, x=x, bias=bias, out=out)[0]


def sigmoid_backward(grad: Array, y: Array, *, out: Array | None = None, bias_grad_out: Array | None = None) -> Array:
    """Compute the gradient with respect to `x` of `y = sigmoid(x)`.

    Parameters
    ----------
    grad : array
        The gradient with respect to `y`.
    y : array
        The result of the forward call. It has the shape and dtype of `grad`.
    out : array, optional
        The array that receives the result. `out=grad` computes in place.
    bias_grad_out : array, optional
        An array of shape `(grad.shape[-1],)`, in float32 for 16-bit `grad`. It is overwritten with the gradient of the
        bias: the sum of the unrounded result over all axes but the last.

    Returns
    -------
    array
        The gradient with respect to `x`, with the shape and dtype of `grad`.
    """
    return execute(ACTIVATIONS["sigmoid"].backward, grad=grad, y=y, out=out, bias_grad_out=bias_grad_out)[0]


def relu_backward(grad: Array, y: Array, *, out: Array | None = None, bias_grad_out: Array | None = None) -> Array:
    """Return the gradient with respect to `x` of `y = relu(x)`. The gradient at 0 is 0.

    Parameters
    ----------
    grad, y, out, bias_grad_out
        See `sigmoid_backward`.
    """
    return execute(ACTIVATIONS["relu"].backward, grad=grad, y=y, out=out, bias_grad_out=bias_grad_out)[0]


def silu(x: Array, *, bias: Array | None = None, out: Array | None = None) -> Array:
    """Return `z * sigmoid(z)` elementwise, where `z = x + bias`.

    Parameters
    ----------
    x, bias, out
        See `sigmoid`.
    """
    return execute(ACTIVATIONS["silu"].forward, x=x, bias=bias, out=out)[0]


def silu_backward(
    grad: Array, x: Array, *, bias: Array | None = None, out: Array | None = None, bias_grad_out: Array | None = None
) -> Array:
    """Return the gradient with respect to `x` of `silu(x, bias=bias)`.

    Parameters
    ----------
    x, bias
        The inputs of the forward call. `x` has the shape and dtype of `grad`.
    grad, out, bias_grad_out
        See `sigmoid_backward`.
    """
    return execute(ACTIVATIONS["silu"].backward, grad=grad, x=x, bias=bias, out=out, bias_grad_out=bias_grad_out)[0]


def log_sigmoid(x: Array, *, bias: Array | None = None, out: Array | None = None) -> Array:
    """Return `log(sigmoid(x + bias))` elementwise, accurately in both tails.

    Parameters
    ----------
    x, bias, out
        See `sigmoid`.
    """
    return execute(ACTIVATIONS["log_sigmoid"].forward, x=x, bias=bias, out=out)[0]


def log_sigmoid_backward(
    grad: Array, x: Array, *, bias: Array | None = None, out: Array | None = None, bias_grad_out: Array | None = None
) -> Array:
    """Return the gradient with respect to `x` of `log_sigmoid(x, bias=bias)`.

    Parameters
    ----------
    grad, x, bias, out, bias_grad_out
        See `silu_backward`.
    """
    return execute(
        ACTIVATIONS["log_sigmoid"].backward, grad=grad, x=x, bias=bias, out=out, bias_grad_out=bias_grad_out
    )[0]
