"""Tests `gather_log_softmax` and `gather_log_softmax_backward`."""

import numpy as np
import pytest

import softwarp as sw
from softwarp_harness import references
from softwarp_harness.cases import inputs
from support import (
    assert_close,
    assert_results_match,
    check_operation,
    combine_with_layouts,
    force_layout,
    inf,
    limit_compiled_cases,
    nan,
    run_operation,
    skip_if_compiled,
    to_device,
    to_device_labels,
    to_host,
)

pytestmark = pytest.mark.gpu

IGNORED = -100
OPTIONS = {}, {"softcap": 5.0, "temperature": 0.7}, {"temperature": np.float32([0.5, 1, 2])}


def make_arguments(shape, index_count, dtype="float32"):
    """Return `grad`, `logits` and `indices`. Every row repeats an index, and selects its first and last columns."""
    rng = np.random.default_rng(index_count)
    (logits,) = inputs.make_logits(rng, shape, dtype)
    indices = rng.integers(shape[-1], size=(*shape[:-1], index_count))
    indices[..., :5] = np.array([0, shape[-1] - 1, IGNORED, 1, 1])[:index_count]
    grad = inputs.draw_normal(rng, indices.shape, "float64" if dtype == "float64" else "float32")
    grad[indices == IGNORED] = nan
    return grad, logits, indices


def check_forward_and_in_place_backward(grad, logits, indices, **options):
    check_operation("gather_log_softmax", logits, indices, **options)
    expected = references.gather_log_softmax_backward(grad, logits, indices, **options)
    out = to_device(logits)
    options = {name: to_device(value) for name, value in options.items()}
    assert sw.gather_log_softmax_backward(to_device(grad), out, to_device(indices), out=out, **options) is out
    assert_results_match(out, expected)


@pytest.mark.parametrize(
    ("layout", "dtype", "options"),
    limit_compiled_cases(slice(None, None, 2), combine_with_layouts(OPTIONS)),
)
def test_gather_log_softmax_on_each_layout_matches_reference(layout, dtype, options):
    with force_layout(layout) as (width, with_layout_order):
        grad, logits, indices = make_arguments((3, width), 13 if "strided" in layout else 70, dtype)
        indices[1] = IGNORED
        logits[1] = nan
        check_forward_and_in_place_backward(grad, with_layout_order(logits), indices, **options)


@pytest.mark.parametrize(("shape", "index_count"), limit_compiled_cases(slice(1), [((1, 3000), 1024), ((5, 3), 90)]))
def test_gather_log_softmax_with_many_indices_matches_reference(shape, index_count):
    check_forward_and_in_place_backward(*make_arguments(shape, index_count, "float64"))


@skip_if_compiled
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_log_softmax_on_views_matches_reference(axis):
    grad, logits, indices = (np.moveaxis(array, -1, axis) for array in make_arguments((3, 4, 18), 6))
    logits = np.flip(np.repeat(logits, 2, axis), axis)[(slice(None),) * (axis % 3) + (slice(None, None, 2),)]
    grad = np.broadcast_to(np.float16(0.5), grad.shape)
    check_forward_and_in_place_backward(grad, logits, indices.astype(np.int8), axis=axis)


def test_gather_log_softmax_on_special_values_matches_literals():
    logits = np.float32([[20, 0], [20, 0], [-inf, 1], [0, 1], [nan, 0]])
    indices = to_device_labels(np.array([[0, IGNORED], [0, 1], [0, 0], [1, 2], [0, IGNORED]]))
    grad = to_device(np.float32([[1, 7], [1, 1e-9], [1, 2], [1, 1], [1, 1]]))
    logits = to_device_labels(logits)
    log_probs = [[-2.06115e-9, 0], [-2.06115e-9, -20], [-inf, -inf], [-0.313262, nan], [nan, 0]]
    gradient = [[2.06115e-9, -2.06115e-9], [1.06115e-9, -1.06115e-9], [3, -3], [nan, nan], [nan, nan]]
    for result, literal in (
        (sw.gather_log_softmax(logits, indices), log_probs),
        (sw.gather_log_softmax_backward(grad, logits, indices), gradient),
    ):
        assert_close(result.copy_to_host() if hasattr(result, "copy_to_host") else to_host(result), literal)


@skip_if_compiled
def test_gather_log_softmax_backward_matches_central_differences():
    grad, logits, indices = make_arguments((1, 5), 7, "float64")
    options = {"softcap": 3.0, "temperature": 0.7}

    def compute_loss(x):
        return np.nansum(grad * run_operation("gather_log_softmax", x, indices, **options))

    slopes = [(compute_loss(logits + step) - compute_loss(logits - step)) / 2e-5 for step in 1e-5 * np.eye(5)]
    gradient = run_operation("gather_log_softmax_backward", grad, logits, indices, **options)
    np.testing.assert_allclose(gradient[0], slopes, rtol=1e-6, atol=1e-9)


@skip_if_compiled
@pytest.mark.parametrize(("row_count", "class_count", "index_count"), [(0, 4, 2), (2, 4, 0), (2, 0, 3)])
def test_gather_log_softmax_on_empty_input_returns_zeros(row_count, class_count, index_count):
    logits = np.ones((row_count, class_count), np.float32)
    indices = np.full((row_count, index_count), IGNORED)
    log_probs = run_operation("gather_log_softmax", logits, indices)
    np.testing.assert_array_equal(log_probs, np.zeros(indices.shape, np.float32), strict=True)
    gradient = run_operation("gather_log_softmax_backward", log_probs, logits, indices)
    np.testing.assert_array_equal(gradient, np.zeros_like(logits), strict=True)


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"indices": np.zeros(2, int)}, ValueError, r"indices must have shape \(2, 4\) except on axis 1, not \(2,\)"),
        ({"indices": np.zeros((1, 3), int)}, ValueError, r"indices must have shape .* not \(1, 3\)"),
        ({"indices": np.zeros((2, 1025), int)}, ValueError, "indices must have a size of at most 1024 .* not 1025"),
        ({"indices": np.zeros((2, 3))}, TypeError, "indices must have an integer dtype, not float64"),
        ({"indices": np.zeros((2, 3), bool)}, TypeError, "indices must have an integer dtype, not bool"),
        ({"indices": np.full((2, 3), 4)}, IndexError, "indices holds the label 4, which is out of range for 4"),
        ({"grad": np.zeros((2, 4))}, ValueError, r"grad must have one value for each index, \(2, 3\), not \(2, 4\)"),
        ({"axis": None}, ValueError, r"indices needs exactly one axis of classes, not axes \(0, 1\)"),
    ],
)
def test_gather_log_softmax_backward_rejects_invalid_argument(overrides, error_type, message):
    arguments = {"grad": np.zeros((2, 3)), "logits": np.zeros((2, 4)), "indices": np.zeros((2, 3), int)}
    with pytest.raises(error_type, match=message):
        sw.gather_log_softmax_backward(**arguments | overrides)
