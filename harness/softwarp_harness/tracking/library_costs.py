"""Measures softwarp's own kernels on 256 MiB inputs.

Usage: `python -m softwarp_harness.tracking.library_costs OUTPUT ARCHITECTURE CASE...`. Later commits run this module
in a checkout of this one, so its name, arguments and output format must stay compatible.
"""

import sys
from math import prod
from pathlib import Path

from msgspec.structs import replace

from softwarp.planning.layouts.policy import find_shipped_entries
from softwarp.planning.thresholds import Thresholds, override_thresholds
from softwarp.spec.hardware import Hardware
from softwarp.spec.integers import ceil_div
from softwarp.spec.variants import Variant
from softwarp_harness import emulator
from softwarp_harness.cases import KERNEL_OPERATIONS, Case
from softwarp_harness.cases.presets import make_large_case
from softwarp_harness.common.compilers import map_in_compilers
from softwarp_harness.costs.counts import Costs, compute_parallelism, measure_case_costs
from softwarp_harness.costs.machine_code import disassemble_launch
from softwarp_harness.implementations.warmup import plan_case_launches
from softwarp_harness.tracking.cost_record import CostRecord, format_method, select_tracked_costs

_SHIPPED = Thresholds(policy=find_shipped_entries)  # a user's policy must not change the recorded costs
_MIN_SAMPLE_ELEMENTS = 1 << 18
_MAX_SAMPLE_ELEMENTS = 1 << 23


def parse_case_name(name: str) -> Case:
    """Return the 256 MiB case for a name such as "softmax bfloat16 4096"."""
    operation, dtype, width = name.split()
    return make_large_case(operation, dtype, int(width))


def measure_large_case(case: Case) -> Costs:
    """Return the costs of a case that is too large to emulate. The calling process must be running the emulator.

    Per-byte costs come from a few rows that select the same main kernel. The others come from the full-size plan.
    """
    gpu = emulator.get_gpu()
    hardware = Hardware(gpu.capability, gpu.sm_count)
    with override_thresholds(_SHIPPED):
        launches = plan_case_launches(case, hardware)
    kernels = [disassemble_launch(launch, hardware.target) for launch in launches]
    # Among launches of equal size, the last one writes the results.
    main = max(reversed(launches), key=lambda launch: launch.block_count * launch.variant.layout.threads_per_block)
    main_kernel = kernels[launches.index(main)]
    with override_thresholds(_SHIPPED._replace(small_bytes=0, generic_bytes=0)):
        costs = measure_case_costs(_find_smallest_sample(case, main.variant, hardware))
    assert costs.resident_warps is not None
    return replace(
        costs,
        launches=len(launches),
        registers=main_kernel.registers,
        shared_bytes=main_kernel.shared_bytes,
        stack_bytes=sum(kernel.stack_bytes for kernel in kernels),
        sass_instructions=sum(len(kernel.opcodes) for kernel in kernels),
        sass_float64_instructions=sum(len(kernel.float64_opcodes) for kernel in kernels),
        **compute_parallelism(main.block_count, main.variant.layout.threads_per_block, costs.resident_warps),
    )


def _find_smallest_sample(case: Case, main_variant: Variant, hardware: Hardware) -> Case:
    """Return `case` with few enough rows to emulate, but enough to launch `main_variant`."""
    row_shape = case.shape[1:]
    row_count = ceil_div(_MIN_SAMPLE_ELEMENTS, prod(row_shape))
    while row_count * prod(row_shape) <= _MAX_SAMPLE_ELEMENTS:
        sample = case._replace(shape=(row_count, *row_shape))
        if any(launch.variant == main_variant for launch in plan_case_launches(sample, hardware)):
            return sample
        row_count *= 2
    raise RuntimeError(f"no input of at most {_MAX_SAMPLE_ELEMENTS:,} elements selects the main kernel of {case}")


def write_library_costs(output_path: str, architecture: str, *case_names: str) -> None:
    """Measure the named cases on all cores and save their record. Skip operations that this commit lacks."""
    if reason := emulator.get_unavailable_reason():
        raise RuntimeError(f"counting costs needs the emulator: {reason}")
    cases = {name: parse_case_name(name) for name in case_names if name.split()[0] in KERNEL_OPERATIONS}
    all_costs = map_in_compilers(measure_large_case, list(cases.values()), emulator.build_environment(architecture))
    costs_by_case = dict(zip(cases, map(select_tracked_costs, all_costs), strict=True))
    # The caller fills in `compiler`, which also depends on the user functions.
    CostRecord(method=format_method(architecture), compiler="", cases=costs_by_case).save(Path(output_path))


if __name__ == "__main__":
    write_library_costs(*sys.argv[1:])
