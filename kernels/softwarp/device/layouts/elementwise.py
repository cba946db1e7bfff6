"""In the elementwise layout, threads process 16-byte vectors of a flat array that is viewed as rows of one period each.

    <------------------ period ------------------>
    | strip 0 | strip 1 | ...                     |      A block processes one strip of several rows,
    | strip 0 | strip 1 | ...                     |      with one vector of each row per thread.

The period is a multiple of the vector size and of the bias's length, so a thread has the same columns in every row.
A block therefore reads its part of the bias only once, and a thread can sum its columns in registers. Without a bias,
the period is one strip. Each end of the array can truncate a vector, which the thread that has its columns processes
with scalar accesses.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from numba import cuda

from softwarp.device.interface import ElementSteps, Fragment
from softwarp.device.layouts.fragment import make_get_row_and_rank
from softwarp.device.layouts.input_fragments import (
    InputSpec,
    get_input_specs,
    get_raw_regs_prototype,
    make_upcast_inputs,
)
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls, do_nothing, make_field_getter
from softwarp.device.primitives.addressing import fast_divmod, get_element_address
from softwarp.device.primitives.formats import (
    make_load_element,
    make_load_vector,
    make_store_element,
    make_store_vector,
)
from softwarp.device.primitives.instructions import i64, is_in_bounds, pin_address, u32
from softwarp.device.primitives.memory import GLOBAL, SHARED, make_allocate_registers, make_shared_buffer
from softwarp.device.primitives.types import InputFragments, Registers
from softwarp.spec.arguments import ElementCall, PartialVector, Vector
from softwarp.spec.integers import ceil_div
from softwarp.spec.operations import Output
from softwarp.spec.variants import Access, Layout, Storage, SumScope, Variant


class _Batch(NamedTuple):
    """A batch is the set of vectors that a thread holds at one time. Its fields are element indices."""

    start: int
    step: int  # the distance between consecutive vectors
    end: int  # the first index that is out of bounds


def make_elementwise_body(variant: Variant, fragment: Fragment, steps: ElementSteps) -> DeviceFunction:
    layout = variant.layout
    threads_per_row = layout.threads_per_row
    concurrent_rows = layout.concurrent_rows
    vector_size = layout.vector_size
    vector_count = layout.vectors_per_thread
    zero = fragment.real(0)
    periodic_inputs = [storage for storage in variant.inputs if storage.access is Access.PERIODIC]
    sums_columns = variant.sum_scope is SumScope.COLUMNS
    is_periodic = sums_columns or bool(periodic_inputs)
    has_partial_vectors = vector_size > 1
    get_row_and_rank = make_get_row_and_rank(layout)
    allocate_column_sums = make_allocate_registers(zero, vector_size)
    load_periodic = chain_calls(*(_make_load_periodic(variant, storage) for storage in periodic_inputs))
    allocate_raw_regs, load_batch, process_batch = _make_batch_steps(variant, steps, is_partial=False)
    allocate_partial_regs, load_partial, process_partial = _make_batch_steps(variant, steps, is_partial=True)
    store_column_sums = _make_store_column_sums(variant) if sums_columns else do_nothing

    @device
    def process_strip(call: ElementCall, block_index: int, regs: InputFragments, thread_sums: Registers) -> None:
        row_in_block, thread_rank = get_row_and_rank()
        row_group = i64(block_index)
        strip_start = 0
        period = threads_per_row * vector_size
        iterations = 1
        if is_periodic:
            row_group, strip = fast_divmod(row_group, call.strip_count)
            strip_start = strip * threads_per_row * vector_size
            period = call.period
            iterations = call.iteration_count
        position = strip_start + thread_rank * vector_size
        first_row = row_group * iterations * vector_count * concurrent_rows + row_in_block
        start = first_row * period + position - call.head_offset
        step = concurrent_rows * period
        # The last strip can extend past the period.
        end = call.element_count if not is_periodic or position < period else -vector_size
        raw_regs = allocate_raw_regs()
        load_batch(call, _Batch(start, step, end), raw_regs)
        load_periodic(call, regs, strip_start, thread_rank)  # It overlaps the loads of the first batch.

        column_sums = allocate_column_sums()
        for k in range(vector_size):
            column_sums[k] = zero
        has_next = start < end
        while has_next:
            process_batch(call, _Batch(start, step, end), raw_regs, regs, thread_sums, column_sums)
            start += vector_count * step
            iterations -= 1
            has_next = iterations > 0 and start < end
            if has_next:
                load_batch(call, _Batch(start, step, end), raw_regs)
        if has_partial_vectors and row_group == 0 and row_in_block == 0:
            vector, next_vector = call.partial_vectors
            while vector.position >= 0:
                if vector.position == position:
                    batch = _Batch(start=vector.start_index, step=0, end=call.element_count)
                    partial_regs = allocate_partial_regs()
                    load_partial(call, batch, partial_regs)
                    process_partial(call, batch, partial_regs, regs, thread_sums, column_sums)
                vector = next_vector
                next_vector = PartialVector(start_index=0, position=-1)
        store_column_sums(call, row_group, strip_start, column_sums)

    return process_strip


def _make_batch_steps(variant: Variant, steps: ElementSteps, is_partial: bool) -> tuple[DeviceFunction, ...]:
    """Return `allocate_raw_regs`, `load_batch` and `process_batch`, for full vectors or for one partial vector."""
    layout = variant.layout
    vector_size = layout.vector_size
    summed_item_count = layout.items_per_thread if variant.sum_scope is SumScope.COLUMNS else 0
    all_specs = get_input_specs(variant, scalar_loads=is_partial)
    specs = [spec for spec in all_specs if spec.storage.access is not Access.PERIODIC]

    def make_load_input(spec: InputSpec) -> DeviceFunction:
        get_input = spec.make_getter()
        load = _make_access_batch(layout, spec.storage, is_partial, partial(spec.make_load, GLOBAL))
        return device(lambda call, batch, raw_regs: load(get_input(call.inputs), batch, get_input(raw_regs)))

    def make_store_output(output_index: int, storage: Storage) -> DeviceFunction:
        declaration = variant.operation.arrays[storage.name]
        assert isinstance(declaration, Output)
        fragment_index = declaration.fragment_index
        store = _make_access_batch(layout, storage, is_partial, partial(make_store_vector, storage.dtype, GLOBAL))
        return device(lambda call, batch, regs: store(call.outputs[output_index], batch, regs[fragment_index]))

    allocate_raw_regs = make_allocate_registers(get_raw_regs_prototype(specs), layout.items_per_thread)
    load_batch = chain_calls(*map(make_load_input, specs))
    upcast_inputs = make_upcast_inputs(specs)
    compute_items = steps.compute_items
    store_outputs = chain_calls(*(make_store_output(k, storage) for k, storage in enumerate(variant.outputs)))

    @device
    def process_batch(
        call: ElementCall,
        batch: _Batch,
        raw_regs: InputFragments,
        regs: InputFragments,
        thread_sums: Registers,
        column_sums: Registers,
    ) -> None:
        upcast_inputs(raw_regs, regs)
        compute_items(regs, call, thread_sums)
        store_outputs(call, batch, regs)
        if summed_item_count:
            for i in range(summed_item_count):
                column_sums[i % vector_size] += regs[0][i]

    return allocate_raw_regs, load_batch, process_batch


def _make_access_batch(
    layout: Layout, storage: Storage, is_partial: bool, make_access: Callable[[int], DeviceFunction]
) -> DeviceFunction:
    """Return a device function that loads or stores a batch. `make_access(n)` accesses `n` adjacent elements."""
    vector_size = layout.vector_size
    vector_count = layout.vectors_per_thread
    itemsize = storage.itemsize
    is_contiguous = storage.access is not Access.STRIDED
    access_size = vector_size if storage.access is Access.VECTOR and not is_partial else 1
    accesses_per_vector = vector_size // access_size
    access = make_access(access_size)

    @device
    def access_batch(array: Vector, batch: _Batch, items: Registers) -> None:
        base = pin_address(array.address + batch.start * itemsize)
        for i in range(vector_count):
            is_full = (i * batch.step + vector_size <= batch.end - batch.start) & (i > 0 or batch.start >= 0)
            for k in range(accesses_per_vector):
                index = batch.start + (i * batch.step + k)
                in_bounds = i == 0 and is_in_bounds(index, batch.end) if is_partial else is_full
                address = base + (i * batch.step + k) * itemsize if is_contiguous else get_element_address(array, index)
                access(in_bounds, address, items, i * vector_size + k)

    return access_batch


def _make_load_periodic(variant: Variant, storage: Storage) -> DeviceFunction:
    """Return a device function that fills a periodic input's fragment once, with one read per block of each value."""
    layout = variant.layout
    itemsize = variant.compute_itemsize
    thread_count = layout.threads_per_block
    vector_size = layout.vector_size
    items_per_thread = layout.items_per_thread
    strip_width = layout.threads_per_row * vector_size
    iteration_count = ceil_div(strip_width, thread_count)
    get_input = make_field_getter(storage.name)
    get_buffer = make_shared_buffer(strip_width * itemsize)
    load_global = make_load_element(storage.dtype, GLOBAL, variant.compute_type)
    store_shared = make_store_element(variant.compute_dtype, SHARED)
    load_shared = make_load_vector(variant.compute_dtype, SHARED, variant.compute_type, vector_size, 0)

    @device
    def load_periodic(call: ElementCall, regs: InputFragments, strip_start: int, thread_rank: int) -> None:
        items = get_input(regs)
        buffer = get_buffer()
        for iteration in range(iteration_count):
            column = u32(iteration * thread_count + cuda.threadIdx.x)
            if column < strip_width:
                index = strip_start + i64(column) + call.period - call.head_offset  # The period keeps it nonnegative.
                store_shared(
                    buffer + column * itemsize, load_global(get_element_address(get_input(call.inputs), index))
                )
        cuda.syncthreads()
        load_shared(True, buffer + thread_rank * vector_size * itemsize, items, 0)
        for i in range(vector_size, items_per_thread):
            items[i] = items[i % vector_size]

    return load_periodic


