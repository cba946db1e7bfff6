"""Implements the operations with softwarp's public API. An operation that is not defined here is one function."""

from collections.abc import Callable
from typing import Any

import numpy as np

import softwarp
from softwarp import nn
from softwarp_harness.cases.inputs import LEARNING_RATE, MOMENTUM
from softwarp_harness.implementations.interchange import convert_like
from softwarp_harness.implementations.staging import Call, StagedFunction
from softwarp_harness.references.accuracy import Array, get_namespace


def __getattr__(name: str) -> Any:
    if name not in softwarp.__all__:
        raise AttributeError(f"softwarp has no public function {name!r}")
    return getattr(softwarp, name)


def bias_sigmoid(x: Array, bias: Array) -> Array:
    return softwarp.sigmoid(x, bias=bias)


def bias_relu(x: Array, bias: Array) -> Array:
    return softwarp.relu(x, bias=bias)


def bias_silu(x: Array, bias: Array) -> Array:
    return softwarp.silu(x, bias=bias)


def _make_bias_backward(backward: Callable[..., Array]) -> StagedFunction:
    def prepare_call(grad: Array, saved: Array, bias: Array | None = None) -> Call:
        bias_grad = convert_like(np.empty(grad.shape[-1], np.float64 if grad.dtype.itemsize == 8 else np.float32), grad)
        options = {} if bias is None else {"bias": bias}
        return lambda: (backward(grad, saved, bias_grad_out=bias_grad, **options), bias_grad)

    return StagedFunction(prepare_call)


bias_sigmoid_backward = _make_bias_backward(softwarp.sigmoid_backward)
bias_relu_backward = _make_bias_backward(softwarp.relu_backward)
bias_silu_backward = _make_bias_backward(softwarp.silu_backward)


def masked_softmax(x: Array, where: Array) -> Array:
    return softwarp.softmax(x, where=where)


def masked_softmax_backward(grad: Array, y: Array, where: Array) -> Array:
    return softwarp.softmax_backward(grad, y, where=where)


def causal_softmax(x: Array) -> Array:
    return softwarp.softmax(x, causal=True)


def causal_softmax_backward(grad: Array, y: Array) -> Array:
    return softwarp.softmax_backward(grad, y, causal=True)


def token_stats_backward(logits: Array, labels: Array, grad_log_prob: Array, grad_entropy: Array) -> Array:
    return softwarp.token_stats_backward(logits, labels, grad_log_prob=grad_log_prob, grad_entropy=grad_entropy)


def jensen_shannon_with_grad(logits: Array, teacher_logits: Array) -> tuple[Array, Array]:
    return softwarp.distillation_loss_with_grad(logits, teacher_logits, beta=0.5)


@StagedFunction
def training_step(x: Array, labels: Array, *values: Array) -> Call:
    first_layer, last_layer = (nn.Linear(*weight.shape, xp=get_namespace(x), dtype=x.dtype) for weight in values[::2])
    model = nn.Sequential(first_layer, nn.ReLU(), last_layer)
    criterion = nn.CrossEntropyLoss()
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.value[...] = value
    sgd = nn.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)

    def run_step() -> tuple[Array, Array]:
        loss = criterion(model(x), labels)
        model.backward(criterion.backward())
        sgd.step()
        return loss, last_layer.weight.grad

    return run_step
