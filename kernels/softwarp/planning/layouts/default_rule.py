"""The default rule applies where no policy has an entry: it takes the first of four layouts that holds the row."""

from collections.abc import Iterator

from softwarp.planning.layouts.choice import LayoutChoice
from softwarp.planning.layouts.problem import Problem
from softwarp.planning.thresholds import Thresholds
from softwarp.spec.hardware import SECTOR_BYTES, VECTOR_BYTES, WARP_SIZE, Hardware
from softwarp.spec.integers import ceil_div, clamp, next_power_of_two, previous_power_of_two, round_up

_TILE_BYTES = 8192  # a tile takes more rows until it has this size
_DIRECT_ROW_BYTES = 128  # rows of this many bytes, in whole sectors, coalesce without a tile


def iterate_default_choices(problem: Problem, hardware: Hardware, thresholds: Thresholds) -> Iterator[LayoutChoice]:
    """Yield the applicable choices in order of preference. If none fits, the row is split."""
    register = choose_register(problem, hardware, thresholds)
    packed = _choose_packed(problem, hardware, thresholds)
    streaming = _choose_streaming(problem, hardware, thresholds)
    if register is None and problem.is_single_pass:
        packed = None  # nothing needs to be cached
    elif register and (register.threads_per_block <= thresholds.block_threads or problem.has_costly_reduction):
        packed = None  # it pays only if it replaces a large block
    yield from filter(None, (_choose_tile(problem, thresholds), packed, register, streaming))


