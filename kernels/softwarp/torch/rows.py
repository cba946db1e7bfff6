"""Prepares shapes and masks for rows of logits, and differentiates the parameters of z = x / temperature + bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softwarp.spec.options import Axis
from softwarp.torch.tensors import get_compute_dtype


def get_reduced_axes(x: Tensor, axis: Axis) -> tuple[int, ...]:
    """Return `axis` as a tuple of non-negative indices into the shape of `x`."""
    ndim = x.dim()
    if axis is None or (not ndim and axis in (0, -1)):
        return tuple(range(ndim))
    axes = axis if isinstance(axis, (tuple, list)) else (axis,)
    if not all(-ndim <= index < ndim for index in axes):
        raise ValueError(f"dim {axis} is out of range for an input of {ndim} dimensions")
    return tuple(index % ndim for index in axes)


def unwrap_single_axis(axes: Sequence[int]) -> Axis:
    """Return an integer for a sequence of one axis, and otherwise a tuple."""
    return axes[0] if len(axes) == 1 else tuple(axes)


def get_row_shape(x: Tensor, axis: Axis, keepdims: bool = False) -> tuple[int, ...]:
    """Return the shape of a reduction of `x` along `axis`."""
    reduced_axes = get_reduced_axes(x, axis)
    return tuple(
        1 if index in reduced_axes else size
        for index, size in enumerate(x.shape)
        if keepdims or index not in reduced_axes
    )


def check_per_row_shape(name: str, values: Tensor, x: Tensor, axis: Axis) -> None:
    row_shape = get_row_shape(x, axis)
    keepdims_shape = get_row_shape(x, axis, keepdims=True)
    shape = tuple(values.shape)
    if shape and shape != row_shape and shape != keepdims_shape:
        raise ValueError(
            f"{name} must have shape (), or one value for each row in shape {row_shape} or {keepdims_shape}, "
            f"not {shape}"
        )


def broadcast_per_row(name: str, values: Any, x: Tensor, axis: Axis) -> Any:
    """Reshape a tensor with one value for each row so that it broadcasts to `x`. A scalar is returned unchanged."""
    if not isinstance(values, Tensor) or not values.dim():
        return values
    check_per_row_shape(name, values, x, axis)
    return values.to(x.device).reshape(get_row_shape(x, axis, keepdims=True))


def combine_masks(x: Tensor, where: Tensor | None, causal: bool) -> Tensor | None:
    """Return the mask of the elements that both `where` and `causal` include, or None if neither is set."""
    where = None if where is None else where.to(x.device)
    if not causal:
        return where
    query_count, key_count = x.shape[-2:]
    causal_mask = torch.ones(query_count, key_count, dtype=torch.bool, device=x.device).tril(key_count - query_count)
    return causal_mask if where is None else causal_mask & where


def apply_mask(mask: Tensor | None, values: Tensor, fill_value: float = 0.0) -> Tensor:
    """Replace `values` by `fill_value` where `mask` is false. A `mask` of None includes every element."""
    return values if mask is None else torch.where(mask, values, fill_value)


def zero_non_finite(values: Tensor) -> Tensor:
    """Replace NaN and infinities by 0, so that a product with a factor of 0 is 0."""
    return values.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def is_one(temperature: Any) -> bool:
    return not isinstance(temperature, Tensor) and temperature == 1


def compute_row_center(x: Tensor, grad_x: Tensor, axis: Axis) -> Tensor | None:
    """Return each row's largest logit among those with a nonzero gradient, which excludes masked ones."""
    return apply_mask(grad_x != 0, x.detach(), -torch.inf).amax(axis, keepdim=True) if x.numel() else None


def compute_scale_gradient(x: Tensor, grad_x: Tensor, axis: Axis, center: Tensor | None) -> Tensor:
    """Return each row's gradient with respect to the logarithm of a factor that multiplies `x`.

    If a row of `grad_x` sums to 0, any `center` may be subtracted from its logits. That preserves the differences
    between large logits.
    """
    offsets = x.to(get_compute_dtype(x))
    if center is not None:
        offsets = offsets - zero_non_finite(center)
    return (grad_x * zero_non_finite(offsets)).sum(axis, keepdim=True)


def compute_temperature_gradient(temperature: Tensor, grad_scale: Tensor) -> Tensor:
    """Convert the result of `compute_scale_gradient` to the gradient of `temperature`."""
    total = grad_scale.reshape(temperature.shape) if temperature.dim() else grad_scale.sum()
    divisor = apply_mask(temperature > 0, temperature, 1.0)  # an ignored row may have an invalid temperature
    return (-total.to(temperature.device) / divisor).to(temperature.dtype)


def backpropagate_temperature(
    temperature: Tensor, x: Tensor, grad_x: Tensor, axis: Axis, is_shift_invariant: bool
) -> Tensor:
    """Return the gradient of a `temperature` that divides `x`.

    `is_shift_invariant` states that adding a constant to a row of `x` does not change the result.
    """
    center = compute_row_center(x, grad_x, axis) if is_shift_invariant else None
    return compute_temperature_gradient(temperature, compute_scale_gradient(x, grad_x, axis, center))


def compute_bias_gradient(bias: Tensor, grad_z: Tensor) -> Tensor:
    return grad_z.to(torch.promote_types(grad_z.dtype, bias.dtype)).sum_to_size(bias.shape).to(bias)
