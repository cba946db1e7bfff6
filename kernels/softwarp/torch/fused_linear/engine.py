"""Runs the forward and backward passes over the chunks of a schedule. Autograd does not record these functions."""

from collections.abc import Callable, Collection, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from softwarp.torch.fused_linear import losses, matmul
from softwarp.torch.fused_linear.call import FusedCall
from softwarp.torch.fused_linear.losses import Chunk
from softwarp.torch.fused_linear.matmul import Layer
from softwarp.torch.fused_linear.schedule import MAX_STATE_FIELDS, Method, count_chunks, split_range
from softwarp.torch.internals import all_gather, all_reduce_sum

_ALL = slice(None)

# The storages that still hold saved logits. Backward overwrites those, so a second backward must recompute them.
_intact_storages: WeakSet[torch.UntypedStorage] = WeakSet()


class Gradients(NamedTuple):
    """Holds the results of the backward pass. A gradient that is not needed is an empty tensor."""

    input: Tensor
    matrix: Tensor
    bias: Tensor
    scale: Tensor  # of a factor of 1 on each row's logits


class SavedTensors(NamedTuple):
    """Holds what the forward pass saves for backward. A tensor that the schedule does not use is empty."""

    logits: Tensor
    teacher_logits: Tensor
    partials: Tensor  # the reduction state of each rank, class chunk and row
    input_sum: Tensor  # the gradients for an upstream gradient of 1
    matrix_sum: Tensor
    bias_sum: Tensor


def allocate_saved_tensors(call: FusedCall) -> SavedTensors:
    row_count = call.input.shape[0]
    column_count = call.layer.column_count
    saved = SavedTensors(*(call.input.new_empty(0) for _ in SavedTensors._fields))
    if call.method == Method.CLASSES or call.is_sharded:
        chunk_count = count_chunks(call.max_column_count, call.chunk_size) if call.method == Method.CLASSES else 1
        shape = call.rank_count * chunk_count, MAX_STATE_FIELDS, row_count
        dtype = torch.promote_types(call.compute_dtype, call.teacher_dtype)
        saved = saved._replace(partials=call.input.new_zeros(shape, dtype=dtype))
    if call.method == Method.ONE_CHUNK and any(call.needs_grad):
        buffers = _allocate_buffers(call, row_count, column_count)
        return saved._replace(**dict(zip(("logits", "teacher_logits"), buffers, strict=False)))
    if call.method == Method.ROWS:
        sums = allocate_gradients(call, accumulated=Layer._fields)
        return saved._replace(input_sum=sums.input, matrix_sum=sums.matrix, bias_sum=sums.bias)
    return saved


def allocate_gradients(call: FusedCall, accumulated: Collection[str] = ()) -> Gradients:
    """Allocate the needed gradients. Those named in `accumulated` are summed over chunks, in at least 32 bits."""
    gradients = []
    for name, tensor, needs_grad in zip(Layer._fields, call.layer, call.needs_grad, strict=False):
        if needs_grad and tensor is not None:
            dtype = call.compute_dtype if name in accumulated else tensor.dtype
            gradients.append(tensor.new_empty(tensor.shape, dtype=dtype))
        else:
            gradients.append(call.input.new_empty(0))
    scale_shape = call.layer.row_shape if call.needs_grad[-1] else 0
    return Gradients._make([*gradients, call.input.new_zeros(scale_shape, dtype=call.compute_dtype)])


def run_forward(call: FusedCall) -> tuple[list[Tensor], SavedTensors]:
    """Return each row's loss and statistics, as far as `call` requests them, and the tensors for backward."""
    saved = allocate_saved_tensors(call)
    if call.method == Method.CLASSES:
        return losses.compute_results(_reduce_shards(call, _iterate_class_chunks(call), saved.partials)), saved
    if call.method == Method.ONE_CHUNK:
        buffers = _get_saved_buffers(call, saved) if any(call.needs_grad) else None
        (chunk,) = _iterate_row_chunks(call, buffers)
        if buffers:
            _intact_storages.add(saved.logits.untyped_storage())
            for buffer in buffers:  # the operator returns them, so their padding must be initialised
                buffer[:, call.layer.column_count :].zero_()
        return losses.compute_results(_merge_ranks(chunk, saved.partials)), saved
    chunk_results = []
    sums = Gradients(saved.input_sum, saved.matrix_sum, saved.bias_sum, scale=call.input.new_empty(0))
    is_counted = call.find_counted_rows(call.input.device) if sums.matrix.numel() else None
    for local_chunk in _iterate_row_chunks(call):
        chunk = _merge_ranks(local_chunk, saved.partials)
        if call.method == Method.ROWS:
            chunk_results.append(_backpropagate_chunk(chunk, losses.compute_results_and_gradient, sums, is_counted))
        else:
            chunk_results.append(losses.compute_results(chunk))
    return [torch.cat(parts) for parts in zip(*chunk_results, strict=True)], saved


