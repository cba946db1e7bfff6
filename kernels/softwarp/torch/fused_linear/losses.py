"""Runs the loss's kernel on one chunk of logits."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softwarp.ops.cross_entropy import CROSS_ENTROPY, LabelState
from softwarp.ops.distillation import DISTILLATION, DistillationState
from softwarp.ops.gather import GATHER_LOG_SOFTMAX, GATHER_LOG_SOFTMAX_BACKWARD
from softwarp.ops.token_stats import TOKEN_STATS_BACKWARD, StatisticsState
from softwarp.spec.operations import Features, Operation, get_live_fields
from softwarp.torch.cpu import get_executor
from softwarp.torch.fused_linear.call import UPSTREAM_NAMES, FusedCall
from softwarp.torch.rows import compute_row_center, compute_scale_gradient

# Replaces `execute` while the harness traces the layer on meta tensors, with labels that are real CPU tensors.
META_EXECUTOR: ContextVar[Callable[..., list[Tensor]] | None] = ContextVar("META_EXECUTOR", default=None)

_CROSS_ENTROPY_OPTIONS = "weight", "label_smoothing", "z_loss", "with_loss", "return_stats"
_MIXTURE_FIELD_OFFSET = len(get_live_fields(DistillationState, Features(compile_flags=("mixture",))))


class Chunk(NamedTuple):
    """Holds a range of rows or of classes, with its logits."""

    call: FusedCall  # restricted to this chunk
    logits: list[Tensor]  # of each of `call.layers`
    rows: slice
    classes: slice  # of this rank's
    partials: Tensor | None = None  # the states of all classes, if the chunk lacks some: (shards, fields, rows)


def compute_results(chunk: Chunk, **overrides: Any) -> list[Tensor]:
    """Return each row's loss and statistics, as far as the call requests them. `overrides` go to the kernel."""
    call = chunk.call
    if call.has_entries:
        return _run_kernel(GATHER_LOG_SOFTMAX, chunk, **overrides)
    if call.teacher_input is not None:
        options = {"teacher_logits": chunk.logits[1], "row_mask": call.row_mask, "beta": call.beta}
        options |= {"softcap": call.softcap, "teacher_softcap": call.teacher_softcap}
        if chunk.partials is not None and 0 < call.beta < 1 and "local_partials" not in overrides:
            options["second_partials"] = chunk.partials[:, _MIXTURE_FIELD_OFFSET:]
        return _run_kernel(DISTILLATION, chunk, reduction="none", **options | overrides)
    options = {name: getattr(call, name) for name in _CROSS_ENTROPY_OPTIONS}
    return _run_kernel(CROSS_ENTROPY, chunk, reduction="none", **options | overrides)


def reduce_to_state(chunk: Chunk, out: Tensor) -> None:
    """Write the state of the chunk's classes to `out`. If the chunk has `partials`, that is the second state."""
    compute_results(chunk, local_partials=out, **{} if chunk.call.has_entries else {"with_loss": False})


def list_state_fields(call: FusedCall) -> list[slice]:
    """Return the fields of `partials` that each reduction fills. A mixture's state depends on the one before it."""
    return [slice(None), slice(_MIXTURE_FIELD_OFFSET, None)] if 0 < call.beta < 1 else [slice(None)]


def add_entry_logits(chunk: Chunk, entry_logits: Tensor) -> None:
    """Add each entry's logit to `entry_logits`, if its class is in the chunk."""
    call, (logits,), *_ = chunk
    if call.target is not None and logits.numel():
        columns = call.target.to(logits.device, torch.int64) - call.first_class
        clamped_columns = columns.clamp(0, logits.shape[1] - 1)
        entry_logits += logits.gather(1, clamped_columns).masked_fill_(columns != clamped_columns, 0)


def make_entry_chunk(chunk: Chunk, entry_logits: Tensor) -> Chunk:
    """Return a chunk with the same log-probabilities, whose columns are the entries. Its `partials` normalize them."""
    call = chunk.call
    assert call.target is not None
    indices = call.target.long()
    entry_count = call.entry_count
    is_valid = (indices >= 0) & (indices < call.class_count)
    columns = torch.arange(entry_count, dtype=torch.int16, device=indices.device).where(is_valid, entry_count)
    columns.masked_fill_(indices == call.ignore_index, -1)
    call = call._replace(target=columns, ignore_index=-1, first_class=0, class_count=entry_count)
    return chunk._replace(call=call, logits=[entry_logits])


