"""Small inputs are bound by latency, so they get generic layouts, which serve many widths and any alignment."""

from math import isqrt

from softwarp.planning.layouts.choice import build_layout
from softwarp.planning.layouts.default_rule import choose_register
from softwarp.planning.layouts.problem import Problem
from softwarp.planning.thresholds import Thresholds
from softwarp.spec.hardware import VECTOR_BYTES, WARP_SIZE, Hardware
from softwarp.spec.integers import ceil_div, clamp, next_power_of_two, previous_power_of_two
from softwarp.spec.variants import Layout

GENERIC_VECTORS_PER_THREAD = 2  # few, which spreads a small input over many SMs
_MAX_SCALAR_COLUMNS = 64
_CAPACITIES = 256, 1024, 2048, 4096  # with the three scalar layouts, these serve every width of attention


def make_generic_layout(problem: Problem, hardware: Hardware, thresholds: Thresholds) -> Layout | None:
    """Return a register layout for a small input, or None if the row does not fit in a cluster."""
    column_count = problem.column_count
    power_of_four = next_power_of_two(isqrt(max(column_count, 4) - 1) + 1) ** 2
    if not problem.is_contiguous:
        padded = problem._replace(column_count=power_of_four)
        choice = choose_register(padded, hardware, thresholds)
        layout = build_layout(choice, padded, hardware) if choice else None
        return layout and layout._replace(unpredicated_vector_count=0)
    min_threads = thresholds.small_block_threads
    if column_count <= _MAX_SCALAR_COLUMNS:
        return Layout("register", min_threads, power_of_four // 4, vector_size=1, vectors_per_thread=4)

    capacity = next((size for size in _CAPACITIES if size >= column_count), next_power_of_two(column_count))
    vector_count = capacity // problem.vector_size
    cluster_size = hardware.max_cluster_size
    if capacity not in _CAPACITIES:
        cluster_size = min(next_power_of_two(ceil_div(thresholds.min_blocks, problem.row_count)), cluster_size)
    max_vectors = previous_power_of_two(problem.count_vectors(thresholds.register_bytes))
    preferred_threads = min(vector_count // GENERIC_VECTORS_PER_THREAD, min_threads * cluster_size)
    threads_per_row = max(preferred_threads, vector_count // min(max_vectors, thresholds.vectors_per_thread), WARP_SIZE)
    threads = clamp(threads_per_row // cluster_size, min_threads, thresholds.block_threads)
    threads = max(threads, threads_per_row // hardware.max_cluster_size)
    if threads > thresholds.large_block_threads or column_count > thresholds.max_register_columns:
        return None
    vectors_per_thread = vector_count // threads_per_row
    if capacity not in _CAPACITIES:
        vectors_per_thread = ceil_div(column_count, threads_per_row * problem.vector_size)
    return with_any_alignment(Layout("register", threads, threads_per_row, problem.vector_size, vectors_per_thread))


def with_any_alignment(layout: Layout) -> Layout:
    """Align vectors to 16 bytes, as every allocator does, so that a copy of an array is summed in the same order."""
    return layout._replace(ragged=True, alignment_bytes=VECTOR_BYTES)
