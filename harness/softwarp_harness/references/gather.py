"""Computes the reference results of `gather_log_softmax`. As in the kernels, an index out of range gives NaN."""

import numpy as np

from softwarp_harness.references.accuracy import Array, Expected, get_namespace
from softwarp_harness.references.logits import ClassesLast, make_distribution
from softwarp_harness.references.precision import ignore_float_errors, upcast


def _decode_indices(indices: Array, x: Array, axis: int, ignore_index: int) -> tuple[Array, Array, Array]:
    """Return, with `axis` last, a valid column for each index and the masks of ignored and out-of-range indices."""
    xp = get_namespace(x)
    indices = xp.moveaxis(xp.asarray(indices), axis, -1).astype(np.int64)
    is_ignored = indices == ignore_index
    is_invalid = ((indices < 0) | (indices >= x.shape[-1])) & ~is_ignored
    return xp.where(is_ignored | is_invalid, 0, indices), is_ignored, is_invalid


@ignore_float_errors
def gather_log_softmax(
    logits: Array,
    indices: Array,
    axis: int = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: Array | float = 1.0,
) -> Expected:
    xp = get_namespace(logits)
    axes = ClassesLast(logits.shape, axis)
    x = axes.merge_axes(logits)
    columns, is_ignored, is_invalid = _decode_indices(indices, x, axis, ignore_index)
    distribution = make_distribution(x, axes.reshape_to_rows(temperature), softcap)
    log_probs = xp.where(is_invalid, np.nan, xp.take_along_axis(distribution.log_p, columns, -1))
    log_probs = xp.moveaxis(xp.where(is_ignored, 0, log_probs), -1, axis)
    return Expected(log_probs, tolerance_factor=distribution.tolerance_factor).exempt_far_tail()


@ignore_float_errors
def gather_log_softmax_backward(
    grad: Array,
    logits: Array,
    indices: Array,
    axis: int = -1,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: Array | float = 1.0,
) -> Expected:
    """Return the sum over the indices of grad * (onehot(index) - p). Its error is relative to those terms."""
    xp = get_namespace(logits)
    axes = ClassesLast(logits.shape, axis)
    x = axes.merge_axes(logits)
    columns, is_ignored, is_invalid = _decode_indices(indices, x, axis, ignore_index)
    log_p, _, slope, tolerance_factor = make_distribution(x, axes.reshape_to_rows(temperature), softcap)
    grad = xp.where(is_ignored, 0, xp.where(is_invalid, np.nan, xp.moveaxis(upcast(grad, like=x), axis, -1)))
    # Only the most probable column has a 1 - p that can cancel, so its other terms are summed directly.
    max_column = xp.nan_to_num(log_p).argmax(-1)[..., None]
    is_max = xp.arange(x.shape[-1]) == max_column
    row_offsets = xp.arange(0, x.size, x.shape[-1]).reshape(max_column.shape)

    def compute_terms(weights: Array) -> tuple[Array, Array]:
        """Return the terms that a column gets from the indices that select it, and from the others."""
        own = xp.zeros(x.size, x.dtype)
        xp.add.at(own, (row_offsets + columns).ravel(), weights.ravel())
        own = own.reshape(x.shape)
        others_of_max = xp.where(columns == max_column, 0, weights).sum(-1, keepdims=True)
        others = xp.where(is_max, others_of_max, weights.sum(-1, keepdims=True) - own)
        return own * -xp.expm1(log_p), others * xp.exp(log_p)

    is_zero_row = is_ignored.all(-1, keepdims=True)
    has_invalid = is_invalid.any(-1, keepdims=True)
    value, magnitude = (
        axes.restore_axes(xp.where(is_zero_row, 0, xp.where(has_invalid, np.nan, array * slope)))
        for array in (xp.subtract(*compute_terms(grad)), xp.add(*compute_terms(abs(grad))))
    )
    return Expected(value, magnitude, tolerance_factor)
