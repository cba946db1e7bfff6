"""Executes a call on one library's device arrays: looks up its plan, allocates its results and launches its kernels.

This is most of the host time of a repeated call, a few microseconds, so everything that can be precomputed is cached.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any

from cuda.bindings.driver import cuCtxGetCurrent

from softwarp.planning import thresholds
from softwarp.planning.calls import plan_call
from softwarp.planning.operands import Operand
from softwarp.planning.plan import Plan
from softwarp.runtime.array_adapters import ArrayAdapter, ArraySignature
from softwarp.runtime.launcher import ClusterSizeError, Launcher
from softwarp.spec.arguments import Placeholder
from softwarp.spec.hardware import Hardware
from softwarp.spec.settings import Settings, StaticOptions
from softwarp.system import driver

_MAX_CACHED_PLANS = 4096
_eviction_rng = Random(0)  # the global generator's state belongs to the user


def make_plan(
    static_options: StaticOptions, adapter: ArrayAdapter, signatures: Mapping[str, ArraySignature], hardware: Hardware
) -> Plan:
    """Validate a call on arrays with these `signatures`, by argument name, and plan its launches on `hardware`."""
    operands = {
        name: Operand(name, *adapter.decode_signature(signature), signature[4], Placeholder(index))
        for index, (name, signature) in enumerate(signatures.items())
    }
    return plan_call(static_options, operands, hardware, thresholds.THRESHOLDS)


def cache_plan[T](cache: dict[Hashable, T], key: Hashable, plan: T) -> T:
    """Store `plan` in `cache`, and return it.

    A full cache evicts a random entry. Evicting the oldest would always miss in a cycle of one more key than it holds.
    """
    if len(cache) >= _MAX_CACHED_PLANS:
        cache.pop(_eviction_rng.choice(list(cache)), None)
    cache[key] = plan
    return plan


class _DevicePlan:
    """Binds a plan to an adapter and a GPU. Its clusters fit the stream of `first_array`."""

    def __init__(self, key: tuple[Any, ...], first_array: Any, hardware: Hardware | None = None) -> None:
        static_options, adapter, names, *signatures = key
        self.device = signatures[0][3]
        for name, signature in zip(names, signatures, strict=True):
            if signature[3] != self.device:
                raise ValueError(f"{name} must be on GPU {self.device} as {names[0]} is, not GPU {signature[3]}")
        self.gpu = driver.get_gpu(self.device)
        self.context = self.gpu.context
        hardware = hardware or self.gpu.hardware
        with self.gpu.make_current():
            while True:
                plan = make_plan(static_options, adapter, dict(zip(names, signatures, strict=True)), hardware)
                launcher = Launcher(plan, self.gpu)
                hardware = hardware._replace(cluster_limit=launcher.cluster_size // 2)
                if launcher.can_launch_clusters(adapter.get_stream(first_array)):
                    break
        self.fallback_hardware = hardware
        self.launch_kernels = launcher.launch_kernels
        self.thresholds = plan.thresholds
        self.overlap_checks = plan.overlap_checks
        self.host_checks = plan.host_checks
        self.scratch_bytes, self.scratch_offsets = plan.scratch_layout
        # Each result has an allocator, or else an index into the call's arrays.
        self.result_sources = [
            (None, names.index(result.name))
            if result.name in names
            else (adapter.make_allocator(result, plan.first_input, self.device), 0)
            for result in plan.results
        ]


_device_plans: dict[Hashable, _DevicePlan] = {}


def execute_on_device(
    settings: Settings,
    adapter: ArrayAdapter,
    names: tuple[str, ...],
    arrays: Sequence[Any],
    host_values: dict[str, Any] | None = None,
) -> list[Any]:
    """Launch the kernels of a call, and return its results without waiting for them.

    Parameters
    ----------
    settings : Settings
        The operation and its validated options.
    adapter : ArrayAdapter
        The adapter of the library of `arrays`.
    names : tuple of str
        The argument name of each array.
    arrays : sequence
        The call's arrays, all on one GPU.
    host_values : dict, optional
        The NumPy originals of the arrays that were uploaded for this call, by name. Their values are validated.
    """
    addresses: list[int] = []
    key: tuple[Any, ...] = settings.static_options, adapter, names
    for array in arrays:
        address, signature = adapter.describe_array(array)
        if not address and all(signature[0]):  # the kernel's first access would invalidate the CUDA context
            name = names[len(addresses)]
            raise ValueError(f"{name} has elements but no memory of its own: got shape {signature[0]} at address 0")
        addresses.append(address)
        key += (signature,)
    first_array = arrays[0]
    plan = _device_plans.get(key)
    if plan is None or plan.thresholds is not thresholds.THRESHOLDS:
        plan = cache_plan(_device_plans, key, _DevicePlan(key, first_array))

    if int(cuCtxGetCurrent()[1]) != plan.context and not plan.gpu.is_current():
        with driver.push_context(plan.context):
            return execute_on_device(settings, adapter, names, arrays, host_values)

    if host_values:
        for name in host_values.keys() & plan.host_checks.keys():
            plan.host_checks[name](host_values[name])
    for overlap_check in plan.overlap_checks:
        overlap_check.check_addresses(addresses)
    results = []
    for allocate, index in plan.result_sources:
        if allocate is None:
            result = arrays[index]
            if adapter.mark_written:
                adapter.mark_written(result)
        else:
            result = allocate(first_array)
            addresses.append(adapter.get_address(result))
        results.append(result)
    stream = adapter.get_stream(first_array)
    if plan.scratch_bytes:
        _scratch_owner, scratch_address = adapter.allocate_scratch(plan.scratch_bytes, stream, plan.device)
        for offset in plan.scratch_offsets:
            addresses.append(scratch_address + offset)
    try:
        plan.launch_kernels(stream, addresses, settings.numbers)
    except ClusterSizeError:  # the plan was made for a stream with more SMs; earlier launches wrote only scratch memory
        _device_plans[key] = _DevicePlan(key, first_array, plan.fallback_hardware)
        return execute_on_device(settings, adapter, names, arrays, host_values)
    return results


def execute_across_streams(
    settings: Settings,
    adapter: ArrayAdapter,
    names: tuple[str, ...],
    arrays: Sequence[Any],
    host_values: dict[str, Any] | None = None,
) -> list[Any]:
    """Call `execute_on_device` for arrays that each have a `stream`, and order the call with those streams."""
    first_stream = arrays[0].stream
    for array in arrays:
        if array.stream is not first_stream:
            with order_with_streams(adapter, arrays[0], map(adapter.get_stream, arrays)):
                return execute_on_device(settings, adapter, names, arrays, host_values)
    return execute_on_device(settings, adapter, names, arrays, host_values)


@contextmanager
def order_with_streams(adapter: ArrayAdapter, first_array: Any, array_streams: Iterable[int]) -> Iterator[None]:
    """Make the enclosed call on `first_array` wait for `array_streams`, and make their later work wait for the call.

    The streams of inputs must wait too, or they could overwrite an input before the call reads it.
    """
    with driver.get_gpu(adapter.get_device(first_array)).make_current():
        call_stream = adapter.get_stream(first_array)
        # A wait between a capturing stream and another stream would invalidate the capture.
        other_streams = set() if driver.is_capturing(call_stream) else set(array_streams) - {call_stream}
        for stream in other_streams:
            driver.order_streams(stream, call_stream)
        yield
        for stream in other_streams:
            driver.order_streams(call_stream, stream)
