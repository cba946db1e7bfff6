"""Tests SiLU and log-sigmoid, whose backward functions take the input of the forward call."""

import numpy as np
import pytest

import softwarp as sw
from softwarp.planning.thresholds import Thresholds, override_thresholds
from softwarp_harness import references
from support import (
    FLOATS,
    assert_close,
    assert_results_match,
    check_operation,
    inf,
    nan,
    run_operation,
    select_combinations,
    to_device,
)

pytestmark = pytest.mark.gpu

NAMES = "silu", "log_sigmoid"


def test_silu_and_log_sigmoid_are_accurate_in_both_tails():
    x = np.array([-120, 20, -inf, inf, nan, -60], np.float32)
    assert_close(run_operation("log_sigmoid", x), [-120, -2.06115e-9, -inf, 0, nan, -60])
    assert_close(run_operation("silu", x), [0, 20, 0, inf, nan, -5.25391e-25])
    assert_close(run_operation("log_sigmoid_backward", np.ones_like(x), x), [1, 2.06115e-9, 1, 0, nan, 1])
    assert_close(run_operation("silu_backward", np.ones_like(x), x), [0, 1, 0, 1, nan, -5.16634e-25])


@pytest.mark.parametrize(("name", "dtype"), select_combinations(NAMES, FLOATS, simulate_pairs=True))
def test_activation_and_backward_with_bias_match_reference(name, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 8, (37, 11)).astype(dtype)
    grad = rng.normal(size=x.shape).astype(dtype)
    bias = rng.normal(size=11).astype(dtype)
    check_operation(name, x, bias=bias)
    check_operation(f"{name}_backward", grad, x, bias=bias)


@pytest.mark.parametrize(
    ("name", "thresholds"),
    select_combinations(NAMES, [Thresholds(), Thresholds(small_bytes=0)]),
    ids=["by_columns", "periods"],
)
def test_activation_backward_writes_column_sums_to_bias_grad_out(name, thresholds):
    rng = np.random.default_rng(1)
    grad, x = rng.normal(0, 3, (2, 301, 11)).astype(np.float32)
    bias = rng.normal(size=11).astype(np.float32)
    bias_grad = to_device(np.empty(11, np.float32))
    with override_thresholds(thresholds):
        result = getattr(sw, f"{name}_backward")(to_device(grad), to_device(x), bias=bias, bias_grad_out=bias_grad)
    assert_results_match(
        (result, bias_grad), references.append_column_sums(getattr(references, f"{name}_backward")(grad, x, bias))
    )
