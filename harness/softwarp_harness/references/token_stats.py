"""Computes the reference results of token statistics. As in the kernels, a label that is out of range gives NaN."""

from typing import NamedTuple

import numpy as np

from softwarp_harness.references.accuracy import Array, Axis, Expected, get_namespace
from softwarp_harness.references.logits import ClassesLast, Distribution, compute_entropy_terms, make_distribution
from softwarp_harness.references.precision import ignore_float_errors, upcast


class Labels(NamedTuple):
    """Holds boolean masks derived from labels. `is_ignored` and `is_invalid` have a last axis of length 1."""

    one_hot: Array
    is_ignored: Array
    is_invalid: Array

    def mask_rows(self, values: Array) -> Array:
        """Return `values` with 0 in ignored rows, and NaN in rows whose label is out of range."""
        xp = get_namespace(values)
        return xp.where(self.is_ignored, 0, xp.where(self.is_invalid, np.nan, values))


def encode_labels(target: Array, x: Array, ignore_index: int) -> Labels:
    xp = get_namespace(x)
    labels = xp.asarray(target).astype(np.int64)[..., None]
    is_ignored = labels == ignore_index
    one_hot = (labels == xp.arange(x.shape[-1])) & ~is_ignored
    return Labels(one_hot, is_ignored, is_invalid=(labels < 0) | (labels >= x.shape[-1]))


def compute_statistics(x: Array, labels: Labels, distribution: Distribution) -> tuple[Expected, ...]:
    """Return each row's log-probability of its label, entropy, logsumexp and argmax."""
    xp = get_namespace(x)

    def make_row_result(value: Array, magnitude: Array) -> Expected:
        value, magnitude = (xp.where(labels.is_ignored, 0, array)[..., 0] for array in (value, magnitude))
        return Expected(value, magnitude, distribution.tolerance_factor).exempt_far_tail()

    log_prob = labels.mask_rows(xp.where(labels.one_hot, distribution.log_p, 0).sum(-1, keepdims=True))
    entropy = compute_entropy_terms(distribution.log_p).sum(-1, keepdims=True)
    return (
        make_row_result(log_prob, abs(log_prob)),
        make_row_result(entropy, entropy),
        make_row_result(distribution.logsumexp.value, distribution.logsumexp.magnitude),
        Expected(xp.where(labels.is_ignored[..., 0], -1, x.argmax(-1)).astype(np.int64)),
    )


@ignore_float_errors
def token_stats(
    logits: Array,
    target: Array,
    axis: Axis = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: Array | float = 1.0,
) -> tuple[Expected, ...]:
    axes = ClassesLast(logits.shape, axis)
    x = axes.merge_axes(logits)
    distribution = make_distribution(x, axes.reshape_to_rows(temperature), softcap)
    return compute_statistics(x, encode_labels(target, x, ignore_index), distribution)


@ignore_float_errors
def token_stats_backward(
    logits: Array,
    target: Array,
    grad_log_prob: Array | None = None,
    grad_entropy: Array | None = None,
    *,
    axis: Axis = -1,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: Array | float = 1.0,
    grad_logsumexp: Array | None = None,
) -> Expected:
    xp = get_namespace(logits)
    axes = ClassesLast(logits.shape, axis)
    x = axes.merge_axes(logits)
    labels = encode_labels(target, x, ignore_index)
    log_p, _, slope, tolerance_factor = make_distribution(x, axes.reshape_to_rows(temperature), softcap)
    p = xp.exp(log_p)
    entropy_terms = compute_entropy_terms(log_p)
    entropy = entropy_terms.sum(-1, keepdims=True)
    derivatives = (
        (grad_log_prob, Expected(labels.mask_rows(xp.where(labels.one_hot, -xp.expm1(log_p), -p)))),
        (grad_entropy, Expected(entropy_terms - p * entropy, entropy_terms + p * entropy)),
        (grad_logsumexp, Expected(p)),
    )
    grad = Expected(0 * p, tolerance_factor=tolerance_factor)
    for upstream, derivative in derivatives:
        if upstream is not None:
            grad = grad.add_term(derivative.scale_by(upcast(upstream, like=x)[..., None] * slope))
    value, magnitude = (
        axes.restore_axes(xp.where(labels.is_ignored, 0, array)) for array in (grad.value, grad.magnitude)
    )
    return grad._replace(value=value, term_magnitude=magnitude)
