"""Computes cross-entropy on labels and token statistics, for a chunk of rows.

The columns may be a shard of the classes. As in the kernels, each shard is then reduced to a state in `local_partials`,
and the results follow from the states of all shards in `partials`. A state has the field names of `LabelState`, but
`other_terms` holds `Distribution.log_sum` and `moment` holds the entropy.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from softwarp.torch.cpu.distribution import Distribution, multiply_unless_zero
from softwarp.torch.cpu.losses import backpropagate_softcap, make_capped_distribution, zero_ignored_rows
from softwarp.torch.cpu.softmax import backpropagate_statistics, scale_gradient

type State = dict[str, Tensor]

_INDEX_DTYPES = {torch.float32: torch.int32, torch.float64: torch.int64}


class _Labels:
    """Locates each row's label among the columns of a chunk."""

    def __init__(self, chunk: SimpleNamespace) -> None:
        column_count = chunk.logits.shape[1]
        self.classes = chunk.target.long()
        self.is_counted = self.classes != chunk.ignore_index
        columns = self.classes[:, 0] - chunk.first_class
        (rows,) = (self.is_counted[:, 0] & (columns >= 0) & (columns < column_count)).nonzero(as_tuple=True)
        self.rows = rows
        self.index = rows, columns[rows]

    def gather_values(self, matrix: Tensor) -> Tensor:
        """Return the element at each row's label, or 0 where that is not among the columns."""
        values = matrix.new_zeros(len(matrix), 1)
        values[self.rows, 0] = matrix[self.index]
        return values

    def scatter_values(self, matrix: Tensor, values: Tensor) -> None:
        matrix[self.index] = values[self.rows, 0].to(matrix.dtype)


def _reduce_shard(chunk: SimpleNamespace, distribution: Distribution, labels: _Labels) -> State:
    state = {
        "max": distribution.max,
        "other_terms": distribution.log_sum,
        "target_logit": labels.gather_values(distribution.logits),
    }
    if "smoothing_difference" in chunk.state_fields:
        weights = _get_smoothing_weights(chunk)
        state["smoothing_sum"] = weights.sum().expand_as(distribution.max)
        state["smoothing_difference"] = -multiply_unless_zero(weights, distribution.shifted).sum(1, keepdim=True)
    if "moment" in chunk.state_fields:
        state["moment"] = distribution.entropy
    if "argmax" in chunk.state_fields:
        has_columns = chunk.logits.shape[1] > 0
        row_max = (chunk.logits if has_columns else distribution.max).max(1, keepdim=True)
        state["max_logit"] = row_max.values
        state["argmax"] = row_max.indices + chunk.first_class * has_columns
    return state


def _pack_state(chunk: SimpleNamespace, state: State) -> Tensor:
    """Return `state` in shape (rows, 1, fields), with `argmax` bit-cast because a conversion might round it."""
    dtype = chunk.compute_dtype
    packed = chunk.local_partials.new_zeros(len(chunk.logits), 1, chunk.local_partials.shape[1])
    for index, name in enumerate(chunk.state_fields):
        if name in state:
            packed[..., index] = state[name].to(_INDEX_DTYPES[dtype]).view(dtype) if name == "argmax" else state[name]
    return packed


def _merge_shards(chunk: SimpleNamespace, distribution: Distribution) -> State:
    """Return the merged state of all shards, and renormalize `distribution` over all their classes."""
    shards = dict(zip(chunk.state_fields, chunk.partials.unbind(2), strict=False))
    shard_distribution = distribution.merge_shards(shards["max"], shards["other_terms"])
    state = {}
    if "target_logit" in shards:
        state["target_logit"] = shards["target_logit"].sum(1, keepdim=True)
    if "smoothing_difference" in shards:
        shifts = distribution.shift_logits(shards["max"])
        differences = shards["smoothing_difference"] - multiply_unless_zero(shards["smoothing_sum"], shifts)
        state["smoothing_difference"] = differences.sum(1, keepdim=True)
    if "moment" in shards:
        mean_entropy = (shard_distribution.p * shards["moment"]).sum(1, keepdim=True)
        distribution.entropy = shard_distribution.entropy + mean_entropy
    if "argmax" in shards:
        row_max = shards["max_logit" if "max_logit" in shards else "max"]
        is_candidate = (row_max == row_max.amax(1, keepdim=True)) | row_max.isnan()
        indices = shards["argmax"].view(_INDEX_DTYPES[chunk.compute_dtype])
        state["argmax"] = indices.masked_fill(~is_candidate, chunk.classes).amin(1, keepdim=True)
    return state


