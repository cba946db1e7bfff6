"""Tests `check` and `bench` on tensor-core kernels, and the tolerances of `product_dtype`."""

from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from emulated import needs_mma_header
from softwarp_harness import CheckError, bench, check, emulator
from softwarp_harness.benchmarking.backends import choose_backend
from softwarp_harness.benchmarking.isolation import Worker
from softwarp_harness.cases.definitions import make_definition
from softwarp_harness.checking.edge_cases import CATEGORIES
from softwarp_harness.checking.session import Session
from softwarp_harness.costs.table import format_cost_cells
from softwarp_harness.report.advice import format_advice

KERNELS = Path(__file__).parent / "kernels"
DEFINITIONS = {
    name: {"reference": f"{KERNELS}/products.py:{name}", "inputs": f"{KERNELS}/products.py:{inputs}"}
    for name, inputs in {"matmul": "make_factors", "attention": "make_queries_keys_and_values"}.items()
}

needs_emulator = pytest.mark.skipif(bool(emulator.get_unavailable_reason()), reason="the emulator cannot run here")
needs_triton = pytest.mark.skipif(not (find_spec("torch") and find_spec("triton")), reason="needs PyTorch and Triton")


@pytest.fixture(scope="module")
def emulated_worker():
    with closing(Worker(environment=emulator.build_environment())) as worker:
        yield worker


def run_check(worker, language, name, dtype, categories, product_dtype=None, fault=None):
    session = Session(
        f"{KERNELS}/products_in_{language}.py:{name}",
        definition=make_definition(**DEFINITIONS[name], product_dtype=product_dtype),
        dtypes=dtype,
        skip=CATEGORIES.keys() - categories,
        params={"fault": [fault]},
    )
    session.load_function(worker, choose_backend("sm_90"))
    list(session.run_categories())
    return session.report


@needs_emulator
@pytest.mark.parametrize(
    ("language", "name", "fault", "message"),
    [
        pytest.param("triton", "matmul", "skipped_term", "element [", marks=needs_triton),
        pytest.param("triton", "attention", "unmasked_keys", "element [", marks=needs_triton),
        pytest.param("cuda_c", "matmul", "missing_barrier", "a race on shared byte", marks=needs_mma_header),
    ],
)
def test_check_passes_a_tensor_core_kernel_unless_it_has_a_fault(emulated_worker, language, name, fault, message):
    categories = ["ordinary", "precision", "widths"]
    report = run_check(emulated_worker, language, name, "f16", categories)
    assert [finding.status for finding in report.findings] == ["ok"] * 3, report
    report = run_check(emulated_worker, language, name, "f16", categories, fault=fault)
    assert message in report.faults[0].failure.message


@needs_emulator
@needs_triton
def test_check_suggests_and_accepts_tf32_for_a_float32_dot(emulated_worker):
    report = run_check(emulated_worker, "triton", "matmul", "f32", ["precision"])
    assert report.faults
    assert report.summary.endswith("pass --product-dtype tf32")
    assert not run_check(emulated_worker, "triton", "matmul", "f32", ["precision"], product_dtype="tf32").faults


@needs_emulator
@needs_mma_header
def test_bench_gives_a_tiled_product_no_ceiling_and_no_advice_on_rereading():
    function = f"{KERNELS}/products_in_cuda_c.py:matmul"
    run = bench("matmul", function, shapes="128x64", dtypes="f16", arch="sm_80", **DEFINITIONS["matmul"])
    costs = run.measurements[0].outcomes["products_in_cuda_c.py:matmul"].costs
    assert costs.requested_bytes > 1.5
    assert costs.tensor_multiply_adds * run.measurements[0].ideal_bytes == pytest.approx(128 * 64 * 64)
    assert format_cost_cells(costs, run.capability, ["ceiling"]) == ["none"]
    assert not format_advice(run)


def truncate_to_tf32(array):
    return (array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def multiply_in_tf32(a, b):
    return truncate_to_tf32(a) @ truncate_to_tf32(b)


def multiply_in_bfloat16(a, b):
    return a.astype(ml_dtypes.bfloat16).astype(np.float32) @ b.astype(ml_dtypes.bfloat16).astype(np.float32)


def skip_last_term_of_long_rows(a, b):
    count = a.shape[1] - (a.shape[1] > 4096)
    return multiply_in_tf32(a[:, :count], b[:count])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns on the edge cases
@pytest.mark.parametrize(
    ("function", "product_dtype", "has_faults"),
    [
        (multiply_in_tf32, "tf32", False),
        (multiply_in_bfloat16, "bf16", False),
        (multiply_in_bfloat16, "tf32", True),
        (skip_last_term_of_long_rows, "tf32", True),
    ],
)
def test_check_tolerates_only_the_rounding_of_product_dtype(function, product_dtype, has_faults):
    try:
        report = check(
            function,
            arrays="numpy",
            skip=["long-rows", "many-rows"],
            product_dtype=product_dtype,
            **DEFINITIONS["matmul"],
        )
    except CheckError as error:
        report = error.report
    assert bool(report.faults) == has_faults, report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"product_dtype": "tf32", "operation": "softmax"}, "--product-dtype needs --reference"),
        ({"product_dtype": "f64", "reference": np.tanh}, "unknown --product-dtype 'f64'"),
    ],
)
def test_check_rejects_an_invalid_product_dtype(options, message):
    with pytest.raises(ValueError, match=message):
        check(np.tanh, **options)
