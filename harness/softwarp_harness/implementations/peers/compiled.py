"""Runs the functions of `pytorch.py` under `torch.compile`, with max-autotune and static shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.peers import pytorch
from softwarp_harness.implementations.staging import Call, StagedFunction

_OPTIONS = {
    # The mode "max-autotune-no-cudagraphs". The timer hides launch costs, so a graph would only add copies.
    "max_autotune": True,
    "coordinate_descent_tuning": True,
    "max_autotune_gemm_backends": "ATEN",  # use cuBLAS, like every implementation that has no matmul of its own
    # A launch configuration that was selected while other processes shared the GPU must not be cached.
    "autotune_local_cache": False,
}


def _reset_and_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # otherwise Dynamo falls back to eager mode after eight shapes
    return torch.compile(function, dynamic=False, fullgraph=True, options=_OPTIONS)


def _compile_function(function: Callable[..., Any]) -> StagedFunction:
    return StagedFunction(lambda *tensors: partial(_reset_and_compile(function), *tensors))


def _compile_with_gradients(compute_loss: Callable[..., Tensor], leaf_count: int = 1) -> StagedFunction:
    """Compile `compute_loss` and its gradients with respect to the first `leaf_count` inputs into one graph."""

    def compute_loss_and_gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
        grads, loss = torch.func.grad_and_value(compute_loss, tuple(range(leaf_count)))(*tensors)
        return loss, *grads

    return _compile_function(compute_loss_and_gradients)


cross_entropy_with_grad = _compile_with_gradients(pytorch.cross_entropy)
torch_cross_entropy = cross_entropy_with_grad
vocab_parallel_cross_entropy = cross_entropy_with_grad
linear_cross_entropy = _compile_with_gradients(pytorch.compute_linear_loss, leaf_count=2)
linear_token_stats = _compile_with_gradients(pytorch.compute_linear_policy_loss, leaf_count=2)
linear_gather_log_softmax = _compile_with_gradients(pytorch.compute_linear_top_k_loss, leaf_count=2)
linear_distillation_loss = _compile_with_gradients(pytorch.compute_linear_divergence, leaf_count=2)
binary_cross_entropy_with_grad = _compile_with_gradients(pytorch.binary_cross_entropy_with_logits)
distillation_loss_with_grad = _compile_with_gradients(pytorch.distillation_loss)
jensen_shannon_with_grad = _compile_with_gradients(pytorch.jensen_shannon)


@StagedFunction
def language_model_step(*tensors: Tensor) -> Call:
    """Compile only the last layer and its loss, so that the rest of the model is that of the other peers."""
    return make_language_model_step(_reset_and_compile(pytorch.compute_linear_loss)).prepare_call(*tensors)


def __getattr__(operation: str) -> StagedFunction:
    if operation.startswith("_"):
        raise AttributeError(operation)
    return _compile_function(getattr(pytorch, operation))
