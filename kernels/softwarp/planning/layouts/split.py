"""The split layout divides a row into segments, for rows that no cluster holds or that are too few to fill the GPU."""

from math import isqrt

from softwarp.planning.layouts.default_rule import count_adjacent_rows
from softwarp.planning.layouts.generic import GENERIC_VECTORS_PER_THREAD, with_any_alignment
from softwarp.planning.layouts.problem import Problem
from softwarp.planning.thresholds import Thresholds
from softwarp.spec.hardware import SECTOR_BYTES, VECTOR_BYTES
from softwarp.spec.integers import ceil_div
from softwarp.spec.variants import Layout

_INPUT_BYTES_PER_STATE = 512  # every block combines all of its row's states, so it should read this much for each


def make_split_layout(problem: Problem, thresholds: Thresholds) -> Layout:
    vectors_per_thread = min(
        max(thresholds.split_elements // problem.vector_size, 1), problem.count_vectors(thresholds.register_bytes)
    )
    threads = thresholds.block_threads
    is_generic = problem.is_contiguous and problem.input_bytes < thresholds.generic_bytes
    if is_generic and problem.input_bytes < thresholds.min_blocks * threads * vectors_per_thread * VECTOR_BYTES // 2:
        threads = thresholds.small_block_threads
        vectors_per_thread = min(vectors_per_thread, GENERIC_VECTORS_PER_THREAD)
    layout = Layout(
        name="split",
        threads_per_block=threads,
        threads_per_row=threads // count_adjacent_rows(problem),
        vector_size=problem.vector_size,
        vectors_per_thread=vectors_per_thread,
        ragged=problem.ragged,
        column_major=problem.inner_size > 0,
    )
    return with_any_alignment(layout) if is_generic else layout


def choose_segment_length(problem: Problem, layout: Layout, thresholds: Thresholds) -> int:
    """Return the number of columns that each block processes."""
    row_group_count = ceil_div(problem.row_count, layout.concurrent_rows)
    max_segments = min(
        isqrt(problem.row_bytes // _INPUT_BYTES_PER_STATE), thresholds.max_split_blocks // row_group_count
    )
    segment_count = max(max_segments, ceil_div(thresholds.min_blocks, row_group_count))
    length = ceil_div(problem.column_count, segment_count)
    # Whole chunks leave no thread idle. In a shorter segment, whole sectors preserve the row's alignment.
    if problem.is_contiguous:
        is_small_block = layout.threads_per_block < thresholds.block_threads
        length = max(length, layout.capacity if is_small_block else layout.capacity // 2)
        unit = layout.capacity if length >= 2 * layout.capacity else SECTOR_BYTES // problem.itemsize
    else:
        length = max(length, thresholds.min_segment_length)
        unit = layout.capacity if length > layout.capacity else 1
    return max(length // unit, 1) * unit


def fit_to_segment(layout: Layout, segment_length: int) -> Layout:
    """Return `layout` with its chunks shrunk so that a segment fills them evenly."""
    if layout.vector_size == 1:
        return layout
    chunk_count = ceil_div(segment_length, layout.capacity)
    columns_per_vector = chunk_count * layout.threads_per_row * layout.vector_size
    return layout._replace(vectors_per_thread=ceil_div(segment_length, columns_per_vector))
