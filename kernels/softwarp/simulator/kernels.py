"""Launches `@cuda.jit` kernels on the greenlet scheduler, by replacing parts of Numba's simulator."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from math import prod
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numba.cuda.errors import normalize_kernel_dimensions
from numba.cuda.simulator.args import ArgHint, InOut
from numba.cuda.simulator.cudadrv import devicearray
from numba.cuda.simulator.kernel import FakeCUDAKernel

from softwarp.simulator.arithmetic import convert_to_device_function, convert_to_device_value, trap_division_by_zero
from softwarp.simulator.errors import SIMULATOR_DIRECTORY, DivergenceError
from softwarp.simulator.intrinsics import JitCuda, reset_atomic_locks
from softwarp.simulator.scheduler import run_blocks
from softwarp.simulator.signatures import apply_signatures, cast_kernel_arguments, parse_signatures
from softwarp.spec.integers import ceil_div

_MAX_GRID_DIMS = 2**31 - 1, 65535, 65535
_MAX_BLOCK_DIMS = 1024, 1024, 64
_MAX_THREADS_PER_BLOCK = 1024
_FORALL_THREADS_PER_BLOCK = 128
# Numba's simulator rejects these options of `cuda.jit`.
_COMPILER_OPTIONS = {"boundscheck", "forceinline", "launch_bounds", "lineinfo", "lto", "max_registers", "extensions"}

_original_jit = cuda.jit
_original_call = FakeCUDAKernel.__call__
_original_device_array = devicearray.device_array


class _ActiveLaunch(NamedTuple):
    cuda: JitCuda
    get_device_function: Callable[[FakeCUDAKernel], Callable[..., Any]]


_ACTIVE_LAUNCH: ContextVar[_ActiveLaunch | None] = ContextVar("active_launch", default=None)


@cache
def install_extensions() -> None:
    """Patch Numba's simulator. This modifies the kernel class, so it also affects kernels that are already defined."""
    FakeCUDAKernel.__getitem__ = _configure_launch
    FakeCUDAKernel.__call__ = _call_function
    FakeCUDAKernel.forall = _configure_forall
    FakeCUDAKernel.max_threads = _MAX_THREADS_PER_BLOCK
    FakeCUDAKernel.declared_signatures = ()
    devicearray.FakeShape = tuple  # FakeShape rejects `shape[-1]`, which device arrays allow
    cuda.jit = _jit_function
    cuda.device_array = _allocate_device_array
    devicearray.device_array = _allocate_device_array
    names = {name for name in dir(JitCuda) if not name.startswith("_")} | {"gridDim", "blockDim"}
    cuda.__class__ = type("module", (ModuleType,), {name: _Intrinsic(name) for name in names})


class _Intrinsic:
    """Resolves an attribute of `numba.cuda`. Outside a kernel it is a proxy, which can be imported by name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: ModuleType | None, owner: type | None = None) -> Any:
        if (launch := _ACTIVE_LAUNCH.get()) is None:
            return vars(cuda).get(self._name) or self
        thread = launch.cuda.thread
        if thread.kernel_frame is None:
            thread.kernel_frame = _find_kernel_frame(sys._getframe())
        return getattr(launch.cuda, self._name)

    def __set__(self, module: ModuleType, value: object) -> None:
        vars(module)[self._name] = value

    def __call__(self, *arguments: Any) -> Any:
        if _ACTIVE_LAUNCH.get() is None:
            raise RuntimeError(f"cuda.{self._name} can be called only in a kernel")
        return self.__get__(cuda)(*arguments)


def _find_kernel_frame(innermost_frame: FrameType) -> FrameType:
    """Return the outermost frame of this greenlet that is outside the simulator."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost_frame))
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(SIMULATOR_DIRECTORY)][-1]


def _jit_function(func_or_sig: object = None, *arguments: object, **options: Any) -> Callable[..., Any]:
    """Call Numba's simulated `cuda.jit`, and record the signatures and options that it ignores or rejects."""
    supported_options = {name: value for name, value in options.items() if name not in _COMPILER_OPTIONS}
    result = _original_jit(func_or_sig, *arguments, **supported_options | {"link": options.get("link") or None})

    def record_options(kernel: FakeCUDAKernel) -> FakeCUDAKernel:
        kernel.max_threads = int(np.ravel(options.get("launch_bounds") or _MAX_THREADS_PER_BLOCK)[0])
        kernel.declared_signatures = parse_signatures(func_or_sig)
        kernel.extensions = list(options.get("extensions", ()))
        return kernel

    if isinstance(result, FakeCUDAKernel):
        return record_options(result)
    return lambda function: record_options(result(function))


def _allocate_device_array(*arguments: object, **options: object) -> devicearray.FakeCUDAArray:
    """Call `cuda.device_array`, and fill a float array with NaN, which exposes an output that is never written."""
    array = _original_device_array(*arguments, **options)
    if array.dtype.kind == "f" or array.dtype.name == "bfloat16":
        array[...] = np.nan
    return array


