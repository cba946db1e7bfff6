"""Computes each operation's expected results, in `longdouble` for NumPy arrays and in float64 for CuPy arrays."""

from softwarp_harness.references.activations import (
    append_column_sums,
    bias_relu,
    bias_relu_backward,
    bias_sigmoid,
    bias_sigmoid_backward,
    bias_silu,
    bias_silu_backward,
    log_sigmoid,
    log_sigmoid_backward,
    relu,
    relu_backward,
    sigmoid,
    sigmoid_backward,
    silu,
    silu_backward,
)
from softwarp_harness.references.binary import binary_cross_entropy_with_grad, binary_cross_entropy_with_logits
from softwarp_harness.references.cross_entropy import cross_entropy, cross_entropy_with_grad
from softwarp_harness.references.distillation import (
    distillation_loss,
    distillation_loss_with_grad,
    jensen_shannon_with_grad,
)
from softwarp_harness.references.gather import gather_log_softmax, gather_log_softmax_backward
from softwarp_harness.references.language_model import language_model_step
from softwarp_harness.references.networks import (
    COMPARED_FEATURE_COUNT,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_gather_log_softmax,
    linear_token_stats,
    torch_cross_entropy,
    training_step,
    vocab_parallel_cross_entropy,
)
from softwarp_harness.references.softmax import (
    causal_softmax,
    causal_softmax_backward,
    log_softmax,
    log_softmax_backward,
    logsumexp,
    masked_softmax,
    masked_softmax_backward,
    softmax,
    softmax_backward,
    softmax_entropy,
    weighted_logsumexp,
)
from softwarp_harness.references.token_stats import token_stats, token_stats_backward
