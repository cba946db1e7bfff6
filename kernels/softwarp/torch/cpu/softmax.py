"""Computes the softmax family, on a chunk of rows."""

from types import SimpleNamespace

import torch
from torch import Tensor

from softwarp.ops.softmax import DOMINANT_PROBABILITY
from softwarp.torch.cpu.distribution import Distribution, scale_rows
from softwarp.torch.rows import apply_mask, is_one, zero_non_finite
from softwarp.torch.scalars import Scalar


def get_temperature(chunk: SimpleNamespace) -> Scalar:
    temperature = chunk.temperature
    return temperature.to(chunk.compute_dtype) if isinstance(temperature, Tensor) else temperature


def _make_distribution(chunk: SimpleNamespace) -> Distribution:
    logits = chunk.x.to(chunk.compute_dtype)
    temperature = get_temperature(chunk)
    if chunk.bias is not None:
        # Unlike z, z * min(temperature, 1) / 2 cannot overflow.
        scale = (temperature.clamp(max=1) if isinstance(temperature, Tensor) else min(temperature, 1)) / 2
        logits = logits * (scale / temperature) + chunk.bias.to(logits.dtype) * scale
        temperature = scale
    is_masked = chunk.masked or chunk.where is not None or chunk.bias is not None
    return Distribution(apply_mask(chunk.where, logits, -torch.inf), temperature, allows_empty_rows=is_masked)


def compute_softmax(chunk: SimpleNamespace) -> dict[str, Tensor]:
    return {"out": apply_mask(chunk.where, _make_distribution(chunk).p)}


def compute_log_softmax(chunk: SimpleNamespace) -> dict[str, Tensor]:
    return {"out": apply_mask(chunk.where, _make_distribution(chunk).log_p, -torch.inf)}


def compute_logsumexp(chunk: SimpleNamespace) -> dict[str, Tensor]:
    return {"result": _make_distribution(chunk).logsumexp}


def compute_softmax_entropy(chunk: SimpleNamespace) -> dict[str, Tensor]:
    return {"result": _make_distribution(chunk).entropy}


def compute_softmax_gradient(chunk: SimpleNamespace) -> dict[str, Tensor]:
    p = chunk.y.to(chunk.compute_dtype)
    return _compute_masked_gradient(chunk, chunk.grad * p, p)


def compute_log_softmax_gradient(chunk: SimpleNamespace) -> dict[str, Tensor]:
    return _compute_masked_gradient(chunk, chunk.grad.to(chunk.compute_dtype), chunk.y.to(chunk.compute_dtype).exp())


def _compute_masked_gradient(chunk: SimpleNamespace, grad_log_p: Tensor, p: Tensor) -> dict[str, Tensor]:
    grad = backpropagate_log_softmax(apply_mask(chunk.where, grad_log_p), apply_mask(chunk.where, p))
    return {"out": apply_mask(chunk.where, grad if is_one(chunk.temperature) else grad / get_temperature(chunk))}


def backpropagate_log_softmax(grad_log_p: Tensor, p: Tensor) -> Tensor:
    """Return the gradient of the scaled logits. A dominant element takes its 1 - p from the other probabilities."""
    grad = torch.addcmul(grad_log_p, p, grad_log_p.sum(1, keepdim=True), value=-1)
    if not p.numel() or p.amax() <= DOMINANT_PROBABILITY:
        return grad
    is_dominant = p > DOMINANT_PROBABILITY
    other_p = p.masked_fill(is_dominant, 0).sum(1, keepdim=True)
    other_grad = grad_log_p.masked_fill(is_dominant, 0).sum(1, keepdim=True)
    return torch.where(is_dominant, grad_log_p * other_p - p * other_grad, grad)


def compute_statistics_gradient(chunk: SimpleNamespace) -> dict[str, Tensor]:
    return {"out": apply_mask(chunk.where, backpropagate_statistics(chunk, _make_distribution(chunk)))}


def backpropagate_statistics(chunk: SimpleNamespace, distribution: Distribution) -> Tensor:
    """Return the gradient of the uncapped logits that results from `grad_entropy` and `grad_logsumexp`."""
    p = distribution.p
    grad = p * 0
    if chunk.grad_entropy is not None:
        entropy_slope = p * -(zero_non_finite(distribution.log_p) + distribution.entropy)
        grad = grad + scale_gradient(chunk, entropy_slope, chunk.grad_entropy)
    if chunk.grad_logsumexp is not None:
        grad = grad + scale_gradient(chunk, p, chunk.grad_logsumexp)
    return grad


def scale_gradient(chunk: SimpleNamespace, grad_z: Tensor, upstream: Scalar) -> Tensor:
    """Return `grad_z * upstream / temperature`."""
    return scale_rows(grad_z, torch.as_tensor(upstream, dtype=torch.float64, device="cpu") / chunk.temperature)
