"""Calls PyTorch's chunked `linear_cross_entropy`, which requires version 2.13 or later."""

import torch
from torch import Tensor
from torch.nn import functional

from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.staging import make_autograd_step


def _compute_linear_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    return functional.linear_cross_entropy(x, matrix, labels, options=torch.nn.LinearCrossEntropyOptions())


if torch.__version__ >= "2.13":
    linear_cross_entropy = make_autograd_step(_compute_linear_loss, leaf_count=2)
    language_model_step = make_language_model_step(_compute_linear_loss)
