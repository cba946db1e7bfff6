"""Calls Liger's Triton kernels. Its loss overwrites the logits with their gradient, so it must receive a copy.

Liger's wrappers synchronize with the GPU to count the labels, to check their range, and to test whether the upstream
gradient is 1. The timer's delay kernel cannot hide a synchronization, so this module counts the labels before the
timed call and omits the other checks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction, kl_div
from liger_kernel.ops.cross_entropy import MAX_FUSED_SIZE, liger_cross_entropy_kernel
from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward
from liger_kernel.ops.jsd import jsd_forward
from liger_kernel.transformers import functional
from liger_kernel.transformers.vocab_parallel_cross_entropy import LigerVocabParallelCrossEntropy
from liger_kernel.utils import infer_device_arch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.peers import pytorch
from softwarp_harness.implementations.staging import Call, StagedFunction, UnscaledResult, make_autograd_step
from softwarp_harness.references.networks import ENTROPY_BONUS, IGNORE_INDEX

softmax = functional.liger_softmax


def _count_labels(labels: Tensor) -> int:
    return int((labels != IGNORE_INDEX).sum())


def _prepare_cross_entropy(logits: Tensor, labels: Tensor, *, with_grad: bool) -> Call:
    """Return a function that launches the kernel with the same arguments as Liger's `cross_entropy_forward`."""
    rows = logits.flatten(0, -2)
    labels = labels.flatten()
    label_count = _count_labels(labels)
    class_count = rows.shape[1]
    uses_fewer_warps = rows.element_size() == 2 and infer_device_arch().startswith("blackwell")

    def launch_kernel() -> Tensor | tuple[Tensor, Tensor]:
        losses = torch.zeros(len(rows), dtype=torch.float32, device=rows.device)
        liger_cross_entropy_kernel[(len(rows),)](
            X_ptr=rows,
            X_stride=rows.stride(0),
            Y_ptr=labels,
            Y_stride=1,
            weight_ptr=None,
            loss_ptr=losses,
            z_loss_ptr=None,
            loss_stride=1,
            token_accuracy_ptr=None,
            token_accuracy_stride=0,
            predicted_tokens_ptr=None,
            predicted_tokens_stride=0,
            n_cols=class_count,
            n_non_ignore=label_count,
            sum_non_ignore_weight=label_count,
            weight_sum=0.0,
            ignore_index=IGNORE_INDEX,
            lse_square_scale=0.0,
            label_smoothing=0.0,
            reduction="mean",
            softcap=None,
            RETURN_Z_LOSS=False,
            RETURN_TOKEN_ACCURACY=False,
            RETURN_PREDICTED_TOKENS=False,
            BLOCK_SIZE=min(MAX_FUSED_SIZE, triton.next_power_of_2(class_count)),
            HAS_WEIGHT=False,
            HAS_SOFTCAPPING=False,
            HAS_GRADIENTS=with_grad,
            num_warps=8 if uses_fewer_warps else 32,
        )
        return (losses.sum(), rows.view(logits.shape)) if with_grad else losses.sum()

    return launch_kernel


class _PrecomputedCountMode(TorchFunctionMode):
    """Returns `label_count` for the only `item()` call in Liger's fused layer, to avoid synchronizing."""

    def __init__(self, label_count: int) -> None:
        super().__init__()
        self._label_count = label_count

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self._label_count if function is Tensor.item else function(*args, **kwargs or {})


@StagedFunction
def linear_cross_entropy(x: Tensor, matrix: Tensor, labels: Tensor) -> Call:
    count_mode = _PrecomputedCountMode(_count_labels(labels))
    class_count, feature_count = matrix.shape

    def run_forward() -> tuple[Tensor, Tensor, Tensor]:
        with count_mode:
            loss, *_, x_grad, matrix_grad, _ = fused_linear_cross_entropy_forward(
                x.flatten(0, -2),
                matrix,
                labels.flatten(),
                compute_gradients=True,
                weight_requires_grad=True,
                chunk_mem_const=triton.cdiv(class_count, feature_count),  # one chunk: each chunk rereads the matrix
            )
        return loss, x_grad.view(x.shape), matrix_grad

    return run_forward


def _compute_log_probs(*logits: Tensor) -> list[Tensor]:
    """Compute with PyTorch the 2-D log-probabilities that Liger's divergences take as input."""
    return [pytorch.compute_upcast_log_softmax(tensor.flatten(0, -2)) for tensor in logits]


def _backpropagate_log_softmax(grad: Tensor, log_q: Tensor, logits: Tensor) -> Tensor:
    return pytorch.log_softmax_backward(grad, log_q).to(logits.dtype).view(logits.shape)


def distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return kl_div.kldiv_forward_triton(*_compute_log_probs(logits, teacher_logits), True, "batchmean", 0.0)


def distillation_loss_with_grad(logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, UnscaledResult]:
    log_q, log_p = _compute_log_probs(logits, teacher_logits)
    loss = kl_div.kldiv_forward_triton(log_q, log_p, True, "batchmean", 0.0)
    upstream = torch.ones(())  # on the host, so reading it does not synchronize
    grad = kl_div.kldiv_backward_triton(log_p, upstream, torch.empty_like(log_p), True)
    return loss, UnscaledResult(_backpropagate_log_softmax(grad, log_q, logits), 1 / len(log_q))


def jensen_shannon_with_grad(logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
    log_q, log_p = _compute_log_probs(logits, teacher_logits)
    loss, grad = jsd_forward(log_q, log_p, None, 0.5, IGNORE_INDEX, False)
    return loss, _backpropagate_log_softmax(grad, log_q, logits)


def _compute_linear_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    """Call Liger's public function, with its synchronizations, on one chunk."""
    return functional.liger_fused_linear_cross_entropy(x, matrix, labels, chunk_mem_const=triton.cdiv(*matrix.shape))


def _compute_linear_policy_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    losses, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(
        x.flatten(0, -2), matrix, labels.flatten(), return_entropy=True
    )
    return (losses - ENTROPY_BONUS * entropy).mean()


def _compute_linear_divergence(x: Tensor, matrix: Tensor, teacher_x: Tensor, teacher_matrix: Tensor) -> Tensor:
    """Return the forward KL divergence, which Liger's Jensen-Shannon loss computes for `jsd_beta=0`."""
    student = x.flatten(0, -2), matrix
    return functional.liger_fused_linear_jsd(*student, teacher_x.flatten(0, -2), teacher_matrix, jsd_beta=0.0)


def _compute_sharded_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return _VOCAB_PARALLEL_LOSS(logits.view(-1, 1, logits.shape[-1]), labels.view(-1, 1)).mean()


_VOCAB_PARALLEL_LOSS = LigerVocabParallelCrossEntropy()
cross_entropy = StagedFunction(partial(_prepare_cross_entropy, with_grad=False))
cross_entropy_with_grad = StagedFunction(partial(_prepare_cross_entropy, with_grad=True))
torch_cross_entropy = cross_entropy_with_grad
vocab_parallel_cross_entropy = make_autograd_step(_compute_sharded_loss)
linear_token_stats = make_autograd_step(_compute_linear_policy_loss, leaf_count=2)
linear_distillation_loss = make_autograd_step(_compute_linear_divergence, leaf_count=2)
language_model_step = make_language_model_step(_compute_linear_loss)
