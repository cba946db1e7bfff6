"""Defines losses whose `forward` method also computes the gradient, in the same pass."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from softwarp.api import Array
from softwarp.api.binary_cross_entropy import binary_cross_entropy_with_grad
from softwarp.api.cross_entropy import cross_entropy_with_grad
from softwarp.nn.layers import get_saved_array


class _Loss:
    compute_loss_and_grad: Callable[..., tuple[Array, Array]]

    def __init__(self, **options: Any) -> None:
        signature(self.compute_loss_and_grad).bind(None, None, **options)  # raises TypeError for an unknown option
        self.options = options
        self._grad = None

    def forward(self, logits: Array, target: Array) -> Array:
        """Return the loss of `logits` against `target`, and save its gradient."""
        loss, self._grad = self.compute_loss_and_grad(logits, target, **self.options)
        return loss

    def backward(self) -> Array:
        """Return the gradient of the most recent loss with respect to its logits."""
        return get_saved_array(self, self._grad)

    def __call__(self, logits: Array, target: Array) -> Array:
        return self.forward(logits, target)


class CrossEntropyLoss(_Loss):
    """Computes the cross-entropy loss on labels or probabilities.

    Parameters
    ----------
    **options
        Keyword arguments of `softwarp.cross_entropy_with_grad`.
    """

    compute_loss_and_grad = staticmethod(cross_entropy_with_grad)


class BCEWithLogitsLoss(_Loss):
    """Computes the binary cross-entropy loss on logits.

    Parameters
    ----------
    **options
        Keyword arguments of `softwarp.binary_cross_entropy_with_grad`.
    """

    compute_loss_and_grad = staticmethod(binary_cross_entropy_with_grad)
