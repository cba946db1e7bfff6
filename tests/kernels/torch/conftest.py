import pytest

from softwarp.planning import thresholds
from support import FEW_THREADS


@pytest.fixture(autouse=True, scope="module")
def use_single_warp_blocks():
    with thresholds.override_thresholds(thresholds.THRESHOLDS._replace(**FEW_THREADS)):
        yield


@pytest.fixture(params=["one_chunk", "rows", "rows_recomputed", "classes"])
def method(request):
    """Force each method of the fused layer in turn."""
    from torch_support import force_method

    with force_method(request.param):
        yield request.param
