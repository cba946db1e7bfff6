"""Replaces `torch.nn.functional`: `import softwarp.torch as F`. Names not defined here are PyTorch's own."""

from typing import Any

from torch.nn import functional as _functional

from softwarp.torch.fused_linear import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_gather_log_softmax,
    linear_token_stats,
)
from softwarp.torch.modules import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    LogSigmoid,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
)
from softwarp.torch.ops.activations import logsigmoid, relu, sigmoid, silu
from softwarp.torch.ops.binary_cross_entropy import binary_cross_entropy_with_logits
from softwarp.torch.ops.cross_entropy import cross_entropy
from softwarp.torch.ops.distillation import distillation_loss
from softwarp.torch.ops.gather import gather_log_softmax
from softwarp.torch.ops.logsumexp import logsumexp, softmax_entropy
from softwarp.torch.ops.softmax import log_softmax, softmax
from softwarp.torch.ops.token_stats import token_stats
from softwarp.torch.ops.vocab_parallel import vocab_parallel_cross_entropy

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LogSigmoid",
    "LogSoftmax",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "distillation_loss",
    "gather_log_softmax",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_gather_log_softmax",
    "linear_token_stats",
    "log_softmax",
    "logsigmoid",
    "logsumexp",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_entropy",
    "token_stats",
    "vocab_parallel_cross_entropy",
]


def __getattr__(name: str) -> Any:
    return getattr(_functional, name)
