"""Implements the operations in PyTorch's eager mode."""

from math import log

import torch
from torch import Tensor
from torch.nn import functional

from softwarp_harness.implementations.language_model import make_language_model_step
from softwarp_harness.implementations.staging import make_autograd_step
from softwarp_harness.references.networks import ENTROPY_BONUS


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


def logsumexp(x: Tensor) -> Tensor:
    return torch.logsumexp(x, -1)


def softmax_entropy(x: Tensor) -> Tensor:
    return torch.special.entr(softmax(x)).sum(-1)


def softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch._softmax_backward_data(grad, y, -1, y.dtype)


def log_softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch._log_softmax_backward_data(grad, y, -1, y.dtype)


def masked_softmax(x: Tensor, where: Tensor) -> Tensor:
    return softmax(torch.where(where, x, -torch.inf))


def causal_softmax(x: Tensor) -> Tensor:
    query_count, key_count = x.shape[-2:]
    mask = torch.ones(query_count, key_count, dtype=torch.bool, device=x.device).tril_(key_count - query_count)
    y = masked_softmax(x, mask)
    return y.nan_to_num_() if query_count > key_count else y  # the first rows are then empty


def masked_softmax_backward(grad: Tensor, y: Tensor, where: Tensor) -> Tensor:
    """Ignore `where`: `y` is 0 at masked elements, so a finite `grad` already gives 0 there."""
    return softmax_backward(grad, y)


causal_softmax_backward = softmax_backward


def compute_upcast_log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities in at least float32, since differences of 16-bit ones are too inaccurate."""
    return torch.log_softmax(logits, -1, torch.promote_types(logits.dtype, torch.float32))


def token_stats(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    log_p = compute_upcast_log_softmax(logits)
    log_prob = log_p.gather(-1, labels[..., None])[..., 0]
    log_sum = logits.gather(-1, labels[..., None])[..., 0] - log_prob
    return log_prob, -(log_p.exp() * log_p).sum(-1), log_sum, logits.argmax(-1)


def token_stats_backward(logits: Tensor, labels: Tensor, grad_log_prob: Tensor, grad_entropy: Tensor) -> Tensor:
    log_p = compute_upcast_log_softmax(logits)
    p = log_p.exp()
    entropy_slope = (p * log_p).sum(-1, keepdim=True) - log_p
    grad = p * (grad_entropy[..., None] * entropy_slope - grad_log_prob[..., None])
    return grad.scatter_add_(-1, labels[..., None], grad_log_prob[..., None]).to(logits.dtype)


def gather_log_softmax(logits: Tensor, indices: Tensor) -> Tensor:
    return compute_upcast_log_softmax(logits).gather(-1, indices)


def gather_log_softmax_backward(grad: Tensor, logits: Tensor, indices: Tensor) -> Tensor:
    p = torch.softmax(logits, -1, grad.dtype)
    return (p * -grad.sum(-1, keepdim=True)).scatter_add_(-1, indices, grad).to(logits.dtype)


def _compute_mean_kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    return functional.kl_div(log_b.flatten(0, -2), log_a.flatten(0, -2), reduction="batchmean", log_target=True)


def distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return _compute_mean_kl(compute_upcast_log_softmax(teacher_logits), compute_upcast_log_softmax(logits))


def jensen_shannon(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    log_q = compute_upcast_log_softmax(logits)
    log_p = compute_upcast_log_softmax(teacher_logits)
    log_m = torch.logaddexp(log_p, log_q) - log(2)
    return (_compute_mean_kl(log_p, log_m) + _compute_mean_kl(log_q, log_m)) / 2


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def binary_cross_entropy_with_logits(logits: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, target)


def compute_linear_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(x @ matrix.T, labels)


def compute_linear_policy_loss(x: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
    log_p = log_softmax(x @ matrix.T)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return -(log_p.gather(-1, labels.unsqueeze(-1)).squeeze(-1) + ENTROPY_BONUS * entropy).mean()


def compute_linear_top_k_loss(x: Tensor, matrix: Tensor, indices: Tensor, probabilities: Tensor) -> Tensor:
    return -(probabilities * log_softmax(x @ matrix.T).gather(-1, indices)).sum(-1).mean()


def compute_linear_divergence(x: Tensor, matrix: Tensor, teacher_x: Tensor, teacher_matrix: Tensor) -> Tensor:
    log_q = log_softmax(x.flatten(0, -2) @ matrix.T)
    log_p = log_softmax(teacher_x.flatten(0, -2) @ teacher_matrix.T)
    return functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1).mean()


cross_entropy_with_grad = make_autograd_step(cross_entropy)
torch_cross_entropy = cross_entropy_with_grad
vocab_parallel_cross_entropy = cross_entropy_with_grad
linear_cross_entropy = make_autograd_step(compute_linear_loss, leaf_count=2)
language_model_step = make_language_model_step(compute_linear_loss)
linear_token_stats = make_autograd_step(compute_linear_policy_loss, leaf_count=2)
linear_gather_log_softmax = make_autograd_step(compute_linear_top_k_loss, leaf_count=2)
linear_distillation_loss = make_autograd_step(compute_linear_divergence, leaf_count=2)
binary_cross_entropy_with_grad = make_autograd_step(binary_cross_entropy_with_logits)
distillation_loss_with_grad = make_autograd_step(distillation_loss)
jensen_shannon_with_grad = make_autograd_step(jensen_shannon)


def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch.ops.aten.sigmoid_backward.default(grad, y)


def relu_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.default(grad, y, 0)


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward.default(grad, x)


def log_sigmoid(x: Tensor) -> Tensor:
    return functional.logsigmoid(x)


def log_sigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Call ATen's backward function, which needs the forward pass's `buffer` only on the CPU."""
    buffer = x.new_empty(0) if x.is_cuda else torch.exp(-x.abs())
    return torch.ops.aten.log_sigmoid_backward.default(grad, x, buffer)


def bias_silu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(x + bias, inplace=True)


def bias_sigmoid(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).sigmoid_()


def bias_relu(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).relu_()


def _append_column_sums(grad: Tensor) -> tuple[Tensor, Tensor]:
    return grad, grad.flatten(0, -2).sum(0)


def bias_sigmoid_backward(grad: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return _append_column_sums(sigmoid_backward(grad, y))


def bias_silu_backward(grad: Tensor, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return _append_column_sums(silu_backward(grad, x + bias))


def bias_relu_backward(grad: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return _append_column_sums(relu_backward(grad, y))