def _configure_launch(kernel: FakeCUDAKernel, configuration: Any) -> Callable[..., None]:
    if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
        raise ValueError(f"a launch configuration must be (grid, block[, stream[, sharedmem]]): got {configuration!r}")
    grid, block = (tuple(map(int, dims)) for dims in normalize_kernel_dimensions(*configuration[:2]))
    return partial(_launch_kernel, kernel, grid, block, configuration[3] if len(configuration) == 4 else 0)


def _configure_forall(
    kernel: FakeCUDAKernel, ntasks: int, tpb: int = 0, stream: object = 0, sharedmem: int = 0
) -> Callable[..., None]:
    if ntasks < 0:
        raise ValueError(f"Can't create ForAll with negative task count: {ntasks}")  # Numba's message on a GPU
    if not ntasks:
        return lambda *arguments: None
    threads_per_block = tpb or min(_FORALL_THREADS_PER_BLOCK, kernel.max_threads)
    return kernel[ceil_div(int(ntasks), threads_per_block), threads_per_block, stream, sharedmem]


def _call_function(kernel: FakeCUDAKernel, *arguments: Any, **keywords: Any) -> Any:
    if launch := _ACTIVE_LAUNCH.get():
        return launch.get_device_function(kernel)(*arguments, **keywords)
    return _original_call(kernel, *arguments)


def _make_device_function(kernel: FakeCUDAKernel) -> Callable[..., Any]:
    return apply_signatures(kernel.declared_signatures, convert_to_device_function(kernel.fn))


def _launch_kernel(
    kernel: FakeCUDAKernel, grid: tuple[int, ...], block: tuple[int, ...], dynamic_shared_bytes: int, *arguments: Any
) -> None:
    _check_launch_dims(grid, block, kernel.max_threads)
    writebacks: list[Callable[[], None]] = []
    prepared_arguments = [_prepare_argument(argument, kernel.extensions, writebacks) for argument in arguments]
    values = cast_kernel_arguments(kernel.declared_signatures, prepared_arguments)
    launch = _ActiveLaunch(JitCuda(grid, block, dynamic_shared_bytes), cache(_make_device_function))
    function = convert_to_device_function(kernel.fn)

    def run_thread() -> bool:
        _ACTIVE_LAUNCH.set(launch)  # each greenlet has its own context
        if kernel._debug:
            trap_division_by_zero()
        try:
            function(*values)
        except Exception as error:
            if kernel._debug and not isinstance(error, DivergenceError):
                _add_thread_to_message(error, launch.cuda)
            raise
        return _has_explicit_return(launch.cuda.thread.kernel_frame)

    try:
        run_blocks(run_thread, launch.cuda)
    except KeyboardInterrupt:
        reset_atomic_locks()
        raise
    for write_back in writebacks:
        write_back()


def _add_thread_to_message(error: Exception, jit_cuda: JitCuda) -> None:
    """Prefix the message of `error` with the thread and block indices, z first, as a GPU does with `debug=True`."""
    location = f"tid={list(jit_cuda.threadIdx)[::-1]} ctaid={list(jit_cuda.blockIdx)[::-1]}"
    error.args = (f"{location}: {error.args[0]}", *error.args[1:]) if error.args else (location,)


def _has_explicit_return(frame: FrameType | None) -> bool:
    """Return whether the kernel's `frame` ended at a `return` statement.

    Barriers do not wait for such a thread. A thread that skips a barrier and reaches the kernel's end is divergent.
    """
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
    return not line or bool(re.match(r"[^#]*\breturn\b", line))


def _check_launch_dims(grid: tuple[int, ...], block: tuple[int, ...], max_threads: int) -> None:
    for name, dims, max_dims in ("grid", grid, _MAX_GRID_DIMS), ("block", block, _MAX_BLOCK_DIMS):
        if not all(1 <= size <= max_size for size, max_size in zip(dims, max_dims, strict=True)):
            raise ValueError(f"{name} dimensions must be from 1 to {max_dims}: got a {name} of {dims}")
    if prod(block) > max_threads:
        raise ValueError(f"a block of this kernel must have at most {max_threads} threads: got a block of {block}")


def _prepare_argument(value: Any, extensions: Sequence[Any], writebacks: list[Callable[[], None]]) -> Any:
    """Return the device value of a kernel argument, and append any copy back to the host to `writebacks`."""
    for extension in extensions:
        _, value = extension.prepare_args(None, value, stream=0, retr=writebacks)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_prepare_argument(item, (), writebacks) for item in value])
    if isinstance(value, np.ndarray) and value.ndim:
        value = InOut(value) if value.flags.writeable else cuda.In(value)
    if isinstance(value, ArgHint):
        value = value.to_device(writebacks)
    return convert_to_device_value(value)
