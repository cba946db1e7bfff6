"""Scales large cases down for the emulator, which processes only a few million elements per second."""

from math import prod

import numpy as np

from softwarp.spec.hardware import Hardware
from softwarp.spec.integers import ceil_div
from softwarp.spec.variants import Variant
from softwarp_harness.cases import KERNEL_OPERATIONS, Case
from softwarp_harness.cases.presets import make_large_case
from softwarp_harness.emulator.gpus import Gpu
from softwarp_harness.implementations.warmup import plan_case_launches

EMULATED_INPUT_BYTES = 4 << 20
_MAX_ELEMENT_COUNT = 1 << 25


def check_emulated_size(case: Case) -> None:
    """Raise ValueError if `case` has too many elements to emulate."""
    if prod(case.shape) > _MAX_ELEMENT_COUNT:
        raise ValueError(
            f"{case} is too large for the emulator: got {prod(case.shape):,} elements, and the limit is "
            f"{_MAX_ELEMENT_COUNT:,}. Use fewer rows, since costs are counted per byte"
        )


def scale_down_case(case: Case, gpu: Gpu) -> Case:
    """Return `case` with 4 MiB of rows, doubled until softwarp launches the same kernels as for the full size."""

    def list_variants(candidate: Case) -> list[Variant]:
        return [launch.variant for launch in plan_case_launches(candidate, Hardware(gpu.capability, gpu.sm_count))]

    itemsize = np.dtype(case.dtype).itemsize
    row_shape = case.shape[1:]
    if case.spec.is_causal and prod(row_shape) > _MAX_ELEMENT_COUNT:
        return make_large_case(case.operation, case.dtype, case.shape[-1], _MAX_ELEMENT_COUNT * itemsize // 2)
    can_be_planned = not case.definition and case.operation in KERNEL_OPERATIONS
    row_count = ceil_div(EMULATED_INPUT_BYTES, prod(row_shape) * itemsize)
    while row_count < case.shape[0]:
        sample = case._replace(shape=(row_count, *row_shape))
        is_at_limit = 2 * prod(sample.shape) > _MAX_ELEMENT_COUNT
        if not can_be_planned or is_at_limit or list_variants(sample) == list_variants(case):
            return sample
        row_count *= 2
    return case
