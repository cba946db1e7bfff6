"""Computes the log-probabilities of logits, with masks, a bias, temperatures and classes on any axes."""

from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from softwarp.spec.options import MAX_SCALE, MIN_SCALE
from softwarp_harness.references.accuracy import Array, Axis, Expected, get_namespace
from softwarp_harness.references.precision import upcast

_NEGLIGIBLE_DIFFERENCE = 70  # exp(-70) is below `TINY`


class Logits(NamedTuple):
    """Represents z as `values / temperature`. Dividing last preserves the differences of large logits."""

    values: Array
    temperature: Array
    tolerance_factor: float = 1.0


class ClassesLast:
    """Merges the class axes of an array, in C order, into one last axis, and restores them."""

    def __init__(self, shape: tuple[int, ...], axis: Axis) -> None:
        class_axes = _normalize_axes(axis, len(shape))
        row_axes = [index for index in range(len(shape)) if index not in class_axes]
        self._order = (*row_axes, *class_axes)
        self._transposed_shape = tuple(shape[index] for index in self._order)
        self._row_shape = self._transposed_shape[: len(row_axes)]

    def merge_axes(self, array: Array) -> Array:
        """Return `array` upcast, with its classes on the last axis."""
        class_count = prod(self._transposed_shape[len(self._row_shape) :])
        return upcast(array).transpose(self._order).reshape((*self._row_shape, class_count))

    def restore_axes(self, array: Array) -> Array:
        return array.reshape(self._transposed_shape).transpose(np.argsort(self._order).tolist())

    def reshape_to_rows(self, temperature: Array) -> Array:
        """Return a scalar unchanged, and an array in the shape of the merged array's rows."""
        return temperature.reshape(self._row_shape) if getattr(temperature, "ndim", 0) else temperature


def _normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim)))


def broadcast_temperature(x: Array, axis: Axis, temperature: Array | float) -> Array:
    """Return `temperature` in a shape that broadcasts to `x`. As in the kernels, a value out of range becomes NaN."""
    xp = get_namespace(x)
    values = upcast(temperature, like=x)
    if 0 < values.ndim < x.ndim:
        values = xp.expand_dims(values, _normalize_axes(axis, x.ndim))
    rounded = values.astype(np.float32)
    return xp.where((rounded >= MIN_SCALE) & (rounded <= MAX_SCALE), values, np.nan)


def combine_masks(x: Array, where: Array | None, causal: bool) -> Array:
    """Return a mask of the elements of `x` that neither `where` nor `causal` excludes."""
    xp = get_namespace(x)
    mask = xp.asarray(True if where is None else where)
    if causal:
        query_count, key_count = x.shape[-2:]
        mask = mask & (xp.arange(key_count) <= xp.arange(query_count)[:, None] + (key_count - query_count))
    return mask


def add_bias(x: Array, axis: Axis, temperature: Array, bias: Array, mask: Array) -> Logits:
    """Return z = `x / temperature + bias`, with bounds that allow for its rounding wherever its probability matters."""
    xp = get_namespace(x)
    scaled = x / temperature
    z = xp.where(mask, scaled + upcast(bias, like=x), -np.inf)
    is_significant = z > compute_row_max(z, axis) - _NEGLIGIBLE_DIFFERENCE
    tolerance_factor = _compute_tolerance_factor(xp.where(is_significant, xp.maximum(abs(z), abs(scaled)), 0))
    return Logits(z, temperature / temperature, tolerance_factor)


def _compute_tolerance_factor(z: Array) -> float:
    """Return the factor on the error bounds of a kernel that rounds `z` itself."""
    xp = get_namespace(z)
    return max(1.0, float(xp.where(xp.isfinite(z), abs(z), 0).max()) / 8) if z.size else 1.0


class Distribution(NamedTuple):
    """Holds the last-axis softmax of z, where z is the logits after the temperature and the soft cap."""

    log_p: Array
    logsumexp: Expected
    slope: Array  # the derivative of z with respect to the logits
    tolerance_factor: float


def make_distribution(x: Array, temperature: Array | float, softcap: float | None = None) -> Distribution:
    xp = get_namespace(x)
    temperature = broadcast_temperature(x, -1, temperature)
    logits = Logits(x, temperature)
    slope = 1 / temperature
    if softcap is not None:
        angle = x / temperature / softcap
        z = xp.where(x == -np.inf, x, softcap * xp.tanh(angle))
        logits = Logits(z, temperature / temperature, _compute_tolerance_factor(z))
        slope = slope / xp.cosh(angle) ** 2  # 1 - tanh**2 would cancel
    return Distribution(compute_log_p(logits, -1), compute_logsumexp(logits, -1), slope, logits.tolerance_factor)


def compute_row_max(x: Array, axis: Axis) -> Array:
    """Return the maximum along `axis`, with its axes kept. It is -inf for a row with no elements."""
    if x.size:
        return x.max(axis, keepdims=True)
    return x.sum(axis, keepdims=True) - np.inf


def _shift_logits(logits: Logits, axis: Axis) -> tuple[Array, Array]:
    """Return z - max(z) and its logsumexp, which is log1p of the sum without one of its largest terms."""
    xp = get_namespace(logits.values)
    shifted = (logits.values - compute_row_max(logits.values, axis)) / logits.temperature
    is_max = shifted == 0
    sum_below_max = xp.where(is_max, 0, xp.exp(shifted)).sum(axis, keepdims=True)
    return shifted, xp.log1p(sum_below_max + (is_max.sum(axis, keepdims=True) - 1))


def compute_log_p(logits: Logits, axis: Axis) -> Array:
    shifted, log_sum = _shift_logits(logits, axis)
    return shifted - log_sum


def compute_logsumexp(logits: Logits, axis: Axis) -> Expected:
    """Return logsumexp(z), with its axes kept."""
    row_max = compute_row_max(logits.values, axis)
    log_sum = get_namespace(row_max).where(abs(row_max) == np.inf, 0, _shift_logits(logits, axis)[1])
    row_max = row_max / logits.temperature
    return Expected(row_max + log_sum, abs(row_max) + log_sum, logits.tolerance_factor)


def compute_entropy_terms(log_p: Array) -> Array:
    xp = get_namespace(log_p)
    return xp.where(log_p == -np.inf, 0, -xp.exp(log_p) * log_p)
