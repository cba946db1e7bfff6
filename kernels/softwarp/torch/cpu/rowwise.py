"""Evaluates a row operation's formula on a matrix, whatever the axes and strides of its tensors."""

from math import prod
from types import SimpleNamespace

import torch
from torch import Tensor

from softwarp.ops import softmax as softmax_ops
from softwarp.ops.cross_entropy import CROSS_ENTROPY
from softwarp.ops.distillation import DISTILLATION
from softwarp.ops.gather import GATHER_LOG_SOFTMAX, GATHER_LOG_SOFTMAX_BACKWARD
from softwarp.ops.soft_cross_entropy import SOFT_CROSS_ENTROPY
from softwarp.ops.token_stats import STATISTICS_BACKWARD, TOKEN_STATS_BACKWARD
from softwarp.spec.operations import Features, Input, Output, Per, Role, RowOperation, get_live_fields
from softwarp.torch.cpu import gather, labels, losses, softmax
from softwarp.torch.cpu.chunks import iterate_chunks
from softwarp.torch.rows import combine_masks, get_reduced_axes, get_row_shape

_WITHOUT_ROWS = Per.COLUMN, Per.CLASS, Per.CALL

# Each formula takes a chunk of the call, and returns its results by their declared names.
_FORMULAS = {
    softmax_ops.SOFTMAX: softmax.compute_softmax,
    softmax_ops.LOG_SOFTMAX: softmax.compute_log_softmax,
    softmax_ops.LOGSUMEXP: softmax.compute_logsumexp,
    softmax_ops.SOFTMAX_ENTROPY: softmax.compute_softmax_entropy,
    softmax_ops.SOFTMAX_BACKWARD: softmax.compute_softmax_gradient,
    softmax_ops.LOG_SOFTMAX_BACKWARD: softmax.compute_log_softmax_gradient,
    STATISTICS_BACKWARD: softmax.compute_statistics_gradient,
    TOKEN_STATS_BACKWARD: labels.compute_token_stats_gradient,
    GATHER_LOG_SOFTMAX: gather.compute_gather_log_softmax,
    GATHER_LOG_SOFTMAX_BACKWARD: gather.compute_gather_log_softmax_gradient,
    CROSS_ENTROPY: labels.compute_cross_entropy,
    SOFT_CROSS_ENTROPY: losses.compute_soft_cross_entropy,
    DISTILLATION: losses.compute_distillation,
}


def evaluate_rowwise(operation: RowOperation, call: SimpleNamespace, results: dict[str, Tensor]) -> None:
    """Evaluate `operation` on chunks of rows, and write into the preallocated tensors in `results`."""
    first_input = getattr(call, operation.inputs[0].name)
    if operation.soft_target_operation and call.target.shape == first_input.shape:
        operation = operation.soft_target_operation
    layout = _MatrixLayout(first_input, call.axis)
    if getattr(call, "causal", False):
        call.where = combine_masks(first_input, call.where, causal=True)
    state_fields = get_live_fields(operation.states[0], Features(compile_flags=call.compile_flags))
    call.state_fields = [field.name for field in state_fields]
    inputs = {
        declaration.name: layout.reshape_to_matrix(declaration, tensor)
        for declaration in operation.inputs
        if isinstance(tensor := getattr(call, declaration.name), Tensor) and declaration.per not in _WITHOUT_ROWS
    }
    is_reduced = getattr(call, "reduction", "none") != "none"
    if hasattr(call, "reduction"):
        call.divisor = losses.compute_divisor(call, layout.row_count if layout.column_count else 0)
    row_results = results.copy()
    if is_reduced and "loss" in results:
        row_results["loss"] = first_input.new_empty(layout.row_count, dtype=torch.float64)
    outputs = {name: layout.reshape_to_matrix(operation.arrays[name], tensor) for name, tensor in row_results.items()}

    for rows, chunk in iterate_chunks(call, inputs, layout.row_count, layout.column_count):
        for name, values in _FORMULAS[operation](chunk).items():
            outputs[name][rows] = values

    for name, result in results.items():
        if name == "loss" and is_reduced:
            result.copy_((outputs[name] / call.divisor).sum() if layout.row_count else 0 / call.divisor)
        elif outputs[name].data_ptr() != result.data_ptr():  # its strides did not allow a view
            per = operation.arrays[name].per
            destination = layout.permute_axes(result) if per in (Per.ELEMENT, Per.ENTRY) else result
            destination.copy_(outputs[name].view(destination.shape))


class _MatrixLayout:
    """Merges the axes of a call's tensors into one axis of rows and one of columns."""

    def __init__(self, first_input: Tensor, axis: int | tuple[int, ...] | None) -> None:
        self._shape = first_input.shape
        self._column_axes = sorted(get_reduced_axes(first_input, axis))
        self.row_count = prod(get_row_shape(first_input, axis))
        self.column_count = prod(first_input.shape[index] for index in self._column_axes)

    def permute_axes(self, tensor: Tensor) -> Tensor:
        row_axes = [index for index in range(len(self._shape)) if index not in self._column_axes]
        return tensor.permute(row_axes + self._column_axes)

    def reshape_to_matrix(self, declaration: Input | Output, tensor: Tensor) -> Tensor:
        """Return `tensor` with the rows on axis 0, as a view if its strides allow one."""
        if declaration.per is Per.ELEMENT:
            return self.permute_axes(tensor.expand(self._shape)).reshape(self.row_count, self.column_count)
        if declaration.per is Per.ENTRY:
            return self.permute_axes(tensor).reshape(self.row_count, tensor.shape[self._column_axes[0]])
        if declaration.per is Per.SEGMENT:
            return tensor.permute(2, 0, 1)
        if isinstance(declaration, Input) and declaration.role is Role.VALUES:
            tensor = tensor.double()  # a product of a row's factors may overflow float32
        return tensor.reshape(-1, 1).expand(self.row_count, 1)