def _make_store_column_sums(variant: Variant) -> DeviceFunction:
    """Return a device function that sums the block's column sums, and stores them in the result's row `row_group`."""
    layout = variant.layout
    itemsize = variant.compute_itemsize
    thread_count = layout.threads_per_block
    concurrent_rows = layout.concurrent_rows
    vector_size = layout.vector_size
    strip_width = layout.threads_per_row * vector_size
    iteration_count = ceil_div(strip_width, thread_count)
    zero = variant.compute_type(0)
    get_buffer = make_shared_buffer(concurrent_rows * strip_width * itemsize)
    store_shared = make_store_element(variant.compute_dtype, SHARED)
    load_shared = make_load_element(variant.compute_dtype, SHARED, variant.compute_type)
    store_global = make_store_element(variant.compute_dtype, GLOBAL)

    @device
    def store_column_sums(call: ElementCall, row_group: int, strip_start: int, column_sums: Registers) -> None:
        buffer = get_buffer()
        thread = u32(cuda.threadIdx.x)
        for k in range(vector_size):
            store_shared(buffer + (thread * vector_size + k) * itemsize, column_sums[k])
        cuda.syncthreads()
        for iteration in range(iteration_count):
            column = i64(iteration * thread_count + thread)
            if column < strip_width and strip_start + column < call.period:
                total = zero
                for row in range(concurrent_rows):
                    total += load_shared(buffer + (row * strip_width + column) * itemsize)
                position = strip_start + column - call.head_offset
                position += call.period if position < 0 else 0
                store_global(call.sum.result + (row_group * call.period + position) * itemsize, total)

    return store_column_sums
