"""Tests the softmax functions in every layout and dtype, on inputs that have caused bugs in other libraries."""

import ml_dtypes
import numpy as np
import pytest

from support import (
    FLOATS,
    LAYOUTS,
    assert_close,
    check_operation,
    force_layout,
    inf,
    nan,
    run_operation,
    sample_combinations,
    scatter_rows,
    select_combinations,
)

pytestmark = pytest.mark.gpu

FORWARD = "softmax", "log_softmax", "logsumexp", "softmax_entropy"
BACKWARD = "softmax_backward", "log_softmax_backward"
# row: {operation: expected result}
SPECIAL_CASES = {
    (3, 1, -1): {"softmax": [0.866813, 0.117310, 0.015876]},
    (-inf, 0, 1): {"softmax": [0, 0.268941, 0.731059]},
    (5,): {"softmax": [1], "log_softmax": [0], "logsumexp": 5, "softmax_entropy": 0},  # the rest is -inf
    (-inf, -inf): {"softmax": [nan, nan], "log_softmax": [nan, nan], "logsumexp": -inf, "softmax_entropy": nan},
    (0, inf, 1): {"softmax": [nan] * 3, "log_softmax": [nan] * 3, "logsumexp": inf, "softmax_entropy": nan},
    (inf, inf): {"softmax": [nan, nan], "logsumexp": inf},
    (0, nan, 1): {"softmax": [nan] * 3, "log_softmax": [nan] * 3, "logsumexp": nan, "softmax_entropy": nan},
    (nan, inf): {"logsumexp": nan},
    (20, 0): {"log_softmax": [-2.06115e-9, -20], "softmax_entropy": 4.32842e-8},
    (0, 20): {"log_softmax": [-20, -2.06115e-9]},
    (0, -40): {"logsumexp": 4.24835e-18},
    (-inf, 0, 0): {"softmax_entropy": 0.693147, "logsumexp": 0.693147},
}


# The dtypes are rotated for each operation, so that every layout is tested with every dtype.
@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [(name, *case) for k, name in enumerate(FORWARD) for case in sample_combinations(LAYOUTS, FLOATS[k:] + FLOATS[:k])],
)
def test_softmax_family_matches_expected_values_on_special_inputs(name, layout, dtype):
    max_finite = float(ml_dtypes.finfo(dtype).max)
    cases = SPECIAL_CASES | {
        (max_finite, -max_finite): {"softmax": [1, 0], "log_softmax": [0, -inf], "softmax_entropy": 0},
        (max_finite, max_finite): {"softmax": [0.5, 0.5], "softmax_entropy": 0.693147},
        (-max_finite, -max_finite): {"softmax": [0.5, 0.5], "log_softmax": [-0.693147, -0.693147]},
    }
    with force_layout(layout) as (width, arrange):
        x, row_columns = scatter_rows(list(cases), width, -inf, dtype)
        results = check_operation(name, arrange(x))
        for result, columns, expected_values in zip(results, row_columns, cases.values(), strict=True):
            if name in expected_values:
                assert_close(result[columns] if result.ndim else result, expected_values[name])
        # Test a difference that overflows before the division, then one that is lost if the division comes first.
        check_operation(name, arrange(x), temperature=min(max_finite, 1e36))
        large_logits = 1 / float(ml_dtypes.finfo(dtype).eps) + np.random.default_rng(0).integers(9, size=x.shape)
        check_operation(name, arrange(large_logits.astype(dtype)), temperature=0.7)


@pytest.mark.parametrize(
    ("layout", "name", "dtype"), select_combinations(LAYOUTS, BACKWARD, FLOATS[1:3], simulate_pairs=True)
)
def test_softmax_backward_matches_reference_with_masked_columns(name, layout, dtype):
    rng = np.random.default_rng(1)
    with force_layout(layout) as (width, arrange):
        x = np.where(rng.random((15, width)) < 0.3, -inf, rng.normal(size=(15, width))).astype(dtype)
        y = run_operation(name.removesuffix("_backward"), arrange(x))
        check_operation(name, arrange(rng.normal(size=x.shape).astype(dtype)), y, temperature=2.0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_backward_matches_finite_differences(name):
    x, grad, direction = np.random.default_rng(2).normal(size=(3, 4, 7))
    upper, lower = (run_operation(name, x + step * direction, temperature=0.6) for step in (1e-6, -1e-6))
    gradient = run_operation(f"{name}_backward", grad, run_operation(name, x, temperature=0.6), temperature=0.6)
    assert (gradient * direction).sum() == pytest.approx((grad * (upper - lower)).sum() / 2e-6, rel=1e-7)


def test_softmax_entropy_near_zero_meets_relative_error_bound():
    check_operation("softmax_entropy", np.float16([3.354, -4.16]), temperature=0.3)


def test_log_softmax_sum_does_not_overflow_in_float16():
    assert_close(check_operation("log_softmax", np.zeros((1, 70000), np.float16)), np.full((1, 70000), -11.156))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0), (3, 0, 2)])
def test_softmax_family_returns_expected_shape_for_empty_input(shape):
    x = np.zeros(shape, np.float32)
    for name in ("softmax", "log_softmax"):
        assert check_operation(name, x).shape == check_operation(f"{name}_backward", x, x).shape == shape
    assert check_operation("logsumexp", x).shape == check_operation("softmax_entropy", x).shape == shape[:-1]


def test_logsumexp_of_zero_columns_is_minus_infinity():
    assert run_operation("logsumexp", np.zeros((2, 0), np.float32)).tolist() == [-inf, -inf]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_relu_rounds_16_bit_results_to_nearest_even(dtype):
    """Each sum is at or near a rounding tie. This matters on sm_75, which rounds with different instructions."""
    x = np.arange(0, 1 << 15, 7, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        half = (np.nextafter(x, np.array(inf, dtype)).astype(np.float32) - x.astype(np.float32)) / 2
        bias = np.nan_to_num(half * np.resize(np.float32([1, 1.01, 0.99]), x.size), posinf=1e30)
        expected = (x.astype(np.float32) + bias).astype(dtype)
        np.testing.assert_array_equal(
            run_operation("relu", x, bias=bias).astype(np.float32), expected.astype(np.float32)
        )
