"""A variant is everything that is fixed at compile time. It is only data, so a cached kernel needs no Numba."""

from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

from softwarp.spec.dtypes import get_itemsize
from softwarp.spec.hardware import SECTOR_BYTES, VECTOR_BYTES
from softwarp.spec.integers import ceil_div
from softwarp.spec.operations import Features, Operation

type CacheHint = Literal["", "L1::no_allocate", "L2::256B", "st.cs"]  # for vector loads, or the last for stores


class Access(Enum):
    """Enumerates the pattern in which a kernel loads or stores an array."""

    VECTOR = "vector"  # contiguous, and aligned for 16-byte accesses
    ELEMENT = "element"  # contiguous, but misaligned
    STRIDED = "strided"  # not contiguous
    PERIODIC = "periodic"  # elementwise: repeated along the outer axes, as a bias is


class SumScope(Enum):
    """Enumerates the sets of threads over which a kernel can sum."""

    NONE = "none"
    BLOCKS = "blocks"  # a sum for each block
    GRID = "grid"  # one sum, which the last block to finish completes
    COLUMNS = "columns"  # elementwise: partial sums of the result's columns


class Storage(NamedTuple):
    """Describes how a kernel accesses an array that has one value per element."""

    name: str
    dtype: str
    access: Access
    staged: bool = False  # shared_tile: it passes through a tile in shared memory

    @property
    def itemsize(self) -> int:
        return get_itemsize(self.dtype)


class Layout(NamedTuple):
    """A layout distributes a row over threads. `device/layouts/fragment.py` has a diagram."""

    name: str
    threads_per_block: int
    threads_per_row: int  # or per segment, in the split layout
    vector_size: int  # consecutive elements in one access
    vectors_per_thread: int
    unpredicated_vector_count: int = 0  # vectors that are always in bounds, and need no predicate
    ragged: bool = False  # rows may start or end off a 16-byte boundary
    alignment_bytes: int = SECTOR_BYTES  # of the first vector of a ragged row
    column_major: bool = False  # consecutive rows, not consecutive columns, are adjacent in memory
    row_iterations: int = 1  # shared_tile: rows that each thread processes in sequence
    chunk_count: int = 1  # packed_register: chunks of `capacity` columns that the row cache holds
    caches_in_shared: bool = False  # packed_register: the row cache is in shared memory, not in registers
    rereads_tail: bool = False  # packed_register: columns that exceed the row cache are read twice
    barrier_exchange: bool = False  # a cluster exchanges states through a barrier and a fence, not with `st.async`
    threads_per_sm: int = 512  # requested occupancy: 512 allows 128 registers, 768 allows 80 and 1024 allows 64
    cache_hint: CacheHint = ""

    @property
    def cluster_size(self) -> int:
        return max(self.threads_per_row // self.threads_per_block, 1)

    @property
    def concurrent_rows(self) -> int:
        return max(self.threads_per_block // self.threads_per_row, 1)

    @property
    def reports_from_one_thread(self) -> bool:
        return self.concurrent_rows == 1 and self.name != "elementwise"

    @property
    def thread_rank_stride(self) -> int:
        """Return the difference in thread index between consecutive ranks of one row."""
        return self.concurrent_rows if self.column_major else 1

    @property
    def rows_per_block(self) -> int:
        return self.concurrent_rows * self.row_iterations

    @property
    def capacity(self) -> int:
        """Return how many columns the threads of one row hold at a time."""
        return self.threads_per_row * self.vectors_per_thread * self.vector_size

    @property
    def items_per_thread(self) -> int:
        max_head = self.alignment_bytes // VECTOR_BYTES * self.vector_size - 1
        max_tail = self.vector_size - 1
        scalar_items = ceil_div(max_head + max_tail, self.threads_per_row) if self.ragged else 0
        return self.vectors_per_thread * self.vector_size + scalar_items

    def get_column_pitch(self, itemsize: int) -> int:
        """Return the bytes between columns of a column-major tile, padded to avoid bank conflicts."""
        return self.rows_per_block * itemsize + VECTOR_BYTES

    def get_tile_bytes(self, itemsize: int) -> int:
        return self.capacity * (
            self.get_column_pitch(itemsize) if self.column_major else self.rows_per_block * itemsize
        )


class Variant(NamedTuple):
    operation: Operation
    features: Features
    compute_dtype: str
    layout: Layout
    inputs: tuple[Storage, ...] = ()
    outputs: tuple[Storage, ...] = ()
    sum_scope: SumScope = SumScope.NONE
    entry_capacity: int = 0  # of each row in shared memory, if the entries patch the output; a power of two
    overlapped: bool = False  # it may start before the call's previous launch has finished
    early_exit_dtypes: tuple[str, str] | None = None  # of the scalars that `EarlyExitCall` compares

    @property
    def name(self) -> str:
        dtype = self.inputs[0].dtype if self.inputs else self.compute_dtype
        return f"{self.operation.name}_{self.layout.name}_{dtype}"

    @property
    def compute_type(self) -> Any:
        return np.dtype(self.compute_dtype).type

    @property
    def compute_itemsize(self) -> int:
        return get_itemsize(self.compute_dtype)

    @property
    def output(self) -> Storage | None:
        """Return the per-element output of a row operation, which has at most one."""
        return self.outputs[0] if self.outputs else None

    @property
    def tiles(self) -> tuple[Storage, ...]:
        """Return the arrays that have a tile. The output reuses the first input's if their itemsizes are equal."""
        staged = tuple(storage for storage in self.inputs if storage.staged)
        return (*staged, self.output) if self.output and self.output.itemsize != staged[0].itemsize else staged


class Launch(NamedTuple):
    variant: Variant
    block_count: int
    argument: Any  # see `arguments.py`