def _choose_tile(problem: Problem, thresholds: Thresholds) -> LayoutChoice | None:
    """Return a tile for short rows, which would not coalesce if their threads loaded them directly."""
    footprint = problem.footprint
    has_whole_sectors = problem.row_bytes % SECTOR_BYTES == 0 and not problem.ragged
    coalesces = problem.is_contiguous and (has_whole_sectors or footprint.prefers_direct_loads)
    if problem.column_count > thresholds.max_tile_columns or (coalesces and problem.row_bytes >= _DIRECT_ROW_BYTES):
        return None
    vector_size = problem.tile_vector_size
    register_bytes = 192 if footprint.has_output else thresholds.register_bytes
    max_vectors = max(register_bytes // max(footprint.register_bytes, problem.tile_bytes) // vector_size, 1)
    threads_per_row = next_power_of_two(ceil_div(problem.column_count // vector_size, max_vectors))
    # One warp for each thread of a row avoids bank conflicts.
    threads = clamp(threads_per_row * WARP_SIZE, thresholds.min_block_threads, thresholds.small_block_threads)
    if problem.inner_size:
        threads = thresholds.small_block_threads
    iteration_bytes = max(threads // threads_per_row, 1) * problem.row_bytes
    row_iterations = previous_power_of_two(clamp(_TILE_BYTES // iteration_bytes, 1, 16))
    return LayoutChoice("shared_tile", threads, threads_per_row, batch_size=row_iterations)


def choose_register(problem: Problem, hardware: Hardware, thresholds: Thresholds) -> LayoutChoice | None:
    """Return the fewest threads whose registers hold the row."""
    max_vectors = problem.count_vectors(thresholds.register_bytes)
    if not problem.is_contiguous:
        max_vectors = max(max_vectors // 4, 1) * 4  # scalar accesses come in groups of four
    vector_limit = thresholds.vectors_per_thread * VECTOR_BYTES // problem.itemsize // problem.vector_size
    vectors_per_thread = min(max_vectors, vector_limit)
    is_long = problem.is_contiguous and 2 * problem.vector_count > thresholds.block_threads * vectors_per_thread
    if is_long and problem.has_costly_reduction and problem.footprint.register_bytes <= 8:
        vectors_per_thread += vectors_per_thread // 4  # fewer threads make fewer reductions
    thread_count = ceil_div(problem.vector_count, vectors_per_thread)
    threads_per_row = next_power_of_two(thread_count)

    if problem.inner_size:
        concurrent_rows = count_adjacent_rows(problem)
        threads = clamp(
            threads_per_row * concurrent_rows, thresholds.small_block_threads, thresholds.large_block_threads
        )
        threads_per_row = threads // concurrent_rows
    elif thread_count > hardware.max_cluster_size * thresholds.block_threads:
        threads = thresholds.large_block_threads
        threads_per_row = min(threads_per_row, hardware.max_cluster_size * threads)
    elif is_long:
        # Small blocks fill an SM's registers best: three blocks of five warps fit even with a large state.
        preferred_threads = thresholds.small_block_threads + WARP_SIZE * problem.has_costly_reduction
        # One block is faster than a cluster of two, and wide dtypes have enough bytes in flight with any block size.
        if (thread_count <= thresholds.block_threads or problem.itemsize > 2) and not problem.has_costly_reduction:
            preferred_threads = thresholds.block_threads
        cluster_size = min(next_power_of_two(ceil_div(thread_count, preferred_threads)), hardware.max_cluster_size)
        threads = max(round_up(ceil_div(thread_count, cluster_size), WARP_SIZE), thresholds.small_block_threads)
        threads_per_row = threads * cluster_size
    else:
        # Four threads fill two sectors. A ragged row needs more, to load its head and tail in one request.
        ragged_threads = 8 if problem.footprint.prefers_direct_loads else 16
        threads_per_row = max(threads_per_row, ragged_threads if problem.ragged else 4)
        min_threads = thresholds.min_block_threads if problem.is_contiguous else thresholds.small_block_threads
        threads = clamp(threads_per_row, min_threads, thresholds.block_threads)

    fits = problem.vector_count <= threads_per_row * max(max_vectors, vectors_per_thread)
    if not fits or problem.column_count > thresholds.max_register_columns:
        return None
    return LayoutChoice("register", threads, threads_per_row)


def _choose_packed(problem: Problem, hardware: Hardware, thresholds: Thresholds) -> LayoutChoice | None:
    """Return the fewest threads that hold the row without upcasting it, if that saves a third of the registers."""
    saves_registers = problem.is_contiguous and 3 * problem.raw_bytes <= 2 * problem.footprint.register_bytes
    max_columns = thresholds.max_register_columns
    if not saves_registers or not max_columns // 16 < problem.column_count <= 2 * max_columns:
        return None
    vector_bytes = problem.vector_size * problem.raw_bytes
    vector_count = ceil_div(problem.column_count, problem.vector_size)
    max_vectors = max(thresholds.register_bytes // vector_bytes, 1)
    threads_per_row = max(next_power_of_two(ceil_div(vector_count, max_vectors)), thresholds.small_block_threads)
    threads = min(threads_per_row, _get_max_block_threads(hardware, thresholds))
    # A full cache, or a large state, leaves fewer registers to upcast into.
    cached_vectors = ceil_div(vector_count, threads_per_row)
    is_full = cached_vectors * vector_bytes >= thresholds.register_bytes or problem.has_costly_reduction
    max_batch = max(problem.count_vectors(thresholds.register_bytes // 2) - is_full, 1)
    batch_size = min(max_batch, max(max_batch - 1, 1), key=lambda size: round_up(cached_vectors, size))
    return LayoutChoice("packed_register", threads, threads_per_row, batch_size)


def _choose_streaming(problem: Problem, hardware: Hardware, thresholds: Thresholds) -> LayoutChoice | None:
    """Return the largest cluster, which caches what it can and reads the rest of the row again from L2."""
    repeats_costly_reduction = problem.has_costly_reduction and not problem.is_single_pass
    if repeats_costly_reduction or problem.column_count > 4 * thresholds.max_register_columns:
        return None
    threads = thresholds.block_threads if problem.is_single_pass else _get_max_block_threads(hardware, thresholds)
    vector_bytes = problem.vector_size * problem.raw_bytes
    chunk_bytes = thresholds.register_bytes // 4  # one chunk is in flight, and three are cached
    batch_size = clamp(chunk_bytes // vector_bytes, 1, problem.count_vectors(thresholds.register_bytes // 2))
    chunk_count = 1 if problem.is_single_pass else clamp(3 * chunk_bytes // (batch_size * vector_bytes), 1, 3)
    return LayoutChoice("streaming", threads, threads * hardware.max_cluster_size, batch_size, chunk_count)


def _get_max_block_threads(hardware: Hardware, thresholds: Thresholds) -> int:
    return thresholds.large_block_threads if hardware.max_cluster_size == 1 else thresholds.block_threads


def count_adjacent_rows(problem: Problem) -> int:
    """Return how many rows of a column-major matrix one warp loads together, or 1 if it is row-major."""
    return min(next_power_of_two(problem.inner_size), WARP_SIZE)
