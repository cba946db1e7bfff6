"""Tests vector atomics. tests/harness/qualifying/test_conformance.py tests their rounding."""

import numpy as np
import pytest

from emulated import EMULATOR_MARKS, run_kernel_body
from softwarp_harness import emulator

pytestmark = [*EMULATOR_MARKS, pytest.mark.skipif(emulator.get_gpu().capability < (9, 0), reason="needs sm_90")]
cupy = pytest.importorskip("cupy")


def test_vector_atomic_returns_old_values_and_counts_one_access():
    body = """float4 old = atomicAdd((float4*)y, make_float4(1, 2, 3, 4));
        y[64 + t] = old.x + old.y + old.z + old.w;"""
    with emulator.recording() as launches:
        y = run_kernel_body(body)
    np.testing.assert_array_equal(y[:5], [64, 128, 192, 256, 0])
    np.testing.assert_array_equal(y[64:], 10 * np.arange(64))
    assert launches[-1].bytes_written == 64 * (16 + 4)


@pytest.mark.parametrize(
    ("body", "expected_kind"),
    [
        ("atomicAdd((float4*)y, make_float4(1, 2, 3, 4)); x[t] = y[3];", "race"),
        ("if (t) s[t] = 1; __syncthreads(); atomicAdd((float4*)y, make_float4(1, 2, 3, s[63 - t]));", "uninitialised"),
        ("atomicAdd((float4*)(y + 2), make_float4(1, 2, 3, 4));", "alignment"),
        ("atomicAdd((float2*)y + t + 1, make_float2(1, 2));", "bounds"),
    ],
)
def test_vector_atomic_fails_on_a_bug(body, expected_kind):
    with pytest.raises(cupy.cuda.driver.CUDADriverError), emulator.exact_bounds():
        run_kernel_body(body)
    assert emulator.last_fault().kind == expected_kind
