"""These instructions synchronize threads and move data between them. The simulator runs the Python bodies."""

import numpy as np
from numba import cuda
from numba.cuda.types import float32, float64, int32, int64, uint32, void

from softwarp.device.lowering.assembly import lower_to_ptx, lower_to_shuffle
from softwarp.device.lowering.calls import register_fallback
from softwarp.device.primitives.memory import GLOBAL, SHARED, make_load, make_store
from softwarp.device.primitives.types import Float
from softwarp.spec.hardware import AMPERE, HOPPER

# Warps and clusters


@lower_to_shuffle("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;")
def shuffle_xor(value: Float, lane_mask: int) -> Float:
    """Return the `value` of lane `laneid ^ lane_mask`. All 32 lanes must call it."""
    return cuda.shfl_xor_sync(0xFFFFFFFF, value, lane_mask)


@lower_to_ptx(uint32(uint32), "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", volatile=True)
def broadcast_first_lane(value: int) -> int:
    return cuda.shfl_sync(0xFFFFFFFF, value, 0)


@lower_to_ptx(void(), "bar.warp.sync -1;", volatile=True)
def sync_warp() -> None:
    """Wait for all lanes of the warp. Unlike a shuffle, this also orders their memory accesses."""
    cuda.syncwarp(0xFFFFFFFF)


@lower_to_ptx(void(), "barrier.cluster.arrive.relaxed.aligned;", volatile=True)
def cluster_arrive_relaxed() -> None:
    """Arrive at the cluster barrier without releasing earlier writes, which avoids a fence."""
    cuda.cluster_arrive()


@lower_to_ptx(void(), "barrier.cluster.arrive.aligned;", volatile=True)
def cluster_arrive() -> None:
    cuda.cluster_arrive()


@lower_to_ptx(void(), "barrier.cluster.wait.aligned;", volatile=True)
def cluster_wait() -> None:
    """Wait until every thread of the cluster has arrived at the cluster barrier."""
    cuda.cluster_wait()


@lower_to_ptx(uint32(uint32, uint32), "mapa.shared::cluster.u32 $0, $1, $2;")
def map_peer_address(address: int, block_rank: int) -> int:
    """Map a shared memory `address` to the same offset in the block `block_rank` of the cluster."""
    return cuda.get_peer_address(address, block_rank)


@lower_to_ptx(void(uint32, float64), "st.shared::cluster.f64 [$0], $1;", volatile=True)
@lower_to_ptx(void(uint32, float32), "st.shared::cluster.f32 [$0], $1;", volatile=True)
def store_to_peer(address: int, value: Float) -> None:
    cuda.shared_memory.get_view(address, value.dtype, 1)[0] = value


@lower_to_ptx(void(uint32), "mbarrier.init.shared.b64 [$0], 1; fence.mbarrier_init.release.cluster;", volatile=True)
def initialize_mbarrier(mbarrier: int) -> None:
    """Initialize an mbarrier that counts the bytes that asynchronous stores deliver to this block."""


@lower_to_ptx(void(uint32, uint32), "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", volatile=True)
def expect_bytes(mbarrier: int, byte_count: int) -> None:
    """Set the `byte_count` that completes `mbarrier`. Some of these bytes may have arrived already."""


_STORE_ASYNC = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"


@lower_to_ptx(void(uint32, float64, uint32), _STORE_ASYNC + ".f64 [$0], $1, [$2];", volatile=True)
@lower_to_ptx(void(uint32, float32, uint32), _STORE_ASYNC + ".f32 [$0], $1, [$2];", volatile=True)
def store_to_peer_async(address: int, value: Float, mbarrier: int) -> None:
    store_to_peer(address, value)


@lower_to_ptx(
    uint32(uint32),
    "{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [$1], 0; selp.u32 $0, 1, 0, p;}",
    volatile=True,
)
def try_wait_mbarrier(mbarrier: int) -> int:
    """Return 1 if all expected bytes have arrived, or 0 after a timeout. The simulator waits for the whole cluster."""
    cluster_arrive()
    cluster_wait()
    return 1


@lower_to_ptx(int32(uint32, int32), "atom.shared.exch.b32 $0, [$1], $2;", volatile=True)
def atomic_exchange_shared(address: int, new_value: int) -> int:
    word = cuda.shared_memory.get_view(address, np.dtype(np.int32), 1)
    old_value = word.item()
    word[0] = new_value
    return old_value


# Blocks of a grid


@lower_to_ptx(void(), "fence.acq_rel.gpu;", volatile=True)
def fence_gpu() -> None:
    """Order this thread's memory accesses at GPU scope."""


@lower_to_ptx(int64(int64, int64), "atom.global.add.u64 $0, [$1], $2;", volatile=True)
def atomic_add(address: int, increment: int) -> int:
    word = cuda.global_memory.get_view(address, np.dtype(np.int64), 1)
    old_value = word.item()
    word[0] = old_value + increment
    return old_value


@lower_to_ptx(int64(int64, int64, int64), "atom.global.cas.b64 $0, [$1], $2, $3;", volatile=True)
def compare_and_swap(address: int, expected: int, new_value: int) -> int:
    word = cuda.global_memory.get_view(address, np.dtype(np.int64), 1)
    old_value = word.item()
    word[0] = new_value if old_value == expected else old_value
    return old_value


# Programmatic dependent launch


@register_fallback(HOPPER, lambda: None)
@lower_to_ptx(void(), "griddepcontrol.launch_dependents;", volatile=True)
def launch_dependents() -> None:
    """Allow the next launch to start on free SMs, once every block of this launch has made this call."""


@register_fallback(HOPPER, lambda: None)
@lower_to_ptx(void(), "griddepcontrol.wait;", volatile=True)
def wait_for_previous_launch() -> None:
    """Wait until the previous launch has completed and its writes are visible."""


# Asynchronous 16-byte copies from global to shared memory, which use no registers

_WORD = np.dtype(np.uint32)
_load_global = make_load(GLOBAL, _WORD, 4)
_store_shared = make_store(SHARED, _WORD, 4)


@register_fallback(AMPERE, lambda destination, source: _store_shared(destination, _load_global(source)))
@lower_to_ptx(void(int64, int64), "cp.async.cg.shared.global [$0], [$1], 16;", volatile=True)
def copy_async(destination: int, source: int) -> None:
    cuda.shared_memory.get_view(destination, _WORD, 4)[:] = cuda.global_memory.get_view(source, _WORD, 4)


@register_fallback(AMPERE, lambda: None)
@lower_to_ptx(void(), "cp.async.wait_all;", volatile=True)
def wait_for_copies() -> None:
    """Wait for this thread's asynchronous copies. They are visible to other threads only after a barrier."""
