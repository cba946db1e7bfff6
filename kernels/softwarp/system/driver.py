"""Calls the CUDA driver to detect GPUs and to manage contexts, streams and raw device memory."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from softwarp.spec.hardware import HOPPER, Hardware

OLDEST_TARGET = (7, 5)


def check_result(result: tuple[Any, ...]) -> Any:
    """Return the first value in the `result` of a cuda.bindings call, or raise an error if its status is nonzero."""
    if status := result[0]:
        error_type = MemoryError if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error_type(f"the CUDA driver reported {status.name}")
    return result[1] if len(result) > 1 else None


@cache
def is_gpu_present() -> bool:
    """Initialize the driver, and return whether there is a GPU. Raise RuntimeError if an installed driver fails."""
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:  # no driver library
        return False
    if status in (cuda.CUresult.CUDA_ERROR_NO_DEVICE, cuda.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return False
    if status:
        raise RuntimeError(
            f"a CUDA driver is installed but cuInit returned {status.name}: "
            "repair the driver, or set NUMBA_ENABLE_CUDASIM=1 to use the simulator"
        )
    return True


def is_simulator_requested() -> bool:
    """Return whether NUMBA_ENABLE_CUDASIM selects the simulator."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "").strip() not in ("", "0")


@cache
def is_simulating() -> bool:
    """Return whether calls on host arrays run in the simulator. Warn once if that is only because there is no GPU."""
    if is_simulator_requested():
        return True
    if not is_gpu_present():
        message = (
            "softwarp found no GPU, so its kernels run in the CUDA simulator, which is correct but very slow. "
            "Set NUMBA_ENABLE_CUDASIM=1 to select the simulator without this warning."
        )
        # The cause is the machine, so no source line is shown.
        warnings.warn_explicit(message, RuntimeWarning, filename="softwarp", lineno=0)
    return not is_gpu_present()


def get_required_extra() -> str | None:
    """Return the package extra for the installed driver's CUDA version, or None if there is no GPU."""
    return ("cu13" if check_result(cuda.cuDriverGetVersion()) >= 13000 else "cu12") if is_gpu_present() else None


def format_install_advice() -> str:
    """Return the part of an error message that explains how to install the CUDA dependencies."""
    extra = get_required_extra() or "cu13"
    return f"install softwarp with its {extra} extra, as in `pip install '.[{extra}]'`"


class Gpu:
    """Holds the capabilities and the primary context of the GPU with index `ordinal`. `get_gpu` caches instances."""

    def __init__(self, ordinal: int) -> None:
        is_gpu_present()  # initializes the driver
        self._ordinal = ordinal
        self._device = check_result(cuda.cuDeviceGet(ordinal))
        target = self.get_attribute("COMPUTE_CAPABILITY_MAJOR"), self.get_attribute("COMPUTE_CAPABILITY_MINOR")
        if target < OLDEST_TARGET:
            template = "softwarp needs compute capability {}.{} or newer, and GPU {} has {}.{}"
            raise RuntimeError(template.format(*OLDEST_TARGET, ordinal, *target))
        self.hardware = Hardware(target=target, multiprocessor_count=self.get_attribute("MULTIPROCESSOR_COUNT"))
        driver_version = check_result(cuda.cuDriverGetVersion())
        # Before CUDA 12.3, a graph cannot capture a programmatic dependent launch.
        self.supports_overlapped_launches = target >= HOPPER and driver_version >= 12030
        self._has_green_contexts = driver_version >= 12040
        self.has_memory_pools = bool(self.get_attribute("MEMORY_POOLS_SUPPORTED"))  # many vGPUs have none
        self.context = int(check_result(cuda.cuDevicePrimaryCtxRetain(self._device)))

    def get_attribute(self, name: str) -> int:
        """Return the value of the device attribute CU_DEVICE_ATTRIBUTE_`name`."""
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check_result(cuda.cuDeviceGetAttribute(attribute, self._device))

    def is_current(self) -> bool:
        """Return whether the current context is this GPU's primary context, or a green context on some of its SMs."""
        context = int(check_result(cuda.cuCtxGetCurrent()))
        if context == self.context:
            return True
        if not context or get_current_device() != self._ordinal or not self._has_green_contexts:
            return False
        status, green_context = cuda.cuStreamGetGreenCtx(0)  # the NULL stream stands for the current context
        return not status and bool(int(green_context))

    def make_current(self) -> AbstractContextManager[None]:
        """Return a context manager that makes this GPU current, also for CuPy and PyTorch, unless it already is."""
        return nullcontext() if self.is_current() else push_context(self.context)


get_gpu = cache(Gpu)


@contextmanager
def push_context(context: int) -> Iterator[None]:
    """Make the CUDA `context` current in this thread for the duration of the block."""
    check_result(cuda.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        check_result(cuda.cuCtxPopCurrent())


def get_current_device() -> int:
    """Return the ordinal of the current context's GPU, or 0 if no context is current."""
    status, device = cuda.cuCtxGetDevice()
    return 0 if status else int(device)


def get_pointer_device(address: int) -> int:
    """Return the ordinal of the GPU that holds `address`."""
    attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check_result(cuda.cuPointerGetAttribute(attribute, address)))


def is_capturing(stream: int) -> bool:
    """Return whether a CUDA graph is being captured on `stream`."""
    return bool(stream and check_result(cuda.cuStreamIsCapturing(stream)))


def order_streams(first_stream: int, second_stream: int) -> None:
    """Make later work on `second_stream` wait for the work now queued on `first_stream`. The host does not wait."""
    event = check_result(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
    try:
        check_result(cuda.cuEventRecord(event, first_stream))
        check_result(cuda.cuStreamWaitEvent(second_stream, event, 0))
    finally:
        check_result(cuda.cuEventDestroy(event))  # the driver defers this until the event has completed


class StreamMemory:
    """Owns device memory that is allocated and freed in the order of `stream`.

    On a GPU without memory pools, freeing synchronizes the stream, and memory that a graph captures is never freed.
    """

    address = 0

    def __init__(self, size_bytes: int, stream: int, device: int) -> None:
        self._stream = stream
        self._is_pooled = get_gpu(device).has_memory_pools
        if self._is_pooled:
            self._pointer = check_result(cuda.cuMemAllocAsync(size_bytes or 1, stream or None))
        else:
            self._pointer = _allocate_unpooled(size_bytes or 1)
        self.address = int(self._pointer)

    def free_memory(self) -> None:
        """Free the memory, unless it is already free. The device's context must be current."""
        if not self.address:
            return
        if self._is_pooled:
            check_result(cuda.cuMemFreeAsync(self._pointer, self._stream or None))
        elif not is_capturing(self._stream):
            check_result(cuda.cuStreamSynchronize(self._stream))
            check_result(cuda.cuMemFree(self._pointer))
        self.address = 0

    __del__ = free_memory


def _allocate_unpooled(size_bytes: int) -> Any:
    """Call cuMemAlloc in the relaxed capture mode, the only one that allows it while a graph is captured."""
    relaxed_mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous_mode = check_result(cuda.cuThreadExchangeStreamCaptureMode(relaxed_mode))
    try:
        return check_result(cuda.cuMemAlloc(size_bytes))
    finally:
        check_result(cuda.cuThreadExchangeStreamCaptureMode(previous_mode))
