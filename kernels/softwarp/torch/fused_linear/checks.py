"""Validates the arguments of the fused layer's public functions."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from softwarp.ops.losses import DIVISOR, REDUCTION
from softwarp.planning.checks import check_indices
from softwarp.torch.fused_linear.call import FusedCall
from softwarp.torch.fused_linear.matmul import Layer, get_matmul_dtype
from softwarp.torch.internals import all_gather
from softwarp.torch.losses import check_no_grad
from softwarp.torch.scalars import Scalar, to_scalar
from softwarp.torch.tensors import check_floating_point, check_tensor, is_autocast_enabled_for, is_eager

TEACHER_NAMES = "teacher_input", "teacher_weight", "teacher_bias"


def validate_layer(layer: Layer, names: tuple[str, str, str] = ("input", "linear_weight", "linear_bias")) -> Layer:
    """Check the layer's tensors, whose parameter names are `names`, and cast them as autocast requires."""
    input, matrix, bias = layer
    input_name, matrix_name, bias_name = names
    check_floating_point(input_name, input)
    check_floating_point(matrix_name, matrix)
    if bias is not None:
        check_floating_point(bias_name, bias)
    if input.is_nested:
        raise TypeError(f"{input_name} must not be nested: got layout {input.layout}; pass `{input_name}.values()`")
    if not input.dim() or matrix.dim() < 2 or matrix.shape[-1] != input.shape[-1]:
        raise ValueError(
            f"{matrix_name} must have shape (classes, features) for {input_name} of shape (..., features): "
            f"got {tuple(matrix.shape)} and {tuple(input.shape)}"
        )
    if bias is not None and bias.shape != matrix.shape[:-1]:
        raise ValueError(f"{bias_name} must have shape {tuple(matrix.shape[:-1])}, not {tuple(bias.shape)}")
    for name, tensor in ((matrix_name, matrix), (bias_name, bias)):
        if tensor is None:
            continue
        if tensor.device != input.device or (tensor.dtype != input.dtype and not is_autocast_enabled_for(input)):
            raise TypeError(f"{name} must be {input.dtype} on {input.device}, not {tensor.dtype} on {tensor.device}")
    # The engine casts float32 tensors itself, which saves memory and leaves their gradients unrounded.
    dtype = get_matmul_dtype(input)
    return Layer(*(tensor if tensor is None or tensor.dtype == torch.float32 else tensor.to(dtype) for tensor in layer))


def check_target(layer: Layer, target: Tensor, allows_probabilities: bool) -> None:
    check_tensor("target", target)
    if target.is_nested:
        raise TypeError(f"target must not be nested: got layout {target.layout}; pass `target.values()`")
    is_soft = target.is_floating_point()
    if target.shape != (layer.logits_shape if is_soft else layer.row_shape) or (is_soft and not allows_probabilities):
        alternative = f" or probabilities of shape {layer.logits_shape}" if allows_probabilities else ""
        raise ValueError(
            f"target must be labels of shape {layer.row_shape}{alternative}, "
            f"not {target.dtype} of shape {tuple(target.shape)}"
        )


def check_teacher(layer: Layer, teacher: Layer, row_mask: Tensor | None) -> None:
    if layer.logits_shape != teacher.logits_shape or layer.matrix.dim() != teacher.matrix.dim():
        raise ValueError(
            f"teacher_input and teacher_weight must give logits of shape {layer.logits_shape}, "
            f"not {teacher.logits_shape}"
        )
    if teacher.input.device != layer.input.device:
        raise TypeError(f"teacher_input must be on {layer.input.device}, not on {teacher.input.device}")
    if row_mask is None:
        return
    check_tensor("row_mask", row_mask)
    if row_mask.dtype != torch.bool:
        raise TypeError(f"row_mask must be boolean, not {row_mask.dtype}")
    if row_mask.shape != layer.row_shape:
        raise ValueError(f"row_mask must have one value for each row, {layer.row_shape}, not {tuple(row_mask.shape)}")


