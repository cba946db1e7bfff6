"""Registers the engine's two passes as operators, for autograd and for tracing."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from softwarp.torch.fused_linear import engine
from softwarp.torch.fused_linear.call import DIFFERENTIABLE_NAMES, UPSTREAM_NAMES, FusedCall
from softwarp.torch.fused_linear.engine import SavedTensors
from softwarp.torch.fused_linear.schedule import Method
from softwarp.torch.op_registration import Arguments, Operator
from softwarp.torch.rows import compute_temperature_gradient
from softwarp.torch.scalars import Scalar

_RESULT_NAMES = "loss", "log_prob", "entropy", "logsumexp", "argmax"  # one that is not requested is empty
_OUTPUT_NAMES = _RESULT_NAMES + SavedTensors._fields
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Scalar: "Number",
    Scalar | None: "Number",
    bool: "bool",
    int: "SymInt",
    str: "str",
    torch.dtype: "ScalarType",
    Sequence[bool]: "bool[]",
}


def run_fused_operator(call: FusedCall) -> Sequence[Tensor]:
    """Return the results that `call` requests, in the order of `_RESULT_NAMES`."""
    return _FORWARD(call.to_arguments())[_get_result_slice(call)]


def _get_result_slice(call: FusedCall) -> slice:
    if call.has_entries:
        return slice(1, 2)
    return slice(0 if call.with_loss else 1, len(_RESULT_NAMES) if call.return_stats else 1)


def _format_schema(name: str, extra_inputs: Sequence[str], outputs: Sequence[str]) -> str:
    parameters = [f"{_SCHEMA_TYPES[annotation]} {field}" for field, annotation in FusedCall.__annotations__.items()]
    parameters += [f"Tensor {input}" for input in extra_inputs]
    return f"{name}({', '.join(parameters)}) -> ({', '.join(f'Tensor {output}' for output in outputs)})"


def _unpack_saved(arguments: Arguments) -> tuple[FusedCall, SavedTensors]:
    call = FusedCall(**{name: value for name, value in arguments.items() if name not in SavedTensors._fields})
    return call, SavedTensors(*(arguments[name] for name in SavedTensors._fields))


def _allocate_results(call: FusedCall) -> list[Tensor]:
    row_shape = call.layer.row_shape
    loss_shape = 0 if not call.with_loss else () if call.is_summed else row_shape
    dtypes = [call.compute_dtype] * 3 + [torch.int64]
    statistics = [call.input.new_empty(row_shape if call.return_stats else 0, dtype=dtype) for dtype in dtypes]
    if call.has_entries:
        statistics[0] = call.input.new_empty((*row_shape, call.entry_count), dtype=call.compute_dtype)
    return [call.input.new_empty(loss_shape, dtype=call.compute_dtype), *statistics]


def _make_fake_outputs(arguments: Arguments) -> tuple[Tensor, ...]:
    call = FusedCall(**arguments)
    return *_allocate_results(call), *engine.allocate_saved_tensors(call)


def _compute_outputs(arguments: Arguments) -> tuple[Tensor, ...]:
    call = FusedCall(**arguments)
    row_results, saved = engine.run_forward(call)
    if call.is_summed:
        row_results[0] = _reduce_losses(row_results[0], call.divisor)
    results = _allocate_results(call)
    results[_get_result_slice(call)] = [result.contiguous() for result in row_results]
    return *results, *saved


def _reduce_losses(losses: Tensor, divisor: Tensor | None) -> Tensor:
    """Divide before summing, as the kernels do, so that a finite mean does not overflow."""
    if divisor is None:
        return losses.sum()
    return (losses / divisor).sum() if losses.numel() else 0 / divisor


def _select_saved(arguments: Arguments, needs_grad: Collection[str], outputs: Sequence[Tensor]) -> Arguments:
    return arguments | dict(zip(SavedTensors._fields, outputs[len(_RESULT_NAMES) :], strict=True))


def _list_non_differentiable(arguments: Arguments) -> tuple[str, ...]:
    if arguments["has_entries"]:
        return "loss", *_OUTPUT_NAMES[2:]
    return _OUTPUT_NAMES[1:] if arguments["with_loss"] else ("loss", "argmax", *SavedTensors._fields)


def _compute_gradients(arguments: Arguments, needs_grad: Collection[str], grad_outputs: Arguments) -> Arguments:
    call, saved = _unpack_saved(arguments)
    if call.with_loss:
        upstream = {"grad_output": grad_outputs["loss"]}
    elif call.has_entries:
        upstream = {"grad_log_prob": grad_outputs["log_prob"]}
    else:
        upstream = {name: grad_outputs[name.removeprefix("grad_")] for name in UPSTREAM_NAMES[1:]}
    if call.divisor is not None:
        upstream["grad_output"] = upstream["grad_output"] / call.divisor
    flags = [name in needs_grad for name in DIFFERENTIABLE_NAMES]
    # A second derivative must not treat the saved sums as constants.
    if call.method == Method.ROWS and flags == list(call.needs_grad) and not torch.is_grad_enabled():
        return _scale_saved_sums(call, saved, upstream["grad_output"])
    *gradients, grad_scale = _BACKWARD(arguments | upstream | {"needs_grad": flags})
    if call.temperature_tensor is not None and "temperature_tensor" in needs_grad:
        gradients.append(compute_temperature_gradient(call.temperature_tensor, grad_scale))
    return {name: grad for name, grad in zip(DIFFERENTIABLE_NAMES, gradients, strict=False) if name in needs_grad}


def _scale_saved_sums(call: FusedCall, saved: SavedTensors, grad_output: Tensor) -> Arguments:
    """Multiply the forward pass's gradients by `grad_output`. Ignored rows stay 0 even if that is infinite."""
    is_counted = call.find_counted_rows(call.input.device)
    if is_counted is None:
        is_counted = grad_output.new_ones(call.input.shape[0], dtype=torch.bool)
    row_scale = torch.where(is_counted.unsqueeze(1), grad_output, 0)
    parameter_scale = torch.where(is_counted.any(), grad_output, 0)
    gradients = {}
    for name, needs_grad in zip(DIFFERENTIABLE_NAMES, call.needs_grad, strict=True):
        if needs_grad:
            scale = row_scale if name == "input" else parameter_scale
            arguments = {"total": getattr(saved, f"{name}_sum"), "scale": scale, "dtype": getattr(call, name).dtype}
            (gradients[name],) = _SCALE_AND_CAST(arguments)
    return gradients


