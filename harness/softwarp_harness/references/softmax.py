"""Computes the reference results of the softmax family."""

from functools import partial
from typing import Any

import numpy as np

from softwarp.ops.softmax import DOMINANT_PROBABILITY
from softwarp_harness.references.accuracy import Array, Axis, Expected, get_namespace
from softwarp_harness.references.logits import (
    Logits,
    add_bias,
    broadcast_temperature,
    combine_masks,
    compute_entropy_terms,
    compute_log_p,
    compute_logsumexp,
    compute_row_max,
)
from softwarp_harness.references.precision import ignore_float_errors, upcast


def _make_logits(
    x: Array,
    axis: Axis,
    *,
    temperature: Array | float = 1.0,
    where: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
) -> tuple[Logits, Array | None]:
    """Return the logits and their mask, which is None without `where`, `bias` or `causal`."""
    x = upcast(x)
    temperature = broadcast_temperature(x, axis, temperature)
    if where is None and bias is None and not causal:
        return Logits(x, temperature), None
    mask = combine_masks(x, where, causal)
    if bias is not None:
        return add_bias(x, axis, temperature, bias, mask), mask
    return Logits(get_namespace(x).where(mask, x, -np.inf), temperature), mask


@ignore_float_errors
def log_softmax(x: Array, axis: Axis = -1, **options: Any) -> Expected:
    logits, mask = _make_logits(x, axis, **options)
    log_p = compute_log_p(logits, axis)
    if mask is not None:
        is_empty = compute_row_max(logits.values, axis) / logits.temperature == -np.inf
        log_p = get_namespace(log_p).where(mask & ~is_empty, log_p, -np.inf)
    return Expected(log_p, tolerance_factor=logits.tolerance_factor)


@ignore_float_errors
def softmax(x: Array, axis: Axis = -1, **options: Any) -> Expected:
    log_p = log_softmax(x, axis, **options)
    return log_p._replace(value=get_namespace(x).exp(log_p.value))


@ignore_float_errors
def logsumexp(x: Array, axis: Axis = -1, *, keepdims: bool = False, **options: Any) -> Expected:
    result = compute_logsumexp(_make_logits(x, axis, **options)[0], axis)
    if keepdims:
        return result
    return result._replace(value=result.value.squeeze(axis), term_magnitude=result.magnitude.squeeze(axis))


@ignore_float_errors
def weighted_logsumexp(a: Array, b: Array, axis: Axis = -1) -> tuple[Expected, Expected]:
    """Return log|sum(b * exp(a))| and the sum's sign, for `a` below +inf. Cancellation widens the error bound."""
    xp = get_namespace(a)
    b = upcast(b, like=a)
    a = xp.where(b == 0, -np.inf, upcast(a))
    row_max = xp.nan_to_num(compute_row_max(a, axis), neginf=0)
    terms = b * xp.exp(a - row_max)
    total = terms.sum(axis)
    log_sum = xp.log(abs(total))
    row_max = row_max.squeeze(axis)
    magnitude = abs(row_max) + abs(log_sum) + abs(terms).sum(axis) / abs(total)
    return Expected(row_max + log_sum, magnitude), Expected(xp.sign(total))


@ignore_float_errors
def softmax_entropy(x: Array, axis: Axis = -1, **options: Any) -> Expected:
    log_p = log_softmax(x, axis, **options)
    # A NaN temperature propagates even to a fully masked row.
    temperature = broadcast_temperature(x, axis, options.get("temperature", 1.0))
    return log_p._replace(value=(compute_entropy_terms(log_p.value) + 0 * temperature).sum(axis)).exempt_far_tail()


def _backpropagate_softmax(
    grad: Array,
    p: Array,
    axis: Axis,
    is_log: bool,
    *,
    temperature: Array | float = 1.0,
    where: Array | None = None,
    causal: bool = False,
) -> Expected:
    xp = get_namespace(grad)
    mask = combine_masks(grad, where, causal)
    grad = xp.where(mask, upcast(grad), 0)
    p = xp.where(mask, p, 0)
    grad_log_p = grad if is_log else grad * p
    # A dominant element excludes its own term from the sum, and takes its 1 - p from the other probabilities.
    is_dominant = p > DOMINANT_PROBABILITY
    other_p = xp.where(is_dominant, 0, p).sum(axis, keepdims=True)
    other_grad = xp.where(is_dominant, 0, grad_log_p).sum(axis, keepdims=True)
    total_grad = grad_log_p.sum(axis, keepdims=True)
    value = xp.where(is_dominant, grad_log_p * other_p - p * other_grad, grad_log_p - p * total_grad)
    magnitude = abs(grad_log_p) + abs(p) * abs(grad_log_p).sum(axis, keepdims=True)
    temperature = broadcast_temperature(grad, axis, temperature)
    return Expected(xp.where(mask, value / temperature, 0), xp.where(mask, magnitude / temperature, 0))


@ignore_float_errors
def softmax_backward(grad: Array, y: Array, axis: Axis = -1, **options: Any) -> Expected:
    return _backpropagate_softmax(grad, upcast(y), axis, is_log=False, **options)


@ignore_float_errors
def log_softmax_backward(grad: Array, y: Array, axis: Axis = -1, **options: Any) -> Expected:
    return _backpropagate_softmax(grad, get_namespace(y).exp(upcast(y)), axis, is_log=True, **options)


def masked_softmax(x: Array, where: Array) -> Expected:
    return softmax(x, where=where)


def masked_softmax_backward(grad: Array, y: Array, where: Array) -> Expected:
    return softmax_backward(grad, y, where=where)


causal_softmax = partial(softmax, causal=True)
causal_softmax_backward = partial(softmax_backward, causal=True)
