"""Creates CuPy views of device arrays that have no adapter, but support DLPack or the CUDA array interface."""

from functools import cache
from importlib import import_module
from typing import Any

from softwarp.runtime.array_adapters import find_adapter
from softwarp.system import driver
from softwarp.system.interrupts import defer_interrupts

_DLPACK_GPU_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_foreign_array(array: Any) -> bool:
    """Return whether `array` is on a GPU and belongs to a library that has no adapter."""
    if find_adapter(array):
        return False
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_GPU_TYPES
    return hasattr(array, "__cuda_array_interface__")


@cache
@defer_interrupts()
def _import_cupy() -> Any:
    return import_module("cupy")


def get_interface_stream(array: Any) -> int | None:
    """Return the stream that the CUDA array interface of `array` names, if there is one."""
    return getattr(array, "__cuda_array_interface__", {}).get("stream")


def view_as_cupy(name: str, array: Any, is_output: bool) -> Any:
    """Return a CuPy view of `array`. Its GPU is made current for the conversion, since CuPy would otherwise copy it."""
    cupy = _import_cupy()
    interface = getattr(array, "__cuda_array_interface__", None)
    address, is_read_only = interface["data"] if interface else (0, False)
    if is_output and is_read_only:
        raise ValueError(f"{name} must be writable: got a read-only {type(array).__name__}")
    if hasattr(array, "__dlpack_device__"):  # DLPack orders the streams without blocking, and supports bfloat16
        with driver.get_gpu(array.__dlpack_device__()[1]).make_current():
            return cupy.from_dlpack(array)
    with driver.get_gpu(driver.get_pointer_device(address) if address else driver.get_current_device()).make_current():
        return cupy.asarray(array)