def _allocate_scaled(arguments: Arguments) -> list[Tensor]:
    return [torch.empty_like(arguments["total"], dtype=arguments["dtype"])]


def _scale_and_cast(arguments: Arguments) -> list[Tensor]:
    """Return `total * scale` in `dtype`, without a float32 temporary."""
    return [torch.mul(arguments["total"], arguments["scale"], out=_allocate_scaled(arguments)[0])]


_FORWARD = Operator(
    _format_schema("fused_linear", (), _OUTPUT_NAMES),
    forward=_compute_outputs,
    fake=_make_fake_outputs,
    select_saved=_select_saved,
    backward=_compute_gradients,
    non_differentiable=_list_non_differentiable,
)
_BACKWARD = Operator(
    _format_schema(
        "fused_linear_backward", SavedTensors._fields, [f"grad_{name}" for name in engine.Gradients._fields]
    ),
    forward=lambda arguments: engine.run_backward(*_unpack_saved(arguments)),
    fake=lambda arguments: engine.allocate_gradients(_unpack_saved(arguments)[0]),
)
_SCALE_AND_CAST = Operator(
    "scale_and_cast(Tensor total, Tensor scale, ScalarType dtype) -> (Tensor result)",
    forward=_scale_and_cast,
    fake=_allocate_scaled,
)
