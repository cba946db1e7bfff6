"""A layout choice is the part of a layout that is tuned. The rest follows from the width of the row."""

from dataclasses import dataclass
from typing import Literal

from softwarp.planning.layouts.problem import Problem
from softwarp.spec.hardware import AMPERE, STATIC_SHARED_BYTES, VECTOR_BYTES, WARP_SIZE, Hardware
from softwarp.spec.integers import ceil_div, clamp, next_power_of_two, round_up
from softwarp.spec.variants import CacheHint, Layout

_REGISTERS_PER_SM = 65536
_MIN_OVERHEAD_REGISTERS = 12  # that a thread needs in addition to its fragment
_MAX_FRAGMENT_BYTES = 640  # of one thread's registers; a larger fragment would spill
_MAX_SHARED_BYTES = STATIC_SHARED_BYTES - 1024  # the rest is for reductions


@dataclass(frozen=True)
class LayoutChoice:
    """Names a layout and its tuned sizes. Construction raises ValueError for sizes that no kernel supports."""

    name: Literal["shared_tile", "register", "packed_register", "packed_shared", "streaming", "split"]
    threads_per_block: int
    threads_per_row: int
    batch_size: int = 1  # shared_tile: rows per thread; packed, streaming and split: vectors per thread in a chunk
    cached_chunk_count: int = 1  # streaming: chunks that stay in registers; the others are read twice
    cache_hint: CacheHint = ""

    def __post_init__(self) -> None:
        if self.threads_per_block not in range(WARP_SIZE, 1025, WARP_SIZE):
            raise ValueError(f"threads_per_block must be a multiple of 32 up to 1024, not {self.threads_per_block}")
        smaller, larger = sorted((self.threads_per_row, self.threads_per_block))
        if smaller < 1 or larger != smaller * next_power_of_two(larger // smaller):
            raise ValueError(f"threads_per_row and threads_per_block must differ by a power of two: got {self}")
        if self.threads_per_row < self.threads_per_block and self.threads_per_block.bit_count() > 1:
            raise ValueError(f"a block of several rows must have a power of two of threads: got {self}")
        if self.batch_size not in range(1, 33) or self.cached_chunk_count not in range(1, 33):
            raise ValueError(f"batch_size and cached_chunk_count must be from 1 to 32: got {self}")


def build_layout(choice: LayoutChoice, problem: Problem, hardware: Hardware) -> Layout | None:
    """Return the layout that `choice` gives `problem`, or None if it does not fit the problem or the GPU."""
    layout = Layout(
        name=choice.name,
        threads_per_block=choice.threads_per_block,
        threads_per_row=choice.threads_per_row,
        vector_size=problem.vector_size,
        vectors_per_thread=choice.batch_size,
        ragged=problem.ragged,
        column_major=problem.inner_size > 0,
        cache_hint=choice.cache_hint,
    )
    if layout.cluster_size > hardware.max_cluster_size:
        return None
    if choice.cache_hint == "L2::256B" and hardware.target < AMPERE:
        return None
    if choice.name == "shared_tile":
        return _build_tile_layout(layout, problem, row_iterations=choice.batch_size)
    if choice.name == "register":
        return _build_register_layout(layout, problem)
    if choice.name == "split":
        return (
            layout if layout.threads_per_row == layout.threads_per_block and _set_occupancy(layout, problem) else None
        )
    return _build_packed_layout(layout, problem, choice)


def _build_tile_layout(layout: Layout, problem: Problem, row_iterations: int) -> Layout | None:
    vector_size = problem.tile_vector_size
    # Rounding up lets nearby widths share a kernel.
    step = max((2 if problem.column_count > 8 else 1) // vector_size, 1)
    vectors_per_thread = round_up(ceil_div(problem.column_count // vector_size, layout.threads_per_row), step)
    is_exact = layout.threads_per_row == step == 1
    layout = layout._replace(
        vector_size=vector_size,
        vectors_per_thread=vectors_per_thread,
        unpredicated_vector_count=vectors_per_thread if is_exact else vectors_per_thread - step,
        ragged=False,
        row_iterations=row_iterations,
    )
    pitch_padding = 3 * VECTOR_BYTES * layout.capacity * layout.column_major  # of up to three further tiles
    fits = layout.get_tile_bytes(problem.tile_bytes) + pitch_padding <= _MAX_SHARED_BYTES
    is_supported = layout.threads_per_row <= 8 and row_iterations.bit_count() == 1 and not problem.has_entries
    return _set_occupancy(layout, problem) if fits and is_supported else None


def _build_register_layout(layout: Layout, problem: Problem) -> Layout | None:
    step = 1 if problem.is_contiguous else 4
    vectors_per_thread = max(round_up(ceil_div(problem.vector_count, layout.threads_per_row), step), step)
    layout = layout._replace(
        vectors_per_thread=vectors_per_thread,
        # The head and the tail of a ragged row can displace two vectors.
        unpredicated_vector_count=max(vectors_per_thread - step - problem.ragged, 0),
    )
    return _set_occupancy(layout, problem) if problem.is_contiguous else layout


def _build_packed_layout(layout: Layout, problem: Problem, choice: LayoutChoice) -> Layout | None:
    rereads_tail = choice.name == "streaming"
    layout = layout._replace(
        name="packed_register",
        chunk_count=choice.cached_chunk_count if rereads_tail else ceil_div(problem.column_count, layout.capacity),
        caches_in_shared=choice.name == "packed_shared",
        rereads_tail=rereads_tail,
    )
    if not problem.is_contiguous or layout.concurrent_rows > 1:
        return None
    cache_bytes = layout.chunk_count * layout.vectors_per_thread * layout.vector_size * problem.raw_bytes
    if not layout.caches_in_shared:
        return _set_occupancy(layout, problem, cache_bytes)
    fits = problem.is_16_bit and cache_bytes * layout.threads_per_block <= _MAX_SHARED_BYTES
    return _set_occupancy(layout, problem) if fits else None


def _set_occupancy(layout: Layout, problem: Problem, cache_bytes: int = 0) -> Layout | None:
    """Request as many threads per SM as the registers allow. The compiler lowers that to avoid a spill."""
    fragment_bytes = layout.items_per_thread * problem.footprint.register_bytes + cache_bytes
    register_count = round_up(fragment_bytes // 4 + _MIN_OVERHEAD_REGISTERS, 8)
    warp_count = _REGISTERS_PER_SM // 4 // (register_count * WARP_SIZE) * 4  # an SM has four register files
    block_count = warp_count * WARP_SIZE // layout.threads_per_block
    if fragment_bytes > _MAX_FRAGMENT_BYTES or not block_count:
        return None
    return layout._replace(threads_per_sm=clamp(block_count * layout.threads_per_block, 512, 2048))
