"""Prepares a validated call: takes the local shards of DTensors, drops ignored rows and selects the schedule."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from softwarp.torch.dtensor import Axes, call_on_shards
from softwarp.torch.fused_linear import schedule
from softwarp.torch.fused_linear.call import DIFFERENTIABLE_NAMES, FusedCall
from softwarp.torch.fused_linear.checks import check_ranks_have_same_rows
from softwarp.torch.fused_linear.losses import META_EXECUTOR
from softwarp.torch.fused_linear.matmul import Layer, compute_unfused_logits, get_matmul_dtype, zero_ignored_inputs
from softwarp.torch.fused_linear.operators import run_fused_operator
from softwarp.torch.fused_linear.schedule import Problem, TensorSize
from softwarp.torch.internals import has_static_value
from softwarp.torch.ops.cross_entropy import cross_entropy
from softwarp.torch.ops.distillation import distillation_loss
from softwarp.torch.ops.gather import gather_log_softmax
from softwarp.torch.ops.token_stats import token_stats
from softwarp.torch.tensors import DispatchPath, get_compute_dtype, is_dtensor, is_eager, select_dispatch_path


def dispatch_call(call: FusedCall, memory_limit: int | None, max_chunk_rows: int | None = None) -> Sequence[Tensor]:
    """Return the loss if `call.with_loss`, followed by the four statistics if `call.return_stats`.

    With `call.has_entries`, return only the log-probabilities.
    """
    if select_dispatch_path(*call) is not DispatchPath.DTENSOR:
        return _run_local_call(call, memory_limit, max_chunk_rows)
    batch_axes = list(range(call.input.dim() - 1))
    position_axes = [f"position {index}" for index in range(call.matrix.dim() - 2)]
    row_axes = [*batch_axes, *position_axes]
    result_axes = [*row_axes, "entries"] if call.has_entries else row_axes
    column_axes = ["classes", *position_axes]
    has_soft_target = call.target is not None and call.target.is_floating_point()
    input_axes: dict[str, Axes] = {
        "matrix": [*column_axes, "features"],  # first, so that its classes stay sharded
        "input": [*batch_axes, "features"],
        "bias": column_axes,
        "teacher_input": [*batch_axes, "teacher features"],
        "teacher_matrix": [*column_axes, "teacher features"],
        "teacher_bias": column_axes,
        "target": [*batch_axes, *column_axes] if has_soft_target else result_axes,
        "row_mask": row_axes,
        "weight": ["all classes"],
        "divisor": [],
        "temperature_tensor": row_axes if call.temperature_tensor is not None and call.temperature_tensor.dim() else [],
    }
    gathered_axes = [*position_axes, "all classes", "entries", "features", "teacher features"]
    local_values = [value.to_local() if is_dtensor(value) else value for value in call.to_arguments().values()]
    if position_axes or has_soft_target or select_dispatch_path(*local_values) is not DispatchPath.KERNELS:
        gathered_axes.append("classes")
    return call_on_shards(
        lambda arguments: _run_local_call(_make_local_call(arguments), memory_limit, max_chunk_rows),
        call.to_arguments(),
        input_axes,
        result_axes,
        gathered_axes=gathered_axes,
        class_axis="classes",
        has_partial_gradients=True,
    )


def _make_local_call(arguments: dict[str, Any]) -> FusedCall:
    """Return the call for the arguments that `call_on_shards` passes."""
    group = arguments.pop("group", None)
    if group is not None:
        arguments["class_count"] = arguments.pop("classes")
        arguments |= {"rank_count": group.size(), "group_name": group.group_name}
    return FusedCall(**arguments)


def _run_local_call(call: FusedCall, memory_limit: int | None, max_chunk_rows: int | None) -> list[Tensor]:
    """Flatten the batch axes into one axis of rows, run the call, and restore those axes in its results."""
    batch_shape = call.input.shape[:-1]
    row_count = prod(batch_shape)
    copied_bytes = _count_copied_row_bytes(call, is_gathered=False) * row_count
    call = call.map_rows(lambda tensor: tensor.reshape((row_count, *tensor.shape[len(batch_shape) :])))
    if select_dispatch_path(*call) is DispatchPath.KERNELS:
        results = _run_fused(call, copied_bytes, memory_limit, max_chunk_rows)
    else:
        results = _run_unfused(call)
    return [result.reshape((*batch_shape, *result.shape[1:])) if result.dim() else result for result in results]


def _run_unfused(call: FusedCall) -> Sequence[Tensor]:
    """Compute the whole logits and then the loss, for tensors that the kernels cannot read."""
    is_counted = call.find_counted_rows()
    layer = call.layer if is_counted is None else zero_ignored_inputs(call.layer, is_counted)
    logits = compute_unfused_logits(layer, call.has_float32_logits)
    temperature = call.temperature if call.temperature_tensor is None else call.temperature_tensor
    options: dict[str, Any] = {"temperature": temperature}
    if call.target is not None:
        options |= {"ignore_index": call.ignore_index, "softcap": call.softcap}
        if call.has_entries:
            return [gather_log_softmax(logits, call.target, 1, **options)]
    if not call.with_loss:
        return token_stats(logits, call.target, 1, **options)
    reduction = "mean" if call.divisor is not None else "sum" if call.is_summed else "none"
    options |= {"reduction": reduction, "divisor": call.divisor, "dtype": get_compute_dtype(logits)}
    if call.target is None:
        teacher_logits = compute_unfused_logits(call.layers[1], call.has_float32_logits)
        options |= {"softcap": call.softcap, "teacher_softcap": call.teacher_softcap}
        return [distillation_loss(logits, teacher_logits, 1, beta=call.beta, row_mask=call.row_mask, **options)]
    options |= {"label_smoothing": call.label_smoothing, "z_loss": call.z_loss, "return_stats": call.return_stats}
    result = cross_entropy(logits, call.target, call.weight, **options)
    return [result[0], *result[1]] if call.return_stats else [result]


def _run_fused(
    call: FusedCall, copied_bytes: int, memory_limit: int | None, max_chunk_rows: int | None
) -> Sequence[Tensor]:
    """Select a schedule and run the operator. `copied_bytes` of inputs have already been copied."""
    call = call._replace(
        dtype=get_matmul_dtype(call.input),
        teacher_dtype=get_matmul_dtype(call.layers[-1].input),
        needs_grad=[_needs_grad(getattr(call, name)) for name in DIFFERENTIABLE_NAMES],
    )
    if call.is_sharded and _can_read_values(call):
        check_ranks_have_same_rows(call)
    row_count = call.input.shape[0]
    call, indices = _drop_ignored_rows(call, copied_bytes, memory_limit, max_chunk_rows)
    if indices is not None:
        copied_bytes += _count_copied_row_bytes(call, is_gathered=True) * len(indices)
    problem = _make_problem(call, copied_bytes)
    if torch.compiler.is_exporting() and not has_static_value(problem.row_count):
        method, chunk_size = schedule.select_dynamic_schedule(problem, memory_limit)
    else:
        method, chunk_size = schedule.select_schedule(problem, memory_limit, max_chunk_rows)
    results = run_fused_operator(call._replace(method=method.value, chunk_size=chunk_size))
    if indices is None:
        return results
    return [_scatter_rows(result, indices, row_count) if result.dim() else result for result in results]


def _drop_ignored_rows(
    call: FusedCall, copied_bytes: int, memory_limit: int | None, max_chunk_rows: int | None
) -> tuple[FusedCall, Tensor | None]:
    """Gather the rows that are not ignored, if that saves memory. Return the call, and their indices or None."""
    indices = _find_counted_indices(call)
    if indices is None:
        return call, None
    ignored_count = len(call.input) - len(indices)
    if not ignored_count:
        return call._replace(may_ignore_rows=False), None
    gathered_bytes = _count_copied_row_bytes(call, is_gathered=True) * len(indices)
    problem = _make_problem(call.map_rows(lambda tensor: tensor[: len(indices)]), copied_bytes + gathered_bytes)
    saves_memory = gathered_bytes < ignored_count * problem.row_bytes
    if not saves_memory or schedule.find_fastest_schedule(problem, memory_limit, max_chunk_rows) is None:
        return call, None
    call = call.map_rows(lambda tensor: tensor.index_select(0, indices.to(tensor.device)))
    return call._replace(may_ignore_rows=False), indices


def _scatter_rows(result: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Return `row_count` rows, with `result` at `indices`. Ignored rows get 0, or -1 for an argmax."""
    all_rows = result.new_full((row_count, *result.shape[1:]), 0 if result.is_floating_point() else -1)
    return all_rows.index_copy(0, indices.to(result.device), result)


