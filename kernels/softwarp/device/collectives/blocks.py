"""Reduces states over the warps of a block."""

from typing import Any

from numba import cuda

from softwarp.device.collectives.states import ReductionSpec, make_combine_states, make_load_state, make_store_state
from softwarp.device.collectives.warps import make_warp_reduce
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.primitives.instructions import u32
from softwarp.device.primitives.memory import SHARED, make_shared_buffer
from softwarp.spec.hardware import WARP_SIZE
from softwarp.spec.integers import next_power_of_two
from softwarp.spec.states import State


def make_block_reduce(
    spec: ReductionSpec, threads_per_block: int, threads_per_row: int, thread_stride: int = 1, broadcast: bool = True
) -> DeviceFunction:
    """Return `reduce_block(partial, row_params)`, a reduction over `threads_per_row` threads `thread_stride` apart.

    All of these threads receive the total if `broadcast` is true, and otherwise only their first warp does.
    Consecutive calls reuse the same shared memory, so they need a barrier between them.
    """
    lanes_per_row = min(threads_per_row, WARP_SIZE // thread_stride)
    warps_per_row = threads_per_row // lanes_per_row
    reduce_warp = make_warp_reduce(spec, lanes_per_row, thread_stride)
    if warps_per_row == 1:
        return reduce_warp

    # Each warp stores one partial state per row. The loads of those states are distributed over the row's lanes.
    reader_count = min(lanes_per_row, next_power_of_two(warps_per_row))
    loads_per_reader = warps_per_row // reader_count
    field_bytes = spec.field_bytes
    warp_pitch = thread_stride * field_bytes
    field_pitch = threads_per_block // WARP_SIZE * warp_pitch
    get_temp_storage = make_shared_buffer(len(spec.live_fields) * field_pitch)
    store_state = make_store_state(spec, SHARED)
    load_state = make_load_state(spec, SHARED)
    combine_states = make_combine_states(spec)
    reduce_readers = make_warp_reduce(spec, reader_count, thread_stride)
    identity = spec.identity
    all_readers_load = reader_count <= warps_per_row
    has_several_loads = loads_per_reader > 1

    @device
    def reduce_block(partial: State, row_params: Any) -> State:
        thread = u32(cuda.threadIdx.x)
        warp = thread // WARP_SIZE
        lane = thread % WARP_SIZE // thread_stride
        address = get_temp_storage() + thread % thread_stride * field_bytes
        total = reduce_warp(partial, row_params)
        if lane == 0:
            store_state(total, address + warp * warp_pitch, field_pitch, None)
        cuda.syncthreads()
        if not broadcast and warp % warps_per_row != 0:
            return total
        address += (warp // warps_per_row * warps_per_row + lane % reader_count) * warp_pitch
        has_state = all_readers_load or lane % reader_count < warps_per_row
        total = load_state(address, field_pitch) if has_state else identity
        if has_several_loads:
            for k in range(1, loads_per_reader):
                warp_total = load_state(address + k * reader_count * warp_pitch, field_pitch)
                total = combine_states(total, warp_total, row_params)
        return reduce_readers(total, row_params)

    return reduce_block
