"""Sums over a grid in a fixed order, without floating-point atomics."""

from functools import cache
from typing import Any

from numba import cuda

from softwarp.device.collectives.blocks import make_block_reduce
from softwarp.device.collectives.states import ReductionSpec, make_store_state
from softwarp.device.collectives.warps import make_warp_reduce
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import do_nothing
from softwarp.device.primitives.formats import make_load_element, make_store_element
from softwarp.device.primitives.instructions import i64, u32
from softwarp.device.primitives.memory import GLOBAL, make_allocate_like
from softwarp.device.primitives.synchronization import (
    atomic_add,
    broadcast_first_lane,
    compare_and_swap,
    fence_gpu,
    sync_warp,
)
from softwarp.device.primitives.types import INFINITY, Float, FloatType, Registers
from softwarp.ops.losses import LossSum
from softwarp.spec.arguments import TICKET_BYTES, SumDestination
from softwarp.spec.hardware import WARP_SIZE
from softwarp.spec.variants import SumScope, Variant


@cache
def make_thread_sum(
    compute_type: FloatType, load_term: DeviceFunction, batch_size: int, process_term: DeviceFunction | None = None
) -> DeviceFunction:
    """Return `sum_terms(source, start, step, end)`, the Kahan sum of `load_term(source, index, index < end)`.

    With `process_term(source, index, in_bounds, loaded_value)`, it sums the results of that function instead.
    All `batch_size` loads of a batch are issued before the first of them is used.
    """
    zero = compute_type(0)
    allocate_batch = make_allocate_like(batch_size)

    @device
    def sum_batch(source: Any, start: int, step: int, end: int, is_full: bool, batch_sum: Float) -> Float:
        values = allocate_batch(load_term(source, start, False))
        for k in range(batch_size):
            values[k] = load_term(source, start + k * step, is_full or start + k * step < end)
        for k in range(batch_size):
            if process_term is None:
                batch_sum += values[k]
            else:
                batch_sum += process_term(source, start + k * step, is_full or start + k * step < end, values[k])
        return batch_sum

    @device
    def sum_terms(source: Any, start: int, step: int, end: int) -> Float:
        total = zero
        compensation = zero
        while start < end:
            if start + (batch_size - 1) * step < end:
                batch_sum = sum_batch(source, start, step, end, True, -compensation)
            else:
                batch_sum = sum_batch(source, start, step, end, False, -compensation)
            new_total = total + batch_sum
            compensation = (new_total - total) - batch_sum if abs(new_total) < INFINITY else zero
            total = new_total
            start += batch_size * step
        return total

    return sum_terms


@device
def _take_ticket(destination: SumDestination, block_count: int) -> bool:
    """Increment the ticket counter, and return whether the calling block is the last of `block_count` to do so.

    The counter is uninitialized memory, because clearing it would cost a launch. Tickets start at a random 62-bit
    number, and the first block that reads a value outside their range resets the counter. The last block invalidates
    the counter again, for the next call or graph replay.
    """
    first_ticket = destination.first_ticket
    last_ticket = first_ticket + block_count - 1
    counter = atomic_add(destination.workspace, 0)
    if not first_ticket <= counter <= last_ticket:
        compare_and_swap(destination.workspace, counter, first_ticket)
    ticket = atomic_add(destination.workspace, 1)
    if ticket == last_ticket:
        compare_and_swap(destination.workspace, last_ticket + 1, 0)
    return ticket == last_ticket


def make_finish_sum(variant: Variant) -> DeviceFunction:
    """Return the kernel epilogue `finish_sum(destination, thread_sums)`, which reduces each thread's `LossSum`."""
    if variant.sum_scope not in (SumScope.BLOCKS, SumScope.GRID):
        return do_nothing
    compute_type = variant.compute_type
    spec = ReductionSpec.from_state(LossSum, variant.features, compute_type)
    layout = variant.layout
    cluster_size = layout.cluster_size  # Only the first block of a cluster writes row outputs, so only it has a sum.
    threads_with_sum = 1 if layout.reports_from_one_thread else layout.threads_per_block
    reduce_block = make_block_reduce(spec, layout.threads_per_block, threads_with_sum, broadcast=False)
    reduce_warp = make_warp_reduce(spec, WARP_SIZE, 1)
    store_state = make_store_state(spec, GLOBAL)
    load_element = make_load_element(variant.compute_dtype, GLOBAL, compute_type)
    store_element = make_store_element(variant.compute_dtype, GLOBAL)
    field_bytes = spec.field_bytes
    state_bytes = len(spec.live_fields) * field_bytes
    counts_rows = variant.features.is_enabled("count_in_sum")
    zero = compute_type(0)
    load_field = device(lambda address, k, in_bounds: load_element(address + k * state_bytes) if in_bounds else zero)
    sum_field = make_thread_sum(compute_type, load_field, 4)

    def store_block_sum(destination: SumDestination, thread_sums: Registers) -> None:
        total = reduce_block(LossSum(thread_sums[0], thread_sums[1]), None)
        if cuda.threadIdx.x == 0 and u32(cuda.blockIdx.x) % cluster_size == 0:
            store_state(
                total, destination.result + u32(cuda.blockIdx.x) // cluster_size * state_bytes, field_bytes, None
            )

    def store_grid_sum(destination: SumDestination, thread_sums: Registers) -> None:
        total = reduce_block(LossSum(thread_sums[0], thread_sums[1]), None)
        thread = i64(cuda.threadIdx.x)
        block_count = i64(u32(cuda.gridDim.x) // cluster_size)
        if u32(cuda.blockIdx.x) % cluster_size != 0:
            return
        block_sums = destination.workspace + TICKET_BYTES
        if block_count > 1:
            if thread >= WARP_SIZE:
                return
            is_last_block = False
            if thread == 0:
                store_state(total, block_sums + u32(cuda.blockIdx.x) // cluster_size * state_bytes, field_bytes, None)
                fence_gpu()
                is_last_block = _take_ticket(destination, block_count)
            if not broadcast_first_lane(1 if is_last_block else 0):
                return
            # The fence orders the other blocks' stores before lane 0's loads, and the barrier extends that to the warp.
            fence_gpu()
            sync_warp()
            row_count = sum_field(block_sums + field_bytes, thread, WARP_SIZE, block_count) if counts_rows else zero
            total = reduce_warp(LossSum(sum_field(block_sums, thread, WARP_SIZE, block_count), row_count), None)
        if thread == 0:
            loss = total.loss * (compute_type(destination.row_count) / total.row_count) if counts_rows else total.loss
            store_element(destination.result, loss)

    return device(store_grid_sum if variant.sum_scope is SumScope.GRID else store_block_sum)
