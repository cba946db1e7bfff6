"""Computes the activations and the binary loss."""

from collections.abc import Callable
from math import prod
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional

from softwarp.ops.binary_cross_entropy import BINARY_CROSS_ENTROPY
from softwarp.spec.operations import Operation
from softwarp.torch.cpu.chunks import iterate_chunks
from softwarp.torch.cpu.distribution import multiply_unless_zero


def _clamp_to_finite(x: Tensor) -> Tensor:
    limits = torch.finfo(x.dtype)
    return x.clamp(limits.min, limits.max)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "silu": lambda x: functional.silu(x.clamp(min=torch.finfo(x.dtype).min)),
    "log_sigmoid": functional.logsigmoid,
}
# Each function takes the upstream gradient and the saved input or result.
_ACTIVATION_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sigmoid_backward": torch.ops.aten.sigmoid_backward,
    "relu_backward": lambda grad, y: torch.ops.aten.threshold_backward(grad, y, 0),
    "silu_backward": lambda grad, x: grad * torch.ops.aten.silu_backward(x.new_ones(()), _clamp_to_finite(x)),
    "log_sigmoid_backward": lambda grad, x: grad * (-x).sigmoid(),
}


def evaluate_elementwise(operation: Operation, call: SimpleNamespace, results: dict[str, Tensor]) -> None:
    """Evaluate `operation` on chunks of the first axis, and write into the preallocated tensors in `results`."""
    first_input = torch.atleast_2d(getattr(call, operation.inputs[0].name))
    inputs = {
        declaration.name: tensor.expand(first_input.shape)
        for declaration in operation.fragment_inputs
        if isinstance(tensor := getattr(call, declaration.name), Tensor)
    }
    reduction = getattr(call, "reduction", "none")
    call.divisor = first_input.numel() if reduction == "mean" else 1
    sums = {
        name: torch.zeros_like(result, dtype=torch.float64)
        for name, result in results.items()
        if name == "bias_grad_out" or (name == "loss" and reduction != "none")
    }
    for rows, chunk in iterate_chunks(call, inputs, len(first_input), prod(first_input.shape[1:])):
        if operation is BINARY_CROSS_ENTROPY:
            values = _compute_binary_cross_entropy(chunk)
        else:
            values = _compute_activation(operation.name, chunk)
        for name, result in results.items():
            if name in sums:
                sums[name] += values[name].double().sum_to_size(result.shape)
            else:
                torch.atleast_2d(result)[rows] = values[name]
    for name, total in sums.items():
        results[name].copy_(total / call.divisor)


def _compute_activation(name: str, chunk: SimpleNamespace) -> dict[str, Tensor]:
    operand = (chunk.y if hasattr(chunk, "y") else chunk.x).to(chunk.compute_dtype)
    if getattr(chunk, "bias", None) is not None:
        operand = operand + chunk.bias
    if name in _ACTIVATIONS:
        return {"out": _ACTIVATIONS[name](operand)}
    grad = _ACTIVATION_GRADIENTS[name](chunk.grad.to(operand.dtype), operand)
    return {"out": grad, "bias_grad_out": grad}


def _compute_binary_cross_entropy(chunk: SimpleNamespace) -> dict[str, Tensor]:
    x = chunk.logits.to(chunk.compute_dtype)
    positive = chunk.target.to(torch.promote_types(chunk.target.dtype, x.dtype))
    negative = 1 - positive
    if chunk.pos_weight is not None:
        positive = positive * chunk.pos_weight
    if chunk.weight is not None:
        positive = positive * chunk.weight
        negative = negative * chunk.weight
    values = {}
    if chunk.with_loss:
        losses = multiply_unless_zero(positive, -functional.logsigmoid(x))
        losses += multiply_unless_zero(negative, -functional.logsigmoid(-x))
        values["loss"] = losses
    if chunk.with_grad:
        upstream = torch.as_tensor(chunk.grad_output, dtype=x.dtype, device=x.device)
        values["out"] = (negative * x.sigmoid() - positive * (-x).sigmoid()) * (upstream / chunk.divisor)
    return values
