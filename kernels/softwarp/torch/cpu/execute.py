"""Validates a call on CPU tensors with the planner, allocates its results and evaluates its formula."""

import os
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from softwarp.planning.checks import check_dtype
from softwarp.planning.plan import Plan
from softwarp.runtime.array_adapters import ArraySignature, TorchAdapter
from softwarp.runtime.dispatch import make_plan
from softwarp.runtime.dry_run import ACTIVE_DRY_RUN
from softwarp.runtime.execute import execute
from softwarp.runtime.host import convert_to_numpy
from softwarp.simulator.launcher import ACTIVE_RECORD
from softwarp.spec.hardware import H100
from softwarp.spec.operations import Operation, RowOperation
from softwarp.spec.settings import StaticOptions, resolve_settings
from softwarp.system.driver import is_simulator_requested
from softwarp.torch.cpu.elementwise import evaluate_elementwise
from softwarp.torch.cpu.rowwise import evaluate_rowwise

_TORCH_ADAPTER = TorchAdapter()


def uses_formulas(tensor: Tensor) -> bool:
    """Return whether `tensor` is on the CPU, and neither the simulator, the emulator nor a dry run was requested."""
    return tensor.is_cpu and not (
        is_simulator_requested() or os.environ.get("SOFTWARP_EMULATOR") or ACTIVE_RECORD.get() or ACTIVE_DRY_RUN.get()
    )


def get_executor(first_input: Tensor) -> Callable[..., list[Any]]:
    """Return `execute_formula` or `execute`, whichever computes an operation on `first_input`."""
    return execute_formula if first_input.is_cpu and uses_formulas(first_input) else execute


def execute_formula(operation: Operation, /, **arguments: Any) -> list[Tensor]:
    """Compute `operation` on CPU tensors, with the arguments, results and errors of `execute`."""
    defaults = {option.name: option.default for option in operation.options}
    tensors = {
        name: _convert_to_tensor(name, value, operation)
        for name in operation.arrays
        if (value := arguments.get(name)) is not None and not (name in defaults and isinstance(value, Real | str))
    }
    array_only_names = operation.arrays.keys() - defaults.keys()
    options = {name: value for name, value in arguments.items() if name not in tensors and name not in array_only_names}
    static_options = resolve_settings(operation, options).static_options
    plan = _get_plan(
        static_options, *[(name, _TORCH_ADAPTER.describe_array(tensor)[1]) for name, tensor in tensors.items()]
    )
    for name, check_values in plan.host_checks.items():
        check_values(convert_to_numpy(name, tensors[name].clone()))  # a NumPy view would make the storage non-resizable
    for overlap_check in plan.overlap_checks:
        overlap_check.check_addresses([tensor.data_ptr() for tensor in tensors.values()])

    results = {}
    for result in plan.results:
        if result.name in tensors:
            results[result.name] = tensors[result.name]
        else:
            strides = [stride // result.itemsize for stride in result.strides]
            dtype = getattr(torch, result.dtype)
            results[result.name] = torch.empty_strided(result.shape, strides, dtype=dtype, device="cpu")
    if "predicted_grad_output" in tensors and _is_identical(tensors["grad_output"], tensors["predicted_grad_output"]):
        return list(results.values())

    numbers = {name: float(value) for name, value in options.items() if isinstance(defaults[name], float)}
    call = SimpleNamespace(
        **dict.fromkeys(operation.arrays) | defaults | options | numbers | dict(static_options.fixed) | tensors
    )
    call.compute_dtype = getattr(torch, plan.compute_dtype)
    call.compile_flags = (*static_options.compile_flags, *tensors)
    if isinstance(operation, RowOperation):
        evaluate_rowwise(operation, call, results)
    else:
        evaluate_elementwise(operation, call, results)
    return list(results.values())


@lru_cache(maxsize=1024)
def _get_plan(static_options: StaticOptions, *signatures: tuple[str, ArraySignature]) -> Plan:
    """Return the call's plan, of which only the argument checks and the results' shapes and strides are used."""
    return make_plan(static_options, _TORCH_ADAPTER, dict(signatures), H100)


def _convert_to_tensor(name: str, array: Any, operation: Operation) -> Tensor:
    if not isinstance(array, Tensor):
        values = convert_to_numpy(name, array)
        check_dtype(name, values.dtype.name)
        return torch.from_numpy(values.astype("float64"))
    if not array.is_cpu:
        raise TypeError(f"{name} must be on the host as {operation.inputs[0].name} is, but it is on {array.device}")
    return array


def _is_identical(first: Tensor, second: Tensor) -> bool:
    """Return whether two scalars are equal and have the same sign, which distinguishes 0 from -0."""
    return bool(first == second and first.signbit() == second.signbit())
