"""In the shared tile layout, a block stages a tile of short rows in shared memory, and a few lanes process each row.

Global memory is accessed in 16-byte vectors for any row length. With `column_major`, the tile is stored by columns,
which supports a short axis other than the last.
"""

from itertools import accumulate

from numba import cuda

from softwarp.device.collectives.warps import make_warp_reduce
from softwarp.device.interface import Coords, Fragment, RowSteps
from softwarp.device.layouts.fragment import make_get_coords
from softwarp.device.layouts.global_io import make_load_inputs
from softwarp.device.layouts.input_fragments import (
    InputSpec,
    get_input_specs,
    get_raw_regs_prototype,
    make_fill_padding,
    make_upcast_inputs,
)
from softwarp.device.layouts.masks import make_mask_steps
from softwarp.device.layouts.passes import OutputStores, get_reduction_specs, make_reduce_row, make_write_results
from softwarp.device.layouts.tile_copy import Tile, make_load_tile, make_store_tile
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls, do_nothing
from softwarp.device.primitives.formats import make_store_element, make_store_vector, make_store_zeros
from softwarp.device.primitives.instructions import i32, pin_address, u32
from softwarp.device.primitives.memory import SHARED, make_allocate_like, make_allocate_registers, make_shared_buffer
from softwarp.device.primitives.synchronization import wait_for_copies
from softwarp.device.primitives.types import Float, InputFragments, Registers
from softwarp.spec.arguments import RowCall
from softwarp.spec.hardware import WARP_SIZE
from softwarp.spec.variants import Layout, Storage, Variant


def make_shared_tile_body(variant: Variant, fragment: Fragment, steps: RowSteps) -> DeviceFunction:
    layout = variant.layout
    concurrent_rows = layout.concurrent_rows
    row_iterations = layout.row_iterations
    rows_per_block = layout.rows_per_block
    is_single_thread = fragment.is_single_thread
    input_specs = get_input_specs(variant)
    staged_specs = [spec for spec in input_specs if spec.storage.staged]
    *offsets, total_bytes = accumulate((layout.get_tile_bytes(tile.itemsize) for tile in variant.tiles), initial=0)
    get_buffer = make_shared_buffer(total_bytes)
    staged_inputs = list(zip(staged_specs, offsets, strict=False))
    load_tiles = chain_calls(*(_make_stage_input(layout, spec, offset) for spec, offset in staged_inputs))
    load_staged = chain_calls(*(_make_load_staged(layout, spec, offset) for spec, offset in staged_inputs))
    load_unstaged = make_load_inputs(variant, [spec for spec in input_specs if not spec.storage.staged])
    mask_inputs, mask_output = make_mask_steps(variant, fragment, input_specs)

    # The results overwrite the tile of the first input, unless the itemsizes differ.
    output = variant.output
    has_output = output is not None
    output_offset = offsets[-1] if len(offsets) > len(staged_specs) else 0
    write_results = make_write_results(
        fragment, steps, _make_tile_stores(layout, output) if output else None, mask_output
    )
    store_tile = make_store_tile(layout, output) if output else do_nothing

    get_row_and_rank = _make_get_row_and_rank(layout)
    get_coords = make_get_coords(variant)
    allocate_raw_regs = make_allocate_registers(get_raw_regs_prototype(input_specs), layout.items_per_thread)
    allocate_row_params = make_allocate_like(row_iterations)
    upcast_inputs = make_upcast_inputs(input_specs)
    reductions = [make_warp_reduce(spec, layout.threads_per_row, 1) for spec in get_reduction_specs(variant, steps)]
    reduce_row = make_reduce_row(steps, reductions)
    prepare_block = steps.prepare_block
    fetch = steps.fetch
    write_row_outputs = steps.write_row_outputs

    @device
    def process_tile(call: RowCall, block_index: int, regs: InputFragments, thread_sums: Registers) -> None:
        buffer = get_buffer()
        first_row = block_index * rows_per_block
        row_count = i32(min(call.row_count - first_row, rows_per_block))
        load_tiles(call, Tile(buffer, first_row, row_count, call.column_divisor))

        row_in_block, thread_rank = get_row_and_rank()
        block_params = prepare_block(call)
        row_params = allocate_row_params(fetch(call, block_params, first_row))
        for i in range(row_iterations):  # These loads overlap the copy of the tile.
            clamped_row = min(i32(i * concurrent_rows + row_in_block), i32(row_count - 1))
            row_params[i] = fetch(call, block_params, first_row + clamped_row)
        wait_for_copies()
        cuda.syncthreads()

        raw_regs = allocate_raw_regs()
        for i in range(row_iterations):
            tile_row = i32(i * concurrent_rows + row_in_block)
            in_bounds = tile_row < row_count
            # Lanes past the last row still execute the shuffles.
            if in_bounds or (not is_single_thread and i * concurrent_rows < row_count):
                row_index = first_row + tile_row
                coords = get_coords(call, row_index, 0, i32(call.column_count), thread_rank)
                load_staged(buffer, tile_row, coords, raw_regs, in_bounds)
                load_unstaged(call, row_index, coords, raw_regs, in_bounds)
                upcast_inputs(raw_regs, regs)
                mask_inputs(regs, coords)
                partial, total = reduce_row(regs, coords, row_params[i])
                if in_bounds:
                    write_results(call, (buffer + output_offset, tile_row), coords, regs, partial, total, row_params[i])
                if in_bounds and thread_rank == 0:
                    write_row_outputs(call, row_index, total, row_params[i], thread_sums)

        if has_output:
            cuda.syncthreads()
            store_tile(call.output, Tile(buffer + output_offset, first_row, row_count, call.column_divisor))

    return process_tile


