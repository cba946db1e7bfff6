"""Runs a grid on Numba's simulated `cuda` module, with a greenlet for each CUDA thread.

A thread runs until it must wait for others, so the schedule is deterministic. Numba's own scheduler starts an OS
thread for each CUDA thread, and supports neither shuffles nor clusters.
"""

import contextvars
import gc
import os
import threading
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from types import ModuleType

import numba.cuda
import numpy as np
from numba.cuda.simulator.kernelapi import Dim3

from softwarp.simulator.collectives import SimulatedCuda
from softwarp.simulator.errors import SIMULATOR_DIRECTORY, DivergenceError, format_call_site, get_call_site
from softwarp.simulator.memory import GlobalMemory, SharedMemory
from softwarp.simulator.threads import YIELDED, Block, Thread, ThreadBody, ThreadGroup
from softwarp.spec.hardware import WARP_SIZE


class _ModulePatcher:
    """Replaces the global `cuda` in a kernel's modules. Unlike Numba's helper, it recovers from Ctrl-C and forks.

    It also disables the garbage collector, which would spend a quarter of the time on the registers of waiting threads.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # serializes launches
        self._modules: list[ModuleType] = []
        self._was_gc_enabled = False

    def patch_modules(self, modules: Iterable[ModuleType], cuda: SimulatedCuda) -> None:
        self.restore_modules()  # the previous launch's call may have been interrupted
        self._was_gc_enabled = gc.isenabled()
        gc.disable()
        self._modules = [module for module in modules if vars(module).get("cuda") is numba.cuda]
        for module in self._modules:
            vars(module)["cuda"] = cuda

    def restore_modules(self) -> None:
        if self._was_gc_enabled:
            gc.enable()
        self._was_gc_enabled = False
        for module in self._modules:
            vars(module)["cuda"] = numba.cuda
        self._modules = []

    def reset_after_fork(self) -> None:
        self.lock = threading.RLock()
        self.restore_modules()


_PATCHER = _ModulePatcher()
os.register_at_fork(after_in_child=_PATCHER.reset_after_fork)


def run_grid(body: ThreadBody, modules: Iterable[ModuleType], dims: tuple[int, int, int], memory: GlobalMemory) -> None:
    """Run `body` in every thread of a one-dimensional grid.

    Parameters
    ----------
    body : callable
        The kernel, with its arguments bound.
    modules : iterable of module
        The modules whose global `cuda` the kernel uses.
    dims : tuple of int
        The block count, the threads per block and the blocks per cluster.
    memory : GlobalMemory
        The memory that the kernel may access.
    """
    block_count, threads_per_block, cluster_size = dims
    cuda = SimulatedCuda((block_count, 1, 1), (threads_per_block, 1, 1))
    cuda.global_memory = memory
    try:
        with _PATCHER.lock:
            try:
                _PATCHER.patch_modules(modules, cuda)
                run_blocks(body, cuda, cluster_size)
            finally:
                _PATCHER.restore_modules()
    except KeyboardInterrupt:
        # Python 3.14 can deliver a signal between `__enter__` and the body, and then does not call `__exit__`.
        with suppress(RuntimeError):  # raised unless this thread holds the lock
            _PATCHER.lock.release()
        raise


def run_blocks(body: ThreadBody, cuda: SimulatedCuda, cluster_size: int = 1) -> None:
    """Run `body` in every thread of the grid of `cuda`, one cluster at a time. Raise DivergenceError on a deadlock."""
    is_reversed = os.environ.get("SOFTWARP_SIMULATOR_ORDER") == "reverse"
    block_indices = _list_indices(cuda.gridDim, cuda.index_type)
    thread_indices = list(enumerate(_list_indices(cuda.blockDim, cuda.index_type))) * cluster_size
    context = contextvars.copy_context()
    context.run(np.seterr, all="ignore")
    # Starting a greenlet maps memory for its stack, so all clusters reuse the same greenlets.
    threads = [
        Thread(body, context.copy(), index, rank, rank_in_cluster, len(block_indices) // cluster_size)
        for rank_in_cluster, (rank, index) in enumerate(thread_indices)
    ]
    try:
        for first_block in range(0, len(block_indices), cluster_size)[:: -1 if is_reversed else 1]:
            ready_queue = _start_cluster(threads, block_indices[first_block : first_block + cluster_size])
            while ready_queue:
                _run_ready_threads(cuda, ready_queue, is_reversed)
                for thread in threads[::WARP_SIZE]:
                    thread.warp.release_convergence_point()
            if blocked_threads := [thread for thread in threads if thread.is_in_kernel]:
                raise DivergenceError(_describe_deadlock(blocked_threads))
            threads[0].block.shared_memory.release_cluster()
    finally:
        for thread in threads:
            if thread:
                thread.throw()


def _list_indices(dims: Dim3, index_type: type[int]) -> list[Dim3]:
    """Return every index within `dims`, with x varying fastest, which is the order that forms warps."""
    xs, ys, zs = (list(map(index_type, range(size))) for size in dims)
    return [Dim3(x, y, z) for z in zs for y in ys for x in xs]


def _start_cluster(threads: Sequence[Thread], block_indices: Sequence[Dim3]) -> deque[Thread]:
    """Assign `threads` to the warps and blocks of a new cluster, and return its ready queue."""
    ready_queue = deque(threads)
    threads_per_block = len(threads) // len(block_indices)
    cluster = ThreadGroup(len(threads), ready_queue)
    memories: list[SharedMemory] = []
    buffer_bounds: dict[Hashable, tuple[int, int]] = {}
    for thread in threads:
        if thread.rank == 0:
            block = Block(threads_per_block, ready_queue)
            block.index = block_indices[len(memories)]
            block.shared_memory = SharedMemory(memories, buffer_bounds)
            block.shared_arrays = {}
            memories.append(block.shared_memory)
        if thread.lane == 0:
            warp = ThreadGroup(min(WARP_SIZE, threads_per_block - thread.rank), ready_queue)
        thread.warp = warp
        thread.block = block
        thread.cluster = cluster
    return ready_queue


def _run_ready_threads(cuda: SimulatedCuda, ready_queue: deque[Thread], is_reversed: bool) -> None:
    dequeue = ready_queue.pop if is_reversed else ready_queue.popleft
    enqueue = ready_queue.appendleft if is_reversed else ready_queue.append
    try:
        while ready_queue:
            thread = dequeue()
            block = thread.block
            cuda.thread = thread
            cuda.threadIdx = thread.index
            cuda.blockIdx = block.index
            cuda.shared_memory = block.shared_memory
            if thread.switch() is YIELDED:
                enqueue(thread)
    except Exception as error:
        error.add_note(f"in thread {cuda.threadIdx} of block {cuda.blockIdx}")
        raise


def _describe_deadlock(blocked_threads: Sequence[Thread]) -> str:
    waits = " and ".join(
        f"{count} {'threads wait' if count > 1 else 'thread waits'} in {location}"
        for location, count in Counter(map(_describe_wait_location, blocked_threads)).items()
    )
    return f"in block {blocked_threads[0].block.index}, {waits}, for threads that never arrive"


def _describe_wait_location(thread: Thread) -> str:
    frame = thread.gr_frame
    while frame.f_back.f_code.co_filename.startswith(SIMULATOR_DIRECTORY):
        frame = frame.f_back
    return f"{frame.f_code.co_name} at {format_call_site(get_call_site(frame))}"
