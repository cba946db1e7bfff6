"""Computes distillation and cross-entropy on probabilities, and provides helpers for all losses."""

from math import log, log1p
from types import SimpleNamespace

import torch
from torch import Tensor

from softwarp.torch.cpu.chunks import pack_local_partials
from softwarp.torch.cpu.distribution import Distribution, multiply_unless_zero
from softwarp.torch.cpu.softmax import backpropagate_log_softmax, get_temperature, scale_gradient
from softwarp.torch.decompositions import compute_divergence_terms, scale_logits


def compute_divisor(call: SimpleNamespace, row_count: int) -> Tensor:
    """Return the float64 divisor of the summed loss, or NaN if that is 0."""
    if call.reduction != "mean":
        divisor = 1
    elif call.divisor is not None:
        divisor = call.divisor
    elif getattr(call, "row_mask", None) is not None:
        divisor = call.row_mask.sum()
    elif hasattr(call, "target") and call.target.shape != call.logits.shape:
        labels = call.target.long()
        labels = labels[labels != call.ignore_index]
        divisor = len(labels) if call.weight is None else call.weight[labels].sum(dtype=torch.float64)
    else:
        divisor = row_count
    return torch.tensor(float(divisor) or torch.nan, dtype=torch.float64, device="cpu")


def make_capped_distribution(chunk: SimpleNamespace, allows_empty_rows: bool = False) -> Distribution:
    logits = chunk.logits.to(chunk.compute_dtype)
    if chunk.softcap is None:
        return Distribution(logits, get_temperature(chunk), allows_empty_rows)
    return Distribution(scale_logits(logits, 1, get_temperature(chunk), chunk.softcap), 1.0, allows_empty_rows)


def backpropagate_softcap(chunk: SimpleNamespace, grad: Tensor) -> Tensor:
    if chunk.softcap is None:
        return grad
    angle = chunk.logits.to(chunk.compute_dtype) / get_temperature(chunk) / chunk.softcap
    return grad * angle.cosh_().reciprocal_().square_()  # 1 - tanh^2 would cancel


def zero_ignored_rows(values: dict[str, Tensor], is_counted: Tensor | None) -> dict[str, Tensor]:
    if is_counted is None or is_counted.all():
        return values
    ignored_rows = (~is_counted[:, 0]).nonzero()[:, 0]
    return {name: value.index_fill(0, ignored_rows, -1 if name == "argmax" else 0) for name, value in values.items()}


def compute_soft_cross_entropy(chunk: SimpleNamespace) -> dict[str, Tensor]:
    distribution = make_capped_distribution(chunk)
    q = chunk.target.to(chunk.compute_dtype)
    if chunk.label_smoothing:
        q = q * (1 - chunk.label_smoothing) + chunk.label_smoothing / max(q.shape[1], 1)
    if chunk.weight is not None:
        q = q * chunk.weight.double()
    values = {}
    if chunk.with_loss:
        values["loss"] = -multiply_unless_zero(q, distribution.log_p).sum(1, keepdim=True)
        if chunk.z_loss:
            values["loss"] += chunk.z_loss * distribution.logsumexp.double().square()
    if chunk.with_grad:
        grad = backpropagate_log_softmax(-q, distribution.p)
        if chunk.z_loss:
            grad += distribution.p * (2 * chunk.z_loss * distribution.logsumexp)
        values["out"] = scale_gradient(chunk, backpropagate_softcap(chunk, grad), chunk.grad_output / chunk.divisor)
    return values


def compute_distillation(chunk: SimpleNamespace) -> dict[str, Tensor]:
    """Compute the loss and its gradient, or a state of a shard of the classes.

    The first state has each distribution's `max` and `log_sum`, and the KL divergence within the shard. The second has
    the shard's part of each divergence from the mixture.
    """
    beta = chunk.beta
    is_first_reduction = chunk.local_partials is not None and chunk.partials is None
    teacher_chunk = SimpleNamespace(**vars(chunk) | {"logits": chunk.teacher_logits, "softcap": chunk.teacher_softcap})
    student, teacher = (make_capped_distribution(source, is_first_reduction) for source in (chunk, teacher_chunk))
    shard_divergences = None if chunk.partials is None else _merge_divergences(chunk, student, teacher)
    terms = _list_divergence_terms(student, teacher, beta)
    sums = [summands.sum(1, keepdim=True) for summands in shard_divergences or terms]
    if is_first_reduction:
        return pack_local_partials(chunk, student.max, student.log_sum, teacher.max, teacher.log_sum, sums[0])
    if chunk.local_partials is not None:
        return pack_local_partials(chunk, *sums)
    values = {}
    if chunk.with_loss:
        values["loss"] = (sums[0] if beta in (0, 1) else (1 - beta) * sums[0] + beta * sums[1]).clamp(min=0)
    if chunk.with_grad:
        if not beta:
            grad = student.p - teacher.p
        else:
            grad = (
                terms[0] - student.p * sums[0] if shard_divergences else backpropagate_log_softmax(terms[0], student.p)
            )
            grad *= 1 if beta == 1 else 1 - beta
        values["out"] = scale_gradient(chunk, backpropagate_softcap(chunk, grad), chunk.grad_output / chunk.divisor)
    return zero_ignored_rows(values, chunk.row_mask)


def _list_divergence_terms(student: Distribution, teacher: Distribution, beta: float) -> list[Tensor]:
    """Return the terms of one KL divergence, or those of the student's and of the teacher's from their mixture."""
    if beta in (0, 1):
        first, second = (student, teacher) if beta else (teacher, student)
        return [compute_divergence_terms(first.log_p, second.log_p)]
    log_mixture = torch.logaddexp(teacher.log_p + log(beta), student.log_p + log1p(-beta))
    log_mixture = torch.where(student.log_p == teacher.log_p, student.log_p, log_mixture)  # so the loss is 0
    return [compute_divergence_terms(distribution.log_p, log_mixture) for distribution in (student, teacher)]


def _merge_divergences(chunk: SimpleNamespace, student: Distribution, teacher: Distribution) -> list[Tensor] | None:
    """Renormalize both distributions, and return each shard's part of each divergence if the states have it."""
    fields = chunk.partials.unbind(2)
    student_shards = student.merge_shards(*fields[:2])
    teacher_shards = teacher.merge_shards(*fields[2:4])
    if 0 < chunk.beta < 1:
        return None if chunk.second_partials is None else list(chunk.second_partials.unbind(2)[:2])
    # By the chain rule, the divergence is that between the shards plus the mean of those within them.
    probabilities = (student_shards if chunk.beta else teacher_shards).p
    within_shards = torch.where(fields[4].isposinf(), fields[4], probabilities * fields[4])
    return [_list_divergence_terms(student_shards, teacher_shards, chunk.beta)[0] + within_shards]
