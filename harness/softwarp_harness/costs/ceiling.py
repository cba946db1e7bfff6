"""Computes a call's ceiling: an upper bound on its bandwidth, as a fraction of the GPU's copy rate."""

from typing import NamedTuple

from softwarp.spec.hardware import WARP_SIZE
from softwarp_harness.cases.presets import LARGE_BYTES
from softwarp_harness.costs.counts import WAVEFRONT_BYTES, Costs
from softwarp_harness.emulator.gpus import GPUS


class PeakRates(NamedTuple):
    memory_bytes_per_second: float
    copy_efficiency: float  # the fraction of that bandwidth that a device-to-device copy is assumed to reach
    float64_per_clock: int  # per SM


# Bandwidths are from NVIDIA's data sheets, and instruction rates from the throughput table in its CUDA guides.
_HBM_EFFICIENCY = 0.9  # an H100 copies at about 3.0 of its 3.35 TB/s
_GDDR_EFFICIENCY = 0.8
PEAK_RATES = {
    (7, 5): PeakRates(320e9, _GDDR_EFFICIENCY, float64_per_clock=2),  # T4
    (8, 0): PeakRates(1555e9, _HBM_EFFICIENCY, float64_per_clock=32),  # A100 with 40 GB
    (8, 6): PeakRates(600e9, _GDDR_EFFICIENCY, float64_per_clock=2),  # A10
    (8, 9): PeakRates(300e9, _GDDR_EFFICIENCY, float64_per_clock=2),  # L4
    (9, 0): PeakRates(3350e9, _HBM_EFFICIENCY, float64_per_clock=64),  # H100 SXM
    (10, 0): PeakRates(8000e9, _HBM_EFFICIENCY, float64_per_clock=64),  # B200
    (12, 0): PeakRates(1792e9, _GDDR_EFFICIENCY, float64_per_clock=2),  # RTX 5090
}
_INSTRUCTIONS_PER_CLOCK = 4 * WARP_SIZE  # an SM has four schedulers
_SPECIAL_FUNCTIONS_PER_CLOCK = 16

# Costs count PTX, but ptxas folds moves, conversions and addresses, and merges shared memory accesses.
_MIN_SASS_PER_PTX = 0.5


class Ceiling(NamedTuple):
    copy_fraction: float  # exceeds 1 if peak memory bandwidth is the only limit
    bottleneck: str


def compute_ceiling(costs: Costs, capability: tuple[int, int]) -> Ceiling | None:
    """Return the ceiling for an input of at least 256 MiB with the same `costs`. All assumptions are optimistic.

    A call that uses tensor cores has no ceiling: its costs per byte depend on the shape, and from sm_90 a GPU may run
    other code than the emulator.
    """
    if costs.tensor_multiply_adds:
        return None
    architecture = "sm_{}{}".format(*capability)
    if capability not in PEAK_RATES:
        raise ValueError(f"cannot compute a ceiling for {architecture}: its peak rates are unknown")
    rates = PEAK_RATES[capability]
    gpu = GPUS[architecture]

    # L2 may serve every repeated read within a launch, and the part of each extra pass that fits in it.
    extra_passes = max(costs.distinct_sectors - 1, 0)
    l2_traffic = min(max(extra_passes, 1) * gpu.l2_bytes / LARGE_BYTES, extra_passes)
    scale = _MIN_SASS_PER_PTX / (gpu.sm_count * gpu.max_clock_mhz * 1e6)  # from SM clocks of PTX to seconds
    seconds_per_byte = {
        "memory": (costs.distinct_sectors - l2_traffic) / rates.memory_bytes_per_second,
        "issue": scale * costs.instructions / _INSTRUCTIONS_PER_CLOCK,
        "float64": scale * costs.float64_instructions / rates.float64_per_clock,
        "special": scale * costs.special_instructions / _SPECIAL_FUNCTIONS_PER_CLOCK,
        "shared": scale * costs.shared_wavefronts / WAVEFRONT_BYTES,
    }
    bottleneck = max(seconds_per_byte, key=seconds_per_byte.__getitem__)
    copy_rate = rates.memory_bytes_per_second * rates.copy_efficiency
    return Ceiling(copy_fraction=1 / (seconds_per_byte[bottleneck] * copy_rate), bottleneck=bottleneck)
