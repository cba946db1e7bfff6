"""Binds an implementation's function to its inputs, and keeps any set-up outside the timed call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from softwarp_harness.references.accuracy import Array

type Call = Callable[[], Any]


class StagedFunction(NamedTuple):
    """Decorates a function that has a set-up stage: `prepare_call(*arrays)` returns the call that is timed."""

    prepare_call: Callable[..., Call]


class UnscaledResult(NamedTuple):
    """Wraps a result that is correct after a multiplication by `factor`, which its implementation defers."""

    array: Array
    factor: float


def bind_inputs(function: Callable[..., Any] | StagedFunction, arrays: Sequence[Array]) -> Call:
    return function.prepare_call(*arrays) if isinstance(function, StagedFunction) else partial(function, *arrays)


def make_autograd_step(compute_loss: Callable[..., Array], leaf_count: int = 1) -> StagedFunction:
    """Return a function that computes the loss and, by autograd, the gradients of the first `leaf_count` tensors."""
    import torch

    def prepare_call(*tensors: Array) -> Call:
        leaves = [tensor.requires_grad_() for tensor in tensors[:leaf_count]]

        def compute_loss_and_gradients() -> tuple[Array, ...]:
            loss = compute_loss(*tensors)
            return loss, *torch.autograd.grad(loss, leaves)

        return compute_loss_and_gradients

    return StagedFunction(prepare_call)
