"""Tests cross-entropy in every layout and dtype, on inputs that have caused bugs in other libraries."""

import ml_dtypes
import numpy as np
import pytest

from softwarp.planning.thresholds import override_thresholds
from softwarp_harness import references
from softwarp_harness.cases import as_result_tuple, inputs
from support import (
    FLOATS,
    LAYOUTS,
    SPECIALIZED,
    SUM_STRATEGIES,
    assert_close,
    assert_is_derivative,
    assert_results_match,
    check_operation,
    force_layout,
    inf,
    nan,
    run_operation,
    scatter_rows,
    select_combinations,
    to_device_labels,
)

pytestmark = pytest.mark.gpu

IGNORED = -100
OUT_OF_RANGE = 10**6
TARGETS = ("labels", "probabilities")
FEW_LAYOUTS = ("shared_tile", "cluster", "strided_split")

# (row, label): (loss, gradient)
SPECIAL_CASES = {
    ((20, 0), 0): (2.06115e-9, [-2.06115e-9, 2.06115e-9]),
    ((5,), 0): (0, [0]),  # the rest of the row is -inf
    ((-inf, 0, 1), 0): (inf, [-1, 0.268941, 0.731059]),
    ((nan, nan), IGNORED): (0, [0, 0]),
    ((0, 1), OUT_OF_RANGE): (nan, [nan, nan]),
    ((0, nan, 1), 0): (nan, [nan] * 3),
    ((0, inf, 1), 0): (nan, [nan] * 3),
    ((-inf, -inf), 1): (nan, [nan, nan]),
}


def scatter_rows_with_labels(rows, width, dtype):
    """Apply `scatter_rows` to (row, label) pairs, and map each label to the new column of its logit."""
    x, row_columns = scatter_rows([row for row, _ in rows], width, -inf, dtype)
    labels = [
        columns[label] if 0 <= label < len(columns) else label
        for (_, label), columns in zip(rows, row_columns, strict=True)
    ]
    return x, np.array(labels), row_columns


def check_with_device_labels(name, x, labels, **options):
    results = run_operation(name, x, to_device_labels(labels), **options)
    assert_results_match(results, getattr(references, name)(x, labels, **options))
    return results


@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [("cross_entropy_with_grad", *case) for case in select_combinations(LAYOUTS, FLOATS, simulate_pairs=True)]
    + select_combinations(["cross_entropy"], FEW_LAYOUTS, FLOATS[1:]),
)
def test_cross_entropy_matches_expected_values_on_special_inputs(name, layout, dtype):
    max_finite = float(ml_dtypes.finfo(dtype).max)
    cases = SPECIAL_CASES | {
        ((min(1e8, max_finite),) * 2, 0): (0.693147, [-0.5, 0.5]),
        ((max_finite, -max_finite), 1): (2 * max_finite if dtype == "float16" else inf, [1, -1]),
    }
    with force_layout(layout) as (width, arrange):
        x, labels, row_columns = scatter_rows_with_labels(list(cases), width, dtype)
        losses, *grads = as_result_tuple(check_with_device_labels(name, arrange(x), labels, reduction="none"))
    assert losses.dtype == (np.float64 if dtype == "float64" else np.float32)
    assert_close(losses, [loss for loss, _ in cases.values()])
    for grad in grads:
        assert grad.dtype == dtype
        for row, columns, (_, expected) in zip(grad, row_columns, cases.values(), strict=True):
            assert_close(row[columns], expected)


@pytest.mark.parametrize(("layout", "dtype"), select_combinations(LAYOUTS, FLOATS, simulate_pairs=True))
def test_cross_entropy_ignores_masked_logit_with_zero_probability(layout, dtype):
    with force_layout(layout) as (width, arrange):
        x, _ = scatter_rows([(-inf, 0, 1)] * 2, width, -inf, dtype)
        target, _ = scatter_rows([(0, 0, 1), (0.5, 0, 0.5)], width, 0, dtype)
        losses, _ = check_operation("cross_entropy_with_grad", arrange(x), arrange(target), reduction="none")
    assert_close(losses, [0.313262, inf])