def _make_get_row_and_rank(layout: Layout) -> DeviceFunction:
    """Return a `get_row_and_rank` that gives each warp rows `row_stride` apart, to avoid bank conflicts.

    A row has an odd number of vectors, so rows that are `threads_per_row` apart start in different groups of banks.
    """
    threads_per_row = layout.threads_per_row
    rows_per_warp = WARP_SIZE // threads_per_row
    row_stride = 1 if layout.column_major else min(threads_per_row, layout.threads_per_block // WARP_SIZE)

    @device
    def get_row_and_rank() -> tuple[int, int]:
        thread = u32(cuda.threadIdx.x)
        warp = thread // WARP_SIZE
        row_in_warp = thread % WARP_SIZE // threads_per_row
        row = (warp // row_stride * rows_per_warp + row_in_warp) * row_stride + warp % row_stride
        return i32(row if row_stride > 1 else thread // threads_per_row), i32(thread % threads_per_row)

    return get_row_and_rank


def _make_stage_input(layout: Layout, spec: InputSpec, offset: int) -> DeviceFunction:
    get_input = spec.make_getter()
    load_tile = make_load_tile(layout, spec.storage)

    @device
    def stage_input(call: RowCall, tile: Tile) -> None:
        input_tile = Tile(tile.address + offset, tile.first_row, tile.row_count, tile.column_count)
        load_tile(get_input(call.inputs), input_tile)

    return stage_input


def _make_load_staged(layout: Layout, spec: InputSpec, offset: int) -> DeviceFunction:
    get_input = spec.make_getter()
    load_row = _make_access_tile_row(layout, spec.storage.itemsize, spec.make_load(SHARED, layout.vector_size))
    fill_padding = make_fill_padding(spec.padding_word, 0, spec.items_per_thread)

    @device
    def load_staged(buffer: int, tile_row: int, coords: Coords, raw_regs: InputFragments, in_bounds: bool) -> None:
        if in_bounds:
            load_row(buffer + offset, tile_row, coords, get_input(raw_regs))
        else:
            fill_padding(get_input(raw_regs))

    return load_staged


def _make_tile_stores(layout: Layout, storage: Storage) -> OutputStores:
    """Return the stores to the output tile. Their `destination` is the pair of the tile's address and the tile row."""
    itemsize = storage.itemsize
    column_major = layout.column_major
    pitch = layout.get_column_pitch(itemsize)
    store_items = _make_access_tile_row(layout, itemsize, make_store_vector(storage.dtype, SHARED, layout.vector_size))
    clear_row = _make_access_tile_row(layout, itemsize, make_store_zeros(storage.dtype, SHARED, layout.vector_size))
    store_element = make_store_element(storage.dtype, SHARED)

    @device
    def store_fragment(call: RowCall, destination: tuple[int, int], coords: Coords, regs: InputFragments) -> None:
        store_items(destination[0], destination[1], coords, regs[0])

    @device
    def store_patch(call: RowCall, destination: tuple[int, int], column: int, value: Float) -> None:
        tile_address, tile_row = destination
        if column_major:
            offset = tile_row * itemsize + i32(column) * pitch
        else:
            offset = (tile_row * i32(call.column_count) + i32(column)) * itemsize
        store_element(tile_address + i32(offset), value)

    store_zeros = device(lambda call, destination, coords: clear_row(destination[0], destination[1], coords, None))
    return OutputStores(store_fragment, store_zeros, store_patch if layout.items_per_thread > 4 else None)


def _make_access_tile_row(layout: Layout, itemsize: int, access_vector: DeviceFunction) -> DeviceFunction:
    vector_size = layout.vector_size
    vector_count = layout.vectors_per_thread
    unpredicated_count = layout.unpredicated_vector_count
    column_major = layout.column_major
    column_step = layout.threads_per_row * vector_size
    pitch = layout.get_column_pitch(itemsize) if column_major else itemsize

    @device
    def access_tile_row(tile_address: int, tile_row: int, coords: Coords, items: Registers) -> None:
        thread_column = i32(coords.thread_rank * vector_size)
        row_offset = tile_row * itemsize if column_major else tile_row * coords.length * itemsize
        address = pin_address(tile_address + i32(row_offset + thread_column * pitch))
        remaining = i32(coords.length - thread_column)
        for i in range(vector_count):
            in_bounds = i < unpredicated_count or i32(i * column_step) < remaining
            access_vector(in_bounds, address + i * column_step * pitch, items, i * vector_size)

    return access_tile_row
