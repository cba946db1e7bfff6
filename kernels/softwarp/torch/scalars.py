"""Converts numeric options. `torch.compile` receives one that changes as a CPU tensor, to avoid recompiling.

The operator reads that tensor, and checks its range, when it runs. A constant stays a number, which a CUDA graph can
capture.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from softwarp.spec.options import check_number
from softwarp.torch.internals import has_static_value

type Scalar = float | Tensor


def to_scalar(name: str, value: Any) -> Scalar:
    """Return the option `name` as a float, or as a CPU tensor if Dynamo traces it as a variable."""
    if torch.compiler.is_dynamo_compiling():
        if isinstance(value, np.ndarray) and not value.ndim:  # Dynamo represents a NumPy scalar as a 0-d array
            return torch.as_tensor(value, dtype=torch.float64, device="cpu")
        if type(value) in (float, int) and not has_static_value(value):
            # Arithmetic keeps the number symbolic, whereas `torch.tensor` would specialize the graph on its value.
            return torch.ones((), dtype=torch.float64, device="cpu") * value
    return check_number(name, value)


def is_dynamic_scalar(tensor: Tensor) -> bool:
    """Return whether `tensor` has the device, shape and dtype of a tensor from `to_scalar`."""
    return tensor.is_cpu and not tensor.dim() and tensor.dtype == torch.float64


def to_python_number(value: Any) -> Any:
    """Unwrap a tensor of one element, which PyTorch accepts in place of a number."""
    is_number = type(value) is int or type(value) is float  # faster than `isinstance` with `Tensor`
    return value if is_number or not isinstance(value, Tensor) else value.item()
