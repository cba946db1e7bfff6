"""Tests the emulator's counts of traffic, instructions and resource usage."""

import pytest

from emulated import CLUSTER_SYNC, EMULATOR_MARKS, run_kernel_body
from softwarp_harness import emulator

pytestmark = EMULATOR_MARKS


def record_launch(body, **launch_options):
    with emulator.recording() as launches:
        run_kernel_body(body, **launch_options)
    (launch,) = launches
    return launch


@pytest.mark.parametrize(
    ("body", "expected_sectors"),
    [
        ("y[t] = t; __syncthreads(); y[64 + t] = y[63 - t];", (0, 16)),
        ("y[t] += 1;", (8, 8)),
        ("y[2 * t] = t; __syncthreads(); y[2 * t] = y[127 - 2 * t];", (16, 16)),  # the odd elements are not written
    ],
)
def test_distinct_sectors_exclude_reads_of_bytes_that_the_launch_wrote(body, expected_sectors):
    launch = record_launch(body)
    assert (launch.distinct_sectors_read, launch.distinct_sectors_written) == expected_sectors


@pytest.mark.parametrize(
    ("body", "expected_count"),
    [
        ("y[t] = x[t + 1];", 0),
        ("((short*)y)[t + 1] = ((char*)x)[t + 1];", 0),
        ("y[t] = x[2 * t];", 8),
        ("y[2 * t] = x[t];", 8),
        ("y[t] = ((short*)x)[2 * t];", 4),
    ],
)
def test_uncoalesced_sectors_count_strides_and_not_misalignment(body, expected_count):
    assert record_launch(body).uncoalesced_sectors == expected_count


@pytest.mark.parametrize(("index", "expected_bytes"), [("t", 0), ("0", 63 * 4), ("t % 4", 60 * 4)])
def test_repeated_atomic_bytes_exclude_the_first_update_of_an_address(index, expected_bytes):
    assert record_launch(f"atomicAdd(y + {index}, x[t]);").repeated_atomic_bytes == expected_bytes


@pytest.mark.parametrize(
    ("expression", "is_used"),
    [("sinf(x[t])", False), ("cos((double)x[t])", False), ("tanf(x[t])", False), ("sinf(1e9f * x[t])", True)],
)
def test_used_stack_bytes_exclude_an_argument_reduction_that_does_not_run(expression, is_used):
    launch = record_launch(f"y[t] = {expression};")
    assert launch.used_stack_bytes == launch.stack_bytes * is_used


def test_cupy_loads_the_cubin_that_nvrtc_generates():
    """If CuPy loaded PTX, nvJitLink would assemble it and might allocate other registers."""
    from cupy.cuda.compiler import compile_using_nvrtc

    image, _ = compile_using_nvrtc('extern "C" __global__ void fill(float* y) { y[0] = 1; }')
    assert image.startswith(b"\x7fELF")


def test_recording_counts_bytes_and_sectors_of_all_blocks():
    launch = record_launch("y[t] = x[2 * t] + x[1];", blocks=3)
    assert (launch.kernel, launch.blocks, launch.threads) == ("kernel_under_test", 3, 64)
    assert launch.blocks_per_sm == emulator.get_gpu().max_blocks_per_sm
    assert (launch.bytes_read, launch.sectors_read, launch.distinct_sectors_read) == (3 * (256 + 8), 3 * (16 + 2), 16)
    assert (launch.bytes_written, launch.sectors_written, launch.distinct_sectors_written) == (3 * 256, 3 * 8, 8)


def test_recording_reports_registers_stack_and_instruction_types():
    launch = record_launch("float v[400]; for (int i = 0; i < 400; i++) v[i] = x[i % 128]; y[t] = __expf(v[t]) * 0.1;")
    assert (launch.stack_bytes, launch.special_instructions, launch.float64_instructions) == (1600, 64, 3 * 64)
    assert 8 <= launch.registers <= 255
    assert launch.instructions == 32 * launch.warp_instructions


@pytest.mark.parametrize(("index", "load_wavefronts"), [("t", 1), ("0", 1), ("2 * t % 64", 2)])
def test_shared_wavefronts_increase_only_with_bank_conflicts(index, load_wavefronts):
    launch = record_launch(f"s[t] = x[t]; __syncthreads(); y[t] = s[{index}];")
    assert launch.shared_wavefronts == 2 * (1 + load_wavefronts)
    assert launch.ideal_shared_wavefronts == 4


def test_sectors_exceed_ideal_sectors_for_a_strided_read():
    launch = record_launch("y[t] = x[2 * t] + x[1];")
    assert (launch.sectors_read, launch.ideal_sectors_read) == (16 + 2, 8 + 2)
    assert (launch.sectors_written, launch.ideal_sectors_written) == (8, 8)


@pytest.mark.parametrize(
    ("body", "cluster", "expected_count"),
    [
        ("__threadfence_block(); __threadfence(); if (t == 3) __threadfence_system();", 1, 2 * 3),
        (CLUSTER_SYNC + CLUSTER_SYNC.replace("arrive;", "arrive.relaxed;"), 2, 2 * 2),
        ('asm volatile("fence.acq_rel.cluster; fence.mbarrier_init.release.cluster;");', 2, 2 * 2),
        ('asm volatile("fence.release.sync_restrict::shared::cta.cluster; fence.acquire.gpu;");', 2, 0),
    ],
)
def test_gpu_fences_count_once_per_warp_beyond_block_scope(body, cluster, expected_count):
    launch = record_launch(body, blocks=2, cluster=cluster)
    assert launch.gpu_fences == expected_count


@pytest.mark.parametrize(
    ("body", "expected_count"),
    [
        ("float a = v[t], label = v[1]; if (label > 0) a += v[t + 64]; y[t] = a;", 0),
        ("float divisor = v[1]; y[t] = v[t] / divisor;", 0),
        ("if (v[1] > 0) y[t] = v[t];", 1),
        ("float a = v[1], b = v[2]; y[t] = v[t + (int)a + (int)b];", 1),
        ("y[t] = v[t + (int)v[(int)v[1]]];", 2),
    ],
)
def test_load_waits_count_dependent_loads_before_the_bulk_load(body, expected_count):
    launch = record_launch("volatile float* v = x;" + body)
    assert launch.load_waits == expected_count
