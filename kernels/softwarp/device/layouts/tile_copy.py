"""These functions copy a tile of short rows between global and shared memory, using all threads of a block.

A tile has the dtype and the order of its array: row-major, or column-major if the layout is.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls
from softwarp.device.primitives.addressing import fast_divmod, get_byte_offset, get_row_address, get_strided_address
from softwarp.device.primitives.instructions import i32, i64, pin_address, u32
from softwarp.device.primitives.memory import GLOBAL, SHARED, make_allocate_like, make_load, make_store
from softwarp.device.primitives.synchronization import copy_async
from softwarp.spec.arguments import FastDivisor, Matrix
from softwarp.spec.hardware import VECTOR_BYTES
from softwarp.spec.integers import ceil_div
from softwarp.spec.variants import Access, Layout, Storage

_MAX_BATCH_SIZE = 24  # The addresses of more scalar loads would not fit in a thread's registers.


class Tile(NamedTuple):
    address: int  # in shared memory
    first_row: int
    row_count: int  # The last tile can have fewer than `rows_per_block`.
    column_count: FastDivisor


class _CopyLoop(NamedTuple):
    """In each iteration of a copy loop, every thread of the block copies `word_count` words."""

    iteration_count: int
    word_dtype: np.dtype[Any]
    word_count: int
    get_addresses: DeviceFunction  # (matrix, tile, iteration) -> in_bounds, global address, shared address


def make_load_tile(layout: Layout, storage: Storage) -> DeviceFunction:
    """Return `load_tile(matrix, tile)`. The tile is complete only after `wait_for_copies` and a barrier."""
    loops = _plan_copy_loops(layout, storage)
    return chain_calls(
        *(_make_vector_loads(loop) if loop.word_count > 1 else _make_scalar_loads(loop) for loop in loops)
    )


def make_store_tile(layout: Layout, storage: Storage) -> DeviceFunction:
    """Return `store_tile(matrix, tile)`, which copies the tile from shared to global memory."""
    return chain_calls(*map(_make_stores, _plan_copy_loops(layout, storage)))


def _plan_copy_loops(layout: Layout, storage: Storage) -> list[_CopyLoop]:
    thread_count = layout.threads_per_block
    itemsize = storage.itemsize
    access_size = VECTOR_BYTES // itemsize if storage.access is Access.VECTOR else 1
    accesses_per_column = layout.rows_per_block // access_size
    pitch = layout.get_column_pitch(itemsize)
    unpredicated_columns = layout.unpredicated_vector_count * layout.threads_per_row * layout.vector_size

    def get_contiguous_addresses(matrix: Matrix, tile: Tile, iteration: int) -> tuple[bool, int, int]:
        thread_offset = i32(cuda.threadIdx.x * access_size * itemsize)
        offset = iteration * thread_count * access_size * itemsize
        end_offset = i32(offset + access_size * itemsize)
        in_bounds = end_offset <= i32(tile.row_count * tile.column_count.value * itemsize - thread_offset)
        global_address = pin_address(get_row_address(matrix, tile.first_row) + thread_offset)
        return in_bounds, global_address + offset, pin_address(tile.address + thread_offset) + offset

    def get_tail_addresses(matrix: Matrix, tile: Tile, iteration: int) -> tuple[bool, int, int]:
        element_count = u32(tile.row_count * tile.column_count.value)
        index = u32(element_count // access_size * access_size + cuda.threadIdx.x)
        in_bounds = index < element_count
        return in_bounds, get_row_address(matrix, tile.first_row) + index * itemsize, tile.address + index * itemsize

    def get_strided_addresses(matrix: Matrix, tile: Tile, iteration: int) -> tuple[bool, int, int]:
        index = u32(iteration * thread_count + cuda.threadIdx.x)
        row, column = fast_divmod(i64(index), tile.column_count)
        global_address = get_row_address(matrix, tile.first_row + row) + get_byte_offset(matrix.columns, column)
        return i32(row) < tile.row_count, global_address, tile.address + index * itemsize

    def get_column_major_addresses(matrix: Matrix, tile: Tile, iteration: int) -> tuple[bool, int, int]:
        # `thread_count` and `accesses_per_column` are powers of two, so adding the two offsets never carries.
        thread_row = i32(u32(cuda.threadIdx.x) % accesses_per_column * access_size)
        thread_column = i32(u32(cuda.threadIdx.x) // accesses_per_column)
        row_offset = iteration * thread_count % accesses_per_column * access_size
        column_offset = iteration * thread_count // accesses_per_column
        row_address = get_strided_address(matrix.address, matrix.rows, tile.first_row + thread_row, row_offset)
        in_bounds = i32(row_offset) < i32(tile.row_count - thread_row)
        if column_offset + (thread_count - 1) // accesses_per_column >= unpredicated_columns:
            in_bounds &= i32(column_offset) < i32(tile.column_count.value - thread_column)
        shared_base = pin_address(tile.address + i32(thread_column * pitch + thread_row * itemsize))
        shared_address = shared_base + (column_offset * pitch + row_offset * itemsize)
        global_address = get_strided_address(row_address, matrix.columns, i64(thread_column), column_offset)
        return in_bounds, global_address, shared_address

    if layout.column_major:
        get_addresses = device(get_column_major_addresses)
    else:
        get_addresses = device(get_strided_addresses if storage.access is Access.STRIDED else get_contiguous_addresses)
    iteration_count = ceil_div(layout.rows_per_block * layout.capacity, access_size * thread_count)
    element_dtype = np.dtype(f"u{itemsize}")
    if access_size == 1:
        return [_CopyLoop(iteration_count, element_dtype, word_count=1, get_addresses=get_addresses)]
    vector_loop = _CopyLoop(iteration_count, np.dtype(np.uint32), word_count=4, get_addresses=get_addresses)
    tail_loop = _CopyLoop(1, element_dtype, word_count=1, get_addresses=device(get_tail_addresses))
    return [vector_loop] if layout.column_major else [vector_loop, tail_loop]


def _make_vector_loads(loop: _CopyLoop) -> DeviceFunction:
    iteration_count, _, _, get_addresses = loop

    @device
    def load_vectors(matrix: Matrix, tile: Tile) -> None:
        for iteration in range(iteration_count):
            in_bounds, global_address, shared_address = get_addresses(matrix, tile, iteration)
            if in_bounds:
                copy_async(shared_address, global_address)

    return load_vectors


def _make_scalar_loads(loop: _CopyLoop) -> DeviceFunction:
    iteration_count, word_dtype, _, get_addresses = loop
    load_global = make_load(GLOBAL, word_dtype, 1)
    store_shared = make_store(SHARED, word_dtype, 1)
    batch_count = ceil_div(iteration_count, _MAX_BATCH_SIZE)
    batch_size = ceil_div(iteration_count, batch_count)
    allocate_batch = make_allocate_like(batch_size)
    zeros = (word_dtype.type(0),)

    @device
    def load_scalars(matrix: Matrix, tile: Tile) -> None:
        values = allocate_batch(zeros)  # All loads of a batch are in flight before its first store waits for one.
        for batch in range(batch_count):
            load_count = min(iteration_count - batch * batch_size, batch_size)
            for k in range(batch_size):
                in_bounds, global_address, _ = get_addresses(matrix, tile, batch * batch_size + k)
                values[k] = load_global(global_address) if in_bounds & (k < load_count) else zeros
            for k in range(batch_size):
                in_bounds, _, shared_address = get_addresses(matrix, tile, batch * batch_size + k)
                if in_bounds & (k < load_count):
                    store_shared(shared_address, values[k])

    return load_scalars


def _make_stores(loop: _CopyLoop) -> DeviceFunction:
    iteration_count, word_dtype, word_count, get_addresses = loop
    load_shared = make_load(SHARED, word_dtype, word_count)
    store_global = make_store(GLOBAL, word_dtype, word_count)

    @device
    def store_words(matrix: Matrix, tile: Tile) -> None:
        for iteration in range(iteration_count):
            in_bounds, global_address, shared_address = get_addresses(matrix, tile, iteration)
            if in_bounds:
                store_global(global_address, load_shared(shared_address))

    return store_words