def _merge_ranks(chunk: Chunk, partials: Tensor) -> Chunk:
    """Return a chunk of rows with the states of all ranks, if the classes are sharded. They are saved in `partials`."""
    if chunk.call.is_sharded:
        for fields in losses.list_state_fields(chunk.call):
            chunk = _reduce_shards(chunk.call, [chunk], partials[:, fields, chunk.rows])
            chunk = chunk._replace(partials=partials[..., chunk.rows])
    return chunk


def _reduce_shards(call: FusedCall, chunks: Iterable[Chunk], partials: Tensor) -> Chunk:
    """Fill `partials` with the states of every rank's `chunks`, and return a chunk that gives the rows' results."""
    local_partials = partials.new_zeros(partials[:: call.rank_count].shape) if call.is_sharded else partials
    entry_logits = partials.new_zeros((len(call.input), call.entry_count))
    for index, chunk in enumerate(chunks):
        losses.reduce_to_state(chunk, local_partials[index : index + 1])
        if call.has_entries:
            losses.add_entry_logits(chunk, entry_logits)
    if call.is_sharded:
        partials.copy_(all_gather(local_partials, call.rank_count, call.group_name))
    chunk = chunk._replace(partials=partials)
    if not call.has_entries:
        return chunk
    return losses.make_entry_chunk(
        chunk, all_reduce_sum(entry_logits, call.group_name) if call.is_sharded else entry_logits
    )


def run_backward(call: FusedCall, saved: SavedTensors) -> list[Tensor]:
    """Return the fields of `Gradients` for the upstream gradients in `call`, in the dtypes of the layer's tensors."""
    accumulated = {Method.ONE_CHUNK: (), Method.CLASSES: ("input",)}.get(Method(call.method), ("matrix", "bias"))
    gradients = allocate_gradients(call, accumulated)
    _accumulate_gradients(call, saved, gradients)  # it frees its buffers before the conversions below allocate
    pairs = zip(gradients, call.layer, strict=False)
    return [*(grad if tensor is None else grad.to(tensor.dtype) for grad, tensor in pairs), gradients.scale]


def _accumulate_gradients(call: FusedCall, saved: SavedTensors, gradients: Gradients) -> None:
    is_counted = call.find_counted_rows(call.input.device) if gradients.matrix.numel() else None
    if call.method == Method.CLASSES:
        if is_counted is not None:  # all chunks read the same input, so it is masked once
            call = call._replace(input=call.input.to(call.dtype, copy=True).masked_fill_(~is_counted.unsqueeze(1), 0))
            is_counted = None
        chunks = _iterate_class_chunks(call)
    elif saved.logits.dim() == 2 and saved.logits.is_contiguous():
        storage = saved.logits.untyped_storage()
        chunks = _iterate_row_chunks(call, _get_saved_buffers(call, saved), has_logits=storage in _intact_storages)
        _intact_storages.discard(storage)
    else:
        chunks = _iterate_row_chunks(call)
    partials = losses.select_backward_partials(call, saved.partials) if saved.partials.dim() == 3 else None
    for local_chunk in chunks:
        chunk = local_chunk._replace(partials=None if partials is None else partials[..., local_chunk.rows])
        if gradients.scale.numel():
            gradients.scale[chunk.rows] += losses.compute_row_scale_gradient(chunk)
        _backpropagate_chunk(chunk, losses.compute_logits_gradient, gradients, is_counted)


