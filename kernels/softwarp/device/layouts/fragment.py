"""Maps columns to threads. All row layouts use the same mapping.

A row, or one chunk of it, is divided into vectors of adjacent elements, which are assigned round-robin to the row's
threads. In a ragged layout, the vectors start at an aligned address, usually that of a 32-byte sector. The elements
before them (the head) and after them (the tail) are assigned round-robin as additional scalar items.
"""

from numba import cuda

from softwarp.device.interface import Coords, Fragment
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.addressing import get_element_address, get_row_address
from softwarp.device.primitives.instructions import i32, i64, is_in_bounds, select, u32
from softwarp.spec.arguments import RowCall
from softwarp.spec.hardware import WARP_SIZE
from softwarp.spec.variants import Layout, Variant


@device
def get_scalar_position(coords: Coords, assigned_count: int) -> int:
    """Return the position in the chunk of this thread's next head or tail element, after `assigned_count` of them.

    The result is at least `coords.length` if there is no such element.
    """
    scalar_index = i32(assigned_count + coords.thread_rank)
    return i32(scalar_index if scalar_index < coords.head_length else scalar_index + coords.body_length)


def make_fragment(variant: Variant) -> Fragment:
    layout = variant.layout
    threads_per_row = layout.threads_per_row
    vector_size = layout.vector_size
    ragged = layout.ragged
    vector_item_count = layout.vectors_per_thread * vector_size
    unpredicated_item_count = layout.unpredicated_vector_count * vector_size
    is_split = layout.name.startswith("split")
    needs_64_bits = is_split or (layout.name == "terms" and not variant.features.is_enabled("int8_labels"))

    @device
    def find_item_index(coords: Coords, column: int) -> int:
        position = u32(column - coords.start)
        in_chunk = is_in_bounds(column - coords.start, coords.length) if is_split else position < u32(coords.length)
        body_position = u32(position - coords.head_length)
        access_index = body_position // vector_size
        item_index = body_position // (vector_size * threads_per_row) * vector_size + body_position % vector_size
        if ragged and body_position >= coords.body_length:
            access_index = u32(position if position < coords.head_length else position - coords.body_length)
            item_index = vector_item_count + access_index // threads_per_row
        is_owner = in_chunk & (u32(access_index % threads_per_row) == u32(coords.thread_rank))
        return i32(select(is_owner, i32(item_index & 0x7FFFFFFF), i32(-1)))

    @device
    def get_item_column(coords: Coords, item_index: int) -> tuple[bool, int, int]:
        if item_index < vector_item_count:
            thread_offset = i32(coords.thread_rank * vector_size)
            offset = item_index // vector_size * threads_per_row * vector_size
            in_bounds = item_index < unpredicated_item_count or i32(offset) < i32(coords.body_length - thread_offset)
            return in_bounds, coords.start + i32(coords.head_length + thread_offset), offset + item_index % vector_size
        position = get_scalar_position(coords, (item_index - vector_item_count) * threads_per_row)
        return position < coords.length, coords.start + position, 0

    rows_per_warp = min(layout.concurrent_rows, WARP_SIZE) if layout.column_major else WARP_SIZE // threads_per_row
    return Fragment(
        real=variant.compute_type,
        features=variant.features,
        slots=layout.items_per_thread,
        vector_item_count=vector_item_count,
        threads_per_row=threads_per_row,
        rows_per_warp=max(rows_per_warp, 1),
        threads_per_block=layout.threads_per_block,
        cast_column=i64 if needs_64_bits else i32,
        find_item_index=find_item_index,
        column_in=get_item_column,
    )


def make_get_coords(variant: Variant) -> DeviceFunction:
    """Return `get_coords(call, row_index, start, length, thread_rank)`.

    The vectors are aligned for the output, or for the first input if there is no output.
    """
    vector_size = variant.layout.vector_size
    ragged = variant.layout.ragged
    alignment_bytes = variant.layout.alignment_bytes
    causal = variant.features.is_enabled("causal")
    has_output = variant.output is not None
    itemsize = (variant.output or variant.inputs[0]).itemsize

    @device
    def get_coords(call: RowCall, row_index: int, start: int, length: int, thread_rank: int) -> Coords:
        head_length = i32(0)
        body_length = length
        visible_length = length
        if ragged:
            address = get_row_address(call.output if has_output else call.inputs[0], row_index)
            head_length = min(i32(u32(-(address + start * itemsize)) % alignment_bytes // itemsize), length)
            body_length = i32(u32(length - head_length) // vector_size * vector_size)
        if causal:
            visible_length = i32(min(max(get_element_address(call.causal_end, row_index) - start, 0), length))
        return Coords(start, length, visible_length, head_length, body_length, thread_rank)

    return get_coords


def make_is_block_column(variant: Variant) -> DeviceFunction:
    """Return `is_block_column(call, row_index, start, end, column)`, which tests whether this block holds `column`.

    The block, or its cluster, processes the columns from `start` to `end`.
    """
    layout = variant.layout
    cluster_size = layout.cluster_size
    threads_per_block = layout.threads_per_block
    vector_size = layout.vector_size
    capacity = layout.capacity
    has_chunks = layout.name != "register"
    get_coords = make_get_coords(variant)

    @device
    def is_block_column(call: RowCall, row_index: int, start: int, end: int, column: int) -> bool:
        is_in_range = (start <= column) & (column < end)
        if cluster_size == 1 or not is_in_range:
            return is_in_range
        chunk_start = i32(u32(column) // capacity * capacity if has_chunks else 0)
        length = i32(min(end - chunk_start, capacity) if has_chunks else end)
        coords = get_coords(call, row_index, chunk_start, length, 0)
        body_position = u32(column - chunk_start - coords.head_length)
        block_rank = body_position // (vector_size * threads_per_block) % cluster_size
        # The head and the tail are shorter than a block, so they belong to the first one.
        return (block_rank if body_position < u32(coords.body_length) else 0) == u32(cuda.blockIdx.x) % cluster_size

    return is_block_column


def make_get_row_and_rank(layout: Layout) -> DeviceFunction:
    """Return a device function that gives this thread's row within its block, and its rank among that row's threads."""
    column_major = layout.column_major
    concurrent_rows = layout.concurrent_rows
    cluster_size = layout.cluster_size
    row_threads_per_block = layout.threads_per_row // cluster_size
    is_single_row = concurrent_rows == 1

    @device
    def get_row_and_rank() -> tuple[int, int]:
        thread = u32(cuda.threadIdx.x)
        if is_single_row:
            return i32(0), i32(u32(cuda.blockIdx.x) % cluster_size * row_threads_per_block + thread)
        if column_major:
            return i32(thread % concurrent_rows), i32(thread // concurrent_rows)
        return i32(thread // row_threads_per_block), i32(thread % row_threads_per_block)

    return get_row_and_rank
