"""Provides Numba-CUDA kernels for softmax, cross-entropy and activations.

The functions accept CuPy, PyTorch, Numba and NumPy arrays with any strides, and return arrays of the same library.
They compute float16 and bfloat16 in float32, and return losses and row statistics of those dtypes as float32.
An `out` array must have the result's shape and dtype, and must either be one of the inputs or overlap none of them.
"""

from softwarp.api.activations import (
    log_sigmoid,
    log_sigmoid_backward,
    relu,
    relu_backward,
    sigmoid,
    sigmoid_backward,
    silu,
    silu_backward,
)
from softwarp.api.binary_cross_entropy import binary_cross_entropy_with_grad, binary_cross_entropy_with_logits
from softwarp.api.cross_entropy import cross_entropy, cross_entropy_with_grad
from softwarp.api.distillation import distillation_loss, distillation_loss_with_grad
from softwarp.api.gather import gather_log_softmax, gather_log_softmax_backward
from softwarp.api.softmax import (
    log_softmax,
    log_softmax_backward,
    logsumexp,
    softmax,
    softmax_backward,
    softmax_entropy,
)
from softwarp.api.token_stats import TokenStats, token_stats, token_stats_backward

__all__ = [
    "TokenStats",
    "binary_cross_entropy_with_grad",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "cross_entropy_with_grad",
    "distillation_loss",
    "distillation_loss_with_grad",
    "gather_log_softmax",
    "gather_log_softmax_backward",
    "log_sigmoid",
    "log_sigmoid_backward",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "relu",
    "relu_backward",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "softmax_entropy",
    "token_stats",
    "token_stats_backward",
]