def _backpropagate_chunk[Result](
    chunk: Chunk, write_gradient: Callable[[Chunk, Tensor], Result], gradients: Gradients, is_counted: Tensor | None
) -> Result:
    """Add the chunk's terms to `gradients`, and return the result of `write_gradient`, which differentiates the loss.

    The first chunk that reaches an element of `gradients` overwrites it.
    """
    call, (logits, *_), rows, classes, _ = chunk
    layer = call.layer
    grad = matmul.get_gradient_buffer(layer, logits)
    result = write_gradient(chunk, grad)
    if is_counted is not None:  # the memory of the input's gradient is unused until that is computed below
        scratch = gradients.input[rows] if gradients.input.numel() else None
        layer = matmul.zero_ignored_inputs(layer, is_counted[rows], scratch)
    if gradients.matrix.numel():
        matmul.compute_matrix_gradient(layer, grad, gradients.matrix[classes], accumulate=bool(rows.start))
    if gradients.input.numel():
        matmul.compute_input_gradient(layer, grad, gradients.input[rows], accumulate=bool(classes.start))
    if gradients.bias.numel():
        matmul.compute_bias_gradient(grad, gradients.bias[classes], accumulate=bool(rows.start))
    return result


def _allocate_buffers(call: FusedCall, row_count: int, column_count: int) -> list[Tensor]:
    """Allocate a buffer of logits for each of `call.layers`."""
    pairs = zip(call.layers, map(call.get_logits_dtype, (call.dtype, call.teacher_dtype)), strict=False)
    return [matmul.allocate_logits(layer, row_count, column_count, dtype) for layer, dtype in pairs]


def _get_saved_buffers(call: FusedCall, saved: SavedTensors) -> list[Tensor]:
    """Return aliases of the saved logits that bypass autograd's version counter, so a second backward is allowed."""
    return [saved.logits.data, saved.teacher_logits.data][: len(call.layers)]


def _iterate_row_chunks(
    call: FusedCall, buffers: list[Tensor] | None = None, has_logits: bool = False
) -> Iterator[Chunk]:
    """Yield chunks that reuse one buffer for each layer. With `has_logits`, `buffers` already hold the logits."""
    layer, *teacher = call.layers
    call = call._replace(**layer.cast_to(call.dtype)._asdict())
    if teacher:
        input, matrix, bias = teacher[0].cast_to(call.teacher_dtype)
        call = call._replace(teacher_input=input, teacher_matrix=matrix, teacher_bias=bias)
    row_count = len(call.input)
    is_one_chunk = call.method == Method.ONE_CHUNK
    row_ranges = [slice(0, row_count)] if is_one_chunk else split_range(row_count, call.chunk_size)
    buffers = buffers or _allocate_buffers(call, row_ranges[0].stop, layer.column_count)
    get_logits = matmul.view_logits if has_logits else matmul.compute_logits
    for rows in row_ranges:
        chunk_call = call if is_one_chunk else call.map_rows(itemgetter(rows))
        yield Chunk(chunk_call, list(map(get_logits, chunk_call.layers, buffers)), rows, _ALL)


def _iterate_class_chunks(call: FusedCall) -> Iterator[Chunk]:
    """Yield chunks that reuse one buffer of logits and, under autocast, one buffer for their part of the matrix.

    All ranks get the same number of chunks, so the last ones may be empty.
    """
    call = call._replace(class_count=call.class_count or call.layer.column_count)
    class_ranges = split_range(call.max_column_count, call.chunk_size)
    (buffer,) = _allocate_buffers(call, len(call.input), class_ranges[0].stop)
    input, cast_matrix, bias = Layer(call.input, call.matrix[class_ranges[0]], call.bias).cast_to(call.dtype)
    for classes in class_ranges:
        matrix = call.matrix[classes]
        if matrix.dtype != call.dtype:
            matrix = cast_matrix[: len(matrix)].copy_(matrix) if classes.start else cast_matrix
        chunk_call = call._replace(input=input, matrix=matrix, bias=None if bias is None else bias[classes])
        chunk_call = chunk_call._replace(first_class=call.first_class + classes.start)
        yield Chunk(chunk_call, [matmul.compute_logits(chunk_call.layer, buffer)], _ALL, classes)
