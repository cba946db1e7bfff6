"""These tests inspect the machine code of the main kernels and the resource use of all layouts, without a GPU."""

import re

import numpy as np
import pytest
from cuda import pathfinder

import softwarp as sw
from softwarp.runtime.dry_run import collect_launches
from softwarp.spec.hardware import H100, Hardware
from softwarp_harness.cases.presets import make_large_case
from softwarp_harness.costs import machine_code
from softwarp_harness.implementations.warmup import plan_case_launches

pytestmark = pytest.mark.skipif(not pathfinder.find_nvidia_binary_utility("nvdisasm"), reason="needs the dev extra")

MAIN_CASES = [
    make_large_case("softmax", "float32", 4096),
    *(
        make_large_case("cross_entropy_with_grad", "bfloat16", column_count)
        for column_count in (10, 1000, 50257, 262144, 262208)
    ),
    make_large_case("cross_entropy", "bfloat16", 4099),
    make_large_case("softmax_backward", "bfloat16", 152064),
    make_large_case("bias_sigmoid", "bfloat16", 4099),
    make_large_case("binary_cross_entropy_with_grad", "bfloat16", 1000),
]
REGISTERS_PER_SM = 65536
SHARED_BYTES_PER_SM = 64 << 10  # the smallest among the supported GPUs, on a T4


@pytest.fixture(scope="module")
def compiled_kernels():
    pytest.importorskip("cupy", reason="the compiler is installed by the same extra as CuPy")
    launches = [max(plan_case_launches(case), key=lambda launch: launch.block_count) for case in MAIN_CASES]
    return {
        case: (launch.variant.layout, code)
        for case, launch, code in zip(MAIN_CASES, launches, machine_code.disassemble_launches(launches), strict=True)
    }


@pytest.mark.parametrize("case", MAIN_CASES, ids=str)
def test_main_kernel_has_vector_accesses_and_no_spills_fences_or_divisions(case, compiled_kernels):
    layout, code = compiled_kernels[case]
    opcodes = code.opcodes

    def find_opcodes(pattern):
        return [index for index, opcode in enumerate(opcodes) if re.match(pattern, opcode)]

    loads, stores = find_opcodes(r"LDG(STS)?\..*128"), find_opcodes(r"STG\..*128")
    vector_count = (
        layout.get_tile_bytes(2) // 16 // layout.threads_per_block
        if layout.name == "shared_tile"
        else layout.vectors_per_thread * layout.chunk_count
    )
    assert len(loads) >= vector_count
    assert len(stores) >= vector_count * (case.operation != "cross_entropy")
    # All loads must be issued before the first one is used. With a bias, a loop loads the later batches.
    first_batch = loads[:vector_count] if case.operation.startswith("bias") else loads
    assert max(first_batch) < min(find_opcodes("SHFL|MUFU.EX2"))
    assert (code.stack_bytes, find_opcodes("LDL|STL"), code.float64_opcodes) == (0, [], [])
    assert not find_opcodes("MEMBAR")
    assert not find_opcodes("CALL|FCHK|I2F.*RP")  # These opcodes indicate a float or integer division.
    assert 2 * layout.threads_per_block * code.registers <= REGISTERS_PER_SM
    assert 2 * code.shared_bytes <= SHARED_BYTES_PER_SM


@pytest.mark.parametrize("target", [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_plan_for_any_row_length_fits_target_limits(target):
    max_cluster_size = 16 if target[0] in (9, 10) else 8 if target[0] > 10 else 1
    with collect_launches(Hardware(target, H100.multiprocessor_count)) as launches:
        for dtype in ("bfloat16", "float64"):
            for column_count in np.geomspace(2, 600_000, 25).astype(int):
                x = np.empty((300, column_count), dtype)
                sw.softmax_backward(x, x, 0)
                sw.cross_entropy_with_grad(x, np.empty(300, int), softcap=30)
                sw.cross_entropy_with_grad(x, x, softcap=30)
    for variant, _, _ in launches:
        layout = variant.layout
        assert layout.cluster_size <= max_cluster_size
        assert layout.threads_per_block <= 512
        live_item_count = variant.operation.count_live_fragments(variant.features) * layout.items_per_thread
        assert live_item_count * variant.compute_itemsize <= 4 * 84  # 84 of a thread's 128 registers
