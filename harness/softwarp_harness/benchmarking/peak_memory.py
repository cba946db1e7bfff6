"""Measures the peak device memory of a call, as its array library's allocator counts it."""

import sys

import cupy

from softwarp_harness.implementations.staging import Call


class _PeakMemoryHook(cupy.cuda.MemoryHook):
    name = "softwarp_peak"
    allocated_bytes = 0
    peak_bytes = 0

    def malloc_postprocess(self, *, mem_size: int, **_: int) -> None:
        self.allocated_bytes += mem_size
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def free_postprocess(self, *, mem_size: int, **_: int) -> None:
        self.allocated_bytes -= mem_size


def measure_peak_bytes(call: Call, library: str) -> int | None:
    """Return the peak of the bytes that `call` allocates, or None for Numba and NumPy, which have no memory pool."""
    if library == "torch":
        torch_cuda = sys.modules["torch"].cuda
        torch_cuda.reset_peak_memory_stats()
        initial_bytes = torch_cuda.memory_allocated()
        call()
        return torch_cuda.max_memory_allocated() - initial_bytes
    with _PeakMemoryHook() as hook:
        call()
    return hook.peak_bytes if library == "cupy" else None
