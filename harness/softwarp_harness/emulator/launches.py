"""Controls how an emulated process runs its launches, and records the counts of each launch."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from softwarp_harness.emulator.environment import parse_order, require_active
from softwarp_harness.emulator.library import RecordCallback, get_settings, override_settings


class LaunchRecord(NamedTuple):
    """Records the geometry, resource usage and counts of one launch.

    The fields after `kernel` mirror `Counts` in `engine/launch.h`. Loads, stores, bytes and sectors are those of global
    memory before any cache. A request is one execution of a memory instruction by one warp, and a sector has 32 bytes.

    Attributes
    ----------
    kernel, device, stream, blocks, threads, cluster
        The kernel's name, the device ordinal, the stream handle, and the sizes of the grid, a block and a cluster.
    registers, stack_bytes, shared_bytes, blocks_per_sm
        The resource usage of the assembled kernel, and the number of its blocks that fit on an SM.
    instructions, special_instructions, float64_instructions
        The PTX instructions that threads executed: all, those of the special function unit, and those in float64.
    tensor_multiply_adds
        The multiply-adds of tensor cores: m * n * k for each `mma` or `wmma.mma` that a warp executed.
    warp_instructions
        The maximum instruction count among each warp's lanes, summed over the warps.
    loads, stores, bytes_read, bytes_written
        The accesses and their bytes. An address that several lanes read in one request counts once in `bytes_read`.
    sectors_read, sectors_written
        The sectors that each request accesses, summed over the requests.
    ideal_sectors_read, ideal_sectors_written
        The minimum number of sectors that could hold each request's bytes.
    distinct_sectors_read, distinct_sectors_written
        The sectors that the launch accesses at least once. A read of bytes that the launch has written is excluded.
    uncoalesced_sectors
        The excess sectors of the non-atomic requests that access over 1.5 times their minimum, and at least two more.
    repeated_atomic_bytes
        The bytes of global atomics on addresses that the launch has already written.
    used_stack_bytes
        `stack_bytes`, without the local arrays if no thread accessed one.
    shared_wavefronts, ideal_shared_wavefronts
        The shared-memory wavefronts, and their number if only atomics had bank conflicts. A wavefront serves one word
        from each of the 32 banks. Asynchronous copies are excluded.
    gpu_fences
        The warp executions of instructions that compile to a MEMBAR of GPU or system scope. Those are `fence`,
        `membar`, releasing accesses and mbarrier arrivals with a scope wider than the block, proxy fences that cover a
        cluster's shared memory, and `barrier.cluster.arrive` without `.relaxed`.
    load_waits
        The consecutive stalls on memory before the launch's bulk loads can start. A bulk load is a load instruction
        whose largest request is over half the size of the launch's largest. Instructions issue in PTX order. A thread
        stalls when it uses the result of a global load or atomic in flight, or at `griddepcontrol.wait` in a dependent
        launch, and one stall covers all loads in flight. Each bulk load takes the maximum stall count of any thread on
        first reaching it, and `load_waits` is the minimum over the bulk loads. The assembler may still move a load
        above a stall that it does not depend on.
    overlaps
        Whether the launch may start before the previous one has finished.
    """

    kernel: str
    device: int
    stream: int
    blocks: int
    threads: int
    cluster: int
    registers: int
    stack_bytes: int
    shared_bytes: int
    blocks_per_sm: int
    instructions: int
    warp_instructions: int
    special_instructions: int
    float64_instructions: int
    bytes_read: int
    bytes_written: int
    loads: int
    stores: int
    sectors_read: int
    sectors_written: int
    distinct_sectors_read: int
    distinct_sectors_written: int
    shared_wavefronts: int
    ideal_sectors_read: int
    ideal_sectors_written: int
    ideal_shared_wavefronts: int
    gpu_fences: int
    load_waits: int
    overlaps: bool
    uncoalesced_sectors: int
    repeated_atomic_bytes: int
    used_stack_bytes: int
    tensor_multiply_adds: int


_observers: list[Callable[[LaunchRecord], None]] = []


@RecordCallback
def _notify_observers(kernel_name: bytes, counts: Sequence[int]) -> None:
    fields: list[Any] = [kernel_name.decode(), *counts[: len(LaunchRecord._fields) - 1]]
    launch = LaunchRecord(*fields)
    launch = launch._replace(overlaps=bool(launch.overlaps))
    for observer in _observers:
        observer(launch)


def _add_observer(observer: Callable[[LaunchRecord], None]) -> None:
    require_active()
    get_settings().record_launch = _notify_observers
    get_settings().collect_counts = True
    _observers.append(observer)


@contextmanager
def recording() -> Iterator[list[LaunchRecord]]:
    """Record the launches of all host threads in this context. Counting slows the launches down.

    Yields
    ------
    list of LaunchRecord
        The list to which each launch is appended when it finishes.
    """
    launches: list[LaunchRecord] = []
    _add_observer(launches.append)
    try:
        yield launches
    finally:
        _observers.remove(launches.append)
        get_settings().collect_counts = bool(_observers)


def start_logging(log_path: Path) -> None:
    """Append one line of JSON to `log_path` for each later launch. Several processes may share the file."""

    def append_record(launch: LaunchRecord) -> None:
        with log_path.open("a", encoding="utf-8") as log_file:
            log_file.write(json.dumps(launch._asdict()) + "\n")

    _add_observer(append_record)


def running(
    *, order: str | None = None, execute: bool | None = None, races: bool | None = None
) -> AbstractContextManager[None]:
    """Return a context that changes how launches run. A parameter that is None keeps its current setting.

    Parameters
    ----------
    order
        "forward", or "reverse" to run blocks and threads from last to first.
    execute
        Whether launches run. If False, they are only validated.
    races
        Whether a race on global memory within a launch is a fault.
    """
    reverse_order = None if order is None else parse_order(order) == "reverse"
    return override_settings(reverse_order=reverse_order, execute=execute, check_races=races)
