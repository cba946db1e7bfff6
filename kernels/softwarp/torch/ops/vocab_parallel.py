"""Computes the cross-entropy of logits that are sharded by class over the ranks of a process group.

This is the split layout with a collective between its two launches. With the gradient, it makes three passes over a
shard.
"""

import hashlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, distributed

from softwarp.api.token_stats import TokenStats
from softwarp.ops.cross_entropy import CROSS_ENTROPY, LabelState
from softwarp.spec.operations import Features, get_live_fields
from softwarp.spec.settings import resolve_settings
from softwarp.torch.cpu import get_executor
from softwarp.torch.internals import all_gather, all_reduce_sum
from softwarp.torch.losses import (
    STATISTIC_NAMES,
    STATISTICS_SCHEMA,
    check_no_grad,
    get_loss_dtype,
    make_fake_loss,
    make_fake_statistics,
    normalize_class_weights,
    validate_dtype,
)
from softwarp.torch.op_registration import Arguments, Operator
from softwarp.torch.rows import check_per_row_shape, compute_scale_gradient, compute_temperature_gradient
from softwarp.torch.scalars import to_python_number
from softwarp.torch.tensors import (
    DispatchPath,
    check_floating_point,
    check_tensor,
    gather_dtensor,
    get_compute_dtype,
    select_dispatch_path,
)

CROSS_ENTROPY_PARAMETERS = (
    "Tensor logits, Tensor target, Tensor? weight, int[] axis, int ignore_index, str reduction, "
    "Number label_smoothing, Number z_loss, Number softcap, Number temperature, Number divisor"
)
_PARAMETERS = f"{CROSS_ENTROPY_PARAMETERS}, Tensor? column_weight, int first_class, int classes, bool return_stats"

# The partial states have the shape (ranks, fields, header + rows). That does not depend on the class ranges, so the
# collective completes even if the ranks disagree about them. The header of the first field holds an int64 checksum.
_HEADER_SIZE = 2
# The operator pads the fields, because a compiler needs their count before it knows the options.
_MAX_FIELD_COUNT = len(LabelState._fields)


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_start: int,
    num_classes: int,
    group: Any = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    divisor: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    return_stats: bool = False,
) -> Any:
    """Compute `cross_entropy` from this rank's shard of the classes.

    Parameters
    ----------
    logits : Tensor
        The last axis holds the classes from `class_start` on. Shards may be uneven or empty.
    class_start, num_classes : int
        If the shards do not cover `num_classes` exactly once, every rank's loss and gradient are NaN. A shard that
        extends outside that range raises ValueError on its own rank.
    group : ProcessGroup, optional
        The default is the default process group, or this process alone if there is none.
    target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap, temperature, divisor, dtype, return_stats
        As in `cross_entropy`, and equal on all ranks. `target` has labels, and `weight` covers all classes.

    Returns
    -------
    Tensor, or tuple of Tensor and TokenStats
        Every rank gets the complete loss, the gradient of its shard and the complete gradient of `temperature`.
    """
    check_floating_point("logits", logits)
    check_tensor("target", target)
    check_no_grad(weight=weight, divisor=divisor)
    dtype = get_loss_dtype(logits) if dtype is None else validate_dtype(dtype)
    arguments = {
        "logits": logits,
        "target": gather_dtensor(target),
        "weight": gather_dtensor(weight),
        "axis": -1,
        "ignore_index": to_python_number(ignore_index),
        "reduction": reduction,
        "label_smoothing": to_python_number(label_smoothing),
        "z_loss": z_loss,
        "softcap": softcap,
        "temperature": gather_dtensor(temperature),
        "divisor": gather_dtensor(divisor),
        "first_class": class_start,
        "classes": num_classes,
    }
    for name, value in arguments.items():
        if select_dispatch_path(value) is not DispatchPath.KERNELS:
            raise TypeError(
                f"{name} must be a dense tensor on this rank, not {type(value).__name__} with layout {value.layout} "
                f"on {value.device}: use `cross_entropy` for it"
            )
    if not logits.dim() or target.shape != logits.shape[:-1] or target.is_floating_point():
        raise ValueError(
            f"target must be integer labels of shape {tuple(logits.shape[:-1])}, "
            f"not {target.dtype} of shape {tuple(target.shape)}"
        )
    if group is None and distributed.is_initialized():
        group = distributed.group.WORLD
    rank_count = 1 if group is None else group.size()
    class_end = class_start + logits.shape[-1]
    if class_start < 0 or class_end > num_classes or (rank_count == 1 and class_end - class_start != num_classes):
        raise ValueError(
            f"class_start={class_start} and logits give the classes {class_start} to {class_end - 1} "
            f"on one of {rank_count} ranks, which is inconsistent with num_classes={num_classes}"
        )
    if reduction == "mean" and divisor is None:
        arguments["weight"] = normalize_class_weights(
            arguments["weight"], arguments["target"], logits, num_classes, arguments["ignore_index"]
        )
    loss, *statistics = call_on_class_shard(arguments, group, bool(return_stats))
    return (loss.to(dtype), TokenStats(*statistics)) if return_stats else loss.to(dtype)


