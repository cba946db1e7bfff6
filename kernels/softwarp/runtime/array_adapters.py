"""Adapts the libraries whose device arrays kernels access directly. The user imports each library first."""

import sys
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from softwarp.planning.operands import Operand
from softwarp.runtime.guards import MAX_STORAGE_OFFSET, check_grad_disabled, check_tensor_memory
from softwarp.system import driver

# (shape, strides, dtype, device, address modulo 16), in the library's own types, which are fast to read and to hash.
type ArraySignature = tuple[Any, ...]
type Allocator = Callable[[Any], Any]  # takes the call's first array, and returns a new array


class ArrayAdapter:
    """Defines the operations that the runtime needs on one library's arrays. The defaults suit NumPy's conventions.

    Attributes
    ----------
    name : str
        The library's name, for error messages.
    get_address : callable
        Returns the address of an array.
    is_on_gpu : callable or None
        Returns whether an array is on a GPU. It is None if the library has only device arrays.
    mark_written : callable or None
        Notifies the library that a kernel writes to an array. It is None if the library does not track writes.
    has_array_streams : bool
        Whether each array has its own stream.
    """

    name: str
    get_address: Callable[[Any], int]
    is_on_gpu: Callable[[Any], bool] | None = None
    mark_written: Callable[[Any], None] | None = None
    has_array_streams = False

    def describe_array(self, array: Any) -> tuple[int, ArraySignature]:
        """Return the address and the signature of `array`."""
        raise NotImplementedError

    def get_device(self, array: Any) -> int:
        """Return the ordinal of the GPU that holds `array`."""
        return self.describe_array(array)[1][3]

    def get_stream(self, array: Any) -> int:
        """Return the stream for a call whose first array is `array`."""
        raise NotImplementedError

    def make_allocator(self, result: Operand, first_input: Operand | None, device: int) -> Allocator:
        """Return a function that allocates an array with the shape, strides and dtype of `result` on `device`.

        Its argument is the call's first array, which `first_input` describes unless that is None.
        """
        raise NotImplementedError

    def decode_signature(self, signature: ArraySignature) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        """Return the shape, the strides in bytes and the dtype name that `signature` holds."""
        shape, strides, dtype = signature[:3]
        return shape, strides, dtype.name if dtype.isnative else dtype.str

    def allocate_scratch(self, size_bytes: int, stream: int, device: int) -> tuple[Any, int]:
        """Return the owner and the address of new device memory. Deleting the owner frees it in stream order."""
        memory = driver.StreamMemory(size_bytes, stream, device)
        return memory, memory.address


class CuPyAdapter(ArrayAdapter):
    """Adapts `cupy.ndarray`, using CuPy's current stream and memory pool."""

    name = "CuPy"
    get_address = attrgetter("data.ptr")

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self._get_current_stream = self._cupy.cuda.get_current_stream

    def describe_array(self, array: Any) -> tuple[int, ArraySignature]:
        memory = array.data
        address = memory.ptr
        return address, (array.shape, array.strides, array.dtype, memory.device_id, address & 15)

    def get_stream(self, array: Any) -> int:
        return self._get_current_stream().ptr

    def make_allocator(self, result: Operand, first_input: Operand | None, device: int) -> Allocator:
        ndarray = self._cupy.ndarray
        dtype = np.dtype(result.dtype)
        shape = tuple(result.shape[axis] for axis in result.axis_order)
        inverse_order = np.argsort(result.axis_order).tolist()
        if inverse_order == sorted(inverse_order):
            return lambda first_array: ndarray(shape, dtype)
        return lambda first_array: ndarray(shape, dtype).transpose(inverse_order)

    def allocate_scratch(self, size_bytes: int, stream: int, device: int) -> tuple[Any, int]:
        if driver.is_capturing(stream):  # CuPy's pool would reuse the memory while the graph still refers to it
            return super().allocate_scratch(size_bytes, stream, device)
        memory = self._cupy.cuda.alloc(size_bytes)
        return memory, memory.ptr


