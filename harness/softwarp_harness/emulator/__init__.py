"""Runs compiled CUDA kernels on a CPU, checks their memory accesses, and counts their work. It does not model time.

`build_environment` returns the variables that start a Python process on an emulated GPU. In that process,
`activation.py` connects cuda.bindings to the emulated CUDA driver in `driver/`. When the driver loads a module, `ptx/`
translates it into C++, and `engine/` runs its threads.
"""

from softwarp_harness.emulator.environment import build_environment, get_gpu, is_active, is_rehearsing
from softwarp_harness.emulator.faults import Fault, assume_producer_launch, exact_bounds, last_fault, unprinted
from softwarp_harness.emulator.launches import LaunchRecord, recording, running
from softwarp_harness.emulator.toolchain import get_unavailable_reason

__all__ = [
    "Fault",
    "LaunchRecord",
    "assume_producer_launch",
    "build_environment",
    "exact_bounds",
    "get_gpu",
    "get_unavailable_reason",
    "is_active",
    "is_rehearsing",
    "last_fault",
    "recording",
    "running",
    "unprinted",
]
