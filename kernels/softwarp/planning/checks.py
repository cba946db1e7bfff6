"""These functions check a call's arrays against their declarations. Each error names the argument."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from softwarp.planning.operands import Operand
from softwarp.spec.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from softwarp.spec.operations import MAX_ENTRIES, Input, Role
from softwarp.spec.options import Axis, Option


def check_dtype(name: str, dtype: str) -> None:
    if dtype not in FLOAT_DTYPES + INTEGER_DTYPES:
        raise TypeError(f"{name} must hold {', '.join(FLOAT_DTYPES)} or integers, not {dtype}")


def check_aligned(array: Operand) -> None:
    strides = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if array.element_count and any(offset % array.itemsize for offset in (array.misalignment_bytes, *strides)):
        raise ValueError(
            f"{array.name} must be aligned to its {array.itemsize}-byte elements: "
            f"its address is {array.misalignment_bytes} modulo 16, and its byte strides are {array.strides}"
        )


def check_shape(array: Operand, shape: tuple[int, ...], description: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{array.name} must have {description}, {shape}, not {array.shape}")


def check_mask(array: Operand) -> None:
    if array.dtype != "bool" and array.element_count:  # NumPy makes an empty list float64
        raise TypeError(f"{array.name} must be boolean, not {array.dtype}")


def check_element_input(declared: Input, array: Operand, first_input: Operand) -> Operand:
    """Check a per-element input, and return it with the shape of `first_input`."""
    if declared.role is Role.MASK:
        check_mask(array)
    if declared.role is Role.BROADCAST and declared.name == "bias" and array.dtype == "bool":
        raise TypeError("bias is added to the logits, so it must not be boolean: pass a mask as `where`")
    if declared.role in (Role.MASK, Role.BROADCAST):
        return array.broadcast_to(first_input.shape)
    check_shape(array, first_input.shape, f"the shape of {first_input.name}")
    if declared.role is Role.LIKE_FIRST_INPUT and array.result_dtype != first_input.result_dtype:
        raise TypeError(
            f"{array.name} must have the dtype of {first_input.name}, {first_input.dtype}, not {array.dtype}"
        )
    return array


def normalize_axes(array: Operand, axis: Axis) -> tuple[int, ...]:
    """Return `axis` as a sorted tuple of non-negative axes of `array`."""
    rank = len(array.shape)
    if axis is None or (rank == 0 and axis in (0, -1)):
        return tuple(range(rank))
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not all(-rank <= index < rank for index in axes):
        raise ValueError(f"axis {axis} is out of range for {array.name}, which has {rank} dimensions")
    if len({index % rank for index in axes}) < len(axes):
        raise ValueError(f"axis {axis} names a dimension twice")
    return tuple(sorted(index % rank for index in axes))


def check_labels(labels: Operand, row_shape: tuple[int, ...], probability_shape: tuple[int, ...] | None) -> None:
    """Check integer labels. `probability_shape` is set if the operation also accepts probabilities."""
    alternative = f" or probabilities of shape {probability_shape}" if probability_shape is not None else ""
    if labels.shape != row_shape:
        raise ValueError(f"{labels.name} must be labels of shape {row_shape}{alternative}, not of shape {labels.shape}")
    if labels.dtype in FLOAT_DTYPES and labels.element_count:
        raise TypeError(f"{labels.name} must be integer labels{alternative and ',' + alternative}, not {labels.dtype}")


def check_indices(
    name: str, shape: tuple[int, ...], dtype: str, input_shape: tuple[int, ...], reduced_axes: tuple[int, ...]
) -> None:
    """Check the `shape` and `dtype` of an array that lists columns for each row of an input of `input_shape`."""
    if len(reduced_axes) != 1:
        raise ValueError(f"{name} needs exactly one axis of classes, not axes {reduced_axes} of shape {input_shape}")
    axis = reduced_axes[0]
    if len(shape) != len(input_shape) or (*shape[:axis], input_shape[axis], *shape[axis + 1 :]) != input_shape:
        raise ValueError(f"{name} must have shape {input_shape} except on axis {axis}, not {shape}")
    if shape[axis] > MAX_ENTRIES:
        raise ValueError(f"{name} must have a size of at most {MAX_ENTRIES} on axis {axis}, not {shape[axis]}")
    if (dtype == "bool" or dtype not in INTEGER_DTYPES) and 0 not in shape:  # NumPy makes an empty list float64
        raise TypeError(f"{name} must have an integer dtype, not {dtype}")


# The checks below read values, so they apply only to host arrays.


def check_label_values(name: str, class_count: int, ignore_index: int, labels: NDArray[Any]) -> None:
    labels = labels.astype(np.int64, copy=False)
    invalid_labels = labels[((labels < 0) | (labels >= class_count)) & (labels != ignore_index)]
    if invalid_labels.size:
        raise IndexError(f"{name} holds the label {invalid_labels[0]}, which is out of range for {class_count} classes")


def check_option_values(option: Option, values: NDArray[Any]) -> None:
    if values.size:
        option.check_value(float(values.min()))
        option.check_value(float(values.max()))
