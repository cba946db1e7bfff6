"""Processes a row's entries, which are a short list of columns. Each thread takes every n-th entry.

An entry's element is loaded from global memory a second time, while the row's own loads are in flight. That costs one
sector, whereas selecting a register by a run-time index would cost every thread instructions.

To scatter, a block copies the entries to shared memory, and keeps the elements that it will overwrite. After the row's
stores and a barrier, it patches those columns. A hash table with chaining finds the columns that repeat. The order of
a chain depends on scheduling, so the weights of such a column are added by a scan of the list.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import cuda

from softwarp.device.collectives.blocks import make_block_reduce
from softwarp.device.collectives.states import ReductionSpec, make_combine_states
from softwarp.device.interface import EntrySteps, Fragment, RowSteps
from softwarp.device.layouts.fragment import make_get_row_and_rank, make_is_block_column
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.primitives.addressing import get_matrix_address
from softwarp.device.primitives.formats import make_load_element, make_store_element
from softwarp.device.primitives.instructions import i32, i64, select, u32
from softwarp.device.primitives.memory import GLOBAL, SHARED, make_shared_buffer
from softwarp.device.primitives.synchronization import atomic_exchange_shared, sync_warp
from softwarp.device.primitives.types import ZERO, Float
from softwarp.spec.arguments import RowCall
from softwarp.spec.hardware import WARP_SIZE
from softwarp.spec.states import MAX, SUM
from softwarp.spec.variants import Variant

_NONE = -1  # no column, or the end of a chain
_HASH_MULTIPLIER = 0x61C88647  # 2^32 / (golden ratio)^2, which spreads columns of any regular spacing
_SCAN_GROUP_SIZE = 32  # weights that are added before their sum joins the total, which limits the rounding error


class EntryPasses(NamedTuple):
    """Holds the device functions that all threads of a block call, in this order.

    `start` and `end` bound the columns that the block, or its cluster, processes.
    """

    # (call, row_index, in_bounds) -> prefetched; before the row's loads, so that it does not queue behind them
    prefetch_entries: DeviceFunction = do_nothing
    # (call, row_index, in_bounds, start, end, prefetched, row_params) -> (entries, row_params); before the reduction
    gather_entries: DeviceFunction = device(lambda call, row, in_bounds, start, end, prefetched, params: ((), params))
    # (call, row_index, in_bounds, entries, total, row_params); after the row's stores
    finish_entries: DeviceFunction = do_nothing


def make_entry_passes(variant: Variant, fragment: Fragment, steps: RowSteps) -> EntryPasses:
    if steps.entries is None:
        return EntryPasses()
    return (_make_scatter_passes if variant.output else _make_gather_passes)(variant, fragment, steps.entries)


def _make_load_column(variant: Variant) -> DeviceFunction:
    """Return a device function that loads an element of the first input, or gives 0 if `column` is negative."""
    load_element = make_load_element(variant.inputs[0].dtype, GLOBAL, variant.compute_type)
    zero = variant.compute_type(0)

    @device
    def load_column(call: RowCall, row_index: int, column: int) -> Float:
        address = get_matrix_address(call.inputs[0], row_index, column)
        return load_element(address) if column >= 0 else zero

    return load_column


def _make_gather_passes(variant: Variant, fragment: Fragment, steps: EntrySteps) -> EntryPasses:
    threads_per_row = fragment.threads_per_row
    cast_column = fragment.cast_column
    get_row_and_rank = make_get_row_and_rank(variant.layout)
    load_column = _make_load_column(variant)
    load_entry = steps.load_entry
    get_column = steps.get_column
    write_entry = steps.write_entry

    @device
    def prefetch_entries(call: RowCall, row_index: int, in_bounds: bool) -> Any:
        _, entry_index = get_row_and_rank()
        return load_entry(call, row_index, entry_index, in_bounds & (entry_index < i32(call.entry_count)))

    @device
    def gather_entries(
        call: RowCall, row_index: int, in_bounds: bool, start: int, end: int, prefetched: Any, row_params: Any
    ) -> Any:
        _, entry_index = get_row_and_rank()
        has_entry = in_bounds & (entry_index < i32(call.entry_count))
        column = cast_column(get_column(call, prefetched) if has_entry else _NONE)
        return (column, load_column(call, row_index, column)), row_params

    @device
    def write_entries(
        call: RowCall, row_index: int, in_bounds: bool, entry: tuple[int, Float], total: Any, row_params: Any
    ) -> None:
        _, entry_index = get_row_and_rank()
        column, x = entry
        has_entry = in_bounds & (entry_index < i32(call.entry_count))
        while has_entry:
            write_entry(call, row_index, entry_index, column, x, total, row_params)
            entry_index = i32(entry_index + threads_per_row)
            has_entry = entry_index < i32(call.entry_count)
            if has_entry:
                column = get_column(call, load_entry(call, row_index, entry_index, True))
                x = load_column(call, row_index, column)

    return EntryPasses(prefetch_entries, gather_entries, write_entries)


class _WeightSum(NamedTuple):
    """Holds a sum of weights with the largest kept separate, so that the sum without one weight has no cancellation."""

    max: Annotated[float, MAX]  # of the magnitudes; negative if no entry has a weight
    max_weight: Annotated[float, SUM]
    other_weights: Annotated[float, SUM]


@device
def _rescale_weight_sum(state: _WeightSum, maxima: _WeightSum, row_params: None) -> _WeightSum:
    has_same_max = state.max == maxima.max
    other_weights = state.other_weights if has_same_max else state.other_weights + state.max_weight
    max_weight = select(has_same_max, state.max_weight, ZERO)
    return _WeightSum(maxima.max, max_weight, other_weights)


def _make_shared_array(dtype: str, result_type: Any, length: int) -> tuple[DeviceFunction, ...]:
    """Allocate an array in shared memory, and return `load(index)`, `store(index, value)` and `get_address(index)`."""
    itemsize = np.dtype(dtype).itemsize
    get_buffer = make_shared_buffer(length * itemsize)
    get_address = device(lambda index: get_buffer() + i32(index * itemsize))
    load_element = make_load_element(dtype, SHARED, result_type)
    store_element = make_store_element(dtype, SHARED)
    load = device(lambda index: load_element(get_address(index)))
    return load, device(lambda index, value: store_element(get_address(index), value)), get_address


def _make_scatter_passes(variant: Variant, fragment: Fragment, steps: EntrySteps) -> EntryPasses:
    layout = variant.layout
    capacity = variant.entry_capacity
    compute_type = fragment.real
    cast_column = fragment.cast_column
    zero = compute_type(0)
    row_threads = layout.threads_per_row // layout.cluster_size  # every block of a cluster reads all entries
    get_row_and_rank = make_get_row_and_rank(layout._replace(threads_per_row=row_threads))
    is_block_column = make_is_block_column(variant)
    load_column = _make_load_column(variant)
    store_output = make_store_element(variant.outputs[0].dtype, GLOBAL)
    spec = ReductionSpec.from_state(_WeightSum, variant.features, compute_type, _rescale_weight_sum)
    identity = spec.identity
    combine_sums = make_combine_states(spec)
    reduce_sums = make_block_reduce(spec, layout.threads_per_block, row_threads, layout.thread_rank_stride)
    is_single_warp = row_threads * layout.thread_rank_stride <= WARP_SIZE  # otherwise `reduce_sums` has a barrier
    has_further_entries = capacity > row_threads
    hash_shift = 33 - capacity.bit_length()
    load_entry, get_column, _, get_weight, add_weight_sum, compute_patch = steps

    length = layout.concurrent_rows * capacity
    column_dtype = "int64" if cast_column is i64 else "int32"
    load_staged_column, stage_column, _ = _make_shared_array(column_dtype, cast_column, length)
    load_weight, stage_weight, _ = _make_shared_array(variant.compute_dtype, compute_type, length)
    load_x, stage_x, _ = _make_shared_array(variant.compute_dtype, compute_type, length)
    load_head, store_head, get_head_address = _make_shared_array("int32", i32, length)
    load_next, store_next, _ = _make_shared_array("int32", i32, length)

    @device
    def get_bucket(column: int) -> int:
        return i32(u32(u32(column) * _HASH_MULTIPLIER) >> hash_shift)

    @device
    def get_base_and_count(call: RowCall, in_bounds: bool) -> tuple[int, int, int]:
        """Return the row's first index in the shared arrays, this thread's first entry, and the number of entries."""
        row_in_block, thread_rank = get_row_and_rank()
        return i32(row_in_block * capacity), thread_rank, i32(call.entry_count if in_bounds else 0)

    @device
    def prefetch_entries(call: RowCall, row_index: int, in_bounds: bool) -> Any:
        _, thread_rank, entry_count = get_base_and_count(call, in_bounds)
        return load_entry(call, row_index, thread_rank, thread_rank < entry_count)

    @device
    def stage_entry(
        call: RowCall, row_index: int, start: int, end: int, index: int, loaded: Any
    ) -> tuple[int, _WeightSum]:
        """Copy an entry to `index` of the shared arrays. Return its column, if this block holds it, and its weight."""
        column = get_column(call, loaded)
        has_weight, weight = get_weight(loaded, column)
        column = cast_column(column if is_block_column(call, row_index, start, end, column) else _NONE)
        stage_column(index, column)
        stage_weight(index, weight if has_weight else zero)
        return column, _WeightSum(abs(weight), weight, zero) if has_weight else identity

    @device
    def stage_entries(
        call: RowCall, row_index: int, in_bounds: bool, start: int, end: int, prefetched: Any, row_params: Any
    ) -> Any:
        base, thread_rank, entry_count = get_base_and_count(call, in_bounds)
        sums = identity
        column = cast_column(_NONE)
        if thread_rank < entry_count:
            column, sums = stage_entry(call, row_index, start, end, base + thread_rank, prefetched)
        # This stays in a register, so that nothing waits for the load before the row's stores.
        first_x = load_column(call, row_index, column)
        k = i32(thread_rank + row_threads)
        while has_further_entries and k < entry_count:
            column, term = stage_entry(call, row_index, start, end, base + k, load_entry(call, row_index, k, True))
            stage_x(base + k, load_column(call, row_index, column))
            sums = combine_sums(sums, term, None)
            k = i32(k + row_threads)
        k = thread_rank
        while k < capacity:
            store_head(base + k, _NONE)
            k = i32(k + row_threads)
        sums = reduce_sums(sums, None)
        if is_single_warp:  # In place, the loads above must also precede the row's stores.
            sync_warp()
        k = thread_rank
        while k < entry_count:
            column = load_staged_column(base + k)
            if column >= 0:
                store_next(base + k, atomic_exchange_shared(get_head_address(base + get_bucket(column)), k))
            k = i32(k + row_threads)
        return (sums, first_x), add_weight_sum(row_params, sums.max_weight + sums.other_weights, sums.max < ZERO)

    @device
    def is_repeated(base: int, entry_index: int, column: int) -> bool:
        k = load_head(base + get_bucket(column))
        while k != _NONE and (k == entry_index or load_staged_column(base + k) != column):
            k = load_next(base + k)
        return k != _NONE

    @device
    def scan_entries(base: int, entry_count: int, entry_index: int, column: int) -> tuple[bool, Float, Float]:
        """Return whether `entry_index` is the first entry of `column`, that column's weight and the other weights."""
        weight = zero
        other_weights = zero
        is_first = True
        k = i32(0)
        while k < entry_count and is_first:
            group_end = min(i32(k + _SCAN_GROUP_SIZE), entry_count)
            group_weight = zero
            group_other_weights = zero
            while k < group_end:
                is_match = load_staged_column(base + k) == column
                entry_weight = load_weight(base + k)
                group_weight += entry_weight if is_match else zero
                group_other_weights += zero if is_match else entry_weight
                is_first = is_first & ((not is_match) | (k >= entry_index))
                k = i32(k + 1)
            weight += group_weight
            other_weights += group_other_weights
        return is_first, weight, other_weights

    @device
    def store_patches(
        call: RowCall, row_index: int, in_bounds: bool, entries: tuple[_WeightSum, Float], total: Any, row_params: Any
    ) -> None:
        sums, first_x = entries
        base, k, entry_count = get_base_and_count(call, in_bounds)
        if is_single_warp:  # The barrier orders the row's stores before the patches, with no fence.
            sync_warp()
        else:
            cuda.syncthreads()
        while k < entry_count:
            column = load_staged_column(base + k)
            if column >= 0:
                is_first = True
                weight = load_weight(base + k)
                other_weights = (sums.max_weight - weight) + sums.other_weights
                if is_repeated(base, k, column):
                    is_first, weight, other_weights = scan_entries(base, entry_count, k, column)
                if is_first:
                    x = load_x(base + k) if has_further_entries and k >= row_threads else first_x
                    value = compute_patch(x, weight, other_weights, total, row_params)
                    store_output(get_matrix_address(call.output, row_index, column), value)
            k = i32(k + row_threads)

    return EntryPasses(prefetch_entries, stage_entries, store_patches)
