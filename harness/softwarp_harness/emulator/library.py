"""Loads the emulated driver into this process, and configures it."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from softwarp_harness.emulator import toolchain
from softwarp_harness.emulator.environment import require_active
from softwarp_harness.emulator.gpus import KIB, Gpu

TranslateCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
RecordCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


class Settings(ctypes.Structure):
    """Holds the driver's global settings. The fields mirror `Settings` in `driver/driver.h`."""

    _fields_ = (
        ("name", ctypes.c_char * 64),
        ("attributes", ctypes.c_int * 256),
        ("device_count", ctypes.c_int),
        ("max_cluster_size", ctypes.c_int),
        ("reverse_order", ctypes.c_bool),
        ("execute", ctypes.c_bool),
        ("collect_counts", ctypes.c_bool),
        ("check_races", ctypes.c_bool),
        ("quiet", ctypes.c_bool),
        ("translate_module", TranslateCallback),
        ("record_launch", RecordCallback),
    )


@cache
def load_driver() -> ctypes.CDLL:
    """Load the emulated driver. Its soname is libcuda.so.1, so later loads get it even if a real one is installed."""
    driver = ctypes.CDLL(str(toolchain.build_driver_library()), mode=ctypes.RTLD_GLOBAL)
    driver.get_last_fault.restype = ctypes.c_char_p
    return driver


@cache
def get_settings() -> Settings:
    """Return the loaded driver's settings. An assignment to a field takes effect immediately."""
    return Settings.in_dll(load_driver(), "settings")


@contextmanager
def override_settings(**values: bool | None) -> Iterator[None]:
    """Set the named fields of `Settings` in this context, except those whose value is None."""
    require_active()
    settings = get_settings()
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, settings, name, getattr(settings, name))
            if value is not None:
                setattr(settings, name, value)
        yield


def configure_driver(gpu: Gpu, device_count: int) -> None:
    """Make the driver report `device_count` devices of the model `gpu`, and translate modules for that model."""
    from cuda.bindings.driver import CUdevice_attribute

    @TranslateCallback
    def translate_module(
        image_address: int, image_path: bytes | None, output_address: int, output_capacity: int
    ) -> bool:
        from softwarp_harness.emulator import cubins

        try:
            image = cubins.read_image_file(image_path) if image_path else cubins.read_image(image_address)
            output = str(cubins.build_host_library(image, gpu))
            succeeded = True
        except BaseException as error:  # an exception cannot propagate through the driver, so it becomes a CUDA error
            output = str(error) or type(error).__name__
            succeeded = False
        encoded_output = output.encode()[: output_capacity - 1] + b"\0"
        ctypes.memmove(output_address, encoded_output, len(encoded_output))
        return succeeded

    settings = get_settings()
    settings.name = f"Emulated {gpu.name}".encode()
    settings.device_count = device_count
    settings.max_cluster_size = gpu.max_cluster_size
    settings.translate_module = translate_module
    for name, value in _get_device_attributes(gpu).items():
        settings.attributes[int(getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"))] = value


def _get_device_attributes(gpu: Gpu) -> dict[str, int]:
    reserved_bytes = KIB if gpu.capability >= (8, 0) else 0
    return {
        "COMPUTE_CAPABILITY_MAJOR": gpu.capability[0],
        "COMPUTE_CAPABILITY_MINOR": gpu.capability[1],
        "MULTIPROCESSOR_COUNT": gpu.sm_count,
        "CLOCK_RATE": 1000 * gpu.max_clock_mhz,
        "L2_CACHE_SIZE": gpu.l2_bytes,
        "CLUSTER_LAUNCH": gpu.max_cluster_size > 1,
        "MAX_THREADS_PER_MULTIPROCESSOR": gpu.max_threads_per_sm,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": gpu.max_blocks_per_sm,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": gpu.shared_bytes_per_sm,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.shared_bytes_per_sm - reserved_bytes,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": reserved_bytes,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 * KIB,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
        "MAX_REGISTERS_PER_BLOCK": 65536,
        "TOTAL_CONSTANT_MEMORY": 64 * KIB,
        "WARP_SIZE": 32,
        "MAX_THREADS_PER_BLOCK": 1024,
        "MAX_BLOCK_DIM_X": 1024,
        "MAX_BLOCK_DIM_Y": 1024,
        "MAX_BLOCK_DIM_Z": 64,
        "MAX_GRID_DIM_X": 2**31 - 1,
        "MAX_GRID_DIM_Y": 65535,
        "MAX_GRID_DIM_Z": 65535,
        "UNIFIED_ADDRESSING": True,
        "CAN_MAP_HOST_MEMORY": True,
        "MANAGED_MEMORY": True,
        "MEMORY_POOLS_SUPPORTED": True,
        "COOPERATIVE_LAUNCH": True,
        "CONCURRENT_KERNELS": True,
    }
