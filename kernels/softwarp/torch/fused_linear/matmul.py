"""Computes a linear layer's matrix products with PyTorch, directly into preallocated tensors."""

from functools import cache
from itertools import product
from math import prod
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from softwarp.spec.hardware import AMPERE
from softwarp.torch.fused_linear.schedule import compute_pitch, split_range
from softwarp.torch.tensors import is_autocast_enabled_for

_UPCAST_TILE = 2048  # the height and width of the part of a factor that is converted to float32 at once
_fp16_accumulation_lock = Lock()


class Layer(NamedTuple):
    """Holds a linear layer's input and parameters. Middle axes of `matrix` are positions, each with its own loss."""

    input: Tensor  # (rows, features)
    matrix: Tensor  # (classes, *positions, features)
    bias: Tensor | None

    @property
    def column_count(self) -> int:
        return prod(self.matrix.shape[:-1])

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Return the shape of the labels and of the unreduced loss."""
        return *self.input.shape[:-1], *self.matrix.shape[1:-1]

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return *self.input.shape[:-1], *self.matrix.shape[:-1]

    def cast_to(self, dtype: torch.dtype) -> "Layer":
        return Layer(self.input.to(dtype), self.matrix.to(dtype), None if self.bias is None else self.bias.to(dtype))


def get_matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which `linear` would multiply `tensor` under the current autocast state."""
    if is_autocast_enabled_for(tensor):
        return torch.get_autocast_dtype("cuda" if tensor.is_cuda else "cpu")
    return tensor.dtype


def compute_unfused_logits(layer: Layer, is_float32: bool = False) -> Tensor:
    """Return the whole logits from PyTorch's differentiable `linear`, with the classes on axis 1."""
    dtype = get_matmul_dtype(layer.input)
    if is_float32 and dtype.itemsize < 4:  # `linear` has no `out_dtype`
        with torch.autocast(layer.input.device.type, enabled=False):
            return compute_unfused_logits(layer.cast_to(dtype).cast_to(torch.float32))
    if layer.matrix.dim() == 2:
        return torch.nn.functional.linear(*layer)
    flat_layer = Layer(layer.input, layer.matrix.flatten(0, -2), None if layer.bias is None else layer.bias.flatten())
    return compute_unfused_logits(flat_layer).unflatten(1, layer.matrix.shape[:-1])


def allocate_logits(layer: Layer, row_count: int, column_count: int, dtype: torch.dtype) -> Tensor:
    """Allocate a buffer for logits, whose rows are padded to an aligned pitch."""
    return layer.input.new_empty((row_count, compute_pitch(column_count)), dtype=dtype)


def view_logits(layer: Layer, buffer: Tensor) -> Tensor:
    """Return the part of `buffer` that holds the layer's logits, with the classes on axis 1."""
    return buffer[: len(layer.input), : layer.column_count].unflatten(1, layer.matrix.shape[:-1])


def compute_logits(layer: Layer, buffer: Tensor) -> Tensor:
    logits = view_logits(layer, buffer)
    transposed = layer.matrix.flatten(0, -2).T
    if logits.dtype != transposed.dtype:
        if layer.bias is not None:
            logits.copy_(layer.bias)
        _multiply_matrices(layer.input, transposed, logits.flatten(1), accumulate=layer.bias is not None)
    elif layer.bias is None:
        torch.mm(layer.input, transposed, out=logits.flatten(1))
    else:
        torch.addmm(layer.bias.flatten(), layer.input, transposed, out=logits.flatten(1))
    return logits


def get_gradient_buffer(layer: Layer, logits: Tensor) -> Tensor:
    """Return where to write the gradient of `logits`: themselves, or a new tensor if the factors' dtype is narrower."""
    if logits.dtype == layer.matrix.dtype:
        return logits
    return view_logits(layer, allocate_logits(layer, len(logits), layer.column_count, layer.matrix.dtype))


def compute_input_gradient(layer: Layer, grad: Tensor, out: Tensor, accumulate: bool) -> None:
    _multiply_matrices(grad.flatten(1), layer.matrix.flatten(0, -2), out, accumulate)


def compute_matrix_gradient(layer: Layer, grad: Tensor, out: Tensor, accumulate: bool) -> None:
    _multiply_matrices(grad.flatten(1).T, layer.input, out.flatten(0, -2), accumulate)


def zero_ignored_inputs(layer: Layer, is_counted: Tensor, scratch: Tensor | None = None) -> Layer:
    """Return the layer with zeros for the input of ignored rows: their gradient is 0, but 0 times NaN is NaN.

    The new input reuses the memory of the contiguous tensor `scratch`, if that is given.
    """
    input = layer.input
    out = None if scratch is None else scratch.view(-1).view(input.dtype)[: input.numel()].view(input.shape)
    return layer._replace(input=torch.where(is_counted.unsqueeze(1), input, input.new_zeros(()), out=out))


def compute_bias_gradient(grad: Tensor, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        out.add_(grad.sum(0, dtype=out.dtype))
    else:
        torch.sum(grad, 0, dtype=out.dtype, out=out)


def _multiply_matrices(left: Tensor, right: Tensor, out: Tensor, accumulate: bool) -> None:
    """Write or add `left @ right` to `out`. If `out` has a wider dtype, nothing is rounded to that of the factors."""
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=int(accumulate), out=out)
    elif out.is_meta:  # it has no values to compute, and `out_dtype` has no meta kernel in PyTorch 2.11
        pass
    elif not _supports_out_dtype(out.device, left.dtype):
        _multiply_upcast_tiles(left, right, out, accumulate)
    else:
        # PyTorch refuses a float32 result while this global flag is set. The lock prevents a race on it.
        settings = torch.backends.cuda.matmul
        with _fp16_accumulation_lock:
            was_allowed = left.dtype == torch.float16 and settings.allow_fp16_accumulation
            try:
                if was_allowed:
                    settings.allow_fp16_accumulation = False
                torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(accumulate), out=out)
            finally:
                if was_allowed:
                    settings.allow_fp16_accumulation = True


@cache
def _supports_out_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `addmm` takes `out_dtype`: not on the CPU, nor for bfloat16 below compute capability 8.0."""
    return device.type == "cuda" and (dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) >= AMPERE)


def _multiply_upcast_tiles(left: Tensor, right: Tensor, out: Tensor, accumulate: bool) -> None:
    """Convert the factors to the dtype of `out` one tile at a time, as a whole copy would triple their memory."""
    for inner, columns in product(*(split_range(size, _UPCAST_TILE) for size in right.shape)):
        right_tile = right[inner, columns].to(out.dtype)
        beta = int(accumulate or inner.start > 0)
        for rows in split_range(len(left), _UPCAST_TILE):
            out[rows, columns].addmm_(left[rows, inner].to(out.dtype), right_tile, beta=beta)
