"""A layout comes from the user's policy, or else from the shipped policy, or else from the default rule."""

from softwarp.planning.layouts.choice import build_layout
from softwarp.planning.layouts.default_rule import iterate_default_choices
from softwarp.planning.layouts.generic import make_generic_layout
from softwarp.planning.layouts.problem import Problem
from softwarp.planning.layouts.split import make_split_layout
from softwarp.planning.thresholds import Thresholds
from softwarp.spec.hardware import Hardware
from softwarp.spec.integers import ceil_div
from softwarp.spec.variants import Layout

_MIN_SPLIT_BLOCK_BYTES = 15 << 10  # with less input per block, a second launch costs more than idle SMs do
_LONG_ROW_BYTES = 128 << 10


def choose_layout(problem: Problem, hardware: Hardware, thresholds: Thresholds) -> Layout:
    if not problem.column_count:  # an empty row has only its result to write
        return Layout("register", thresholds.small_block_threads, 1, vector_size=1, vectors_per_thread=1)
    is_small = problem.input_bytes < thresholds.generic_bytes
    for entry in thresholds.policy(problem, hardware):
        layout = build_layout(entry.layout, problem, hardware)
        # An entry without a range of rows was measured on a full GPU.
        if layout and (entry.rows or not (is_small or _leaves_gpu_idle(problem, layout, thresholds))):
            return layout

    if is_small:
        layout = make_generic_layout(problem, hardware, thresholds)
        if layout and layout.cluster_size > 1:
            return layout
    else:
        choices = iterate_default_choices(problem, hardware, thresholds)
        layout = next(filter(None, (build_layout(choice, problem, hardware) for choice in choices)), None)
    if layout is None or _leaves_gpu_idle(problem, layout, thresholds):
        return make_split_layout(problem, thresholds)
    return layout


def _leaves_gpu_idle(problem: Problem, layout: Layout, thresholds: Thresholds) -> bool:
    """Return whether `layout` launches so few blocks that the split layout is faster."""
    block_count = ceil_div(problem.row_count, layout.rows_per_block) * layout.cluster_size
    if layout.name == "shared_tile" or block_count >= thresholds.min_blocks:
        return False
    split_block_count = block_count if problem.row_bytes >= _LONG_ROW_BYTES else thresholds.min_blocks
    return problem.input_bytes >= split_block_count * _MIN_SPLIT_BLOCK_BYTES
