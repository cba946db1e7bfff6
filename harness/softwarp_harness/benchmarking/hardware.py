"""Describes the hardware and the software versions of a run."""

import platform
from importlib import metadata
from typing import Any, NamedTuple

import pynvml

from softwarp.system import driver
from softwarp_harness import emulator

SIMULATOR_NAME = "CUDA simulator"
_PACKAGES = (
    "softwarp", "numpy", "numba", "numba-cuda",
    "cupy-cuda12x", "cupy-cuda13x", "torch", "triton", "liger-kernel", "quack-kernels", "cut-cross-entropy", "trl",
)  # fmt: skip
_THROTTLE_MASKS = {
    "power cap": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "hardware slowdown": pynvml.nvmlClocksThrottleReasonHwSlowdown,
    "temperature": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
}


def get_software_versions() -> dict[str, str]:
    versions = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **versions}


def is_emulating() -> bool:
    """Return whether this process's kernels run in the emulator, where they are counted and never timed."""
    return emulator.is_active() and not emulator.is_rehearsing() and not driver.is_simulator_requested()


def describe_hardware() -> dict[str, Any]:
    """Return the `hardware` field of a run in this process."""
    if driver.is_simulator_requested():
        return {"name": SIMULATOR_NAME, "cpu": platform.machine()}
    import cupy

    device = cupy.cuda.Device()
    properties = cupy.cuda.runtime.getDeviceProperties(device.id)
    return {
        "name": properties["name"].decode(),
        "compute_capability": device.compute_capability,
        "multiprocessors": properties["multiProcessorCount"],
        "l2_bytes": properties["l2CacheSize"],
        "memory_bytes": properties["totalGlobalMem"],
        "cuda_driver": cupy.cuda.runtime.driverGetVersion(),
        "cpu": platform.machine(),
        **({"emulated": True} if is_emulating() else {}),
    }


class Clock(NamedTuple):
    sm_clock_mhz: int | None
    throttle_reasons: list[str]


def read_clock() -> Clock:
    """Return the current GPU's clock state, which is empty if NVML fails, as in some containers and partitions."""
    import cupy

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(cupy.cuda.Device().pci_bus_id)
        reason_bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        sm_clock_mhz = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
    except pynvml.NVMLError:
        return Clock(None, [])
    return Clock(sm_clock_mhz, [reason for reason, mask in _THROTTLE_MASKS.items() if reason_bits & mask])
