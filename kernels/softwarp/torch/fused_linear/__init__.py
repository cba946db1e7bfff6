"""Fuses the last linear layer with its loss, and computes the logits in chunks if they would be large.

`functions` validates the arguments into a `FusedCall`, `dispatch` selects its `schedule`, `operators` registers it with
autograd, and `engine` runs the matrix products of `matmul` and the kernels of `losses` on each chunk.
"""

from softwarp.torch.fused_linear.functions import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_gather_log_softmax,
    linear_token_stats,
)

__all__ = ["linear_cross_entropy", "linear_distillation_loss", "linear_gather_log_softmax", "linear_token_stats"]