def call_on_class_shard(arguments: Arguments, group: Any, return_stats: bool = False) -> list[Tensor]:
    """Return the loss and any statistics in the compute dtype. If `group` is None, this process has all classes."""
    logits = arguments["logits"]
    target = arguments["target"]
    axis = arguments["axis"]
    temperature = arguments["temperature"]
    if isinstance(temperature, Tensor) and temperature.dim():
        check_per_row_shape("temperature", temperature, logits, axis)
        temperature = temperature.reshape(-1)
    arguments = arguments | {  # a matrix has the same order of rows on all ranks, whatever their strides
        "logits": logits.movedim(axis, -1).reshape(target.numel(), logits.shape[axis]),
        "target": target.reshape(-1),
        "temperature": temperature,
        "axis": -1,
        "return_stats": return_stats,
        "rank_count": 1 if group is None else group.size(),
        "group_name": "" if group is None else group.group_name,
    }
    if arguments["weight"] is not None:
        check_tensor("weight", arguments["weight"])
        class_start = arguments["first_class"]
        arguments["column_weight"] = arguments["weight"][class_start : class_start + logits.shape[axis]]
    *outputs, _ = (_LOSS_WITH_STATS if return_stats else _LOSS)(arguments)
    return [output.reshape(target.shape) if output.dim() else output for output in outputs]


def is_shift_invariant(arguments: Arguments) -> bool:
    """Return whether adding a constant to a row of logits leaves its cross-entropy unchanged."""
    z_loss = arguments["z_loss"]
    return arguments.get("softcap") is None and not isinstance(z_loss, Tensor) and not z_loss


def _run_forward(arguments: Arguments) -> list[Tensor]:
    operands = _remove_group(arguments)
    logits = operands["logits"]
    execute = get_executor(logits)
    field_count = _count_live_fields(operands)
    partials = _allocate_partials(logits, 1, field_count).zero_()
    local_operands = operands | {"local_partials": partials[..., _HEADER_SIZE:], "with_loss": False}
    if operands.get("divisor") is None:
        local_operands["reduction"] = "sum"  # a mean would add a launch that counts the labels
    execute(CROSS_ENTROPY, **local_operands)
    if arguments["rank_count"] > 1:
        partials = _gather_partials(partials, arguments)
    outputs = execute(CROSS_ENTROPY, **operands, partials=partials[..., _HEADER_SIZE:])
    return [*outputs, torch.nn.functional.pad(partials, (0, 0, 0, _MAX_FIELD_COUNT - field_count))]


def _make_fake_outputs(arguments: Arguments) -> list[Tensor]:
    statistics = make_fake_statistics(arguments) if arguments["return_stats"] else []
    partials = _allocate_partials(arguments["logits"], arguments["rank_count"], _MAX_FIELD_COUNT)
    return [*make_fake_loss(arguments), *statistics, partials]


