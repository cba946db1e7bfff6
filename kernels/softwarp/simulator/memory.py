"""Simulates global and shared memory. Every access is checked for bounds and alignment."""

from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from softwarp.spec.integers import round_up

RANK_SHIFT = 24  # the bits of a shared address above this are 0 for the local block, or a peer block's rank plus 1
MAX_SHARED_BYTES = 48 << 10


class GlobalMemory:
    """Exposes the memory of host `arrays`, at their own addresses."""

    def __init__(self, arrays: Sequence[np.ndarray[Any, Any]]) -> None:
        self.bytes_moved = 0
        self._buffers = []
        # Writable arrays come first, since a read-only input may lie within the bounds of an output.
        for array in sorted(arrays, key=lambda array: not array.flags.writeable):
            if array.size:
                start, end = byte_bounds(array)
                interface = {"version": 3, "shape": (end - start,), "typestr": "u1"}
                owner = SimpleNamespace(__array_interface__=interface | {"data": (start, not array.flags.writeable)})
                self._buffers.append((start, end, np.asarray(owner)))

    def get_view(self, address: int, dtype: np.dtype[Any], count: int) -> np.ndarray[Any, Any]:
        """Return a view of `count` elements at `address`, and add their size to `bytes_moved`."""
        size_bytes = dtype.itemsize * count
        if address % size_bytes:
            raise IndexError(f"misaligned {size_bytes}-byte access at {address:#x}")
        self.bytes_moved += size_bytes
        for start, end, buffer in self._buffers:
            if start <= address <= end - size_bytes:
                return np.ndarray(count, dtype, buffer, address - start)
        raise IndexError(f"{size_bytes}-byte access at {address:#x} is outside every array")


class SharedMemory:
    """Simulates one block's shared memory. It is filled with NaN, which exposes uninitialized reads.

    All blocks of a cluster share `cluster_memories`, which is indexed by rank, and `buffer_bounds`.
    """

    def __init__(self, cluster_memories: list["SharedMemory"], buffer_bounds: dict[Hashable, tuple[int, int]]) -> None:
        self._cluster_memories = cluster_memories
        self._buffer_bounds = buffer_bounds
        self._bytes = bytearray(b"\xff") * MAX_SHARED_BYTES

    def release_cluster(self) -> None:
        """Break the reference cycle among the blocks, since the garbage collector is off during a launch."""
        self._cluster_memories.clear()

    def allocate_buffer(self, key: Hashable, size_bytes: int) -> int:
        """Return the address of the buffer that `key` identifies, allocating it on the first call."""
        if key not in self._buffer_bounds:
            start = round_up(max((end for _, end in self._buffer_bounds.values()), default=0), 16)
            self._buffer_bounds[key] = start, start + size_bytes
        return self._buffer_bounds[key][0]

    def get_view(self, address: int, dtype: np.dtype[Any], count: int) -> np.ndarray[Any, Any]:
        """Return a view of `count` elements at `address`, which may be in a peer block."""
        if address >> RANK_SHIFT:
            peer_memory = self._cluster_memories[(address >> RANK_SHIFT) - 1]
            return peer_memory.get_view(address % (1 << RANK_SHIFT), dtype, count)
        size_bytes = dtype.itemsize * count
        if address % size_bytes:
            raise IndexError(f"misaligned {size_bytes}-byte access at shared byte {address}")
        for start, end in self._buffer_bounds.values():
            if start <= address <= end - size_bytes:
                return np.ndarray(count, dtype, self._bytes, address)
        raise IndexError(f"{size_bytes}-byte access at shared byte {address} is outside every buffer")
