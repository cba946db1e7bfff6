"""Each network layer saves the arrays that `backward` needs from the most recent call of `forward`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from softwarp.api import Array, activations
from softwarp.spec.dtypes import FLOAT_DTYPES, as_dtype
from softwarp.spec.options import MAX_SCALE, make_range_check


@dataclass(eq=False)
class Parameter:
    """Holds a trainable array and its gradient.

    Attributes
    ----------
    value, grad : array
        The current value, and its gradient, which every `backward` call overwrites.
    """

    value: Array
    grad: Array


class Layer:
    """Layers subclass `Layer`, and implement `forward` and `backward`. Calling a layer runs `forward`."""

    def forward(self, x: Array) -> Array:
        """Return the output for the input `x`, and save the arrays that `backward` needs."""
        raise NotImplementedError

    def backward(self, grad: Array) -> Array:
        """Set the gradients of the parameters from the output's gradient `grad`, and return the input's gradient."""
        raise NotImplementedError

    def parameters(self) -> list[Parameter]:
        """Return the trainable parameters of the layer."""
        return []

    def __call__(self, x: Array) -> Array:
        return self.forward(x)


def get_saved_array(owner: object, array: Array | None) -> Array:
    """Return `array`, or raise RuntimeError if it is None because `owner.forward` has not been called."""
    if array is None:
        raise RuntimeError(f"{type(owner).__name__}.backward was called before forward")
    return array


class Linear(Layer):
    """Computes `x @ weight + bias`.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of input and output features.
    bias : bool
        Whether the layer has a bias, which is initially 0.
    gain : float
        The initial weights are normally distributed, with standard deviation `gain / sqrt(inputs)`.
    xp : module
        NumPy or CuPy, which allocates the parameters and computes the matrix products.
    dtype : dtype
        The floating-point dtype of the parameters. The input is converted to it.
    rng : int or numpy.random.Generator, optional
        The seed or generator for the initial weights.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        gain: float = 1.0,
        xp: Any = np,
        dtype: Any = "float32",
        rng: np.random.Generator | int | None = None,
    ) -> None:
        for name, size in (("inputs", inputs), ("outputs", outputs)):
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"{name} must be a positive integer: got {size!r}")
        if as_dtype(dtype).name not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(FLOAT_DTYPES)}: got {as_dtype(dtype).name}")
        std = make_range_check(MAX_SCALE)("gain", gain) / inputs**0.5
        weight = xp.asarray(np.random.default_rng(rng).normal(0, std, (inputs, outputs)).astype(dtype))
        bias_grad = xp.zeros(outputs, "float64" if weight.itemsize == 8 else "float32")
        self.weight = Parameter(weight, xp.zeros_like(weight))
        self.bias = Parameter(xp.zeros(outputs, dtype), bias_grad) if bias else None
        self._xp = xp
        self._x = None

    def parameters(self) -> list[Parameter]:
        return [self.weight, self.bias] if self.bias else [self.weight]

    def forward(self, x: Array) -> Array:
        product = self.apply_weight(x)
        if self.bias:
            product += self.bias.value
        return product

    def backward(self, grad: Array) -> Array:
        input_grad = self.backpropagate_weight(grad)
        if self.bias:
            bias_grad = self.bias.grad
            self._xp.asarray(grad).reshape(-1, bias_grad.size).sum(0, bias_grad.dtype, bias_grad)
        return input_grad

    def apply_weight(self, x: Array) -> Array:
        """Return `x @ weight` without the bias, and save `x`."""
        weight = self.weight.value
        x = self._xp.asarray(x, weight.dtype)
        if x.shape[-1:] != weight.shape[:1]:
            raise ValueError(f"x must have {weight.shape[0]} features on its last axis: got shape {x.shape}")
        self._x = x
        return _multiply_rows(x, weight)

    def backpropagate_weight(self, grad: Array) -> Array:
        """Set the gradient of the weight, and return the gradient of the input."""
        x = get_saved_array(self, self._x)
        weight = self.weight.value
        grad = self._xp.asarray(grad, weight.dtype)
        inputs, outputs = weight.shape
        if grad.shape != (*x.shape[:-1], outputs):
            raise ValueError(f"grad must have the output's shape {(*x.shape[:-1], outputs)}: got {grad.shape}")
        self._xp.matmul(x.reshape(-1, inputs).T, grad.reshape(-1, outputs), out=self.weight.grad)
        return _multiply_rows(grad, weight.T)


