"""Simulates barriers, shuffles and votes, as PTX defines them from compute capability 7.0 on."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numba.cuda.simulator.kernelapi import Dim3, FakeCUDAModule

from softwarp.simulator.errors import DivergenceError, UndefinedValue, format_call_site, get_call_site
from softwarp.simulator.integers import Int32
from softwarp.simulator.memory import RANK_SHIFT, GlobalMemory, SharedMemory
from softwarp.simulator.threads import ALL_THREADS, Rendezvous, Thread
from softwarp.spec.hardware import WARP_SIZE

FULL_MASK = (1 << WARP_SIZE) - 1


def _make_mask(lanes: Iterable[int]) -> int:
    return sum(1 << lane for lane in lanes)


def _convert_to_signed(mask: int) -> Int32:
    return Int32(mask - (mask >> 31 << 32))


class SimulatedCuda(FakeCUDAModule):
    """Simulates the `cuda` module of a simulated kernel. Its public methods have the names and semantics of Numba's."""

    index_type: type[int] = int  # the type of the components of `threadIdx` and `blockIdx`
    # The scheduler sets these at each greenlet switch, which is faster than the base class's properties.
    threadIdx: Dim3 = None
    blockIdx: Dim3 = None
    thread: Thread
    shared_memory: SharedMemory
    global_memory: GlobalMemory

    def __init__(self, grid: tuple[int, ...], block: tuple[int, ...]) -> None:
        super().__init__(grid, block, 0)

    def _synchronize_block(self, predicate: bool | None) -> Iterable[bool]:
        """Wait until all threads of the block reach the same call site, and return their predicates."""
        thread = self.thread
        rendezvous = thread.block.register_arrival(get_call_site(sys._getframe(2)), ALL_THREADS, thread.rank, predicate)
        return thread.wait_for(rendezvous).values()

    def syncthreads(self) -> None:
        self._synchronize_block(None)

    def syncthreads_count(self, predicate: object) -> int:
        return sum(self._synchronize_block(bool(predicate)))

    def syncthreads_and(self, predicate: object) -> int:
        return int(all(self._synchronize_block(bool(predicate))))

    def syncthreads_or(self, predicate: object) -> int:
        return int(any(self._synchronize_block(bool(predicate))))

    def _exchange_values(self, instruction: str, mask: int, value: Any) -> dict[int, Any]:
        """Return the `value` of each lane in `mask`. Their call sites may differ, but not `instruction` or `mask`."""
        thread = self.thread
        if mask == FULL_MASK or (mask := int(mask) & FULL_MASK) == FULL_MASK:
            return thread.wait_for(thread.warp.register_arrival(instruction, ALL_THREADS, thread.lane, value))
        if not mask >> thread.lane & 1:
            location = format_call_site(get_call_site(sys._getframe()))
            raise DivergenceError(f"lane {thread.lane} is not in its own mask, {mask:#010x}, at {location}")
        return thread.wait_for(thread.warp.register_arrival((instruction, mask), mask, thread.lane, value))

    def _shuffle_value(self, instruction: str, mask: int, value: Any, source_lane: int) -> Any:
        if mask == FULL_MASK:  # inlined from `_exchange_values`, because reductions spend most of their time here
            thread = self.thread
            values = thread.wait_for(thread.warp.register_arrival(instruction, ALL_THREADS, thread.lane, value))
        else:
            values = self._exchange_values(instruction, mask, value)
        if source_lane in values:
            return values[source_lane]
        return UndefinedValue(source_lane, get_call_site(sys._getframe())) if 0 <= source_lane < WARP_SIZE else value

    def shfl_sync(self, mask: int, value: Any, src_lane: int) -> Any:
        return self._shuffle_value("index", mask, value, int(src_lane) % WARP_SIZE)

    def shfl_up_sync(self, mask: int, value: Any, delta: int) -> Any:
        return self._shuffle_value("up", mask, value, self.thread.lane - int(delta) % WARP_SIZE)

    def shfl_down_sync(self, mask: int, value: Any, delta: int) -> Any:
        return self._shuffle_value("down", mask, value, self.thread.lane + int(delta) % WARP_SIZE)

    def shfl_xor_sync(self, mask: int, value: Any, lane_mask: int) -> Any:
        return self._shuffle_value("xor", mask, value, self.thread.lane ^ int(lane_mask) % WARP_SIZE)

    def syncwarp(self, mask: int = FULL_MASK) -> None:
        self._exchange_values("barrier", mask, None)

    def all_sync(self, mask: int, predicate: object) -> bool:
        return all(self._exchange_values("all", mask, bool(predicate)).values())

    def any_sync(self, mask: int, predicate: object) -> bool:
        return any(self._exchange_values("any", mask, bool(predicate)).values())

    def eq_sync(self, mask: int, predicate: object) -> bool:
        return len(set(self._exchange_values("eq", mask, bool(predicate)).values())) == 1

    def ballot_sync(self, mask: int, predicate: object) -> int:
        votes = self._exchange_values("ballot", mask, bool(predicate))
        return _convert_to_signed(_make_mask(lane for lane, vote in votes.items() if vote))

    def match_any_sync(self, mask: int, value: Any) -> int:
        local_bytes = np.asarray(value).tobytes()
        lane_bytes = self._exchange_values("match any", mask, local_bytes)
        return _convert_to_signed(_make_mask(lane for lane in lane_bytes if lane_bytes[lane] == local_bytes))

    def match_all_sync(self, mask: int, value: Any) -> tuple[int, bool]:
        lane_bytes = self._exchange_values("match all", mask, np.asarray(value).tobytes())
        are_equal = len(set(lane_bytes.values())) == 1
        return _convert_to_signed(_make_mask(lane_bytes) * are_equal), are_equal

    def activemask(self) -> int:
        """Return the mask of all lanes that can reach this call site together. A GPU may return fewer."""
        thread = self.thread
        call_site = get_call_site(sys._getframe())
        rendezvous = thread.warp.convergence_points.setdefault(call_site, Rendezvous(FULL_MASK))
        rendezvous.values[thread.lane] = None
        return Int32(_make_mask(thread.wait_for(rendezvous)))

    def lanemask_lt(self) -> int:
        return Int32((1 << self.thread.lane) - 1)

    @property
    def laneid(self) -> int:
        return self.index_type(self.thread.lane)

    # Only softwarp's own kernels can be launched with clusters.

    def cluster_arrive(self) -> None:
        thread = self.thread
        thread.cluster_barrier = thread.cluster.register_arrival(None, ALL_THREADS, thread.rank_in_cluster)

    def cluster_wait(self) -> None:
        self.thread.wait_for(self.thread.cluster_barrier)

    def get_peer_address(self, address: int, rank: int) -> int:
        """Map the shared memory `address` to the block with this `rank` in the cluster, as PTX's `mapa` does."""
        return (rank + 1) << RANK_SHIFT | address
