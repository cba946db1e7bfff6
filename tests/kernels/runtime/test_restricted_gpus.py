"""Tests calls on vGPUs without memory pools, partitions with small clusters, and GPUs newer than the compiler."""

from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import softwarp as sw
from softwarp.runtime import dispatch
from softwarp.runtime.dry_run import collect_launches
from softwarp.system import driver, toolkit
from softwarp_harness import emulator, references
from softwarp_harness.emulator import library
from support import ALL_LAYOUTS, assert_results_match, check_operation, force_layout, to_device

pytestmark = pytest.mark.needs_gpu
needs_emulator = pytest.mark.skipif(not emulator.is_active(), reason="needs the emulator")

X = np.random.default_rng(0).normal(size=(15, 10)).astype(np.float32)
LONG_ROW = np.random.default_rng(1).normal(size=(1, ALL_LAYOUTS["cluster"][1])).astype(np.float32)


@pytest.fixture(autouse=True)
def _clear_plans(monkeypatch):
    monkeypatch.setattr(dispatch, "_device_plans", {})


@pytest.fixture
def unpooled_gpu(monkeypatch):
    """Make the driver report no memory pools, and reject stream-ordered allocation."""
    attribute = driver.Gpu.get_attribute
    with mock.patch.object(
        driver.Gpu, "get_attribute", lambda gpu, name: name != "MEMORY_POOLS_SUPPORTED" and attribute(gpu, name)
    ):
        has_memory_pools = driver.Gpu(0).has_memory_pools
    monkeypatch.setattr(driver.get_gpu(0), "has_memory_pools", has_memory_pools)
    monkeypatch.setattr(cuda, "cuMemAllocAsync", lambda *arguments: (cuda.CUresult.CUDA_ERROR_NOT_SUPPORTED, None))


@pytest.mark.usefixtures("unpooled_gpu")
def test_softmax_allocates_and_frees_without_memory_pools(monkeypatch):
    for name in ("cuMemAlloc", "cuMemFree"):
        monkeypatch.setattr(cuda, name, mock.Mock(wraps=getattr(cuda, name)))
    with force_layout("split"):
        assert_results_match(sw.softmax(X), references.softmax(X))
    assert cuda.cuMemAlloc.call_count == cuda.cuMemFree.call_count == 3


@pytest.mark.usefixtures("unpooled_gpu")
def test_graph_capture_allocates_scratch_without_memory_pools():
    import cupy

    x = cupy.asarray(X * 0)
    out = cupy.asarray(X * 0)
    with force_layout("split"), cupy.cuda.Stream(non_blocking=True) as stream:
        sw.softmax(x, out=out)
        stream.begin_capture()
        sw.softmax(x, out=out)
        graph = stream.end_capture()
        x.set(X)
        graph.launch()
        assert_results_match(out.get(), references.softmax(X))


@pytest.fixture
def cluster_size():
    """Force a cluster for softmax of `LONG_ROW`, and yield its size on the whole GPU."""
    if driver.get_gpu(0).hardware.max_cluster_size == 1:
        pytest.skip("needs clusters")
    with force_layout("cluster"):
        with collect_launches(driver.get_gpu(0).hardware) as launches:
            sw.softmax(LONG_ROW)
        yield launches[0].variant.layout.cluster_size


@pytest.mark.usefixtures("cluster_size")
def test_softmax_queries_cluster_occupancy_once_on_its_stream(monkeypatch):
    import cupy

    queries = []
    query_occupancy = cuda.cuOccupancyMaxActiveClusters

    def record_query(function, config):
        status, cluster_count = query_occupancy(function, config)
        queries.append((int(config.hStream), status, bool(cluster_count)))
        return status, cluster_count

    monkeypatch.setattr(cuda, "cuOccupancyMaxActiveClusters", record_query)
    x = to_device(LONG_ROW)
    with cupy.cuda.Stream() as stream:
        sw.softmax(x)
        sw.softmax(x)
    assert queries == [(stream.ptr, cuda.CUresult.CUDA_SUCCESS, True)]


@needs_emulator
@pytest.mark.parametrize("has_cached_plan", [False, True])
def test_softmax_uses_smaller_cluster_when_planned_cluster_does_not_fit(cluster_size, has_cached_plan, monkeypatch):
    if has_cached_plan:
        check_operation("softmax", LONG_ROW)
    monkeypatch.setattr(library.get_settings(), "max_cluster_size", cluster_size // 2)
    emulator.last_fault(clear=True)
    with emulator.unprinted(), emulator.recording() as launches:
        check_operation("softmax", LONG_ROW)
    assert max(launch.cluster for launch in launches) < cluster_size
    assert bool(emulator.last_fault(clear=True)) == has_cached_plan


def test_softmax_keeps_green_context_current(monkeypatch):
    x = to_device(X)
    sw.softmax(x)
    sw.softmax(X)
    success = cuda.CUresult.CUDA_SUCCESS
    for module in (dispatch, cuda):
        monkeypatch.setattr(module, "cuCtxGetCurrent", lambda: (success, cuda.CUcontext(1)))
    monkeypatch.setattr(cuda, "cuStreamGetGreenCtx", lambda stream: (success, cuda.CUgreenCtx(1)))
    monkeypatch.setattr(cuda, "cuCtxPushCurrent", mock.Mock(side_effect=AssertionError))
    assert_results_match((sw.softmax(x), sw.softmax(X)), (references.softmax(X),) * 2)


def test_softmax_runs_older_ptx_on_gpu_newer_than_compiler(monkeypatch, tmp_path):
    gpu = driver.Gpu(0)
    supported_targets = [target for target in toolkit.list_supported_targets() if target <= gpu.hardware.target]
    gpu.hardware = gpu.hardware._replace(target=(99, 0))
    monkeypatch.setattr(driver, "get_gpu", lambda ordinal: gpu)
    monkeypatch.setattr(toolkit, "list_supported_targets", lambda: supported_targets)
    monkeypatch.setenv("SOFTWARP_CACHE_DIR", str(tmp_path))
    check_operation("softmax", X)
    (cache_entry,) = tmp_path.iterdir()
    assert ".target sm_{}{}".format(*max(supported_targets)).encode() in cache_entry.read_bytes()
