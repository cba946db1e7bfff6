"""Runs CUDA threads as greenlets, and defines the thread groups within which they synchronize."""

from collections import deque
from collections.abc import Callable, Hashable
from contextvars import Context
from types import FrameType
from typing import Any

from greenlet import greenlet
from numba.cuda.simulator.kernelapi import Dim3
from numpy.typing import NDArray

from softwarp.simulator.errors import CallSite
from softwarp.simulator.memory import SharedMemory
from softwarp.spec.hardware import WARP_SIZE

type ThreadBody = Callable[[], bool | None]  # returns True if later barriers must not wait for the thread

ALL_THREADS = -1  # the mask of a whole group
YIELDED = object()  # a thread passes this to the scheduler to move to the back of the ready queue


class Rendezvous:
    """Represents one execution of a barrier, shuffle or vote, to which each thread in `mask` contributes a value."""

    __slots__ = ("mask", "pending_count", "values", "waiting_threads")

    def __init__(self, mask: int) -> None:
        self.mask = mask
        self.pending_count = mask.bit_count()
        self.values: dict[int, Any] = {}
        self.waiting_threads: list[Thread] = []


class ThreadGroup:
    """Represents a warp, a block or a cluster. Threads that arrive with equal keys join the same rendezvous."""

    def __init__(self, thread_count: int, ready_queue: deque["Thread"]) -> None:
        self._active_mask = (1 << thread_count) - 1
        self._ready_queue = ready_queue
        self._open_rendezvous: dict[Hashable, Rendezvous] = {}
        self.convergence_points: dict[CallSite, Rendezvous] = {}  # of `activemask`

    def register_arrival(self, key: Hashable, mask: int, rank: int, value: Any = None) -> Rendezvous:
        """Add the `value` of thread `rank` to the rendezvous for `key`. The last arrival wakes the waiting threads."""
        rendezvous = self._open_rendezvous.get(key)
        if rendezvous is None:
            rendezvous = Rendezvous(mask & self._active_mask)
            self._open_rendezvous[key] = rendezvous
        rendezvous.values[rank] = value
        rendezvous.pending_count -= 1
        if not rendezvous.pending_count:
            self._ready_queue.extend(self._open_rendezvous.pop(key).waiting_threads)
        return rendezvous

    def remove_thread(self, rank: int) -> None:
        """Stop every open and future rendezvous from waiting for thread `rank`."""
        self._active_mask &= ~(1 << rank)
        for key, rendezvous in list(self._open_rendezvous.items()):
            rendezvous.pending_count -= rendezvous.mask >> rank & 1
            if not rendezvous.pending_count:
                self._ready_queue.extend(self._open_rendezvous.pop(key).waiting_threads)

    def release_convergence_point(self) -> None:
        """Wake the threads at the earliest `activemask` call site, so that they can still reach the later ones."""
        if self.convergence_points:
            self._ready_queue.extend(self.convergence_points.pop(min(self.convergence_points)).waiting_threads)


class Block(ThreadGroup):
    index: Dim3
    shared_memory: SharedMemory  # for softwarp's kernels, which use byte addresses
    shared_arrays: dict[Hashable, NDArray[Any]]  # for `@cuda.jit` kernels, which declare arrays


class Thread(greenlet):
    """Runs `body` in a greenlet as the same thread of `cluster_count` clusters. `rank` is its index in the block."""

    warp: ThreadGroup
    block: Block
    cluster: ThreadGroup
    cluster_barrier: Rendezvous
    kernel_frame: FrameType | None

    def __init__(
        self, body: ThreadBody, context: Context, index: Dim3, rank: int, rank_in_cluster: int, cluster_count: int
    ) -> None:
        super().__init__()
        self.gr_context = context  # holds np.errstate
        self.index = index
        self.lane = rank % WARP_SIZE
        self.rank = rank
        self.rank_in_cluster = rank_in_cluster
        self.is_in_kernel = False
        self._body = body
        self._cluster_count = cluster_count

    def run(self) -> None:
        for cluster_index in range(self._cluster_count):
            if cluster_index:
                self.parent.switch()
            self.is_in_kernel = True
            self.kernel_frame = None
            if self._body():
                self.warp.remove_thread(self.lane)
                self.block.remove_thread(self.rank)
            self.is_in_kernel = False

    def wait_for(self, rendezvous: Rendezvous) -> dict[int, Any]:
        """Suspend this thread until `rendezvous` is complete, and return its values by rank."""
        if rendezvous.pending_count:
            rendezvous.waiting_threads.append(self)
            self.parent.switch()
        return rendezvous.values

    def yield_to_scheduler(self) -> None:
        self.parent.switch(YIELDED)