def _count_copied_row_bytes(call: FusedCall, is_gathered: bool) -> int:
    """Return the bytes per row that gathering copies, including the copy's gradient, or else that flattening copies."""
    total = 0
    for tensor in (call.input, call.teacher_input):
        if tensor is not None and (is_gathered or (tensor.dim() > 2 and not tensor.is_contiguous())):
            total += tensor.shape[-1] * tensor.element_size() * (2 if is_gathered and tensor.requires_grad else 1)
    return total


def _find_counted_indices(call: FusedCall) -> Tensor | None:
    """Return the indices of the rows that are not ignored, which synchronizes with the GPU.

    Return None if no row can be ignored, or in a trace or a CUDA graph, which cannot have a data-dependent shape.
    """
    is_counted = call.find_counted_rows() if _can_read_values(call) else None
    return None if is_counted is None else is_counted.nonzero().squeeze(1)


def _can_read_values(call: FusedCall) -> bool:
    is_readable = is_eager(*call) or (not torch.compiler.is_compiling() and META_EXECUTOR.get() is not None)
    return is_readable and not (call.input.is_cuda and torch.cuda.is_current_stream_capturing())


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _measure_layer(layer: Layer, column_count: int, dtype: torch.dtype) -> list[TensorSize]:
    """Return the sizes that the layer's tensors have for `column_count` columns of logits."""
    element_counts = layer.input.numel(), column_count * layer.input.shape[-1], column_count
    sizes = []
    for tensor, element_count in zip(layer, element_counts, strict=True):
        if tensor is None:
            sizes.append(TensorSize())
        else:
            cast_itemsize = 0 if tensor.dtype == dtype else dtype.itemsize
            sizes.append(TensorSize(element_count, tensor.element_size(), cast_itemsize, _needs_grad(tensor)))
    return sizes