@pytest.mark.parametrize(
    ("layout", "target_type", "dtype"), select_combinations(LAYOUTS, TARGETS, FLOATS, simulate_pairs=True)
)
def test_cross_entropy_with_weights_and_smoothing_matches_expected_value_on_every_layout(layout, dtype, target_type):
    """The padding columns are masked and have weight 0. `weight_scale` restores the targets of a three-class row."""
    with force_layout(layout) as (width, arrange):
        x, labels, row_columns = scatter_rows_with_labels([((1, 2, 3), 2), ((1, 0, -1), 0)], width, dtype)
        weight_scale = 0.9 + 0.1 * width / 3
        weight = np.zeros(width)
        weight[row_columns[0]] = weight_scale * np.array([1, 2, 3])
        target = labels if target_type == "labels" else arrange((labels[:, None] == np.arange(width)).astype(dtype))
        loss, _ = check_operation(
            "cross_entropy_with_grad", arrange(x), target, weight=weight, label_smoothing=1 - 0.9 / weight_scale
        )
    assert_close(loss, 0.507606 / weight_scale if target_type == "labels" else 1.015212)


def test_cross_entropy_with_weights_and_smoothing_matches_expected_value_for_lists():
    x = [[1, 2, 3], [1, 0, -1]]
    options = {"weight": [1, 2, 3], "label_smoothing": 0.1}
    assert_close(run_operation("cross_entropy", x, [2, 0], **options), 0.507606)
    assert_close(run_operation("cross_entropy", x, [[0, 0, 1], [1, 0, 0]], **options), 1.015212)


@pytest.mark.parametrize(("layout", "dtype", "sum_strategy"), select_combinations(LAYOUTS, FLOATS, SUM_STRATEGIES))
def test_cross_entropy_excludes_out_of_range_labels_from_divisor(layout, dtype, sum_strategy):
    with force_layout(layout, sum_strategy) as (width, arrange):
        x, labels = inputs.make_logits_and_labels(np.random.default_rng(0), (5, width), dtype)
        labels[1:4] = IGNORED, width, -1
        loss, grad = check_with_device_labels("cross_entropy_with_grad", arrange(x), labels)
    assert np.isnan(loss)
    assert np.isnan(grad).all(axis=1).tolist() == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("layout", "sum_strategy", "dtype", "reduction"),
    select_combinations(LAYOUTS, SUM_STRATEGIES, FLOATS, ["mean"], simulate_pairs=True)
    + select_combinations(["shared_tile"], SUM_STRATEGIES, ["float32"], ["sum"]),
)
def test_cross_entropy_gradient_is_zero_when_all_rows_are_ignored(layout, dtype, sum_strategy, reduction):
    with force_layout(layout, sum_strategy) as (width, arrange):
        x = arrange(np.full((5 if "strided" in layout else 2, width), nan, dtype))  # reuses the previous test's kernels
        loss, grad = run_operation("cross_entropy_with_grad", x, np.full(len(x), IGNORED), reduction=reduction)
    assert_close(loss, nan if reduction == "mean" else 0)
    assert not grad.any()


def test_cross_entropy_returns_nan_for_labels_beyond_int32():
    """Such a label must not index the logits or the weights, and must not be truncated to a valid 32-bit label."""
    labels = np.array([1, 2**32 + 1, 2**32 + IGNORED, -(2**32), 2**63 - 1, -(2**63), IGNORED, 0])
    x = np.ones((8, 3), np.float32)
    options = {"weight": np.float32([1, 2, 3]), "reduction": "none"}
    for typed_labels in (labels, labels.view(np.uint64)):
        losses, _ = check_with_device_labels("cross_entropy_with_grad", x, typed_labels, **options)
        assert_close(losses, [2.197225, *[nan] * 5, 0, 1.098612])