def check_layer_indices(layer: Layer, indices: Tensor) -> None:
    check_tensor("indices", indices)
    if indices.is_nested:
        raise TypeError(f"indices must not be nested: got layout {indices.layout}; pass `indices.values()`")
    if layer.matrix.dim() != 2:
        raise ValueError(f"linear_weight must have shape (classes, features), not {tuple(layer.matrix.shape)}")
    if indices.is_floating_point():
        raise TypeError(f"indices must have an integer dtype, not {indices.dtype}")
    dtype = str(indices.dtype).removeprefix("torch.")
    check_indices("indices", tuple(indices.shape), dtype, layer.logits_shape, (layer.input.dim() - 1,))


def check_ranks_have_same_rows(call: FusedCall) -> None:
    """Raise ValueError on all ranks that share the classes, unless their row counts and label checksums are equal.

    Otherwise a data-parallel call would mix the states of unrelated rows, or wait for a collective forever.
    """
    labels = call.row_mask if call.target is None else call.target
    summary = torch.full((1, 2), len(call.input), device=call.input.device)
    if labels is not None:
        summary[0, 1] = (labels.flatten().long() * torch.arange(1, labels.numel() + 1, device=labels.device)).sum()
    row_counts, checksums = all_gather(summary, call.rank_count, call.group_name).T.tolist()
    if len(set(row_counts)) > 1 or len(set(checksums)) > 1:
        raise ValueError(
            f"linear_weight is sharded by class, so all its ranks need the same rows: got row counts {row_counts} and "
            f"label checksums {checksums}. For each rank's own batch, pass DTensors or the unsharded weight"
        )


def validate_temperature(layer: Layer, temperature: Any) -> dict[str, Any]:
    """Return the keyword argument of `FusedCall` that holds `temperature`, which depends on its type."""
    if not isinstance(temperature, Tensor):
        return {"temperature": to_scalar("temperature", temperature)}
    keepdim_shape = *layer.input.shape[:-1], 1, *layer.matrix.shape[1:-1]
    if temperature.dim() and temperature.shape != layer.row_shape and temperature.shape != keepdim_shape:
        raise ValueError(
            f"temperature must have shape (), or one value for each row in shape {layer.row_shape} or {keepdim_shape}, "
            f"not {tuple(temperature.shape)}"
        )
    return {"temperature_tensor": temperature.reshape(layer.row_shape) if temperature.dim() else temperature}


def requests_float32_logits(layer: Layer, logits_dtype: Any) -> bool:
    """Check `logits_dtype`, and return whether it is float32."""
    matmul_dtype = get_matmul_dtype(layer.input)
    if logits_dtype is not None and not isinstance(logits_dtype, torch.dtype):
        raise TypeError(f"logits_dtype must be a torch.dtype or None, not {logits_dtype!r}")
    if logits_dtype not in (None, torch.float32, matmul_dtype):
        raise ValueError(
            f"logits_dtype must be torch.float32 or the dtype of the product, {matmul_dtype}, not {logits_dtype}"
        )
    return logits_dtype == torch.float32


def validate_memory_limit(limit: Any) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real):
        raise TypeError(f"memory_limit must be a number of bytes, not {limit!r}")
    if not limit >= 0:  # type: ignore[operator]
        raise ValueError(f"memory_limit must be a number of bytes, not {limit}")
    return int(min(limit, 2**62))  # type: ignore[call-overload]


def validate_divisor(divisor: Any, reduction: str, is_weighted: bool = False) -> Scalar | None:
    REDUCTION.check_value(reduction)
    if divisor is None:
        return None
    if reduction != "mean":
        raise ValueError(f"divisor needs the reduction 'mean', not {reduction!r}")
    if not isinstance(divisor, Tensor):
        divisor = to_scalar("divisor", divisor)
    if not isinstance(divisor, Tensor):
        return DIVISOR.check_value(divisor)
    check_no_grad(divisor=divisor)
    if divisor.dim():
        raise ValueError(f"divisor must have shape (), not {tuple(divisor.shape)}")
    if divisor.is_cpu and not is_weighted and is_eager(divisor):  # class weights may have any sum
        DIVISOR.check_value(float(divisor))
    return divisor
