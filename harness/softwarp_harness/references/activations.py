"""Computes the reference results of the activations."""

import numpy as np

from softwarp_harness.references.accuracy import Array, Expected, get_namespace
from softwarp_harness.references.precision import ignore_float_errors, upcast


def _add_bias(x: Array, bias: Array) -> Array:
    return upcast(x) + upcast(bias, like=x)


@ignore_float_errors
def sigmoid(x: Array, bias: Array = 0) -> Expected:
    return Expected(1 / (1 + get_namespace(x).exp(-_add_bias(x, bias))))


@ignore_float_errors
def relu(x: Array, bias: Array = 0) -> Expected:
    return Expected(get_namespace(x).maximum(_add_bias(x, bias), 0))


@ignore_float_errors
def sigmoid_backward(grad: Array, y: Array) -> Expected:
    y = upcast(y)
    return Expected(upcast(grad) * y * (1 - y))


@ignore_float_errors
def relu_backward(grad: Array, y: Array) -> Expected:
    return Expected(get_namespace(grad).where(upcast(y) <= 0, 0, upcast(grad)))


@ignore_float_errors
def silu(x: Array, bias: Array = 0) -> Expected:
    xp = get_namespace(x)
    z = _add_bias(x, bias)
    return Expected(xp.where(z == -np.inf, 0, z / (1 + xp.exp(-z))))


@ignore_float_errors
def log_sigmoid(x: Array, bias: Array = 0) -> Expected:
    xp = get_namespace(x)
    z = _add_bias(x, bias)
    return Expected(xp.minimum(z, 0) - xp.log1p(xp.exp(-abs(z))))


@ignore_float_errors
def silu_backward(grad: Array, x: Array, bias: Array = 0) -> Expected:
    xp = get_namespace(x)
    z = _add_bias(x, bias)
    gate = sigmoid(z).value
    gate_term = xp.where(xp.isinf(z), 0, z * gate * sigmoid(-z).value)
    return Expected(gate + gate_term, gate + abs(gate_term)).scale_by(upcast(grad))


@ignore_float_errors
def log_sigmoid_backward(grad: Array, x: Array, bias: Array = 0) -> Expected:
    return Expected(upcast(grad) * sigmoid(-_add_bias(x, bias)).value)


@ignore_float_errors
def append_column_sums(gradient: Expected) -> tuple[Expected, Expected]:
    """Return `gradient` and its column sums, which are the gradient of a bias."""
    row_axes = tuple(range(gradient.value.ndim - 1))
    return gradient, Expected(gradient.value.sum(row_axes), gradient.magnitude.sum(row_axes))


bias_sigmoid = sigmoid
bias_relu = relu
bias_silu = silu


def bias_sigmoid_backward(grad: Array, y: Array) -> tuple[Expected, Expected]:
    return append_column_sums(sigmoid_backward(grad, y))


def bias_silu_backward(grad: Array, x: Array, bias: Array) -> tuple[Expected, Expected]:
    return append_column_sums(silu_backward(grad, x, bias))


def bias_relu_backward(grad: Array, y: Array) -> tuple[Expected, Expected]:
    return append_column_sums(relu_backward(grad, y))