@pytest.mark.parametrize("sum_strategy", SUM_STRATEGIES)
def test_cross_entropy_mean_is_nan_when_label_weights_sum_to_zero(sum_strategy):
    """Smoothing makes the sum of the losses positive, so an unchecked division would give infinity."""
    x = np.float32([[1, 2, 3], [1, 0, -1]])
    weight = np.float32([0, 1, 1])
    with force_layout("shared_tile", sum_strategy):
        assert np.isnan(run_operation("cross_entropy", x, np.array([0, 0]), weight=weight, label_smoothing=0.1))


@pytest.mark.parametrize(("layout", "dtype"), select_combinations(FEW_LAYOUTS, FLOATS[1:]))
def test_cross_entropy_with_softcap_matches_reference_for_masked_and_saturated_logits(layout, dtype):
    rows = [
        ((20, 0), 0),
        ((1e-3, -1e-3), 1),
        ((-inf, 0, 1), 2),
        ((inf, 60, -60), 1),
        ((100, -100, 3), 1),
        ((nan, 0), 1),
    ]
    with force_layout(layout) as (width, arrange):
        x, labels, _ = scatter_rows_with_labels(rows, width, dtype)
        losses, _ = check_operation("cross_entropy_with_grad", arrange(x), labels, softcap=30.0, reduction="none")
    assert_close(losses[2], 0.313361)


def test_cross_entropy_with_temperature_preserves_differences_of_large_logits():
    rng = np.random.default_rng(1)
    x = (2**23 + rng.integers(9, size=(13, 67))).astype(np.float32)
    check_operation("cross_entropy_with_grad", x, rng.integers(67, size=13), temperature=0.7, reduction="none")


@pytest.mark.parametrize(("shape", "mean"), [((70000, 3), 1.098612), ((1, 70000), 11.15625)])
def test_cross_entropy_mean_does_not_overflow_in_float16(shape, mean):
    with override_thresholds(SPECIALIZED):
        loss, _ = check_operation("cross_entropy_with_grad", np.zeros(shape, np.float16), np.zeros(shape[0], int))
    assert_close(loss, mean)


@pytest.mark.parametrize(
    "make_grad_output", [float, lambda scale: np.array(scale, np.float32)], ids=["number", "array"]
)
def test_cross_entropy_grad_output_prevents_float16_underflow(make_grad_output):
    """The unscaled gradient is below the smallest float16, and the scale is above the largest."""
    loss, grad = check_operation(
        "cross_entropy_with_grad", np.float16([[20, 0]] * 2), np.zeros(2, int), grad_output=make_grad_output(2**21)
    )
    assert_close(loss, 2.06115e-9)
    assert_close(grad, [[-2.16128e-3, 2.16128e-3]] * 2)


@pytest.mark.parametrize(
    ("reduction", "target_type"), select_combinations(["mean", "sum", "none"], TARGETS, simulate_pairs=True)
)
@pytest.mark.usefixtures("few_threads")
def test_cross_entropy_gradient_matches_finite_differences(reduction, target_type):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(3, 4))
    target = np.array([3, IGNORED, 0]) if target_type == "labels" else rng.random((3, 4))
    options = {"weight": rng.random(4), "label_smoothing": 0.2, "z_loss": 0.1, "softcap": 2.0, "temperature": 0.6}
    grad_output = rng.normal(size=3) if reduction == "none" else -1.5
    assert_is_derivative("cross_entropy_with_grad", x, target, grad_output=grad_output, reduction=reduction, **options)


@pytest.mark.parametrize(
    ("shape", "target_type"),
    [((0, 3), "labels"), ((2, 0, 3), "labels"), ((0, 3), "probabilities"), ((2, 0), "probabilities")],
)
def test_cross_entropy_of_empty_input_has_nan_mean_and_zero_sum(shape, target_type):
    x = np.zeros(shape, np.float32)
    target = np.zeros(shape[:-1], int) if target_type == "labels" else x
    for reduction, expected in {"mean": nan, "sum": 0, "none": np.zeros(shape[:-1])}.items():
        assert_close(check_operation("cross_entropy_with_grad", x, target, reduction=reduction)[0], expected)
