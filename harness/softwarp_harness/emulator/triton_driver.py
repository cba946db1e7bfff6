"""Implements a Triton driver that launches on the emulated GPU. Kernels access the memory of CPU tensors in place."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from ctypes import addressof, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import triton
from cuda.bindings import driver as cuda
from triton.backends.compiler import GPUTarget

from softwarp.system import driver
from softwarp_harness.emulator import cubins, environment, faults, launches

_SCALAR_DTYPES = {
    "i1": np.int8,
    "u1": np.uint8,
    **{f"i{width}": f"int{width}" for width in (8, 16, 32, 64)},
    **{f"u{width}": f"uint{width}" for width in (8, 16, 32, 64)},
    **{f"fp{width}": f"float{width}" for width in (16, 32, 64)},
    "bf16": ml_dtypes.bfloat16,
}
# These make `tl.dot` compile to `mma.sync`, and are part of Triton's cache key.
_ASYNC_MMA_VARIABLES = "DISABLE_MMA_V3", "DISABLE_MMA_V5"
_ASYNC_MMA_BY_MAJOR_VERSION = {9: "wgmma", 10: "tcgen05"}


def install_driver() -> None:
    """Make the emulated GPU Triton's active driver."""
    for variable in _ASYNC_MMA_VARIABLES:
        os.environ.setdefault(variable, "1")
    triton.knobs.runtime.kernel_load_start_hook.add(_save_ptx)
    triton.runtime.driver.set_active(_Driver())


def _save_ptx(module: object, function: object, name: str, files: Mapping[str, str], key: str) -> None:
    path_by_suffix = {Path(path).suffix: Path(path) for path in files.values()}
    ptx = path_by_suffix[".ptx"].read_bytes()
    cubins.save_ptx(path_by_suffix[".cubin"].read_bytes(), ptx)
    if b"mma.sync" in ptx:
        _print_mma_notice()


@cache  # once in each process
def _print_mma_notice() -> None:
    gpu = environment.get_gpu()
    if opcode := _ASYNC_MMA_BY_MAJOR_VERSION.get(gpu.capability[0]):
        print(
            f"emulator: tl.dot is compiled to mma.sync, since {opcode} is not implemented. "
            f"A real {gpu.name} may run other code, with other costs.",
            file=sys.stderr,
        )


def _check_result(result: tuple[Any, ...]) -> Any:
    """Return the outputs in the `result` of a driver call, or raise RuntimeError with the emulator's fault."""
    if result[0]:
        raise RuntimeError(f"{result[0].name}: {faults.last_fault()}")
    return driver.check_result(result)


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature = tuple(source.signature.values())
        self._metadata = metadata
        if metadata.global_scratch_size or metadata.num_ctas > 1 or "tensordesc" in repr(self._signature):
            raise NotImplementedError(
                "the emulator supports neither tensor descriptors nor num_ctas > 1: "
                f"got num_ctas={metadata.num_ctas} and signature {self._signature}"
            )

    def __call__(
        self, grid_x: int, grid_y: int, grid_z: int, stream: int, function: Any, *trailing_arguments: Any
    ) -> None:
        if not grid_x * grid_y * grid_z:
            return
        arguments = trailing_arguments[4:]  # after Triton's metadata and hooks
        with driver.get_gpu(0).make_current(), ExitStack() as registrations:
            values = [
                _convert_argument(type_name, value, registrations)
                for type_name, value in _flatten_arguments(self._signature, arguments)
            ]
            values += [np.array(0, np.uint64)] * 2  # the two unused scratch pointers
            pointers = (c_void_p * len(values))(*(value.ctypes.data for value in values))
            config = self._make_launch_config((grid_x, grid_y, grid_z), stream)
            _check_result(cuda.cuLaunchKernelEx(config, function, addressof(pointers), 0))

    def _make_launch_config(self, grid: tuple[int, int, int], stream: int) -> Any:
        cooperative = cuda.CUlaunchAttribute()
        cooperative.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        cooperative.value.cooperative = int(self._metadata.launch_cooperative_grid)
        programmatic = cuda.CUlaunchAttribute()
        programmatic.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        programmatic.value.programmaticStreamSerializationAllowed = int(self._metadata.launch_pdl)
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX = 32 * self._metadata.num_warps
        config.blockDimY = 1
        config.blockDimZ = 1
        config.sharedMemBytes = self._metadata.shared
        config.hStream = stream
        config.attrs = [cooperative, programmatic]
        config.numAttrs = 2
        return config


def _flatten_arguments(type_names: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for type_name, value in zip(type_names, values, strict=True):
        if isinstance(type_name, tuple):
            yield from _flatten_arguments(type_name, value)
        elif type_name != "constexpr":
            yield type_name, value


def _convert_argument(type_name: str, value: Any, registrations: ExitStack) -> np.ndarray[Any, Any]:
    """Return the kernel parameter for `value`. A tensor's storage stays registered until `registrations` is closed."""
    if not type_name.startswith("*"):
        return np.array(value, _SCALAR_DTYPES[type_name])
    tensor = getattr(value, "base", value)  # unwrap `triton.reinterpret`
    if hasattr(tensor, "untyped_storage"):
        storage = tensor.untyped_storage()
        (status,) = cuda.cuMemHostRegister(storage.data_ptr(), storage.nbytes(), 0)
        if not status:  # registration fails if another argument shares the storage
            registrations.callback(cuda.cuMemHostUnregister, storage.data_ptr())
    return np.array(value.data_ptr(), np.uint64)


class _Driver:
    """Implements the methods of Triton's `GPUDriver`, and of its `utils`, that a launch uses."""

    launcher_cls = _Launcher

    def __init__(self) -> None:
        self.utils = self

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        major, minor = environment.get_gpu().capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return environment.get_gpu().capability

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """Return a benchmark function that reports warp instructions, since emulated times are meaningless."""

        def count_instructions(call: Callable[[], object], quantiles: Sequence[float], **_: object) -> list[float]:
            with launches.recording() as recorded:
                call()
            with driver.get_gpu(0).make_current():
                _check_result(cuda.cuCtxSynchronize())  # as in Triton, so that trials do not overlap
            return [sum(launch.warp_instructions for launch in recorded)] * len(quantiles)

        return count_instructions

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        gpu = driver.get_gpu(device or 0)  # the index of the CPU device is None
        return {
            "max_shared_mem": gpu.get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            "max_num_regs": gpu.get_attribute("MAX_REGISTERS_PER_BLOCK"),
            "multiprocessor_count": gpu.get_attribute("MULTIPROCESSOR_COUNT"),
            "warpSize": gpu.get_attribute("WARP_SIZE"),
        }

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: int) -> tuple[Any, ...]:
        """Return the loaded module and function, and its register count, spilled words and maximum block size."""
        attributes = cuda.CUfunction_attribute
        shared_limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with driver.get_gpu(device).make_current():
            module = _check_result(cuda.cuModuleLoadData(cubin))
            function = _check_result(cuda.cuModuleGetFunction(module, name.encode()))
            _check_result(cuda.cuFuncSetAttribute(function, shared_limit, shared_bytes))
        registers, stack_bytes, max_threads = (
            _check_result(cuda.cuFuncGetAttribute(getattr(attributes, f"CU_FUNC_ATTRIBUTE_{suffix}"), function))
            for suffix in ("NUM_REGS", "LOCAL_SIZE_BYTES", "MAX_THREADS_PER_BLOCK")
        )
        return module, function, registers, stack_bytes // 4, max_threads

    def unload_module(self, module: Any) -> None:
        """Do nothing, since the emulator never unloads a translated library."""