def _multiply_rows(rows: Array, matrix: Array) -> Array:
    """Return `rows @ matrix` as a single 2-D matrix product, whatever the rank of `rows`."""
    product = rows.reshape(-1, matrix.shape[0]) @ matrix
    return product.astype(matrix.dtype, copy=False).reshape(*rows.shape[:-1], matrix.shape[1])


class _Activation(Layer):
    forward_function: Callable[..., Array]
    backward_function: Callable[..., Array]
    _y: Array | None = None

    def forward(self, x: Array, **fused_operands: Array) -> Array:
        self._y = self.forward_function(x, **fused_operands)
        return self._y

    def backward(self, grad: Array, **fused_operands: Array) -> Array:
        return self.backward_function(grad, get_saved_array(self, self._y), **fused_operands)


class ReLU(_Activation):
    """Applies `softwarp.relu`."""

    forward_function = staticmethod(activations.relu)
    backward_function = staticmethod(activations.relu_backward)


class Sigmoid(_Activation):
    """Applies `softwarp.sigmoid`."""

    forward_function = staticmethod(activations.sigmoid)
    backward_function = staticmethod(activations.sigmoid_backward)


class _FusedLinearActivation(Layer):
    """Fuses a `Linear` with an activation whose kernels add the bias and compute its gradient."""

    def __init__(self, linear: Linear, bias: Parameter, activation: _Activation) -> None:
        self._linear = linear
        self._bias = bias
        self._activation = activation

    def forward(self, x: Array) -> Array:
        product = self._linear.apply_weight(x)
        return self._activation.forward(product, bias=self._bias.value, out=product)

    def backward(self, grad: Array) -> Array:
        return self._linear.backpropagate_weight(self._activation.backward(grad, bias_grad_out=self._bias.grad))


class Sequential(Layer):
    """Applies other layers in order. The bias of a `Linear` is fused into an activation that follows it.

    Parameters
    ----------
    *layers : Layer
        The layers. A layer object may appear only once.
    """

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                raise TypeError(f"layers must be instances of Layer: got {layer!r}")
        self.layers: tuple[Layer, ...] = tuple(
            sublayer for layer in layers for sublayer in (layer.layers if isinstance(layer, Sequential) else [layer])
        )
        for index, layer in enumerate(self.layers):
            if layer in self.layers[:index]:  # a layer saves the state of only one forward pass
                raise ValueError(f"layers must be distinct objects: got the same {type(layer).__name__} twice")
        self._fused_layers = _fuse_layers(self.layers)

    def parameters(self) -> list[Parameter]:
        return [parameter for layer in self.layers for parameter in layer.parameters()]

    def forward(self, x: Array) -> Array:
        for layer in self._fused_layers:
            x = layer.forward(x)
        return x

    def backward(self, grad: Array) -> Array:
        for layer in reversed(self._fused_layers):
            grad = layer.backward(grad)
        return grad


def _fuse_layers(layers: Iterable[Layer]) -> list[Layer]:
    """Return `layers` with each `Linear` that has a bias merged with the activation that follows it."""
    fused_layers: list[Layer] = []
    for layer in layers:
        previous = fused_layers[-1] if fused_layers else None
        # The types are compared exactly, since a subclass may compute another function.
        if type(previous) is Linear and previous.bias and (type(layer) is ReLU or type(layer) is Sigmoid):
            fused_layers[-1] = _FusedLinearActivation(previous, previous.bias, layer)
        else:
            fused_layers.append(layer)
    return fused_layers
