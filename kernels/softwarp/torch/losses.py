"""Defines the operator class and the helper functions that the losses share.

In eager mode, a reduced loss computes its gradient in the forward pass, for a predicted upstream gradient. If the
prediction was wrong, the backward pass recomputes the gradient from the logits: a rounded gradient is never rescaled.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from softwarp.ops.cross_entropy import STATISTICS_OUTPUTS
from softwarp.spec.operations import Operation
from softwarp.torch.cpu import execute_formula, get_executor
from softwarp.torch.dtensor import call_operation_on_shards
from softwarp.torch.grad_prediction import CapturedPrediction, Prediction, predict_grad_output
from softwarp.torch.internals import any_requires_grad, get_raw_apply, has_saved_tensor_hooks
from softwarp.torch.op_registration import Arguments, Backward, Forward, Operator, load_saved, make_forward
from softwarp.torch.rows import get_row_shape
from softwarp.torch.tensors import gather_dtensor, get_compute_dtype, is_autocast_enabled_for, is_eager
from softwarp.torch.transforms import make_autograd_function

STATISTIC_NAMES = tuple(output.name for output in STATISTICS_OUTPUTS)
STATISTICS_SCHEMA = ", ".join(f"Tensor {name}" for name in STATISTIC_NAMES)


class LossOperator(Operator):
    """Registers an operator whose first input is `logits` and whose first output is `loss`.

    `call_on_class_shard(arguments, group)` computes the outputs from one rank's classes. Without it, a DTensor's
    classes are gathered. Every call of `operation` and of `decomposition` gets the additional `fixed_options`.
    """

    def __init__(
        self,
        schema: str,
        operation: Operation,
        *,
        fake: Forward,
        backward: Backward,
        decomposition: Callable[..., Sequence[Tensor]],
        call_on_class_shard: Callable[..., Sequence[Tensor]] | None = None,
        **fixed_options: Any,
    ) -> None:
        super().__init__(
            schema,
            operation,
            forward=make_forward(operation, **fixed_options),
            fake=fake,
            backward=backward,
            non_differentiable=STATISTIC_NAMES,
            decomposition=partial(decomposition, **fixed_options),
        )
        self._call_on_class_shard = call_on_class_shard
        self._fixed_options = fixed_options
        self._has_divisor = "divisor" in operation.arrays
        fused_function = make_autograd_function(self.name, forward=self._forward_fused, backward=self._backward_fused)
        self._apply_fused = get_raw_apply(fused_function)

    def compute_loss(self, arguments: Arguments, dtype: torch.dtype) -> Sequence[Tensor]:
        """Return the loss in `dtype`, followed by any statistics."""
        tensors = self.get_tensors(arguments)
        logits, *other_tensors = tensors.values()
        if (
            not is_eager(logits, *other_tensors)
            or any_requires_grad(*other_tensors)
            or not self._scalar_only_names.isdisjoint(tensors)
        ):
            check_no_grad(**{name: tensors.get(name) for name in ("weight", "pos_weight", "divisor")})
            loss, *statistics = self(arguments)
        elif not (logits.requires_grad and torch.is_grad_enabled()):
            loss, *statistics = self._forward(arguments)
        elif prediction := self._predict_grad_output(arguments, dtype):
            return self._apply_fused(logits, (arguments, dtype, prediction))
        else:
            loss, *statistics = self._apply_eager(*tensors.values(), (arguments, tensors))
        return loss if loss.dtype is dtype else loss.to(dtype=dtype), *statistics

    def _predict_grad_output(self, arguments: Arguments, dtype: torch.dtype) -> Prediction | CapturedPrediction | None:
        """Return the predicted upstream gradient, or None if the forward pass must not compute the gradient."""
        logits = arguments["logits"]
        shape = logits.shape
        # A stored gradient would defeat checkpointing and offloading, which use these hooks.
        if arguments["reduction"] == "none" or 0 in shape or has_saved_tensor_hooks():
            return None
        # The batch size is not part of the key, since it may change in every step.
        axis = arguments.get("axis")
        class_count = shape[axis] if type(axis) is int and -len(shape) <= axis < len(shape) else None
        return predict_grad_output(logits, dtype, key=(self.name, len(shape), class_count))

    def _forward_fused(self, ctx: Any, logits: Tensor, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        arguments, dtype, prediction = call
        execute = get_executor(logits)
        # Both passes get `_fixed_options`, so their arithmetic is the same and no bit depends on the prediction.
        operands = {**arguments, **self._fixed_options, "grad_output": prediction.value, "with_grad": True}
        if not logits.is_contiguous():
            operands["out"] = torch.empty_like(logits)
        if (
            self._has_divisor
            and arguments["reduction"] == "mean"
            and arguments["divisor"] is None
            and execute is not execute_formula
        ):
            operands["return_count"] = True  # the backward pass then needs no launch that counts the rows
        loss, grad_logits, *statistics = execute(self.operation, **operands)
        count = statistics.pop(0) if "return_count" in operands else None
        ctx.fused_state = execute, grad_logits, prediction, count
        outputs = loss if loss.dtype is dtype else loss.to(dtype=dtype), *statistics
        self.save_context(ctx, ("logits", ""), arguments, outputs)
        return outputs

    def _backward_fused(self, ctx: Any, grad_loss: Tensor | None, *other_grads: Any) -> tuple[Tensor | None, ...]:
        fused_state = ctx.fused_state
        ctx.fused_state = None  # the receiver may modify the gradient, so a second backward pass recomputes it
        if fused_state is None or grad_loss is None or torch.is_grad_enabled() or not is_eager(grad_loss):
            return self.backward(ctx, grad_loss, *other_grads)
        execute, grad_logits, prediction, count = fused_state
        operands = load_saved(ctx)
        operands.update(
            self._fixed_options,
            grad_output=grad_loss,
            predicted_grad_output=prediction.value,
            out=grad_logits,
            with_loss=False,
            with_grad=True,
        )
        if count is not None:
            operands["divisor"] = count
        execute(self.operation, **operands)
        prediction.record_grad_output(grad_loss)
        return grad_logits, None

    def call_on_dtensors(self, arguments: Arguments) -> Sequence[Tensor]:
        is_mean = arguments["reduction"] == "mean"
        if is_mean and not self._has_divisor:
            (total,) = self.call_on_dtensors(arguments | {"reduction": "sum"})
            return (total / arguments["logits"].numel(),)

        def compute_local_loss(local_arguments: Arguments) -> Sequence[Tensor]:
            group = local_arguments.pop("group", None)
            if is_mean and arguments.get("divisor") is None:
                local_arguments = local_arguments | _compute_global_divisor(arguments, local_arguments)
            if self._call_on_class_shard and group is not None:
                return self._call_on_class_shard(local_arguments, group, **self._fixed_options)
            return self.compute_loss(local_arguments, get_compute_dtype(local_arguments["logits"]))

        shards_classes = self._call_on_class_shard is not None
        return call_operation_on_shards(compute_local_loss, self.operation, arguments, shards_classes)


def make_fake_loss(arguments: Arguments) -> list[Tensor]:
    """Allocate the loss of an operation on rows of logits."""
    logits = arguments["logits"]
    shape = get_row_shape(logits, arguments["axis"]) if arguments["reduction"] == "none" else ()
    return [logits.new_empty(shape, dtype=get_compute_dtype(logits))]


def make_fake_statistics(arguments: Arguments) -> list[Tensor]:
    """Allocate the outputs that `STATISTIC_NAMES` lists."""
    logits = arguments["logits"]
    shape = get_row_shape(logits, arguments["axis"])
    return [logits.new_empty(shape, dtype=dtype) for dtype in [get_compute_dtype(logits)] * 3 + [torch.int64]]


def _compute_global_divisor(arguments: Arguments, local_arguments: Arguments) -> Arguments:
    """Return the `divisor` of a mean over the rows of all ranks, and the class `weight` that matches it, if any."""
    logits = arguments["logits"]
    target = arguments.get("target")
    axis = arguments["axis"]
    if arguments.get("row_mask") is not None:
        return {"divisor": gather_dtensor(arguments["row_mask"]).sum()}
    if target is None or target.shape == logits.shape:
        return {"divisor": prod(get_row_shape(logits, axis)) if logits.numel() else 0}
    return compute_mean_divisor(
        local_arguments["weight"], target, local_arguments["logits"], logits.shape[axis], arguments["ignore_index"]
    )


def compute_mean_divisor(weight: Any, labels: Tensor, logits: Tensor, class_count: int, ignore_index: int) -> Arguments:
    """Return the `divisor` of a mean over the `labels` of all ranks, and the class `weight` that matches it."""
    labels = gather_dtensor(labels).to(logits.device)
    if weight is None:
        return {"weight": None, "divisor": is_counted(labels, ignore_index).sum()}
    weight = normalize_class_weights(weight, labels, logits, class_count, ignore_index)
    return {"weight": weight, "divisor": _get_label_weights(labels, weight, ignore_index).sum()}


def normalize_class_weights(weight: Any, labels: Tensor, logits: Tensor, class_count: int, ignore_index: int) -> Any:
    """Divide `weight` by a power of two so that its sum over `labels` cannot overflow.

    The division is exact, and a mean over labels does not depend on the scale of the weights.
    """
    if weight is None or not labels.numel() or not class_count:
        return weight
    weight = torch.as_tensor(weight, device=logits.device)
    if weight.shape != (class_count,):
        raise ValueError(f"weight must have one value for each class, {(class_count,)}, not {tuple(weight.shape)}")
    weight = weight.to(torch.promote_types(weight.dtype, get_compute_dtype(logits)))
    max_weight = _get_label_weights(labels.to(logits.device), weight, ignore_index).abs().amax()
    power_of_two = max_weight / (2 * max_weight.frexp().mantissa)
    return weight / power_of_two.nan_to_num(nan=1.0)


def is_counted(labels: Tensor, ignore_index: int) -> Tensor:
    """Return the mask of the labels that are not `ignore_index`."""
    return labels.long() != ignore_index  # a narrower dtype would wrap `ignore_index`


def _get_label_weights(labels: Tensor, weight: Tensor, ignore_index: int) -> Tensor:
    indices = labels.long().clamp(0, len(weight) - 1).reshape(-1)  # the kernel reports a label that is out of range
    return torch.where(is_counted(labels, ignore_index).reshape(-1), weight[indices], 0)


def check_no_grad(**tensors: Any) -> None:
    """Raise ValueError if autograd would need the gradient of one of `tensors`."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} has requires_grad=True, but the loss has no derivative with respect to {name}: detach it"
            )


def validate_dtype(dtype: Any) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    return dtype


def get_loss_dtype(first_tensor: Tensor, *other_tensors: Tensor | None) -> torch.dtype:
    """Return the dtype that PyTorch's own loss has for these operands, which is at least float32 under autocast."""
    dtype = first_tensor.dtype
    if dtype.itemsize < 4 and is_autocast_enabled_for(first_tensor):
        dtype = torch.float32
    for tensor in other_tensors:
        dtype = dtype if tensor is None else torch.promote_types(dtype, tensor.dtype)
    return dtype


def resolve_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """Return `reduction`, unless PyTorch's deprecated `size_average` or `reduce` overrides it."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