class TorchAdapter(ArrayAdapter):
    """Adapts `torch.Tensor`, using PyTorch's current stream and caching allocator."""

    name = "PyTorch"
    is_on_gpu = attrgetter("is_cuda")

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.get_address = self._torch.Tensor.data_ptr
        self.mark_written = self._torch.autograd.graph.increment_version

    def describe_array(self, array: Any) -> tuple[int, ArraySignature]:
        if array.requires_grad:
            check_grad_disabled()
        if array.is_neg():
            raise ValueError("a tensor has is_neg()=True, so its memory holds negated values: call `resolve_neg()`")
        address = array.data_ptr()
        if address < MAX_STORAGE_OFFSET:
            check_tensor_memory("a tensor", array)
        device = array.get_device() if array.is_cuda else None
        return address, (array.shape, array.stride(), array.dtype, device, address & 15)

    def get_stream(self, array: Any) -> int:
        return self._torch._C._cuda_getCurrentRawStream(array.get_device())  # as Triton's launcher does

    def make_allocator(self, result: Operand, first_input: Operand | None, device: int) -> Allocator:
        torch = self._torch
        strides = [stride // result.itemsize for stride in result.strides]
        dtype = getattr(torch, result.dtype)
        allocate = partial(torch.empty_strided, result.shape, strides, dtype=dtype, device=torch.device("cuda", device))
        get_geometry = attrgetter("shape", "strides", "dtype")
        if first_input is None or get_geometry(result) != get_geometry(first_input):
            return lambda first_array: allocate()
        # `empty_like` has fewer arguments to parse, but for a subclass it would return that subclass.
        return lambda first_array: torch.empty_like(first_array) if type(first_array) is torch.Tensor else allocate()

    def decode_signature(self, signature: ArraySignature) -> tuple[tuple[int, ...], tuple[int, ...], str]:
        shape, strides, dtype = signature[:3]
        return tuple(shape), tuple(stride * dtype.itemsize for stride in strides), str(dtype).removeprefix("torch.")

    def allocate_scratch(self, size_bytes: int, stream: int, device: int) -> tuple[Any, int]:
        memory = self._torch.empty(size_bytes, dtype=self._torch.uint8, device=self._torch.device("cuda", device))
        return memory, memory.data_ptr()


class NumbaAdapter(ArrayAdapter):
    """Adapts Numba's `DeviceNDArray`, using the stream of the call's first array."""

    name = "Numba"
    has_array_streams = True

    def __init__(self) -> None:
        self.get_address = lambda array: array.device_ctypes_pointer.value or 0
        # An array does not record its device, and the driver's query takes about as long as a launch.
        self._devices: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def describe_array(self, array: Any) -> tuple[int, ArraySignature]:
        address = array.device_ctypes_pointer.value or 0
        device = self._devices.get(array) if array.size else driver.get_current_device()
        if device is None:
            device = driver.get_pointer_device(address)
            self._devices[array] = device
        return address, (array.shape, array.strides, array.dtype, device, address & 15)

    def get_stream(self, array: Any) -> int:
        return int(array.stream.__cuda_stream__()[1]) if array.stream else 0  # a stream of Numba or of cuda.core

    def make_allocator(self, result: Operand, first_input: Operand | None, device: int) -> Allocator:
        from numba.cuda.cudadrv.devicearray import DeviceNDArray

        dtype = np.dtype(result.dtype)
        return lambda first_array: DeviceNDArray(result.shape, result.strides, dtype, first_array.stream)


_ADAPTER_TYPES = {
    ("cupy", "ndarray"): CuPyAdapter,
    ("torch", "Tensor"): TorchAdapter,
    ("numba.cuda.cudadrv.devicearray", "DeviceNDArray"): NumbaAdapter,
}


@cache
def _find_adapter(array_type: type) -> ArrayAdapter | None:
    for (module_name, class_name), adapter_type in _ADAPTER_TYPES.items():
        base_type: Any = getattr(sys.modules.get(module_name), class_name, ())
        if issubclass(array_type, base_type):
            return adapter_type() if array_type is base_type else _find_adapter(base_type)
    return None


def find_adapter(array: Any) -> ArrayAdapter | None:
    """Return the one adapter of the library of `array`, or None if that library has no adapter."""
    array_type: type = type(array)
    return _find_adapter(array_type)