def _run_backward(arguments: Arguments) -> list[Tensor]:
    partials = arguments["partials"][:, : _count_live_fields(arguments)].contiguous()
    operands = arguments | {"partials": partials[..., _HEADER_SIZE:], "with_loss": False, "with_grad": True}
    return [get_executor(arguments["logits"])(CROSS_ENTROPY, **operands)[0].contiguous()]


def _compute_gradients(saved: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
    (grad_logits,) = _BACKWARD(_remove_group(saved) | {"grad_output": grad_outputs["loss"]})
    if "temperature" not in needs_grad:
        return {"logits": grad_logits}
    shard_maxima = saved["partials"][:, LabelState._fields.index("max"), _HEADER_SIZE:]
    center = shard_maxima.amax(0).unsqueeze(-1) if is_shift_invariant(saved) else None
    grad_scale = compute_scale_gradient(saved["logits"], grad_logits, -1, center)
    if saved["rank_count"] > 1:
        grad_scale = all_reduce_sum(grad_scale, saved["group_name"])
    return {"logits": grad_logits, "temperature": compute_temperature_gradient(saved["temperature"], grad_scale)}


def _remove_group(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in ("rank_count", "group_name")}


def _count_live_fields(operands: Arguments) -> int:
    """Return the number of fields of `LabelState` that the kernels write with these options."""
    options = {name: value for name, value in operands.items() if name not in CROSS_ENTROPY.arrays}
    compile_flags = resolve_settings(CROSS_ENTROPY, options).static_options.compile_flags
    return len(get_live_fields(LabelState, Features(compile_flags=compile_flags)))


def _allocate_partials(logits: Tensor, rank_count: int, field_count: int) -> Tensor:
    return logits.new_empty((rank_count, field_count, _HEADER_SIZE + logits.shape[0]), dtype=get_compute_dtype(logits))


def _gather_partials(local_partials: Tensor, arguments: Arguments) -> Tensor:
    """Return the partial states of all ranks, or NaN if their class ranges do not cover the classes exactly once.

    Each rank's checksum is hash(end) - hash(start). Their sum telescopes only if the ranges are consecutive, and it is
    compared on the device, so the host does not wait.
    """
    rank_count = arguments["rank_count"]
    class_count = arguments["classes"]
    class_start = arguments["first_class"]
    class_end = class_start + arguments["logits"].shape[-1]

    def hash_boundary(boundary: int) -> int:
        return int.from_bytes(hashlib.sha256(f"{boundary} of {class_count}".encode()).digest()[:6])

    checksum = hash_boundary(class_end) - hash_boundary(class_start)
    local_partials.view(-1).view(torch.uint8)[:8].view(torch.int64).fill_(checksum)
    partials = all_gather(local_partials, rank_count, arguments["group_name"])
    checksums = partials.view(rank_count, -1).view(torch.uint8)[:, :8].contiguous().view(torch.int64)
    return partials.masked_fill_(checksums.sum() != hash_boundary(class_count) - hash_boundary(0), torch.nan)


def _register_operator(name: str, outputs: str) -> Operator:
    return Operator(
        f"{name}({_PARAMETERS}, int rank_count, str group_name) -> ({outputs}, Tensor partials)",
        CROSS_ENTROPY,
        forward=_run_forward,
        fake=_make_fake_outputs,
        backward=_compute_gradients,
        select_saved=lambda arguments, needs_grad, outputs: arguments | {"partials": outputs[-1]},
        non_differentiable=(*STATISTIC_NAMES, "partials"),
    )


_LOSS = _register_operator("vocab_parallel_cross_entropy", "Tensor loss")
_LOSS_WITH_STATS = _register_operator("vocab_parallel_cross_entropy_with_stats", f"Tensor loss, {STATISTICS_SCHEMA}")
_BACKWARD = Operator(
    f"vocab_parallel_cross_entropy_backward({_PARAMETERS}, Tensor partials, Tensor grad_output) -> (Tensor out)",
    CROSS_ENTROPY,
    forward=_run_backward,
    fake=lambda arguments: [arguments["logits"].new_empty(arguments["logits"].shape)],
)