def _reduce_rows(chunk: SimpleNamespace, labels: _Labels) -> tuple[Distribution, State]:
    distribution = make_capped_distribution(chunk)
    if chunk.partials is None:
        return distribution, _reduce_shard(chunk, distribution, labels)
    return distribution, _merge_shards(chunk, distribution)


def _count_classes(chunk: SimpleNamespace) -> int:
    return max(chunk.logits.shape[1] if chunk.classes is None else chunk.classes, 1)


def _get_smoothing_weights(chunk: SimpleNamespace) -> Tensor:
    """Return the part of the target that label smoothing gives each column."""
    probability = chunk.label_smoothing / _count_classes(chunk)
    if chunk.weight is None:
        return chunk.logits.new_full(chunk.logits.shape[1:], probability, dtype=chunk.compute_dtype)
    return (chunk.weight if chunk.column_weight is None else chunk.column_weight).double() * probability


def compute_cross_entropy(chunk: SimpleNamespace) -> dict[str, Tensor]:
    labels = _Labels(chunk)
    if chunk.local_partials is not None:
        state = _reduce_shard(chunk, make_capped_distribution(chunk, allows_empty_rows=True), labels)
        return {"local_partials": _pack_state(chunk, state)}
    distribution, state = _reduce_rows(chunk, labels)
    log_prob = distribution.shift_logits(state["target_logit"]) - distribution.log_sum

    # The target is `label_weight * onehot(label)` plus the smoothing weights, whose sum is `smoothing_sum`.
    class_weight = torch.ones_like(log_prob, dtype=torch.float64)
    smoothing_sum = chunk.label_smoothing
    if chunk.weight is not None and len(chunk.weight):
        class_weight = chunk.weight[labels.classes * labels.is_counted].double()
        smoothing_sum = smoothing_sum and smoothing_sum * chunk.weight.double().mean()
    label_weight = class_weight * (1 - chunk.label_smoothing)

    values = {}
    if chunk.with_loss:
        values["loss"] = -multiply_unless_zero(label_weight, log_prob)
        if chunk.label_smoothing:
            values["loss"] += state["smoothing_difference"] + smoothing_sum * distribution.log_sum.double()
        if chunk.z_loss:
            values["loss"] += chunk.z_loss * class_weight * distribution.logsumexp.double().square()
    if chunk.return_stats:
        values["log_prob"] = log_prob
        values["entropy"] = distribution.entropy
        values["logsumexp"] = distribution.logsumexp
        values["argmax"] = state["argmax"]
    if chunk.with_grad:
        p_factor = smoothing_sum + (2 * chunk.z_loss * class_weight * distribution.logsumexp if chunk.z_loss else 0)
        upstream = chunk.grad_output / chunk.divisor
        grad = scale_gradient(chunk, distribution.p, (label_weight + p_factor) * upstream)
        # `expm1` keeps the p - 1 of a confident row.
        label_grad = label_weight * log_prob.expm1() + p_factor * log_prob.double().exp()
        labels.scatter_values(grad, scale_gradient(chunk, label_grad, upstream))
        if chunk.label_smoothing:
            grad -= scale_gradient(chunk, _get_smoothing_weights(chunk), upstream)
        values["out"] = backpropagate_softcap(chunk, grad)
    return zero_ignored_rows(values, labels.is_counted)


def compute_token_stats_gradient(chunk: SimpleNamespace) -> dict[str, Tensor]:
    labels = _Labels(chunk)
    distribution, _ = _reduce_rows(chunk, labels)
    grad = backpropagate_statistics(chunk, distribution)
    if chunk.grad_log_prob is not None:
        log_prob_slope = -distribution.p
        labels.scatter_values(log_prob_slope, -labels.gather_values(distribution.log_p).expm1())
        grad = grad + scale_gradient(chunk, log_prob_slope, chunk.grad_log_prob)
    return zero_ignored_rows({"out": backpropagate_softcap(chunk, grad)}, labels.is_counted)
