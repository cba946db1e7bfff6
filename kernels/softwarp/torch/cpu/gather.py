"""Computes `gather_log_softmax` and its gradient on a chunk of rows."""

from types import SimpleNamespace

import torch
from torch import Tensor

from softwarp.torch.cpu.chunks import pack_local_partials
from softwarp.torch.cpu.distribution import Distribution
from softwarp.torch.cpu.losses import backpropagate_softcap, make_capped_distribution, zero_ignored_rows
from softwarp.torch.cpu.softmax import scale_gradient
from softwarp.torch.rows import apply_mask


def _get_columns(chunk: SimpleNamespace) -> tuple[Tensor, Tensor]:
    """Return the indices, with 0 for an ignored one, and the mask of those that are not ignored."""
    indices = chunk.indices.long()
    is_counted = indices != chunk.ignore_index
    return indices * is_counted, is_counted


def _make_distribution(chunk: SimpleNamespace) -> Distribution:
    """Return the softmax over the classes of all shards. A shard's state is its `max` and its `log_sum`."""
    distribution = make_capped_distribution(chunk)
    if chunk.partials is not None:
        distribution.merge_shards(*chunk.partials.unbind(2)[:2])
    return distribution


def compute_gather_log_softmax(chunk: SimpleNamespace) -> dict[str, Tensor]:
    if chunk.local_partials is not None:
        distribution = make_capped_distribution(chunk, allows_empty_rows=True)
        return pack_local_partials(chunk, distribution.max, distribution.log_sum)
    columns, is_counted = _get_columns(chunk)
    if not is_counted.any():  # the row may have no column 0
        return {"log_probs": torch.zeros_like(columns)}
    distribution = _make_distribution(chunk)
    log_probs = distribution.shift_logits(distribution.logits.gather(1, columns)) - distribution.log_sum
    return {"log_probs": apply_mask(is_counted, log_probs)}


def compute_gather_log_softmax_gradient(chunk: SimpleNamespace) -> dict[str, Tensor]:
    columns, is_counted = _get_columns(chunk)
    if not is_counted.any() or not chunk.logits.numel():
        return {"out": torch.zeros_like(chunk.logits)}
    distribution = _make_distribution(chunk)
    grad = apply_mask(is_counted, chunk.grad.double())
    grad_sum = grad.sum(1, keepdim=True)
    shard_columns = columns - chunk.first_class
    columns = shard_columns.clamp(0, chunk.logits.shape[1] - 1)
    is_in_shard = columns == shard_columns
    column_grad = torch.zeros_like(chunk.logits, dtype=torch.float64)
    column_grad = column_grad.scatter_add_(1, columns, apply_mask(is_in_shard, grad)).gather(1, columns)
    # Only the most probable column can cancel, so it gets the sum of the other gradients. `expm1` keeps its 1 - p.
    is_max = columns == distribution.logits.argmax(1, keepdim=True)
    other_grads = torch.where(
        is_max, apply_mask(~(is_max & is_in_shard), grad).sum(1, keepdim=True), grad_sum - column_grad
    )
    log_p = distribution.log_p.gather(1, columns).double()
    patches = scale_gradient(chunk, -column_grad * log_p.expm1() - other_grads * log_p.exp(), 1.0)
    grad_logits = scale_gradient(chunk, distribution.p, -grad_sum)
    grad_logits.scatter_(1, columns, patches.to(grad_logits.dtype))
    return zero_ignored_rows({"out": backpropagate_softcap(chunk, grad_logits)}, is_counted.any(1, keepdim=True))
