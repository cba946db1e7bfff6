"""A problem is everything about a row operation's call that the choice of its layout depends on."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from softwarp.spec.hardware import VECTOR_BYTES


@dataclass(frozen=True)
class Footprint:
    """Calls with the same footprint need the same resources, so they share their entries in a policy."""

    operation: str
    dtype: str  # of the first input
    has_output: bool
    register_bytes: int  # per column, after upcasting
    state_field_count: int
    prefers_direct_loads: bool  # a tile would load masked columns, or lack a broadcast input


class Problem(NamedTuple):
    """Alignment and contiguity refer to the output, or to the first input if there is no output."""

    footprint: Footprint
    row_count: int
    column_count: int
    itemsize: int
    input_bytes: int  # of the first input
    raw_bytes: int  # of registers per column, before upcasting
    tile_bytes: int  # of shared memory per column, in the shared_tile layout
    is_contiguous: bool  # whether consecutive columns are adjacent in memory
    ragged: bool  # whether rows start or end off 16-byte boundaries
    inner_size: int  # the number of adjacent rows if the matrix is column-major, and otherwise 0
    is_single_pass: bool  # whether the row is not needed again after its reduction
    has_costly_reduction: bool  # whether repeating the per-thread reduction would make the kernel compute-bound
    is_16_bit: bool  # whether every input has a 16-bit dtype and vector loads
    has_entries: bool  # whether each row has a list of indices, which the shared_tile layout does not support

    @property
    def vector_size(self) -> int:
        return VECTOR_BYTES // self.itemsize if self.is_contiguous else 1

    @property
    def tile_vector_size(self) -> int:
        """Return the widest vector that is aligned in every row of a shared tile."""
        return 1 if self.inner_size else gcd(self.column_count, VECTOR_BYTES // self.itemsize)

    @property
    def vector_count(self) -> int:
        return self.column_count // self.vector_size

    @property
    def row_bytes(self) -> int:
        return self.column_count * self.itemsize

    def count_vectors(self, register_bytes: int) -> int:
        """Return how many upcast vectors fit in `register_bytes` of one thread's registers, and at least 1."""
        return max(register_bytes // self.footprint.register_bytes // self.vector_size, 1)