def compute_results_and_gradient(chunk: Chunk, out: Tensor) -> list[Tensor]:
    """Return the values of `compute_results`, and write the gradient for an upstream gradient of 1 to `out`."""
    row_losses, _, *statistics = compute_results(chunk, with_grad=True, out=out)
    return [row_losses, *statistics]


def compute_logits_gradient(chunk: Chunk, out: Tensor) -> None:
    """Write the gradient of the chunk's logits to `out`, which may be those logits."""
    if chunk.call.has_entries:
        _run_kernel(GATHER_LOG_SOFTMAX_BACKWARD, chunk, grad=chunk.call.grad_log_prob, out=out)
    elif not chunk.call.with_loss:
        _run_kernel(TOKEN_STATS_BACKWARD, chunk, out=out)
    elif chunk.call.return_stats and chunk.partials is None:  # shards need it for the layout of `partials`
        compute_results(chunk, with_loss=False, with_grad=True, out=out, return_stats=False)
    else:
        compute_results(chunk, with_loss=False, with_grad=True, out=out)


def compute_row_scale_gradient(chunk: Chunk) -> Tensor:
    """Return the derivative with respect to a factor of 1 on each row's logits, which gives a temperature's."""
    gradient = _compute_student_scale_gradient(chunk)
    if chunk.call.teacher_input is None:
        return gradient
    # The divergence is symmetric in student and teacher, with `beta` replaced by `1 - beta`.
    call = chunk.call
    swapped_call = call._replace(beta=1 - call.beta, softcap=call.teacher_softcap, teacher_softcap=call.softcap)
    swapped = chunk._replace(call=swapped_call, logits=chunk.logits[::-1])
    if chunk.partials is not None:  # a KL divergence's last two fields do not depend on which side is the student
        fields = 2, 3, 0, 1, *((5, 4) if 0 < call.beta < 1 else (4, 5))
        swapped = swapped._replace(partials=torch.stack([chunk.partials[:, index] for index in fields], 1))
    return gradient + _compute_student_scale_gradient(swapped)


def _compute_student_scale_gradient(chunk: Chunk) -> Tensor:
    call = chunk.call
    logits = chunk.logits[0]
    grad = torch.empty_like(logits)
    compute_logits_gradient(chunk, grad)
    is_shift_invariant = not (call.softcap or call.z_loss) and call.grad_logsumexp is None and chunk.partials is None
    center = compute_row_center(logits, grad, 1) if is_shift_invariant else None
    return compute_scale_gradient(logits, grad, 1, center).squeeze(1)


def select_backward_partials(call: FusedCall, partials: Tensor) -> Tensor:
    """Return the fields of the forward pass's partial states that the backward kernel reads."""
    if call.with_loss or call.has_entries:
        return partials
    saved_names = [field.name for field in get_live_fields(LabelState, Features(compile_flags=("return_stats",)))]
    fields = get_live_fields(StatisticsState, Features(compile_flags=tuple(_get_upstream_gradients(call))))
    return torch.stack([partials[:, saved_names.index(field.name)] for field in fields], 1)


def _get_upstream_gradients(call: FusedCall) -> dict[str, Tensor]:
    return {name: grad for name in UPSTREAM_NAMES if (grad := getattr(call, name)) is not None}


def _run_kernel(operation: Operation, chunk: Chunk, **arguments: Any) -> list[Tensor]:
    call = chunk.call
    if "out" in arguments:
        arguments["dtype"] = str(arguments["out"].dtype).removeprefix("torch.")
    if not call.has_entries:
        arguments |= _get_upstream_gradients(call)
    if call.target is not None:
        arguments["indices" if call.has_entries else "target"] = call.target
        arguments |= {"ignore_index": call.ignore_index, "softcap": call.softcap}
        if chunk.partials is not None or "local_partials" in arguments:
            arguments |= {"first_class": call.first_class, "classes": call.class_count}
            if call.weight is not None:
                arguments["column_weight"] = call.weight[call.first_class :][: call.layer.column_count]
    temperature = call.temperature if call.temperature_tensor is None else call.temperature_tensor
    execute = META_EXECUTOR.get() or get_executor(chunk.logits[0])
    return execute(
        operation, logits=chunk.logits[0], axis=1, temperature=temperature, partials=chunk.partials, **arguments
    )