def _make_problem(call: FusedCall, copied_bytes: int) -> Problem:
    learns_temperature = _needs_grad(call.temperature_tensor)
    column_count = call.max_column_count
    input, matrix, bias = _measure_layer(call.layer, column_count, call.dtype)
    teacher_sizes = (
        [] if call.teacher_input is None else _measure_layer(call.layers[1], column_count, call.teacher_dtype)
    )
    return Problem(
        row_count=call.input.shape[0],
        class_count=column_count,
        itemsize=call.dtype.itemsize,
        input=input,
        matrix=matrix,
        bias=bias,
        teacher_itemsize=0 if call.teacher_input is None else call.get_logits_dtype(call.teacher_dtype).itemsize,
        teacher_cast_bytes=sum(size.cast_bytes for size in teacher_sizes),
        copied_bytes=copied_bytes,
        has_float32_logits=call.get_logits_dtype(call.dtype) != call.dtype,
        position_count=prod(call.matrix.shape[1:-1]),
        entry_count=call.entry_count,
        rank_count=call.rank_count,
        learns_temperature=learns_temperature,
        may_ignore_rows=call.has_labels or call.row_mask is not None,
        # A float16 gradient would underflow without the loss scale, which only backward knows.
        can_fuse_backward=call.is_summed and call.dtype != torch.float16 and not learns_temperature,
        can_split_classes=call.has_labels and call.matrix.dim() == 2,
    )
