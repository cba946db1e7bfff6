"""Executes calls on host arrays: on the current GPU, in the simulator, or as a dry run."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from softwarp.planning import thresholds
from softwarp.planning.operands import Operand
from softwarp.planning.plan import Plan
from softwarp.runtime.array_adapters import ArrayAdapter, find_adapter
from softwarp.runtime.dispatch import cache_plan, make_plan
from softwarp.runtime.dry_run import ACTIVE_DRY_RUN
from softwarp.runtime.guards import check_grad_disabled, check_tensor_memory
from softwarp.runtime.transfers import HostArray, execute_with_transfers
from softwarp.simulator.launcher import ACTIVE_RECORD, check_element_count, simulate_launches
from softwarp.spec.dtypes import as_dtype
from softwarp.spec.hardware import H100, SECTOR_BYTES
from softwarp.spec.operations import Operation, Per
from softwarp.spec.settings import Settings
from softwarp.system import driver


class _HostPlan:
    """Holds a plan for host arrays, and the names of the outputs that its kernels overwrite entirely."""

    def __init__(self, operation: Operation, plan: Plan) -> None:
        self.plan = plan
        # An array of partial states may have more fields than the kernel writes.
        output_names = {output.name for output in operation.outputs if output.per is not Per.SEGMENT}
        self.overwritten_names = set() if plan.may_exit_early else output_names


_host_plans: dict[Hashable, _HostPlan] = {}


def execute_on_host(settings: Settings, arrays: dict[str, Any]) -> list[Any]:
    """Execute a call on host `arrays`, by argument name, and return results of the first array's library."""
    static_options = settings.static_options
    output_names = static_options.operation.output_names
    views = {}
    addresses = []
    signatures = {}
    for name, array in arrays.items():
        view = _view_output(name, array) if name in output_names else convert_to_numpy(name, array)
        views[name] = view
        addresses.append(view.ctypes.data)
        signatures[name] = view.shape, view.strides, view.dtype, None, addresses[-1] & 15
    hardware, collected_launches = ACTIVE_DRY_RUN.get() or (H100, None)
    key = static_options, *signatures.items(), hardware, thresholds.THRESHOLDS
    host_plan = _host_plans.get(key)
    if host_plan is None:
        plan = make_plan(static_options, ArrayAdapter(), signatures, hardware)
        host_plan = cache_plan(_host_plans, key, _HostPlan(static_options.operation, plan))
    plan = host_plan.plan

    is_dry_run = collected_launches is not None
    uses_simulator = not is_dry_run and (ACTIVE_RECORD.get() or driver.is_simulating())
    if uses_simulator:  # before any allocation, since a broadcast input may have more elements than memory holds
        check_element_count(max(operand.element_count for operand in plan.operands))
    for overlap_check in plan.overlap_checks:
        overlap_check.check_addresses(addresses)
    for name, check_values in plan.host_checks.items():
        if not is_dry_run and not _is_simulated_device_array(arrays[name]):
            check_values(views[name])

    if is_dry_run or uses_simulator:
        new_results = {result.name: _allocate_operand(result) for result in plan.results if result.name not in views}
        results = [(views | new_results)[result.name] for result in plan.results]
        if collected_launches is not None:
            collected_launches += plan.launches
        else:
            operands = [*views.values(), *new_results.values(), *map(_allocate_operand, plan.scratch_operands)]
            simulate_launches(plan.launches, operands, settings.numbers)
    else:
        results = execute_with_transfers(settings, views, addresses, plan.results, host_plan.overwritten_names)

    first_array = arrays[plan.first_input.name]
    for index, result in enumerate(plan.results):
        is_new = result.name not in arrays
        results[index] = _wrap_result(results[index], first_array) if is_new else _mark_written(arrays[result.name])
    return results


