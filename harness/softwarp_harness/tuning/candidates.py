"""Lists the layouts that are worth timing for a problem."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import get_args

from softwarp.planning.layouts.choice import LayoutChoice, build_layout
from softwarp.planning.layouts.problem import Problem
from softwarp.spec.hardware import WARP_SIZE, Hardware
from softwarp.spec.integers import ceil_div, next_power_of_two, round_up
from softwarp.spec.variants import CacheHint

_BLOCK_SIZES = 64, 128, 256, 512, 1024
_MAX_TILE_COLUMNS = 512
_LONG_ROW_BYTES = 16 << 10
_MAX_SPLIT_ROWS = 256


def list_candidates(problem: Problem, hardware: Hardware) -> list[LayoutChoice]:
    """Return the distinct choices that fit `problem` on `hardware`, without cache hints."""
    choices = [*_iterate_register_choices(problem, hardware)]
    if problem.column_count <= _MAX_TILE_COLUMNS:
        choices += _iterate_tile_choices(problem)
    if problem.row_bytes >= _LONG_ROW_BYTES:
        choices += _iterate_long_row_choices(problem, hardware)
    return [choice for choice in dict.fromkeys(choices) if build_layout(choice, problem, hardware)]


def list_hinted_choices(choice: LayoutChoice, problem: Problem, hardware: Hardware) -> list[LayoutChoice]:
    """Return `choice` with each cache hint that `hardware` supports."""
    hinted = (replace(choice, cache_hint=hint) for hint in get_args(CacheHint.__value__) if hint)
    return [choice for choice in hinted if build_layout(choice, problem, hardware)]


def _iterate_tile_choices(problem: Problem) -> Iterator[LayoutChoice]:
    for threads, threads_per_row, row_iterations in product(_BLOCK_SIZES[:3], (1, 2, 4, 8), (1, 2, 4, 8, 16)):
        tile_bytes = threads // threads_per_row * row_iterations * problem.row_bytes
        items_per_thread = problem.column_count / threads_per_row
        if 4096 <= tile_bytes <= 24576 and items_per_thread <= 64 and (items_per_thread > 12 or threads_per_row == 1):
            yield LayoutChoice("shared_tile", threads, threads_per_row, batch_size=row_iterations)


def _iterate_register_choices(problem: Problem, hardware: Hardware) -> Iterator[LayoutChoice]:
    for vectors_per_thread in 2, 4, 8, 16:
        threads_per_row = next_power_of_two(ceil_div(problem.vector_count, vectors_per_thread))
        for threads in _BLOCK_SIZES:
            if 4 <= threads_per_row and threads <= max(threads_per_row, 256):
                yield LayoutChoice("register", threads, threads_per_row)
    # A block of any number of warps leaves fewer registers empty.
    for vectors_per_thread, cluster_size in product((5, 8, 10), (1, 2, 4, 8, 16)):
        threads = round_up(ceil_div(problem.vector_count, vectors_per_thread * cluster_size), WARP_SIZE)
        if 96 <= threads <= (512 if cluster_size == hardware.max_cluster_size else 256):
            yield LayoutChoice("register", threads, threads * cluster_size)


def _iterate_long_row_choices(problem: Problem, hardware: Hardware) -> Iterator[LayoutChoice]:
    max_batch = min(problem.count_vectors(128), 4)
    has_clusters = hardware.max_cluster_size > 1
    block_sizes = _BLOCK_SIZES[1:3] if has_clusters else _BLOCK_SIZES[2:]
    if problem.raw_bytes < problem.footprint.register_bytes and not problem.is_single_pass:
        for cached_bytes, threads in product((128, 256), block_sizes):
            threads_per_row = next_power_of_two(ceil_div(problem.column_count * problem.raw_bytes, cached_bytes))
            yield LayoutChoice("packed_register", threads, threads_per_row, max(max_batch // 2, 1))
            yield LayoutChoice("packed_shared", threads, threads_per_row, max_batch)

    cached_chunk_count = 1 if problem.is_single_pass else 3
    cluster_sizes = (1, 2, 4) if problem.is_single_pass else (1, hardware.max_cluster_size)
    for threads, cluster_size in product(_BLOCK_SIZES[1:], cluster_sizes):
        choice = LayoutChoice("streaming", threads, threads * cluster_size, max_batch, cached_chunk_count)
        capacity = choice.threads_per_row * max_batch * problem.vector_size
        if 2 * capacity * cached_chunk_count <= problem.column_count and (cluster_size == 1 or threads <= 256):
            yield choice
            if cluster_size == 1:
                yield replace(choice, batch_size=max(max_batch // 2, 1))

    if problem.row_count <= _MAX_SPLIT_ROWS:
        for threads, batch_size in product((128, 256), (2, 4)):
            yield LayoutChoice("split", threads, threads, batch_size)
