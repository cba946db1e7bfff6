"""Tests marked `gpu` run compiled where there is a GPU, and in the simulator elsewhere."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from softwarp.planning import thresholds
from softwarp.system import driver

pytest_plugins = ["softwarp_harness.qualifying.sticky_errors"]

os.environ["SOFTWARP_POLICY_DIR"] = os.path.dirname(__file__)  # which has no policy, unlike the user's directory
if not driver.is_gpu_present():
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

from support import FEW_THREADS, TEST_ALL  # noqa: E402  (it asks where kernels run)

# Nearly every example compiles a kernel, so the compiled path takes fewer.
EXAMPLES = (300 if TEST_ALL else 100) if driver.is_simulating() else (30 if TEST_ALL else 12)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("SOFTWARP_TEST_EXAMPLES", EXAMPLES)),
)
settings.load_profile("seeded")
# Hypothesis also draws on the constants in whatever is imported, so the seed alone would not fix the examples.
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = providers.Constants


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("needs_gpu"):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(driver.is_simulating(), reason="needs a GPU, or the emulator"))


def pytest_collection_finish():
    gc.freeze()  # so that no collection looks through PyTorch's and Numba's million objects again


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports each of its objects that is left at exit


@pytest.fixture
def few_threads():
    with thresholds.override_thresholds(thresholds.THRESHOLDS._replace(**FEW_THREADS)):
        yield


@pytest.fixture(scope="session", autouse=True)
def _disable_memory_pool():
    """Disable CuPy's pool, whose rounded sizes would hide overruns from the emulator and compute-sanitizer."""
    if not driver.is_simulating():
        import cupy

        cupy.cuda.set_allocator(None)
