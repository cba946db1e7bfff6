"""Defines the costs of a call, and computes them from the emulator's launch counters."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from softwarp.spec.hardware import SECTOR_BYTES, WARP_SIZE
from softwarp.spec.integers import ceil_div
from softwarp_harness import emulator
from softwarp_harness.cases import Case, as_result_tuple, count_ideal_bytes
from softwarp_harness.common.numbers import NonNegativeFloat, NonNegativeInt
from softwarp_harness.implementations import SOFTWARP
from softwarp_harness.implementations.interchange import to_library
from softwarp_harness.implementations.staging import bind_inputs

WAVEFRONT_BYTES = 128  # one 4-byte word from each of shared memory's 32 banks
_BULK_FRACTION = 0.25  # of the main launch's bytes; a launch that only adds partial sums moves less


class Costs(Struct, frozen=True, forbid_unknown_fields=True):
    """Holds the counted costs of one call. The field names are keys of run files and cost records.

    Ideal bytes count each input, including labels, as read once and each result as written once. The main launch is
    the one that moves the most bytes. Optional fields are None in run files from earlier releases.

    Attributes
    ----------
    launches, launch_gaps : int
        The kernel launches, and those that cannot start until the previous one has finished.
    requested_bytes, distinct_sectors : float
        The global memory bytes requested, and the bytes of each launch's distinct sectors, per ideal byte.
    request_sectors : float
        The bytes of the sectors that each warp request touches, per requested byte.
    instructions : float
        The executed PTX instructions per ideal byte, counting 32 for each one that a warp issues.
    float64_instructions, special_instructions : float
        The float64 and special-function PTX instructions that threads execute, per ideal byte.
    shared_wavefronts : float
        The bytes of shared memory wavefronts, at 128 each, per ideal byte.
    registers, shared_bytes, blocks : int
        The main launch's registers per thread, shared memory per block, and block count.
    stack_bytes, used_stack_bytes : int
        The largest stack of a thread in any launch, with and without local arrays that are never accessed.
    blocks_per_sm, input_bytes_per_sm : int
        The main launch's blocks that are resident on one SM, and the bytes that they read.
    gpu_fences, load_waits : float, int
        The main launch's GPU-scope fences per warp, and its serial memory waits before the bulk loads start.
    coalescing, bank_conflicts : float
        The ratios of requested sectors and of shared memory wavefronts to their possible minimums.
    resident_warps, active_sms, active_warps : int
        The warps that fit on an SM, the SMs that receive a block, and the concurrent warps on the whole GPU.
        Each is the minimum over the launches that move bulk data.
    uncoalesced_bytes, repeated_atomic_bytes : float
        The bytes of strided requests' excess sectors, and of atomics on already written addresses, per ideal byte.
    tensor_multiply_adds : float
        The multiply-adds of tensor cores, per ideal byte.
    sass_instructions, sass_float64_instructions : int
        The static machine instructions of all launches. Only the gate counts them, for softwarp's own kernels.
    """

    launches: NonNegativeInt
    requested_bytes: NonNegativeFloat
    distinct_sectors: NonNegativeFloat
    request_sectors: NonNegativeFloat
    instructions: NonNegativeFloat
    float64_instructions: NonNegativeFloat
    special_instructions: NonNegativeFloat
    shared_wavefronts: NonNegativeFloat
    registers: NonNegativeInt
    stack_bytes: NonNegativeInt
    shared_bytes: NonNegativeInt
    blocks: NonNegativeInt
    blocks_per_sm: NonNegativeInt
    input_bytes_per_sm: NonNegativeInt

    # Added in run file format 3.
    gpu_fences: NonNegativeFloat | None = None
    load_waits: NonNegativeInt | None = None
    launch_gaps: NonNegativeInt | None = None
    coalescing: NonNegativeFloat | None = None
    bank_conflicts: NonNegativeFloat | None = None

    # Added in run file format 4.
    resident_warps: NonNegativeInt | None = None
    active_sms: NonNegativeInt | None = None
    active_warps: NonNegativeInt | None = None
    uncoalesced_bytes: NonNegativeFloat | None = None
    repeated_atomic_bytes: NonNegativeFloat | None = None
    used_stack_bytes: NonNegativeInt | None = None
    tensor_multiply_adds: NonNegativeFloat | None = None
    sass_instructions: NonNegativeInt | None = None
    sass_float64_instructions: NonNegativeInt | None = None


class Tolerance(NamedTuple):
    """Bounds how far two values may differ and still count as unchanged."""

    relative: float = 0
    absolute: float = 0

    def is_exceeded(self, old: float, new: float) -> bool:
        """Return whether the larger value exceeds the smaller by more than this tolerance."""
        return max(old, new) > min(old, new) * (1 + self.relative) + self.absolute


class CostMetric(NamedTuple):
    """Describes how one field of `Costs` is displayed and compared."""

    label: str
    format_spec: str
    tolerance: Tolerance = Tolerance()
    higher_is_worse: bool = True
    lower_is_worse: bool = False
    is_diagnostic: bool = False  # it only explains another cost, and may rise while that one falls

    @property
    def is_tracked(self) -> bool:
        """Return whether a change in this cost can be a regression."""
        return (self.higher_is_worse or self.lower_is_worse) and not self.is_diagnostic

    def is_regression(self, old: float, new: float) -> bool:
        """Return whether this cost is tracked and the change from `old` to `new` is in the worse direction."""
        return self.is_tracked and (new < old if self.lower_is_worse else new > old)

    def format_value(self, value: float | None) -> str:
        return "" if value is None else format(value, self.format_spec)


_TRAFFIC_TOLERANCE = Tolerance(relative=0.005)
_CODE_TOLERANCE = Tolerance(relative=0.02)

COST_METRICS = {
    "launches": CostMetric("launches", "d"),
    "requested_bytes": CostMetric("bytes requested", ".2f", _TRAFFIC_TOLERANCE),
    "distinct_sectors": CostMetric("distinct sectors", ".2f", _TRAFFIC_TOLERANCE),
    "request_sectors": CostMetric("sectors requested", ".2f", _TRAFFIC_TOLERANCE),
    "instructions": CostMetric("instructions", ".1f", _CODE_TOLERANCE),
    "float64_instructions": CostMetric("float64", ".2g"),
    "special_instructions": CostMetric("special function", ".2f", _CODE_TOLERANCE),
    "shared_wavefronts": CostMetric("shared wavefronts", ".1f", _CODE_TOLERANCE),
    "registers": CostMetric("registers", "d", Tolerance(absolute=2)),
    "stack_bytes": CostMetric("stack bytes", "d"),
    "shared_bytes": CostMetric("shared bytes", "d"),
    "blocks": CostMetric("blocks", "d", higher_is_worse=False),
    "blocks_per_sm": CostMetric("blocks on an SM", "d", higher_is_worse=False),
    "input_bytes_per_sm": CostMetric("input bytes on an SM", "d", higher_is_worse=False),
    "gpu_fences": CostMetric("fences", ".2g", _CODE_TOLERANCE),
    "load_waits": CostMetric("load waits", "d"),
    "launch_gaps": CostMetric("launch gaps", "d"),
    "coalescing": CostMetric("sectors over minimum", ".2f", _TRAFFIC_TOLERANCE, is_diagnostic=True),
    "bank_conflicts": CostMetric("wavefronts over minimum", ".2f", _CODE_TOLERANCE, is_diagnostic=True),
    "resident_warps": CostMetric("resident warps", "d", higher_is_worse=False, lower_is_worse=True),
    "active_sms": CostMetric("active SMs", "d", higher_is_worse=False, lower_is_worse=True),
    "active_warps": CostMetric("active warps", "d", higher_is_worse=False, lower_is_worse=True),
    "uncoalesced_bytes": CostMetric("uncoalesced bytes", ".2f", is_diagnostic=True),
    "repeated_atomic_bytes": CostMetric("repeated atomic bytes", ".2f", is_diagnostic=True),
    "used_stack_bytes": CostMetric("used stack bytes", "d", is_diagnostic=True),
    "tensor_multiply_adds": CostMetric("tensor multiply-adds", ".1f", _CODE_TOLERANCE, is_diagnostic=True),
    "sass_instructions": CostMetric("SASS instructions", "d", _CODE_TOLERANCE),
    "sass_float64_instructions": CostMetric("SASS float64 instructions", "d"),
}
PARALLELISM_COSTS = tuple(name for name, metric in COST_METRICS.items() if metric.lower_is_worse)


def compute_parallelism(block_count: int, threads_per_block: int, resident_warps: int) -> dict[str, int]:
    """Return the `PARALLELISM_COSTS` of a grid on the emulated GPU, if `resident_warps` fit on one SM."""
    sm_count = emulator.get_gpu().sm_count
    return {
        "resident_warps": resident_warps,
        "active_sms": min(block_count, sm_count),
        "active_warps": min(block_count * ceil_div(threads_per_block, WARP_SIZE), sm_count * resident_warps),
    }


def measure_case_costs(case: Case) -> Costs:
    """Run softwarp on `case` and return its costs. The calling process must be running the emulator."""
    arrays = [to_library(array, case.spec.library or "cupy") for array in case.make_inputs()]
    call = bind_inputs(SOFTWARP.get_function(case.operation), arrays)
    unread_bytes = case.count_unread_bytes(arrays)
    with emulator.recording() as launches:
        results = as_result_tuple(call())
    return summarize_launches(launches, count_ideal_bytes(arrays, results) - unread_bytes)


def summarize_launches(launches: Sequence[emulator.LaunchRecord], ideal_byte_count: int) -> Costs:
    """Return the costs of a call that made `launches`, normalized by `ideal_byte_count`."""
    if not launches:
        raise ValueError("launches is empty: the call launched no kernel, so it has no costs")

    def sum_counters(*names: str) -> int:
        return sum(getattr(launch, name) for launch in launches for name in names)

    def compute_ratio_to_minimum(*names: str) -> float:
        minimum = sum_counters(*(f"ideal_{name}" for name in names))
        return sum_counters(*names) / minimum if minimum else 1.0

    requested_bytes = sum_counters("bytes_read", "bytes_written")
    distinct_sector_count = sum_counters("distinct_sectors_read", "distinct_sectors_written")
    main = max(launches, key=lambda launch: launch.bytes_read + launch.bytes_written)
    bulk_parallelism = [
        compute_parallelism(launch.blocks, launch.threads, launch.blocks_per_sm * ceil_div(launch.threads, WARP_SIZE))
        for launch in launches
        if launch.bytes_read + launch.bytes_written >= _BULK_FRACTION * (main.bytes_read + main.bytes_written)
    ]
    return Costs(
        launches=len(launches),
        requested_bytes=requested_bytes / ideal_byte_count,
        distinct_sectors=SECTOR_BYTES * distinct_sector_count / ideal_byte_count,
        request_sectors=SECTOR_BYTES * sum_counters("sectors_read", "sectors_written") / max(requested_bytes, 1),
        instructions=WARP_SIZE * sum_counters("warp_instructions") / ideal_byte_count,
        float64_instructions=sum_counters("float64_instructions") / ideal_byte_count,
        special_instructions=sum_counters("special_instructions") / ideal_byte_count,
        shared_wavefronts=WAVEFRONT_BYTES * sum_counters("shared_wavefronts") / ideal_byte_count,
        registers=main.registers,
        stack_bytes=max(launch.stack_bytes for launch in launches),
        shared_bytes=main.shared_bytes,
        blocks=main.blocks,
        blocks_per_sm=main.blocks_per_sm,
        input_bytes_per_sm=SECTOR_BYTES * main.distinct_sectors_read * main.blocks_per_sm // main.blocks,
        gpu_fences=main.gpu_fences / (main.blocks * ceil_div(main.threads, WARP_SIZE)),
        load_waits=main.load_waits,
        launch_gaps=sum(not launch.overlaps for launch in launches[1:]),
        coalescing=compute_ratio_to_minimum("sectors_read", "sectors_written"),
        bank_conflicts=compute_ratio_to_minimum("shared_wavefronts"),
        uncoalesced_bytes=SECTOR_BYTES * sum_counters("uncoalesced_sectors") / ideal_byte_count,
        repeated_atomic_bytes=sum_counters("repeated_atomic_bytes") / ideal_byte_count,
        used_stack_bytes=max(launch.used_stack_bytes for launch in launches),
        tensor_multiply_adds=sum_counters("tensor_multiply_adds") / ideal_byte_count,
        **{name: min(parallelism[name] for parallelism in bulk_parallelism) for name in PARALLELISM_COSTS},
    )