def allocate_aligned_bytes(byte_count: int) -> HostArray:
    """Return uninitialized bytes that start on a sector boundary, as a device allocation does.

    A row's order of additions depends on its alignment, so this makes simulated results reproducible.
    """
    buffer = np.empty(byte_count + SECTOR_BYTES, np.uint8)
    offset = -buffer.ctypes.data % SECTOR_BYTES
    return buffer[offset : offset + byte_count]


def _allocate_operand(operand: Operand) -> HostArray:
    buffer = allocate_aligned_bytes(max(operand.element_count, 1) * operand.itemsize)
    return np.ndarray(operand.shape, operand.dtype, buffer, strides=operand.strides)


def convert_to_numpy(name: str, array: Any) -> HostArray:
    """Return the input `array` as an aligned NumPy array in native byte order, without a copy if possible."""
    view = _try_view(name, array)
    if view is None and hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        view = _view_through_dlpack(name, array)
    if view is None:
        try:
            view = np.asarray(array)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array or a nested list of numbers: {error}") from None
    if view.dtype.isnative and view.flags.aligned:
        return view
    return convert_dtype(view, view.dtype.newbyteorder("="))


def convert_dtype(array: Any, dtype: Any) -> Any:
    """Return a NumPy or CuPy array as `dtype`. Unlike `astype`, this does not expand its broadcast axes."""
    if all(array.strides):
        return array.astype(dtype)
    distinct_elements = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(distinct_elements.astype(dtype), array.shape)  # NumPy dispatches to CuPy


def _view_output(name: str, array: Any) -> HostArray:
    """Return a writable NumPy view of the output `array`."""
    view = _try_view(name, array)
    if view is None and hasattr(array, "__dlpack__"):
        view = _view_through_dlpack(name, array)
    if view is None:
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    if not view.flags.writeable:
        raise ValueError(f"{name} must be writable: got a read-only {type(array).__name__}")
    return view


def _try_view(name: str, array: Any) -> HostArray | None:
    """Return a NumPy view of a NumPy array, a CPU tensor or a simulated device array, and None for any other type."""
    if type(array) is np.ndarray:
        return array
    if _is_tensor(array):
        return _view_tensor(name, array)
    if np.ma.is_masked(array):
        raise TypeError(f"{name} must not be a masked array: mask logits with -inf, as in `{name}.filled(-np.inf)`")
    if _is_simulated_device_array(array):
        return array._ary
    return np.asarray(array) if isinstance(array, np.ndarray) else None


def _view_tensor(name: str, tensor: Any) -> HostArray:
    if tensor.requires_grad:
        check_grad_disabled()
    torch = sys.modules["torch"]
    detached = tensor.detach()
    if detached.device.type != "cpu":
        raise ValueError(f"{name} must be on the CPU or a CUDA device, not on {detached.device}")
    check_tensor_memory(name, tensor)
    if detached.dtype == torch.bfloat16:
        return detached.view(torch.int16).numpy().view(as_dtype("bfloat16"))
    return detached.numpy()


def _view_through_dlpack(name: str, array: Any) -> HostArray:
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array that NumPy can view through DLPack: {error}") from None


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_simulated_device_array(array: Any) -> bool:
    """Return whether `array` has the type that `numba.cuda.to_device` returns in the simulator."""
    return type(array).__name__ == "FakeCUDAArray"


def _mark_written(output: Any) -> Any:
    adapter = find_adapter(output)
    if adapter and adapter.mark_written:
        adapter.mark_written(output)
    return output


def _wrap_result(result: HostArray, first_array: Any) -> Any:
    """Return `result` in the library of `first_array`. A NumPy result with no axes becomes a scalar."""
    if type(first_array) is not np.ndarray:
        if _is_tensor(first_array):
            torch = sys.modules["torch"]
            if result.dtype.name == "bfloat16":
                return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
            return torch.from_numpy(result)
        if _is_simulated_device_array(first_array):
            return type(first_array)(result, first_array.stream)
    return result if result.ndim else result[()]
