"""Defines the cost budgets of softwarp's calls, and compares measured costs with them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from softwarp.spec.hardware import HOPPER
from softwarp_harness.costs.counts import COST_METRICS, Costs
from softwarp_harness.emulator import LaunchRecord
from softwarp_harness.emulator.gpus import Gpu
from softwarp_harness.sweeping.sweep_cases import SweepCase

MIN_BLOCKS = 128
_SMALL_INPUT_BYTES_PER_BLOCK = 4 << 10

_LOSSES_AND_STATISTICS = (
    "cross_entropy",
    "distillation",
    "jensen_shannon",
    "token_stats",
    "gather_log_softmax",
    "logsumexp",
    "softmax_entropy",
)
_STRIDED_VIEWS = ("transposed", "axis=0", "NCHW", "NCHW odd")
_MISALIGNED_VIEWS = ("[:, :-1]", "offset")  # Their row addresses differ from the result's modulo 16 bytes.
_MAX_SHORT_ROW_COLUMNS = 32
_COLUMNS_PER_CLUSTER_BLOCK = 1 << 14
_MIN_LONG_ROW_BYTES = 8 << 10
_MAX_CACHED_ROW_BYTES = 64 << 10  # A block that holds more of a row leaves no room for other blocks on its SM.

# For a metric whose budget is 0, each of these amounts adds 1 to the ratio.
_RATIO_UNITS = {"stack_bytes": 64, "float64_instructions": 1, "gpu_fences": 4, "load_waits": 4, "launch_gaps": 10}


class Traffic(NamedTuple):
    """Holds the minimum memory traffic of a call."""

    ideal_bytes: int
    row_count: int
    input_bytes: int  # the part of `ideal_bytes` that belongs to inputs with one value per element
    repeated_bytes: int = 0  # additional bytes of a broadcast mask, which each row reads from the cache


class BudgetRatio(NamedTuple):
    ratio: float  # A ratio above 1 means that the budget is missed.
    message: str


def get_host_time_budget(operation: str) -> float:
    """Return the budget for the host time of a small call, as a multiple of the host time of `cupy.exp`."""
    return 3 if operation.endswith("with_grad") else 1.5


def get_min_block_count(case: SweepCase, row_count: int, gpu: Gpu) -> int:
    """Return the number of blocks that the main launch of `case` must have."""
    if _is_scaled_down(case, row_count, gpu):
        return row_count
    if case.rows:
        input_bytes = row_count * case.cols * np.dtype(case.dtype).itemsize
        block_count = min(MIN_BLOCKS, input_bytes // _SMALL_INPUT_BYTES_PER_BLOCK)
        # On an H200, one cluster for each row is faster than more blocks in two launches.
        fits_cluster = gpu.max_cluster_size > 1 and case.cols <= gpu.max_cluster_size * _COLUMNS_PER_CLUSTER_BLOCK
        return min(block_count, row_count * gpu.max_cluster_size) if fits_cluster else block_count
    return MIN_BLOCKS


def _is_scaled_down(case: SweepCase, row_count: int, gpu: Gpu) -> bool:
    """Return whether `row_count` rows represent a larger input that would take minutes to emulate.

    Without clusters, each long row gets one block, so `MIN_BLOCKS` blocks would need as many rows.
    """
    has_too_few_rows = case.is_row_operation and not case.rows and case.cols > 0 and row_count < MIN_BLOCKS
    return gpu.max_cluster_size == 1 and has_too_few_rows


def get_budgets(case: SweepCase, traffic: Traffic, launches: Sequence[LaunchRecord], gpu: Gpu) -> dict[str, float]:
    """Return the budgets of `case` by `Costs` field name, given the `traffic` and `launches` of its call."""
    block_count = get_min_block_count(case, traffic.row_count, gpu)
    clusters_suffice = case.rows > 0 and case.rows * gpu.max_cluster_size >= block_count
    may_split = not (clusters_suffice or _is_scaled_down(case, traffic.row_count, gpu))
    is_split = may_split and any("_split_" in launch.kernel for launch in launches)
    counts_labels = case.is_mean and case.operation.endswith("with_grad") and case.option != "divisor"
    launch_count = 1 + is_split + case.is_mean + counts_labels
    budgets: dict[str, float] = {"launches": launch_count, "stack_bytes": 0, "blocks": block_count}
    if gpu.capability >= HOPPER:
        budgets["launch_gaps"] = 0
    if case.dtype != "float64":
        budgets["float64_instructions"] = 0
    if case.rows:  # A small call is latency-bound, so the throughput budgets do not apply.
        return budgets
    return budgets | _get_traffic_budgets(case, traffic, is_split, gpu) | _get_stall_budgets(case, launches, is_split)


def _get_traffic_budgets(case: SweepCase, traffic: Traffic, is_split: bool, gpu: Gpu) -> dict[str, float]:
    is_strided = case.view in _STRIDED_VIEWS and case.cols > _MAX_SHORT_ROW_COLUMNS
    exceeds_cache = gpu.max_cluster_size == 1 and traffic.input_bytes > traffic.row_count * _MAX_CACHED_ROW_BYTES
    is_read_twice = is_split or (case.is_row_operation and (is_strided or exceeds_cache))

    # The divisor of a mean must be known before any gradient is written, so the labels are read in a separate pass.
    has_label_overhead = case.is_mean and case.is_row_operation and 0 < case.cols <= _MAX_SHORT_ROW_COLUMNS
    requested_bytes = 1.13 if has_label_overhead else 1.02
    requested_bytes += (traffic.repeated_bytes + traffic.input_bytes * is_read_twice) / traffic.ideal_bytes
    is_16_bit_loss = np.dtype(case.dtype).itemsize == 2 and any(
        name in case.operation for name in _LOSSES_AND_STATISTICS
    )
    instructions = 9 if is_read_twice else 8 if is_16_bit_loss else 6.5

    budgets = {"requested_bytes": requested_bytes, "shared_wavefronts": 7}
    if case.view in _MISALIGNED_VIEWS:
        return budgets | {"instructions": 2 * instructions}
    return budgets | {"instructions": instructions, "request_sectors": 1.15}


def _get_stall_budgets(case: SweepCase, launches: Sequence[LaunchRecord], is_split: bool) -> dict[str, float]:
    budgets: dict[str, float] = {"gpu_fences": 0, "load_waits": 0}
    row_bytes = case.cols * np.dtype(case.dtype).itemsize
    if case.is_row_operation and not (is_split or case.view) and row_bytes >= _MIN_LONG_ROW_BYTES:
        budgets["blocks_per_sm"] = 2 if max(launch.threads for launch in launches) >= 512 else 3
        if case.option != "causal":  # With a causal mask, a block reads only part of its row.
            budgets["input_bytes_per_sm"] = 72_000
    return budgets


def compute_budget_ratios(costs: Costs, budgets: dict[str, float]) -> list[BudgetRatio]:
    """Return the ratio of each cost to its budget in descending order, omitting integer costs that meet the budget."""
    ratios = []
    for name, budget in budgets.items():
        value = getattr(costs, name)
        metric = COST_METRICS[name]
        if not budget:
            ratio = value and 1 + value / _RATIO_UNITS[name]
        else:
            ratio = value / budget if metric.higher_is_worse else budget / max(value, 1)
        if ratio > 1 or (ratio and isinstance(value, float)):
            ratios.append(BudgetRatio(ratio, f"{metric.label} {round(value, 3):g}, budget {round(budget, 3):g}"))
    return sorted(ratios, reverse=True)
