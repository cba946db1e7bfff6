"""Tests the simulator's selection and limits, and that it reports errors that are silent on a GPU."""

import sys

import numpy as np
import pytest
from numba import cuda

import softwarp as sw
from softwarp import special
from softwarp.simulator.launcher import record_simulation
from softwarp.system import driver
from support import run_python

pytest.importorskip("greenlet")
from softwarp.simulator.memory import GlobalMemory
from softwarp.simulator.scheduler import run_grid

UINT32 = np.dtype(np.uint32)


def launch_block(kernel, *arrays, threads=64):
    run_grid(kernel, [sys.modules[__name__]], (1, threads, 1), GlobalMemory(arrays))


@pytest.mark.parametrize(("offset", "count", "message"), [(32, 1, "outside"), (-4, 1, "outside"), (4, 4, "misaligned")])
def test_global_memory_rejects_out_of_bounds_and_misaligned_access(offset, count, message):
    array = np.zeros(8, UINT32)
    with pytest.raises(IndexError, match=message):
        launch_block(lambda: cuda.global_memory.get_view(array.ctypes.data + offset, UINT32, count), array)


def test_shared_memory_rejects_access_past_buffer_end():
    with pytest.raises(IndexError, match="outside every buffer"):
        launch_block(
            lambda: cuda.shared_memory.get_view(
                cuda.shared_memory.allocate_buffer("key", 128) + 4 * cuda.threadIdx.x, UINT32, 1
            )
        )


def test_run_grid_reports_line_of_divergent_shuffle():
    def shuffle_without_one_lane():
        if cuda.threadIdx.x != 3:
            cuda.shfl_xor_sync(0xFFFFFFFF, 1.0, 1)

    with pytest.raises(
        RuntimeError,
        match=rf"31 threads wait .*test_simulator.py:{shuffle_without_one_lane.__code__.co_firstlineno + 2}",
    ):
        launch_block(shuffle_without_one_lane)


def test_softmax_reads_and_writes_each_element_once():
    x = np.zeros((128, 1001), np.float16)
    with record_simulation() as record:
        sw.softmax(x)
    assert record.bytes_moved == 2 * x.nbytes


def test_simulator_rejects_input_above_element_limit(monkeypatch):
    with record_simulation(), pytest.raises(ValueError, match=r"limit is 8,000,000.*SOFTWARP_SIMULATOR_LIMIT=9000000"):
        sw.softmax(np.zeros(9_000_000, np.float16))
    monkeypatch.setenv("SOFTWARP_SIMULATOR_LIMIT", "10")
    with record_simulation(), pytest.raises(ValueError, match="limit is 10:"):
        sw.softmax(np.zeros(11))


def make_broadcast_zeros(dtype, shape=(10**6, 10**6)):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda: sw.softmax(make_broadcast_zeros("float32")),
        lambda: sw.relu(make_broadcast_zeros(">f4")),
        lambda: sw.logsumexp(np.empty((10**12, 0))),
        lambda: sw.cross_entropy(make_broadcast_zeros("float32", (10**12, 1)), make_broadcast_zeros("int32", 10**12)),
        lambda: special.softmax(make_broadcast_zeros("int8")),
        lambda: special.expit(make_broadcast_zeros("float16")),
        lambda: special.logsumexp(make_broadcast_zeros("float32"), b=np.ones(1)),
    ],
)
def test_simulator_checks_element_limit_before_allocating(call):
    with (
        record_simulation(),
        pytest.raises(ValueError, match="1,000,000,000,000 elements are too many for the CUDA simulator"),
    ):
        call()


@pytest.mark.skipif(driver.is_gpu_present(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("setting", "warning_count"), [(None, 1), ("1", 0)])
def test_simulator_fallback_warns_once_unless_requested(setting, warning_count):
    code = "import softwarp, warnings; warnings.simplefilter('always'); print([softwarp.softmax([7])[0] for _ in 'ab'])"
    process = run_python(code, NUMBA_ENABLE_CUDASIM=setting)
    assert (process.stdout.count("1.0"), process.stderr.count("softwarp found no GPU")) == (2, warning_count)


def test_softmax_raises_when_driver_fails_to_initialize():
    code = """
from cuda.bindings import driver
driver.cuInit = lambda flags: (driver.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)
import softwarp
softwarp.softmax([1])
"""
    assert "cuInit returned CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in run_python(code, NUMBA_ENABLE_CUDASIM=None).stderr
