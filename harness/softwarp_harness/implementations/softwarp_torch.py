"""Implements the operations that compute a loss of `softwarp.torch` and its gradients through autograd."""

from torch import Tensor

import softwarp.torch
from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.staging import make_autograd_step
from softwarp_harness.references.networks import ENTROPY_BONUS


def _compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return softwarp.torch.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _compute_single_shard_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Run the three passes of the vocabulary-parallel loss on one rank, which needs no collective."""
    return softwarp.torch.vocab_parallel_cross_entropy(logits, labels, class_start=0, num_classes=logits.shape[-1])


def _compute_policy_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    stats = softwarp.torch.linear_token_stats(x, matrix, labels)
    return -(stats.log_prob + ENTROPY_BONUS * stats.entropy).mean()


def _compute_top_k_loss(x: Tensor, matrix: Tensor, indices: Tensor, probabilities: Tensor) -> Tensor:
    return -(probabilities * softwarp.torch.linear_gather_log_softmax(x, matrix, indices)).sum(-1).mean()


torch_cross_entropy = make_autograd_step(_compute_cross_entropy)
vocab_parallel_cross_entropy = make_autograd_step(_compute_single_shard_loss)
linear_cross_entropy = make_autograd_step(softwarp.torch.linear_cross_entropy, leaf_count=2)
linear_token_stats = make_autograd_step(_compute_policy_loss, leaf_count=2)
linear_gather_log_softmax = make_autograd_step(_compute_top_k_loss, leaf_count=2)
linear_distillation_loss = make_autograd_step(softwarp.torch.linear_distillation_loss, leaf_count=2)
language_model_step = make_language_model_step(softwarp.torch.linear_cross_entropy)
