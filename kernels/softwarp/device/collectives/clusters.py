"""Reduces states over the blocks of a cluster. Each block stores its state in every block's shared memory.

By default, each block waits on an mbarrier that counts the bytes it receives. The alternative, a cluster barrier with
release semantics, costs a GPU-scope fence.
"""

from collections.abc import Sequence
from typing import Any

from numba import cuda

from softwarp.device.collectives.blocks import make_block_reduce
from softwarp.device.collectives.states import ReductionSpec, make_load_state, make_send_state
from softwarp.device.collectives.warps import make_warp_reduce
from softwarp.device.lowering.calls import DeviceFunction, device
from softwarp.device.lowering.combinators import chain_calls, do_nothing
from softwarp.device.primitives.instructions import u32
from softwarp.device.primitives.memory import SHARED, make_shared_buffer
from softwarp.device.primitives.synchronization import (
    cluster_arrive,
    cluster_arrive_relaxed,
    cluster_wait,
    expect_bytes,
    initialize_mbarrier,
    map_peer_address,
    store_to_peer,
    store_to_peer_async,
    try_wait_mbarrier,
)
from softwarp.spec.hardware import WARP_SIZE
from softwarp.spec.states import State
from softwarp.spec.variants import Layout

_MBARRIER_BYTES = 16  # The mbarrier precedes the states in the shared buffer.

sync_cluster = chain_calls(cluster_arrive, cluster_wait)
_store_without_mbarrier = device(lambda address, value, mbarrier: store_to_peer(address, value))


def make_row_reductions(
    specs: Sequence[ReductionSpec], layout: Layout, broadcast_last: bool
) -> tuple[DeviceFunction, list[DeviceFunction]]:
    """Return `initialize_cluster()`, and for each of `specs` a `reduce(partial, row_params)` over a row's threads.

    A kernel calls `initialize_cluster` first, and then each reduction once, in order. If `broadcast_last` is false,
    only the row's first warp receives the total of the last reduction.
    """
    initializers = []
    reductions = []
    row_threads_per_block = layout.threads_per_row // layout.cluster_size
    for k, spec in enumerate(specs):
        broadcast = broadcast_last or k < len(specs) - 1
        reduction = make_block_reduce(
            spec, layout.threads_per_block, row_threads_per_block, layout.thread_rank_stride, broadcast
        )
        if layout.cluster_size > 1:
            initializer, reduction = _make_cluster_reduce(spec, reduction, layout, is_first=k == 0, broadcast=broadcast)
            initializers.append(initializer)
        reductions.append(reduction)
    return chain_calls(*initializers, cluster_arrive_relaxed) if initializers else do_nothing, reductions


def _make_cluster_reduce(
    spec: ReductionSpec, reduce_block: DeviceFunction, layout: Layout, is_first: bool, broadcast: bool
) -> tuple[DeviceFunction, DeviceFunction]:
    cluster_size = layout.cluster_size
    uses_cluster_barrier = layout.barrier_exchange
    field_bytes = spec.field_bytes
    field_pitch = cluster_size * field_bytes
    received_bytes = len(spec.live_fields) * field_pitch
    get_temp_storage = make_shared_buffer(_MBARRIER_BYTES + received_bytes)
    get_mbarrier = device(lambda: get_temp_storage())  # a single call site, and therefore a single buffer
    send_state = make_send_state(spec, _store_without_mbarrier if uses_cluster_barrier else store_to_peer_async)
    load_state = make_load_state(spec, SHARED)
    reduce_block_totals = make_warp_reduce(spec, cluster_size, 1)

    @device
    def initialize_exchange() -> None:
        if cuda.threadIdx.x == 0:
            initialize_mbarrier(get_mbarrier())

    @device
    def reduce_cluster(partial: State, row_params: Any) -> State:
        thread = u32(cuda.threadIdx.x)
        block_rank = u32(cuda.blockIdx.x) % cluster_size
        states_address = get_mbarrier() + _MBARRIER_BYTES
        block_total = reduce_block(partial, row_params)
        if is_first:
            cluster_wait()  # A block's shared memory is accessible only after that block has started.
        if thread < cluster_size:
            peer_address = map_peer_address(states_address + block_rank * field_bytes, thread)
            send_state(block_total, peer_address, field_pitch, map_peer_address(get_mbarrier(), thread))
        if uses_cluster_barrier:
            sync_cluster()
        else:
            if thread == 0:
                expect_bytes(get_mbarrier(), received_bytes)
            while not try_wait_mbarrier(get_mbarrier()):
                pass
        if not broadcast and (block_rank != 0 or thread >= WARP_SIZE):
            return block_total
        peer_total = load_state(states_address + thread % cluster_size * field_bytes, field_pitch)
        return reduce_block_totals(peer_total, row_params)

    return do_nothing if uses_cluster_barrier else initialize_exchange, reduce_cluster
