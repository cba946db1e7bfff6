"""Surrounds GPU allocations with redzones of NaN, which reveal out-of-bounds reads and writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings.driver import CUdeviceptr
from numba.cuda.cudadrv import driver as numba_driver

from softwarp_harness.common.patching import replace_attribute
from softwarp_harness.implementations.errors import RedzoneError

_REDZONE_BYTES = 512  # which preserves an allocation's alignment
_NAN_PATTERNS = range(0xFFF1, 0x10000)  # when repeated, each is a NaN in every float format


class _Allocation(NamedTuple):
    memory: Any  # including the redzones
    size: int
    pattern: int

    def check_redzones(self) -> None:
        """Raise RedzoneError if a byte of either redzone has changed."""
        data = cupy.ndarray(self.size + 2 * _REDZONE_BYTES, np.uint8, self.memory)
        expected = np.full(_REDZONE_BYTES // 2 + 1, self.pattern, np.uint16).view(np.uint8)
        parity = self.size % 2
        changed_after = np.flatnonzero(data[-_REDZONE_BYTES:].get() != expected[parity : parity + _REDZONE_BYTES])
        changed_before = np.flatnonzero(data[:_REDZONE_BYTES].get() != expected[:_REDZONE_BYTES])
        if changed_after.size:
            extent = f"{changed_after[-1] + 1} bytes past the end of"
        elif changed_before.size:
            extent = f"{_REDZONE_BYTES - changed_before[0]} bytes before"
        else:
            return
        raise RedzoneError(f"a kernel writes out of bounds, up to {extent} an array of {self.size} bytes")


@contextmanager
def add_redzones() -> Iterator[None]:
    """Add redzones to CuPy's and Numba's allocations. On exit, raise RedzoneError if one was overwritten."""
    allocations: list[_Allocation] = []
    default_allocator = cupy.cuda.get_allocator()

    def allocate_for_cupy(size: int) -> Any:
        # Distinct patterns reveal a copy from one redzone to another.
        pattern = _NAN_PATTERNS[len(allocations) % len(_NAN_PATTERNS)]
        uint16_count = (size + 1) // 2 + _REDZONE_BYTES
        memory = default_allocator(2 * uint16_count)
        cupy.ndarray(uint16_count, np.uint16, memory).fill(pattern)
        cupy.cuda.get_current_stream().synchronize()  # the kernel may be launched in another stream
        allocations.append(_Allocation(memory=memory, size=size, pattern=pattern))
        return memory + _REDZONE_BYTES

    def allocate_for_numba(context: Any, size: int) -> Any:
        memory = allocate_for_cupy(size)
        return numba_driver.MemoryPointer(context, CUdeviceptr(memory.ptr), size, owner=memory)

    with (
        cupy.cuda.using_allocator(allocate_for_cupy),
        replace_attribute(numba_driver.Context, "memalloc", allocate_for_numba),
    ):
        yield
    cupy.cuda.Device().synchronize()
    for allocation in allocations:
        allocation.check_redzones()
