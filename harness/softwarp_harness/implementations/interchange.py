"""Converts arrays between an implementation's library and the harness's, which is CuPy on a GPU and otherwise NumPy."""

from types import ModuleType

import numpy as np

from softwarp.system import driver
from softwarp_harness.implementations.staging import UnscaledResult
from softwarp_harness.references.accuracy import Array, get_namespace

LIBRARIES = {"cupy": "CuPy", "torch": "PyTorch", "numba": "Numba", "numpy": "NumPy"}


def get_library_name(array: object) -> str:
    """Return the key in `LIBRARIES` of the type of `array` or of a base class, or else the type's own package."""
    packages = [base.__module__.partition(".")[0] for base in type(array).__mro__]
    return next((package for package in packages if package in LIBRARIES), packages[0])


def to_host(array: Array) -> Array:
    return array if get_namespace(array) is np else array.get(order="A")


def to_library(array: Array, library: str) -> Array:
    """Convert a NumPy or CuPy `array` to `library`, possibly without a copy. A NumPy array becomes a CPU tensor."""
    if library == "torch":
        import torch

        is_bfloat16 = array.dtype.name == "bfloat16"  # which not every library exports through DLPack
        tensor = torch.from_dlpack(array.view(np.int16) if is_bfloat16 else array)
        return tensor.view(torch.bfloat16) if is_bfloat16 else tensor
    if library == "numba":
        from numba import cuda

        if array.dtype.name != "bfloat16" or driver.is_simulating():
            return cuda.to_device(to_host(array))
        return cuda.to_device(to_host(array).view(np.int16)).view(array.dtype)  # Numba needs the buffer protocol
    if library == "cupy" and get_namespace(array) is np:
        if driver.is_simulating():
            raise ImportError("CuPy needs a GPU or the emulator, but the simulator is in use")
        import cupy

        return cupy.asarray(array)
    return to_host(array) if library == "numpy" else array


def from_library(result: Array, xp: ModuleType) -> Array:
    """Convert an implementation's `result` to an array of `xp`, which is NumPy or CuPy."""
    if isinstance(result, UnscaledResult):
        return from_library(result.array, xp).astype(np.float64) * result.factor
    library = get_library_name(result)
    if library == "torch":
        import torch

        is_bfloat16 = result.dtype == torch.bfloat16
        tensor = result.detach().view(torch.int16) if is_bfloat16 else result.detach()
        array = xp.from_dlpack(tensor) if tensor.is_cuda and xp is not np else xp.asarray(tensor.cpu().numpy())
        return array.view("bfloat16") if is_bfloat16 else array
    if library == "numba":
        if result.dtype.name == "bfloat16":
            return xp.asarray(result.view(np.int16).copy_to_host().view("bfloat16"))
        return xp.asarray(result.copy_to_host())
    if library not in LIBRARIES and not isinstance(result, float | int | np.generic):
        raise TypeError(f"the result must be an array or a number: got {type(result).__name__}")
    return xp.asarray(result.get() if library == "cupy" and xp is np else result)


def convert_like(values: Array, prototype: Array) -> Array:
    """Convert the NumPy array `values` to the library and the device of `prototype`."""
    library = get_library_name(prototype)
    if library == "cupy":
        return get_namespace(prototype).asarray(values)
    return to_library(values, library).to(prototype.device) if library == "torch" else to_library(values, library)
