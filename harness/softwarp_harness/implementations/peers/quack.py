"""Calls quack's CuTe kernels, which take 2-D logits and return one loss per row."""

from quack.cross_entropy import cross_entropy_fwd
from quack.softmax import softmax_bwd, softmax_fwd
from torch import Tensor

from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.staging import UnscaledResult, make_autograd_step

softmax = softmax_fwd
softmax_backward = softmax_bwd


def _compute_linear_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    # This import fails on early releases of Python 3.12, which must not exclude quack's other kernels.
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return chunked_linear_cross_entropy(x, matrix, labels, chunk_size=len(x))  # its default fails at 4096 features


linear_cross_entropy = make_autograd_step(_compute_linear_loss, leaf_count=2)
language_model_step = make_language_model_step(_compute_linear_loss)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy_fwd(logits, labels).mean()


def cross_entropy_with_grad(logits: Tensor, labels: Tensor) -> tuple[Tensor, UnscaledResult]:
    """Return the loss and a gradient that is not divided by the row count, a factor that users fuse into later work."""
    losses, grad = cross_entropy_fwd(logits, labels, return_dx=True)
    return losses.mean(), UnscaledResult(grad, 1 / len(labels))
