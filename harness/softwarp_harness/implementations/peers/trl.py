"""TRL's fused heads, called as its trainers call them."""

from torch import Tensor
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.staging import make_autograd_step
from softwarp_harness.references.networks import ENTROPY_BONUS, IGNORE_INDEX

_CHUNK_CLASS_COUNT = 32768  # the value that `add_fused_lm_head` passes


def _compute_token_stats(x: Tensor, matrix: Tensor, labels: Tensor, *outputs: str) -> tuple[Tensor, ...]:
    """Return the log-probabilities of the rows that are not ignored, then their entropy if it is in `outputs`."""
    is_counted = labels != IGNORE_INDEX
    # These are bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale and outputs.
    arguments = None, labels[is_counted], 1.0, _CHUNK_CLASS_COUNT, None, 1.0, outputs
    return ChunkedLogProbFunction.apply(x[is_counted], matrix, *arguments)


def _compute_linear_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    return -_compute_token_stats(x, matrix, labels)[0].mean()


def _compute_linear_policy_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    log_prob, entropy, *_ = _compute_token_stats(x, matrix, labels, "entropy")
    return -(log_prob + ENTROPY_BONUS * entropy).mean()


def _compute_linear_divergence(x: Tensor, matrix: Tensor, teacher_x: Tensor, teacher_matrix: Tensor) -> Tensor:
    """Return the forward KL divergence, which is `beta=0`. Neither layer has a bias."""
    student = x.flatten(0, -2), matrix, None
    teacher = teacher_x.flatten(0, -2), teacher_matrix, None
    return ChunkedDivergenceFunction.apply(*student, *teacher, 0.0)[0].mean()


linear_cross_entropy = make_autograd_step(_compute_linear_loss, leaf_count=2)
linear_token_stats = make_autograd_step(_compute_linear_policy_loss, leaf_count=2)
linear_distillation_loss = make_autograd_step(_compute_linear_divergence, leaf_count=2)
language_model_step = make_language_model_step(_compute_linear_loss)
