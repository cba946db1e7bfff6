"""Classifies tensor arguments, and selects the implementation that can read them."""

import sys
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from softwarp.torch import internals
from softwarp.torch.internals import any_requires_grad, has_storage, is_intercepting_operators, is_zero_tensor

_BUILTIN_TENSOR_TYPES = Tensor, torch.nn.Parameter
_SUPPORTED_DEVICE_TYPES = "cuda", "cpu", "meta"


class DispatchPath(Enum):
    KERNELS = auto()  # softwarp's operators
    DTENSOR = auto()  # softwarp's operators, on each rank's shards
    DECOMPOSITION = auto()  # PyTorch's own functions


def select_dispatch_path(*values: Any) -> DispatchPath:
    """Return the path that supports every tensor in `values`. Other values are ignored."""
    path = DispatchPath.KERNELS
    for value in values:
        if not isinstance(value, Tensor):
            continue
        if value.is_nested or value.layout != torch.strided or value.device.type not in _SUPPORTED_DEVICE_TYPES:
            return DispatchPath.DECOMPOSITION
        if type(value) in _BUILTIN_TENSOR_TYPES:
            continue
        if is_dtensor(value):
            path = DispatchPath.DTENSOR
        elif not _accepts_custom_operators(value):
            return DispatchPath.DECOMPOSITION
    return path


def is_dtensor(value: Any) -> bool:
    return _is_instance_if_imported(value, "torch.distributed.tensor", "DTensor")


def gather_dtensor(value: Any) -> Any:
    """Return the full tensor of a DTensor, and any other value unchanged."""
    return value.full_tensor() if is_dtensor(value) else value


def _accepts_custom_operators(tensor: Tensor) -> bool:
    """Return False for a subclass that interprets operators itself, since it knows only PyTorch's."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        or isinstance(tensor, internals.TRACING_TENSOR_TYPES)
        or _is_instance_if_imported(tensor, *internals.ASYNC_COLLECTIVE_TENSOR)
    )


def _is_instance_if_imported(value: Any, module_name: str, class_name: str) -> bool:
    """Test the type of `value` without importing a module that is slow to load or missing from some builds."""
    return module_name in sys.modules and isinstance(value, getattr(sys.modules[module_name], class_name))


def is_eager(*values: Any) -> bool:
    """Return whether a kernel can read each tensor in `values` directly, and no tracer or transform is active."""
    if is_intercepting_operators():
        return False
    for value in values:
        if type(value) in _BUILTIN_TENSOR_TYPES:
            if (
                not (value.is_cuda or value.is_cpu)
                or value.is_nested
                or value.is_neg()
                or is_zero_tensor(value)
                or not has_storage(value)
            ):
                return False
        elif isinstance(value, Tensor):
            return False
    return True


def is_grad_required(*values: Any) -> bool:
    """Return whether autograd must record a call on `values`."""
    return any_requires_grad(*values) and torch.is_grad_enabled()


def is_autocast_enabled_for(tensor: Tensor) -> bool:
    """Return whether autocast is on for the device of `tensor` and applies to its dtype."""
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu") and tensor.dtype != torch.float64


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_floating_point(name: str, value: Any) -> None:
    if type(value) is not Tensor:
        check_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
