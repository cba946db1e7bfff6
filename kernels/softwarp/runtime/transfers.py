"""Copies host arrays to a GPU, and results back to the host."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from softwarp.planning.checks import check_dtype
from softwarp.planning.operands import Operand
from softwarp.runtime.array_adapters import Allocator, ArrayAdapter, ArraySignature
from softwarp.runtime.dispatch import execute_on_device
from softwarp.spec.arguments import Placeholder
from softwarp.spec.settings import Settings
from softwarp.system import driver

type HostArray = np.ndarray[Any, Any]


class _DeviceBuffer(driver.StreamMemory):
    """Holds a dense array in device memory, on the default stream."""

    def __init__(self, size_bytes: int, signature: ArraySignature) -> None:
        super().__init__(size_bytes, 0, signature[3])
        self.signature = signature


class _BufferAdapter(ArrayAdapter):
    get_address = attrgetter("address")

    def describe_array(self, array: _DeviceBuffer) -> tuple[int, ArraySignature]:
        return array.address, array.signature

    def get_stream(self, array: Any) -> int:
        return 0

    def make_allocator(self, result: Operand, first_input: Operand | None, device: int) -> Allocator:
        size_bytes = result.element_count * result.itemsize
        signature = result.shape, result.strides, np.dtype(result.dtype), device, 0
        return lambda first_array: _DeviceBuffer(size_bytes, signature)


_BUFFER_ADAPTER = _BufferAdapter()


def execute_with_transfers(
    settings: Settings,
    views: dict[str, HostArray],
    addresses: Sequence[int],
    results: Sequence[Operand],
    overwritten_names: Collection[str],
) -> list[HostArray]:
    """Upload a call's arrays to the current GPU, execute it there, and return its downloaded results.

    Parameters
    ----------
    settings : Settings
        The operation and its validated options.
    views : dict
        The call's arrays, by argument name. A result with one of these names is copied into that array.
    addresses : sequence of int
        The address of each view, which NumPy is slow to return.
    results : sequence of Operand
        The results of the call's plan.
    overwritten_names : collection of str
        The outputs that need no upload, because the kernels write all of their elements.
    """
    device = driver.get_current_device()
    with driver.get_gpu(device).make_current():
        buffers = [
            _upload_array(view, address, device, copies_values=name not in overwritten_names)
            for (name, view), address in zip(views.items(), addresses, strict=True)
        ]
        result_buffers = execute_on_device(settings, _BUFFER_ADAPTER, tuple(views), buffers)
        host_results = []
        for result, buffer in zip(results, result_buffers, strict=True):
            destination = views.get(result.name)
            if destination is None:
                destination = np.ndarray(result.shape, result.dtype, None, 0, result.strides)
            _download_array(buffer, destination)
            host_results.append(destination)
        for buffer in (*buffers, *result_buffers):
            buffer.free_memory()
    return host_results


def _upload_array(array: HostArray, address: int, device: int, copies_values: bool) -> _DeviceBuffer:
    """Return a dense device array with the shape and axis order of `array`, whose host address is `address`."""
    if not array.flags.forc:
        array = array.copy(order="K") if copies_values else np.empty_like(array)
        address = array.ctypes.data
    buffer = _DeviceBuffer(array.nbytes, (array.shape, array.strides, array.dtype, device, 0))
    if copies_values and array.size:
        driver.check_result(cuda.cuMemcpyHtoD(buffer.address, address, array.nbytes))
    return buffer


def _download_array(buffer: _DeviceBuffer, destination: HostArray) -> None:
    if not destination.size:
        return
    shape, strides, dtype = buffer.signature[:3]
    dense = destination if strides == destination.strides else np.ndarray(shape, dtype, None, 0, strides)
    driver.check_result(cuda.cuMemcpyDtoH(dense.ctypes.data, buffer.address, dense.nbytes))
    if dense is not destination:
        destination[...] = dense


def upload_to_library(name: str, values: HostArray, adapter: ArrayAdapter, first_array: Any) -> Any:
    """Return a copy of `values` in the library, on the device and in the stream order of `first_array`."""
    check_dtype(name, values.dtype.name)
    device = adapter.get_device(first_array)
    # The driver has read pageable memory by the time it returns, but the caller's memory might be pinned.
    pageable = np.array(values, order="C")
    operand = Operand(name, pageable.shape, pageable.strides, pageable.dtype.name, 0, Placeholder(0))
    with driver.get_gpu(device).make_current():
        stream = adapter.get_stream(first_array)  # CuPy has a current stream for each GPU
        if driver.is_capturing(stream):
            raise ValueError(f"{name} must be on the GPU while a CUDA graph is captured: got a host array")
        device_array = adapter.make_allocator(operand, None, device)(first_array)
        if pageable.size:
            address = adapter.get_address(device_array)
            driver.check_result(cuda.cuMemcpyHtoDAsync(address, pageable.ctypes.data, pageable.nbytes, stream))
    return device_array
