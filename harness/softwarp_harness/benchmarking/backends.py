"""Selects where a command's kernels run: on the GPU, in the emulator or in the simulator."""

import importlib.util
import os
from typing import NamedTuple

from softwarp.system import driver
from softwarp_harness import emulator
from softwarp_harness.benchmarking import hardware
from softwarp_harness.emulator.gpus import DEFAULT_ARCHITECTURE, GPUS, Gpu, parse_architecture

_MAX_EMULATORS = 16  # each uses up to 1 GB


class Backend(NamedTuple):
    """Describes the device that runs kernels. The default values denote a real GPU."""

    is_simulator: bool = False
    emulated_gpu: Gpu | None = None
    emulator_unavailable_reason: str | None = None  # set if the simulator is a fallback for the emulator

    @property
    def environment(self) -> dict[str, str]:
        """Return the environment variables that a worker process needs in addition to this process's."""
        if not self.emulated_gpu or (hardware.is_emulating() and emulator.get_gpu() == self.emulated_gpu):
            return {}
        return emulator.build_environment(self.emulated_gpu.architecture)

    @property
    def worker_count(self) -> int:
        """Return the number of parallel workers. Concurrency changes times, but not the emulator's counts."""
        return min(len(os.sched_getaffinity(0)), _MAX_EMULATORS) if self.emulated_gpu else 1


def detect_backend() -> Backend:
    """Return the backend of this process. With no GPU, enable Numba's simulator before a user's kernel is defined."""
    if driver.is_simulator_requested() or not driver.is_gpu_present():
        os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
        return Backend(is_simulator=True)
    if importlib.util.find_spec("cupy") is None:
        raise RuntimeError(f"the suite needs CuPy on a GPU: {driver.format_install_advice()}")
    return Backend(emulated_gpu=emulator.get_gpu() if hardware.is_emulating() else None)


def choose_backend(arch: str | None = None) -> Backend:
    """Return the backend for worker processes. `arch` selects an emulated GPU, even if a real one is present."""
    if arch is not None:
        gpu = parse_architecture(arch)
        if reason := emulator.get_unavailable_reason():
            raise RuntimeError(f"--arch {arch} needs the emulator, but {reason}")
        return Backend(emulated_gpu=gpu)
    if driver.is_simulator_requested() or driver.is_gpu_present():
        return detect_backend()
    if reason := emulator.get_unavailable_reason():
        return detect_backend()._replace(emulator_unavailable_reason=reason)
    return Backend(emulated_gpu=GPUS[DEFAULT_ARCHITECTURE])
