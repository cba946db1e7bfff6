"""These sizes parameterize the planner. Tests lower them, so that small inputs reach every layout."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from softwarp.planning.layouts.policy import PolicyEntry, find_policy_entries
from softwarp.planning.layouts.problem import Problem
from softwarp.spec.hardware import Hardware


class Thresholds(NamedTuple):
    policy: Callable[[Problem, Hardware], Iterable[PolicyEntry]] = find_policy_entries

    # Blocks
    min_block_threads: int = 64  # for short rows: a block holds its registers until its last warp exits
    small_block_threads: int = 128
    block_threads: int = 256
    large_block_threads: int = 512  # two of these fit in an SM only up to 64 registers per thread
    min_blocks: int = 128  # that fill a GPU

    # Row layouts
    generic_bytes: int = 4_000_000  # smaller inputs get generic layouts
    max_tile_columns: int = 384
    max_register_columns: int = 1 << 18  # a packed row may be twice as long, and a streamed row four times
    register_bytes: int = 256  # of one thread's fragment
    vectors_per_thread: int = 8  # exceeded only if the largest cluster needs more

    # The split layout
    split_elements: int = 32  # per thread in a chunk
    max_split_blocks: int = 2048
    min_segment_length: int = 128  # of a strided row, so that its state is a few percent of the traffic

    # A kernel completes its own sum below `small_bytes` of input, up to a number of rows or elements.
    small_bytes: int = 4_000_000
    one_launch_rows: int = 1024
    one_launch_elements: int = 1 << 17

    early_exit_blocks: int = 4096  # the largest grid of a kernel that may exit immediately
    periods_per_block: int = 16  # that share one read of a bias, in the elementwise layout


THRESHOLDS = Thresholds()


@contextmanager
def override_thresholds(thresholds: Thresholds) -> Iterator[None]:
    """Plan with `thresholds` in every thread, until the context exits."""
    global THRESHOLDS
    previous = THRESHOLDS
    THRESHOLDS = thresholds
    try:
        yield
    finally:
        THRESHOLDS = previous
